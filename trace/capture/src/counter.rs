//! The counters of a recording: what was lost, and what is less exact than it should be.
//!
//! A capture holds each under its name. The names are kept for good.

use std::collections::BTreeMap;

use crate::proto;

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident = $name:literal $(losing $lost:literal)?,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Counter {
            $($(#[$doc])* $variant,)+
        }

        impl Counter {
            /// Its name in a capture and in the `quality` view.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            /// None for a counter that only a newer profd knows.
            pub fn named(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)+ _ => None }
            }

            /// The kind of record whose losses it counts, if it does.
            pub fn lost_kind(self) -> Option<&'static str> {
                match self { $($(Self::$variant => Some($lost),)?)+ _ => None }
            }
        }
    };
}

counters! {
    SamplesLost = "samples_lost" losing "samples",
    WaitsLost = "waits_lost" losing "waits",
    ContextSwitchesLost = "context_switches_lost" losing "context_switches",
    MarkersOrForksLost = "markers_or_forks_lost" losing "markers_or_forks",
    RangesLost = "ranges_lost" losing "ranges",
    CallsLost = "calls_lost" losing "calls",
    RequestsLost = "requests_lost" losing "requests",
    AllocationsLost = "allocations_lost" losing "allocations",
    CounterReadingsLost = "counter_readings_lost" losing "counter_readings",
    GpuRecordsLost = "gpu_records_lost" losing "gpu_records",
    GpuNamesLost = "gpu_names_lost" losing "gpu_names",
    GpuMarkersLost = "gpu_markers_lost" losing "gpu_markers",
    /// The part of `SamplesLost` that the client was too slow for.
    SamplesLostToBacklog = "samples_lost_to_backlog",
    /// The part of `SamplesLost` that found the kernel's ring full.
    SamplesLostToFullRing = "samples_lost_to_full_ring",
    SamplesThinned = "samples_thinned",
    SamplesInProbeHolds = "samples_in_probe_holds",
    WaitsStackEstimated = "waits_stack_estimated",
    WaitsWithoutEnd = "waits_without_end",
    StacksTruncatedGreenletSwitch = "stacks_truncated_greenlet_switch",
    StacksTruncatedPythonChain = "stacks_truncated_python_chain",
    StacksTruncatedStackNotCopied = "stacks_truncated_stack_not_copied",
    StacksTruncatedNoCallerFound = "stacks_truncated_no_caller_found",
    StacksTruncatedTooDeep = "stacks_truncated_too_deep",
    StacksTruncatedFileUnreadable = "stacks_truncated_file_unreadable",
    CallsUnreturned = "calls_unreturned",
    CallsUntimed = "calls_untimed",
    RequestEndsSampled = "request_ends_sampled",
    BatchesUnreadable = "batches_unreadable",
    ShapesUnreadable = "shapes_unreadable",
    ProbesPlacedLate = "probes_placed_late",
    JobHeldNs = "job_held_ns",
    GpuRecordsSkewed = "gpu_records_skewed",
    GpuRecordsLate = "gpu_records_late",
    GpuRecordsUnordered = "gpu_records_unordered",
    GpuRecordsUntimed = "gpu_records_untimed",
    GpuRecordsMistimed = "gpu_records_mistimed",
    GpuRecordsBeforeTracing = "gpu_records_before_tracing",
    GpuRecordsWithoutStack = "gpu_records_without_stack",
    GpuLaunchesWithoutRecord = "gpu_launches_without_record",
    GpuGraphsUnconfirmed = "gpu_graphs_unconfirmed",
    GpuCollectivesUnsized = "gpu_collectives_unsized",
    GpuStacksTruncated = "gpu_stacks_truncated",
    /// Only a reader adds to this one.
    ChunksDamaged = "chunks_damaged",
}

impl Counter {
    /// The record that adds `increase` to it.
    pub fn record(self, increase: u64) -> proto::record::Kind {
        let name = self.name().into();
        proto::record::Kind::Counter(proto::Counter { name, increase })
    }

    /// Whether it counts lost records, or a part of them.
    pub fn is_about_loss(self) -> bool {
        self.lost_kind().is_some()
            || matches!(
                self,
                Self::SamplesLostToBacklog | Self::SamplesLostToFullRing
            )
    }
}

/// The sums of counter records. Those of a newer profd are kept under their names.
#[derive(Clone, Debug, Default)]
pub struct CounterTotals(BTreeMap<String, u64>);

impl CounterTotals {
    pub fn add(&mut self, name: &str, increase: u64) {
        let total = self.0.entry(name.into()).or_default();
        *total = total.saturating_add(increase);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0.get(counter.name()).copied().unwrap_or(0)
    }

    /// All totals, in order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &total)| (&**name, total))
    }

    /// Each kind of record of which some were lost, and how many.
    pub fn losses(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let counted = self.iter().filter(|&(_, total)| total > 0);
        counted.filter_map(|(name, total)| Some((Counter::named(name)?.lost_kind()?, total)))
    }
}
