//! The file header, and the checksummed envelope of each chunk.

use std::io::{self, Read};

use crate::FILE_NAME;

const MAGIC: [u8; 8] = *b"\x89PROFD\r\n";
pub const VERSION: u32 = 1;
const FILE_HEADER_BYTES: usize = 12;

const SYNC: [u8; 4] = *b"\xf5CHK";
const ENVELOPE_BYTES: usize = 24;
/// The limit on a payload, compressed or not.
pub const MAX_CHUNK_BYTES: usize = 8 << 20;

pub fn write_file_header(out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.extend(VERSION.to_le_bytes());
}

pub fn write_chunk(
    out: &mut Vec<u8>,
    compressor: &mut zstd::bulk::Compressor,
    sequence: u64,
    payload: &[u8],
) {
    let compressed = compressor
        .compress(payload)
        .expect("compressing into memory at a valid level cannot fail");
    let start = out.len();
    out.extend(SYNC);
    out.extend(sequence.to_le_bytes());
    out.extend((compressed.len() as u32).to_le_bytes());
    out.extend(crc32fast::hash(&compressed).to_le_bytes());
    let envelope_checksum = crc32fast::hash(&out[start..]);
    out.extend(envelope_checksum.to_le_bytes());
    out.extend(compressed);
}

struct Envelope {
    sequence: u64,
    length: u32,
    checksum: u32,
}

impl Envelope {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let word = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|i| bytes[at + i]));
        (bytes.starts_with(&SYNC) && word(20) == crc32fast::hash(&bytes[..20])).then(|| Self {
            sequence: u64::from(word(4)) | u64::from(word(8)) << 32,
            length: word(12),
            checksum: word(16),
        })
    }
}

pub enum Piece {
    Chunk {
        offset: u64,
        sequence: u64,
        payload: Vec<u8>,
    },
    /// Bytes that are not a sound chunk.
    Damage { offset: u64 },
}

/// Splits a file into its chunks.
pub struct Deframer<R> {
    pub input: R,
    /// Of the next byte of `input`.
    offset: u64,
    /// The last bytes read, while they may still be an envelope.
    window: Vec<u8>,
}

impl<R: Read> Deframer<R> {
    pub fn new(mut input: R) -> Result<Self, Error> {
        let mut header = Vec::new();
        fill(&mut input, &mut header, FILE_HEADER_BYTES)?;
        let (magic, version) = header.split_at(header.len().min(MAGIC.len()));
        if !MAGIC.starts_with(magic) {
            return Err(Error::WrongKind(kind_of(&header)));
        }
        if let Ok(version) = version.try_into().map(u32::from_le_bytes)
            && version > VERSION
        {
            return Err(Error::NewerVersion(version));
        }
        Ok(Self {
            input,
            offset: header.len() as u64,
            window: Vec::new(),
        })
    }

    /// `None` at the end of the file, also where that cuts a chunk short.
    pub fn next(&mut self) -> Result<Option<Piece>, Error> {
        if !self.fill_window()? {
            return Ok(None);
        }
        let offset = self.offset - ENVELOPE_BYTES as u64;
        let Some(envelope) = Envelope::parse(&self.window) else {
            self.resynchronise()?;
            return Ok(Some(Piece::Damage { offset }));
        };
        self.window.clear();
        let length = envelope.length as usize;
        if length > MAX_CHUNK_BYTES {
            return Err(Error::Bomb { offset });
        }
        let mut compressed = Vec::new();
        self.offset += fill(&mut self.input, &mut compressed, length)?;
        if compressed.len() < length {
            return Ok(None);
        }
        let sound = crc32fast::hash(&compressed) == envelope.checksum;
        match sound.then(|| expand(&compressed)) {
            Some(Ok(payload)) if payload.len() > MAX_CHUNK_BYTES => Err(Error::Bomb { offset }),
            Some(Ok(payload)) => Ok(Some(Piece::Chunk {
                offset,
                sequence: envelope.sequence,
                payload,
            })),
            Some(Err(_)) | None => Ok(Some(Piece::Damage { offset })),
        }
    }

    /// Moves on until the window holds a sound envelope, or the file ends.
    fn resynchronise(&mut self) -> io::Result<()> {
        loop {
            let candidate = self.window[1..].iter().position(|&byte| byte == SYNC[0]);
            self.window
                .drain(..candidate.map_or(ENVELOPE_BYTES, |at| at + 1));
            if !self.fill_window()? || Envelope::parse(&self.window).is_some() {
                return Ok(());
            }
        }
    }

    fn fill_window(&mut self) -> io::Result<bool> {
        self.offset += fill(&mut self.input, &mut self.window, ENVELOPE_BYTES)?;
        Ok(self.window.len() == ENVELOPE_BYTES)
    }
}

/// Reads until `buffer` holds `length` bytes or the input ends, and says how many it added.
fn fill(input: &mut impl Read, buffer: &mut Vec<u8>, length: usize) -> io::Result<u64> {
    let missing = (length - buffer.len()) as u64;
    Ok(input.take(missing).read_to_end(buffer)? as u64)
}

/// Stops one byte past the limit.
fn expand(compressed: &[u8]) -> io::Result<Vec<u8>> {
    let mut payload = Vec::new();
    let mut decoder = zstd::Decoder::with_buffer(compressed)?;
    fill(&mut decoder, &mut payload, MAX_CHUNK_BYTES + 1)?;
    Ok(payload)
}

fn kind_of(start: &[u8]) -> &'static str {
    match start {
        [0x1f, 0x8b, ..] => "a gzip file",
        [0x7f, b'E', b'L', b'F', ..] => "an ELF binary",
        [b'P', b'K', 3, 4, ..] => "a zip archive",
        [b'P', b'E', b'R', b'F', ..] => "a perf.data file",
        _ if matches!(start.trim_ascii_start(), [b'{' | b'[', ..]) => "a JSON file",
        [b'\n', ..] if !start.iter().all(|b| (b'\t'..=b'~').contains(b)) => "a Perfetto trace",
        _ => "some other kind of file",
    }
}

/// Why a capture cannot be read. Damage is not among the causes: it is skipped, with a `Note`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "it is {0}, not a profd capture or a PyTorch trace; give a {FILE_NAME}, a JSON trace, or a directory that holds them"
    )]
    WrongKind(&'static str),
    #[error(
        "it has format version {0}, newer than version {known} that this profd reads; \
         upgrade profd",
        known = VERSION
    )]
    NewerVersion(u32),
    #[error(
        "the chunk at byte {offset} is a decompression bomb: it expands to more than {} MiB, \
         which profd never writes",
        MAX_CHUNK_BYTES >> 20
    )]
    Bomb { offset: u64 },
}
