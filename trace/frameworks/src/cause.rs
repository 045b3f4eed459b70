//! The things that a thread can be doing, and what to try when one of them costs too much.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Cause {
    Python,
    Native,
    Operator,
    SmallOperators,
    SmallKernels,
    Sync,
    PageableCopy,
    CudaCall,
    Queued,
    StreamWait,
    GraphGap,
    LaunchQueue,
    LazyLoading,
    Jit,
    Loader,
    Evaluation,
    Communication,
    Gc,
    Checkpoint,
    Compile,
    Import,
    Logging,
    AnomalyDetection,
    FileIo,
    Sleep,
    Lock,
    Queue,
    Pipe,
    ChildProcess,
    Gil,
    ThreadPool,
    BusyWait,
    NoWork,
    Await,
    Blocked,
    CpuWait,
    Throttled,
    GpuThrottled,
    #[default]
    Unknown,
}

pub struct Wording {
    /// In JSON and CSV.
    pub name: &'static str,
    /// Follows a thread or a line: "train (train.py:3) sleeps".
    pub verb: &'static str,
    pub advice: &'static str,
}

impl Cause {
    #[rustfmt::skip]
    pub fn wording(self) -> Wording {
        let (name, verb, advice) = match self {
            Self::Python => ("python", "runs Python code",
                "replace the loop with whole-array operations, cache its result, or do it less often"),
            Self::Native => ("native", "runs native code",
                "call it less often or on less data, cache its result, or move it off this thread"),
            Self::Operator => ("operator", "computes on the CPU",
                "check the operator's sizes, types and layout, and whether each step needs it"),
            Self::SmallOperators => ("small_operators", "runs many tiny tensor operations",
                "work on whole tensors, not on single elements, or call .tolist() once before the loop"),
            Self::SmallKernels => ("small_kernels", "launches kernels too small to fill the GPU",
                "use larger batches, fused or foreach operators, torch.compile or CUDA graphs"),
            Self::Sync => ("sync", "synchronises with the GPU",
                "keep values on the GPU, and call .item(), .cpu() or synchronize() only every few steps"),
            Self::PageableCopy => ("pageable_copy", "copies from pageable memory",
                "use pinned memory (pin_memory=True) with non_blocking=True, or keep the data on the GPU"),
            Self::CudaCall => ("cuda_call", "is inside a slow CUDA call",
                "reuse memory and streams, avoid empty_cache(), and warm up before recording"),
            Self::Queued => ("queued", "has launched work that waits for something outside the recording",
                "look in nvidia-smi for another process on this GPU; if there is none, kernels are missing, so record again"),
            Self::StreamWait => ("stream_wait", "has launched work that waits for an event of another stream",
                "shorten that stream's work, start it sooner, or wait for it only where its result is needed"),
            Self::GraphGap => ("graph_gap", "has launched a CUDA graph that shows no work",
                "record without CUDA graphs, or with a newer CUPTI, to see their kernels"),
            Self::LaunchQueue => ("launch_queue", "waits for room in the GPU's queue of launches",
                "launch fewer kernels, by fusing them or with CUDA graphs, or launch from a thread for each GPU"),
            Self::LazyLoading => ("lazy_loading", "waits for CUDA to load a kernel on its first use",
                "warm up with each shape before the steps that matter, or set CUDA_MODULE_LOADING=EAGER"),
            Self::Jit => ("jit", "waits for the driver to compile PTX",
                "use a build for this GPU's architecture (TORCH_CUDA_ARCH_LIST), or keep CUDA_CACHE_PATH between runs"),
            Self::Loader => ("loader", "loads data",
                "make that code faster or do its work ahead of time, or raise num_workers if CPUs are free"),
            Self::Evaluation => ("evaluation", "evaluates the model",
                "evaluate less often or on less data, with larger batches, or in a job of its own"),
            Self::Communication => ("communication", "communicates with other ranks",
                "overlap it with compute, send less or less often (no_sync, bf16), and check the network"),
            Self::Gc => ("gc", "collects garbage",
                "call gc.freeze() after set-up, keep fewer Python objects, or collect less often"),
            Self::Checkpoint => ("checkpoint", "saves a checkpoint",
                "save less often, or copy the state and write it in the background"),
            Self::Compile => ("compile", "recompiles",
                "keep shapes and constants fixed, or mark them dynamic; TORCH_LOGS=recompiles says why"),
            Self::Import => ("import", "imports modules",
                "import once, before the loop"),
            Self::Logging => ("logging", "logs or prints",
                "log every few steps, and log numbers, not whole tensors"),
            Self::AnomalyDetection => ("anomaly_detection", "records stacks for autograd's anomaly detection",
                "turn torch.autograd.set_detect_anomaly off"),
            Self::FileIo => ("file_io", "reads or writes files",
                "keep the data in memory, use fewer and larger accesses, or do it in the background"),
            Self::Sleep => ("sleep", "sleeps",
                "remove the sleep, or wait for the event itself in place of polling"),
            Self::Lock => ("lock", "waits for a lock or another thread",
                "do the slow work outside the lock, or do not wait for it in each step"),
            Self::Queue => ("queue", "waits on a queue",
                "make the other end faster, or run more of it in parallel"),
            Self::Pipe => ("pipe", "waits on a pipe or socket",
                "make the other end faster, batch the requests, or ask ahead of time"),
            Self::ChildProcess => ("child_process", "starts or waits for a child process",
                "start it once and keep it, or do not wait for it in each step"),
            Self::Gil => ("gil", "waits for the GIL",
                "move the other thread's Python work to a process, or make it shorter"),
            Self::ThreadPool => ("thread_pool", "waits or spins in a thread pool",
                "use fewer threads (OMP_NUM_THREADS, torch.set_num_threads), or OMP_WAIT_POLICY=PASSIVE"),
            Self::BusyWait => ("busy_wait", "spins while it waits",
                "make the producer faster; to free this CPU, block on a pipe, an event or a condition in place of polling"),
            Self::NoWork => ("no_work", "has no work",
                "send it work while it is recorded"),
            Self::Await => ("await", "awaits",
                "make what it awaits faster, start that sooner, or await several things together with asyncio.gather"),
            Self::Blocked => ("blocked", "is blocked",
                "see its kernel stack in `profctl export --format folded --metric wall`"),
            Self::CpuWait => ("cpu_wait", "waits for a CPU",
                "use fewer threads (OMP_NUM_THREADS, torch.set_num_threads) or workers, or more CPUs"),
            Self::Throttled => ("throttled", "is throttled by its cgroup's CPU quota",
                "raise the CPU limit (cpu.max, the pod's limits.cpu), or use no more threads than it allows"),
            Self::GpuThrottled => ("gpu_throttled", "runs on a GPU whose clock is held down",
                "have the machine's cooling and power checked; nvidia-smi -q -d PERFORMANCE shows the GPU's reasons"),
            Self::Unknown => ("unknown", "runs code that was not sampled",
                "record for longer, with CPU samples"),
        };
        Wording { name, verb, advice }
    }

    /// Work that every job does, as opposed to a stall or a chore.
    pub fn is_plain_work(self) -> bool {
        matches!(
            self,
            Self::Python | Self::Native | Self::Operator | Self::SmallOperators | Self::Unknown
        )
    }

    /// Housekeeping, which keeps its name whatever it calls.
    pub fn is_chore(self) -> bool {
        matches!(
            self,
            Self::Gc
                | Self::Checkpoint
                | Self::Compile
                | Self::Import
                | Self::Logging
                | Self::AnomalyDetection
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Phase {
    Data,
    Forward,
    Backward,
    Optimizer,
    Communication,
    Evaluation,
    #[default]
    Other,
}

impl Phase {
    pub const ALL: [(Self, &'static str); 7] = [
        (Self::Data, "data loading"),
        (Self::Forward, "forward"),
        (Self::Backward, "backward"),
        (Self::Optimizer, "optimizer"),
        (Self::Communication, "communication"),
        (Self::Evaluation, "evaluation"),
        (Self::Other, "other"),
    ];
}
