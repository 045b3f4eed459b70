//! Streams the events out of a capture.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::vec;

use prost::Message;

use crate::dictionary::Dictionary;
use crate::framing::{Deframer, Piece};
use crate::model::Event;
use crate::proto::record::Kind;
use crate::proto::{Note, Record};
use crate::table::TableReader;
use crate::{Counter, Error, Malformed, rows, wire};

const MOST_CACHED_FRAMES: usize = 1 << 18;
/// A reader that follows a recording has little to do, and may live as long as the job.
const MOST_CACHED_WHILE_LIVE: usize = 1 << 13;

/// Yields events in the order in which they were pushed, holding one chunk at a time.
///
/// A file that is cut short ends after its last whole chunk, with no `End` record. In place of a
/// damaged chunk come a `damaged_chunk` note and a `chunks_damaged` counter. An error is final.
pub struct Reader<R = BufReader<File>> {
    /// `None` once the file has ended or failed.
    pieces: Option<Deframer<R>>,
    /// The capture is still being made, so more chunks may come after the input has run out.
    is_live: bool,
    next_sequence: u64,
    /// Damage was the last thing met, so a gap in the sequence is already accounted for.
    after_damage: bool,
    names: Dictionary,
    chunk: OpenChunk,
    reports: VecDeque<Kind>,
}

#[derive(Default)]
struct OpenChunk {
    offset: u64,
    order: vec::IntoIter<u32>,
    records: vec::IntoIter<Vec<u8>>,
    tables: Vec<TableReader>,
}

/// Reads a capture while it is being made, from the bytes of each of its encoder's flushes.
#[derive(Default)]
pub struct Decoder(Option<Reader<VecDeque<u8>>>);

impl Decoder {
    /// The events of some whole chunks.
    pub fn decode(
        &mut self,
        chunks: Vec<u8>,
    ) -> Result<impl Iterator<Item = Result<Event, Error>>, Error> {
        match &mut self.0 {
            Some(reader) => (reader.pieces.iter_mut()).for_each(|one| one.input.extend(&chunks)),
            None => {
                self.0 = Some(Reader {
                    is_live: true,
                    names: Dictionary::caching(MOST_CACHED_WHILE_LIVE),
                    ..Reader::new(chunks.into())?
                })
            }
        }
        Ok(self.0.iter_mut().flatten())
    }
}

impl Reader {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(BufReader::new(File::open(path)?))
    }
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<Self, Error> {
        Ok(Self {
            pieces: Some(Deframer::new(input)?),
            is_live: false,
            next_sequence: 0,
            after_damage: false,
            names: Dictionary::caching(MOST_CACHED_FRAMES),
            chunk: OpenChunk::default(),
            reports: VecDeque::new(),
        })
    }

    fn accept(&mut self, piece: Piece) {
        match piece {
            Piece::Damage { offset } => {
                self.after_damage = true;
                self.report(offset, "is damaged, and was skipped");
            }
            Piece::Chunk {
                offset, sequence, ..
            } if sequence < self.next_sequence => {
                self.report(offset, "is out of order, and was skipped");
            }
            Piece::Chunk {
                offset,
                sequence,
                payload,
            } => {
                if !std::mem::take(&mut self.after_damage) && sequence > self.next_sequence {
                    self.report(offset, "follows one that is missing");
                }
                self.next_sequence = sequence.saturating_add(1);
                match OpenChunk::new(offset, &payload, &mut self.names) {
                    Ok(chunk) => self.chunk = chunk,
                    Err(Malformed) => self.report(offset, "is malformed, and was skipped"),
                }
            }
        }
    }

    fn report(&mut self, offset: u64, problem: &str) {
        self.reports.push_back(Kind::Note(Note {
            kind: "damaged_chunk".into(),
            text: format!(
                "The capture's chunk at byte {offset} {problem}. Events may be missing, and \
                 names that were lost show as [damaged]."
            ),
        }));
        self.reports.push_back(Counter::ChunksDamaged.record(1));
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Event, Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(report) = self.reports.pop_front() {
                return Some(Ok(Event::Record(report)));
            }
            match self.chunk.next_event(&mut self.names) {
                Ok(Some(event)) => return Some(Ok(event)),
                Ok(None) => match self.pieces.as_mut()?.next() {
                    Ok(Some(piece)) => self.accept(piece),
                    Ok(None) if self.is_live => return None,
                    Ok(None) => self.pieces = None,
                    Err(error) => {
                        self.pieces = None;
                        return Some(Err(error));
                    }
                },
                Err(Malformed) => {
                    let offset = std::mem::take(&mut self.chunk).offset;
                    self.report(offset, "is malformed, and its rest was skipped");
                }
            }
        }
    }
}

impl OpenChunk {
    fn new(offset: u64, payload: &[u8], names: &mut Dictionary) -> Result<Self, Malformed> {
        let mut chunk = wire::Chunk::decode(payload).map_err(|_| Malformed)?;
        names.extend(&mut chunk)?;
        let known_tables = chunk.events.into_iter().take(rows::TABLES);
        Ok(Self {
            offset,
            order: chunk.order.into_iter(),
            records: chunk.records.into_iter(),
            tables: known_tables
                .map(TableReader::new)
                .collect::<Result<_, _>>()?,
        })
    }

    /// Passes over kinds that only a newer profd knows.
    #[inline(always)]
    fn next_event(&mut self, names: &mut Dictionary) -> Result<Option<Event>, Malformed> {
        for kind in self.order.by_ref() {
            let event = if kind == rows::RECORD {
                let bytes = self.records.next().ok_or(Malformed)?;
                let record = Record::decode(bytes.as_slice()).map_err(|_| Malformed)?;
                record.kind.map(Event::Record)
            } else if kind as usize <= rows::TABLES {
                let table = self.tables.get_mut(kind as usize - 1);
                let row = table.and_then(TableReader::next_row).ok_or(Malformed)?;
                rows::decode(kind, row, names)?
            } else {
                None
            };
            if event.is_some() {
                return Ok(event);
            }
        }
        Ok(None)
    }
}
