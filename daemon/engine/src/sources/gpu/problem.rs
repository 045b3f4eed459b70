//! What the user is told when GPU tracing fails or falls short.

use std::io;

use profd_inject_abi::{
    CUPTI_VARIABLE, GRAPH_STACKS_VARIABLE, KEEP_CUPTI_VARIABLE, Reply, TRUST_CUPTI_VARIABLE,
    VERSION,
};

use super::LinkEvent;

const GAVE_WAY: &str = "gpu_gave_way";
const CUPTI_QUIT: &str = "gpu_cupti_quit";

impl LinkEvent {
    /// Whether tracing, or the markers that need CUPTI, have stopped in the middle of a recording.
    pub fn is_loss_of_cupti(&self) -> bool {
        matches!(
            self,
            Self::Problem {
                kind: GAVE_WAY | CUPTI_QUIT,
                ..
            }
        )
    }
}

#[derive(Debug)]
pub(super) enum Problem {
    Unreachable(io::Error),
    /// Another process holds the name on which the library should listen.
    Impostor,
    Refused(Reply),
    Corrupt,
    Unsettled {
        waited_seconds: u64,
    },
    GraphUnconfirmed,
    /// The job has closed the library's socket.
    Interrupted,
    /// `NVTX_INJECTION64_PATH` names this other library.
    NvtxElsewhere(String),
    SlowdownMayRemain,
    NotFinalized,
    /// CUPTI refused this `CUpti_ActivityKind`.
    Unavailable {
        kind: u32,
        result: u32,
    },
    Attached,
    NotAttached(String),
}

impl Problem {
    pub fn event(&self, pid: u32) -> LinkEvent {
        let (kind, text) = self.describe();
        LinkEvent::Problem {
            kind,
            text: format!("process {pid}: {text}"),
        }
    }

