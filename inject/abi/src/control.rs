//! The messages of the control socket, a `SOCK_SEQPACKET`. Each is two little-endian words.

pub const VERSION: u32 = 3;
pub const MESSAGE_BYTES: usize = 8;

/// The abstract name on which a process listens, within its network namespace. Containers may
/// share that namespace and have equal process ids, so the PID namespace's inode is part of it.
pub fn socket_name(pid_namespace: u64, pid: u32) -> String {
    format!("profd-inject/{pid_namespace}/{pid}")
}

/// The kinds of event that may be a session's step marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Markers {
    /// The opening of NVTX ranges, which takes no CUPTI.
    pub ranges: bool,
    pub kernels: bool,
    pub graphs: bool,
    /// `cudaProfilerStart` and `cudaProfilerStop`.
    pub profiler: bool,
}

impl Markers {
    pub fn need_cupti(self) -> bool {
        self.kernels || self.graphs || self.profiler
    }

    pub fn any(self) -> bool {
        self.ranges || self.need_cupti()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Trace into the ring whose descriptor comes with this message.
    Start,
    /// Stop tracing, if this engine was. Answered by [`Reply::Stopped`] if it was.
    Stop,
    /// Collect finished records now, and not at the next tick.
    Flush,
    /// Collect all records, at the price of the times of work that is still running.
    ForceFlush,
    /// Whether this and later windows also record allocations.
    Allocations(bool),
    /// Report these markers, and no others. The first such command brings their ring.
    Watch(Markers),
    /// Answered by [`Reply::Released`] once the library has finished releasing CUPTI.
    Release,
    /// Lets a `cudaProfilerStart` return, as all that is to record its range has been started.
    Proceed,
}

impl Command {
    pub fn encode(self) -> [u8; MESSAGE_BYTES] {
        let (verb, flags) = match self {
            Self::Start => (1, 0),
            Self::Stop => (2, 0),
            Self::Flush => (3, 0),
            Self::ForceFlush => (4, 0),
            Self::Allocations(on) => (5, on.into()),
            Self::Watch(markers) => (
                6,
                u32::from(markers.ranges)
                    | u32::from(markers.kernels) << 8
                    | u32::from(markers.graphs) << 16
                    | u32::from(markers.profiler) << 17,
            ),
            Self::Release => (7, 0),
            Self::Proceed => (8, 0),
        };
        join(verb | flags << 8, VERSION)
    }

    pub fn decode(message: &[u8]) -> Option<Self> {
        let (word, VERSION) = split(message)? else {
            return None;
        };
        let flag = |bit: u32| word >> 8 >> bit & 1 != 0;
        Some(match word as u8 {
            1 => Self::Start,
            2 => Self::Stop,
            3 => Self::Flush,
            4 => Self::ForceFlush,
            5 => Self::Allocations(flag(0)),
            6 => Self::Watch(Markers {
                ranges: flag(0),
                kernels: flag(8),
                graphs: flag(16),
                profiler: flag(17),
            }),
            7 => Self::Release,
            8 => Self::Proceed,
            _ => return None,
        })
    }
}

/// What a reply is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Tracing,
    Markers,
}

/// All but `Released` mean that the library is not doing what was asked, and say why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// As asked, or because the process is exiting. The ring is complete.
    Stopped,
    /// The command was not understood. The library hangs up.
    Incompatible {
        version: u32,
    },
    /// The engine is neither root nor the process's user. The library hangs up.
    Denied,
    OtherEngine,
    OtherProfiler,
    /// The job has started a profiler of its own, which now has CUPTI. The ring is complete.
    GaveWay,
    NoCupti,
    /// A libcupti is there, but lacks a function that every supported version has.
    UnusableCupti,
    CuptiFailed {
        result: u32,
    },
    /// CUPTI has met a fatal error, and has finalized itself.
    CuptiQuit {
        result: u32,
    },
    /// This release of CUPTI is known to harm jobs.
    HarmfulCupti {
        version: u32,
    },
    RingFailed {
        errno: u32,
    },
    /// The library panicked, and hangs up for good.
    Panicked,
    Released {
        /// CUPTI could have been finalized, but no CUDA call gave the chance.
        is_still_attached: bool,
    },
}

impl Reply {
    pub fn encode(self, topic: Topic) -> [u8; MESSAGE_BYTES] {
        let join = |kind: u32, detail| join(kind | (topic as u32) << 16, detail);
        match self {
            Self::Stopped => join(1, 0),
            Self::Incompatible { version } => join(2, version),
            Self::Denied => join(3, 0),
            Self::OtherEngine => join(4, 0),
            Self::OtherProfiler => join(5, 0),
            Self::NoCupti => join(6, 0),
            Self::UnusableCupti => join(7, 0),
            Self::CuptiFailed { result } => join(8, result),
            Self::RingFailed { errno } => join(9, errno),
            Self::Panicked => join(10, 0),
            Self::Released { is_still_attached } => join(11, is_still_attached.into()),
            Self::GaveWay => join(12, 0),
            Self::CuptiQuit { result } => join(13, result),
            Self::HarmfulCupti { version } => join(14, version),
        }
    }

    pub fn decode(message: &[u8]) -> Option<(Self, Topic)> {
        let (word, detail) = split(message)?;
        let topic = *[Topic::Tracing, Topic::Markers].get(word as usize >> 16)?;
        let reply = match (word as u16, detail) {
            (1, 0) => Self::Stopped,
            (2, version) => Self::Incompatible { version },
            (3, 0) => Self::Denied,
            (4, 0) => Self::OtherEngine,
            (5, 0) => Self::OtherProfiler,
            (6, 0) => Self::NoCupti,
            (7, 0) => Self::UnusableCupti,
            (8, result) => Self::CuptiFailed { result },
            (9, errno) => Self::RingFailed { errno },
            (10, 0) => Self::Panicked,
            (11, flag) => Self::Released {
                is_still_attached: flag != 0,
            },
            (12, 0) => Self::GaveWay,
            (13, result) => Self::CuptiQuit { result },
            (14, version) => Self::HarmfulCupti { version },
            _ => return None,
        };
        Some((reply, topic))
    }
}

fn join(kind: u32, detail: u32) -> [u8; MESSAGE_BYTES] {
    (u64::from(kind) | u64::from(detail) << 32).to_le_bytes()
}

fn split(message: &[u8]) -> Option<(u32, u32)> {
    let word = u64::from_le_bytes(message.try_into().ok()?);
    Some((word as u32, (word >> 32) as u32))
}
