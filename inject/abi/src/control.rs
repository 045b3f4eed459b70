//! The messages of the control socket, a `SOCK_SEQPACKET`. Each is two little-endian words.

pub const VERSION: u32 = 1;
pub const MESSAGE_BYTES: usize = 8;

/// The abstract name on which a process listens, within its network namespace. Containers may
/// share that namespace and have equal process ids, so the PID namespace's inode is part of it.
pub fn socket_name(pid_namespace: u64, pid: u32) -> String {
    format!("profd-inject/{pid_namespace}/{pid}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Trace into the ring whose descriptor comes with this message.
    Start = 1,
    /// Stop tracing, if this engine was. Answered by [`Reply::Stopped`] if it was.
    Stop = 2,
    /// Collect finished records now, and not at the next tick.
    Flush = 3,
    /// Collect all records, at the price of the times of work that is still running.
    ForceFlush = 4,
}

impl Command {
    pub fn encode(self) -> [u8; MESSAGE_BYTES] {
        join(self as u32, VERSION)
    }

    pub fn decode(message: &[u8]) -> Option<Self> {
        let (verb, VERSION) = split(message)? else {
            return None;
        };
        [Self::Start, Self::Stop, Self::Flush, Self::ForceFlush]
            .into_iter()
            .find(|&command| command as u32 == verb)
    }
}

/// Every reply means that the library is not tracing for this engine, and says why.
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
    NoCupti,
    /// A libcupti is there, but lacks a function that every supported version has.
    UnusableCupti,
    CuptiFailed {
        result: u32,
    },
    RingFailed {
        errno: u32,
    },
    /// The library panicked, and hangs up for good.
    Panicked,
}

impl Reply {
    pub fn encode(self) -> [u8; MESSAGE_BYTES] {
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
        }
    }

    pub fn decode(message: &[u8]) -> Option<Self> {
        Some(match split(message)? {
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
            _ => return None,
        })
    }
}

fn join(kind: u32, detail: u32) -> [u8; MESSAGE_BYTES] {
    (u64::from(kind) | u64::from(detail) << 32).to_le_bytes()
}

fn split(message: &[u8]) -> Option<(u32, u32)> {
    let word = u64::from_le_bytes(message.try_into().ok()?);
    Some((word as u32, (word >> 32) as u32))
}