    fn describe(&self) -> (&'static str, String) {
        let missing =
            |kind, cause: &str| (kind, format!("GPU work is not recorded, because {cause}"));
        match self {
            Self::Unreachable(error) => missing(
                "gpu_unreachable",
                &format!("its injection library cannot be reached ({error}); a process of another user or in a container takes root to record"),
            ),
            Self::Impostor => missing(
                "gpu_unreachable",
                "another process listens on the socket of its injection library; `ss -xlp | grep profd-inject` shows which",
            ),
            Self::Corrupt | Self::Refused(Reply::Stopped | Reply::Released { .. }) => (
                "gpu_corrupt",
                "GPU recording ended early, because the process sent data that makes no sense; it may be overwriting memory that is not its own".into(),
            ),
            Self::Unsettled { waited_seconds } => (
                "gpu_unsettled",
                format!("some GPU work or CUDA call had not finished after {waited_seconds} s, and may be missing; check whether the job is hung or stopped"),
            ),
            Self::GraphUnconfirmed => (
                "gpu_graph_unconfirmed",
                "nothing showed that a CUDA graph had ended, so its last nodes may be missing; record until the job synchronises with it, or launches more on its stream".into(),
            ),
            Self::Interrupted => (
                "gpu_interrupted",
                "it closed the socket of its injection library, so GPU work and markers are missing until the library listens again, usually within a second; have the job close only descriptors of its own".into(),
            ),
            Self::NvtxElsewhere(library) => (
                "gpu_nvtx_elsewhere",
                format!("NVTX ranges are not recorded and mark no steps, because its NVTX_INJECTION64_PATH sends them to {library:?}; start the job with that unset, by `profctl run` or after `eval \"$(profctl env)\"`"),
            ),
            Self::SlowdownMayRemain => (
                "gpu_slowdown_may_remain",
                format!("CUPTI is not detached, as it is older than 12.6 or the job has {KEEP_CUPTI_VARIABLE} or {GRAPH_STACKS_VARIABLE} set, so launches may stay slower after the recording, until the job restarts"),
            ),
            Self::NotFinalized => (
                "gpu_slowdown_may_remain",
                "CUPTI could not be detached, as some thread of the job stayed inside a long CUDA call or the capture of a graph, or as no work ran, which a capture that began earlier would explain; launches may stay slower until a later recording of the working job ends, or the job restarts".into(),
            ),
            Self::Unavailable { kind, result } => {
                // By `CUpti_ActivityKind`.
                let what = match kind {
                    17 => "waits for a full launch queue and for lazy loading",
                    38 => "synchronisations",
                    52 => "waits for the driver's compiler",
                    _ => "allocations",
                };
                ("gpu_detail_missing", format!("{what} are not recorded, because CUPTI gave error {result}; check that libcupti suits the driver"))
            }
            Self::Attached => (
                "gpu_attached",
                "the injection library was loaded into it; NVTX ranges are missing from modules that had already used NVTX, which `profctl run` or `profctl env` avoids".into(),
            ),
            Self::NotAttached(why) => missing(
                "gpu_attach_failed",
                &format!("the injection library could not be loaded into it: {why}; start the job with `profctl run`, or after `eval \"$(profctl env)\"`"),
            ),
            Self::Refused(Reply::Incompatible { version }) => missing(
                "gpu_library_mismatch",
                &format!("its injection library speaks protocol {version} and this profd speaks {VERSION}; restart the job with this version's `profctl env`"),
            ),
            Self::Refused(Reply::Denied) => missing(
                "gpu_denied",
                "its injection library obeys only root and the job's own user; record as one of them",
            ),
            Self::Refused(Reply::OtherEngine) => missing(
                "gpu_other_engine",
                "another profd is tracing it; wait for that recording to end, or make both through one daemon",
            ),
            Self::Refused(Reply::OtherProfiler) => missing(
                "gpu_other_profiler",
                "another profiler (torch.profiler, Nsight, cuda-gdb) holds CUPTI; run the job without it, or with TEARDOWN_CUPTI=1 so that torch.profiler lets go when it is done",
            ),
            Self::Refused(Reply::GaveWay) => (
                GAVE_WAY,
                "it started a profiler of its own, such as torch.profiler, and profd left CUPTI to that; GPU work from then on is not recorded, so record before that profiler starts, or run the job without it".into(),
            ),
            Self::Refused(Reply::CuptiQuit { result }) => (
                CUPTI_QUIT,
                format!("CUPTI shut itself down with error {result}, which cupti_result.h explains, so GPU work from then on is not recorded; check that the GPU has memory to spare and that libcupti suits the driver, and record again"),
            ),
            Self::Refused(Reply::HarmfulCupti { version }) => missing(
                "gpu_cupti_harmful",
                &format!("its CUPTI (API version {version}, of CUDA 13.0 before Update 1) can crash or deadlock a job that is traced; run `pip install 'nvidia-cuda-cupti~=13.0.85'`, or start the job with {TRUST_CUPTI_VARIABLE}=1 to take the risk"),
            ),
            Self::Refused(Reply::NoCupti) => missing(
                "gpu_no_cupti",
                &format!("it has no libcupti and none could be loaded; start the job with {CUPTI_VARIABLE} set to the path of one, or with its directory in LD_LIBRARY_PATH"),
            ),
            Self::Refused(Reply::UnusableCupti) => missing(
                "gpu_no_cupti",
                "its libcupti lacks functions that tracing needs; use CUDA 11.8 or later",
            ),
            Self::Refused(Reply::CuptiFailed { result }) => {
                let advice = match result {
                    15 => "which usually means that the driver is older than this libcupti; update the driver",
                    35 => "a lack of privilege; allow profiling in the driver's settings",
                    _ => "which cupti_result.h explains; check that libcupti suits the driver",
                };
                missing("gpu_cupti_failed", &format!("CUPTI gave error {result}, {advice}"))
            }
            Self::Refused(Reply::RingFailed { errno }) => missing(
                "gpu_no_memory",
                &format!("the memory for its records cannot be shared ({}); check the limits on memory and open files", io::Error::from_raw_os_error(*errno as i32)),
            ),
            Self::Refused(Reply::Panicked) => missing(
                "gpu_library_failed",
                "its injection library met an internal error and turned itself off; please report this",
            ),
        }
    }
}
