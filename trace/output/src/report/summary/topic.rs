//! The parts of the summary, in the order in which a screen shows them.

macro_rules! topics {
    ($($topic:ident = $kind:literal, $label:literal, $drop_order:literal;)+) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Topic { $($topic,)+ }

        impl Topic {
            /// Its name in JSON and CSV. Findings and notes have their own.
            pub fn kind(self) -> &'static str {
                match self { $(Self::$topic => $kind,)+ }
            }

            pub fn label(self) -> &'static str {
                match self { $(Self::$topic => $label,)+ }
            }

            /// Where a screen is too small, the highest is dropped first. 0 is never dropped.
            pub fn drop_order(self) -> u8 {
                match self { $(Self::$topic => $drop_order,)+ }
            }
        }
    };
}

topics! {
    Target = "target", "Target", 0;
    Marker = "marker", "Marker", 0;
    Steps = "steps", "Steps", 0;
    StepTimes = "step_times", "  each", 3;
    StartUp = "start_up", "", 0;
    Anatomy = "anatomy", "Time goes to", 0;
    StepLabel = "step_label", "  in other", 0;
    StepLine = "step_line", "  by line", 1;
    Evaluation = "evaluation", "Evaluation", 0;
    Recomputation = "recomputation", "Recomputation", 0;
    GpuAnatomy = "gpu_anatomy", "On the GPU", 0;
    KernelKind = "kernel_kind", "Kernel time", 1;
    FusableKernels = "fusable_kernels", "", 2;
    GraphGap = "graph_gap", "Not recorded", 0;
    GpuWait = "gpu_wait", "Loop waits", 1;
    NothingRecorded = "nothing_recorded", "Nothing recorded", 0;
    TooLittleEvidence = "too_little_evidence", "Caution", 0;
    Finding = "", "", 0;
    Concurrent = "concurrent", "Meanwhile", 0;
    NoFindings = "no_findings", "Findings", 0;
    BusyMachine = "busy_machine", "Busy machine", 0;
    Cpu = "cpu", "CPU (sampled)", 6;
    UserLine = "user_line", "  your lines", 7;
    UserFunction = "user_function", "  your functions", 11;
    NativeFunction = "native_function", "  native code", 8;
    UserWait = "user_wait", "Waiting at", 10;
    GpuBusy = "gpu_busy", "GPU busy", 2;
    GpuKernels = "gpu_kernels", "GPU kernels", 4;
    Kernel = "kernel", "  longest", 5;
    GpuCopies = "gpu_copies", "GPU copies", 9;
    Stacks = "stacks", "Stacks", 12;
    Lost = "lost", "Lost", 0;
    End = "end", "End", 0;
    Note = "", "Note", 0;
}
