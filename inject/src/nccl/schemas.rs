//! Reads NCCL's NVTX payloads, by the schemas that it registers. Their layouts differ between releases.

use std::borrow::Cow;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// `NVTX_PAYLOAD_ENTRY_TYPE_SCHEMA_ID_STATIC_START`, from which NCCL numbers its schemas.
pub(super) const FIRST_ID: u64 = 1 << 24;
/// The schemas of `ncclCommInitRank`, `InitAll`, `InitRankConfig` and `InitRankScalable`. Those of
/// `Split` and `Shrink` give the size of the parent, and not of the new communicator.
const WITH_OWN_SIZE: [u64; 4] = [0, 1, 11, 12];

/// NVTX's `NVTX_PAYLOAD_ENTRY_TYPE_` values.
pub(super) const INT: u64 = 5;
pub(super) const UINT64: u64 = 18;
pub(super) const SIZE: u64 = 22;

/// A layout is the offsets of these fields, each plus one, or 0 for a field that it lacks.
const COMMUNICATOR: usize = 0;
const BYTES: usize = 1;
const PEER: usize = 2;
const RANKS: usize = 3;

pub struct Payload<'a> {
    pub schema: u64,
    pub bytes: &'a [u8],
}

pub struct SchemaEntry<'a> {
    pub name: Cow<'a, [u8]>,
    pub flags: u64,
    pub kind: u64,
    pub offset: u64,
}

/// What a payload says of its call.
#[derive(Default)]
pub struct Arguments {
    /// The communicator's hash. NCCL gives 0 for one that is still being made.
    pub communicator: Option<u64>,
    pub bytes: Option<u64>,
    pub peer: Option<u32>,
    /// How many ranks the communicator has.
    pub size: Option<u32>,
    /// Where the payload is, which is in the stack frame of NCCL's function.
    pub address: u64,
}

/// The layouts of one copy of NCCL, by schema. Release 2.30 has 24.
pub struct Schemas([AtomicU32; 64]);

impl Default for Schemas {
    fn default() -> Self {
        Self([const { AtomicU32::new(0) }; _])
    }
}

impl Schemas {
    fn layout(&self, id: u64) -> Option<&AtomicU32> {
        self.0.get(id.checked_sub(FIRST_ID)? as usize)
    }

    pub fn define<'a>(&self, id: u64, entries: impl Iterator<Item = SchemaEntry<'a>>) {
        let Some(layout) = self.layout(id) else {
            return;
        };
        let has_own_size = WITH_OWN_SIZE.contains(&(id - FIRST_ID));
        let mut offsets = [0; 4];
        for (index, entry) in entries.enumerate() {
            let field = match (&*entry.name, entry.kind) {
                (b"NCCL communicator ID", UINT64) => COMMUNICATOR,
                (b"Message size [bytes]" | b"Bytes", SIZE) => BYTES,
                (b"Peer rank", INT) => PEER,
                (b"No. of ranks" | b"No. of devices", INT) if has_own_size => RANKS,
                _ => continue,
            };
            // Flags make a pointer or an array of it, and a later offset of 0 is left to the tool.
            if entry.flags == 0 && (index == 0 || entry.offset != 0) {
                offsets[field] = u8::try_from(entry.offset.saturating_add(1)).unwrap_or(0);
            }
        }
        layout.store(u32::from_ne_bytes(offsets), Relaxed);
    }

    #[inline]
    pub fn read(&self, payload: Option<Payload>) -> Arguments {
        let Some(Payload { schema, bytes }) = payload else {
            return Arguments::default();
        };
        let layout = self.layout(schema).map_or(0, |layout| layout.load(Relaxed));
        let from = |field: usize| bytes.get(layout.to_ne_bytes()[field].checked_sub(1)?.into()..);
        let word = |field| Some(u64::from_ne_bytes(*from(field)?.first_chunk()?));
        let int = |field| u32::try_from(i32::from_ne_bytes(*from(field)?.first_chunk()?)).ok();
        Arguments {
            communicator: word(COMMUNICATOR).filter(|&hash| hash != 0),
            bytes: word(BYTES),
            peer: int(PEER),
            size: int(RANKS),
            address: bytes.as_ptr().addr() as u64,
        }
    }
}
