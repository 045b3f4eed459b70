//! The analyses, one in each file.

use crate::findings::Analysis;

/// Declares the modules and lists their analyses, so that none can be compiled and yet be left out.
macro_rules! register {
    ($($visibility:vis mod $name:ident: $analysis:ident;)*) => {
        $($visibility mod $name;)*

        pub(crate) const ANALYSES: &[&dyn Analysis] = &[$(&$name::$analysis),*];
    };
}

// In the order in which they run. `IdleGpu` and `OddSteps` look at what those before them found.
register! {
    mod backward: SlowBackward;
    mod hot_code: HotCode;
    mod waits: Waits;
    mod event_loop: BlockedEventLoop;
    mod busy_wait: BusyWaits;
    mod slow_requests: SlowRequests;
    mod long_prefill: LongPrefills;
    mod evaluation: Evaluation;
    mod oversubscription: Oversubscription;
    mod gpu_throttling: GpuThrottling;
    mod idle: IdleGpu;
    mod odd_step: OddSteps;
    pub mod ranks: Ranks;
    pub(crate) mod communication: Communication;
}
