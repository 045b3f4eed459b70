//! The items that give the CPU and GPU totals, and how far they can be trusted.

use profd_analysis::summary::Summary;
use profd_analysis::totals::gpu_time::Totals;
use profd_analysis::totals::quality::Quality;
use profd_analysis::totals::timings::Timings;
use profd_analysis::totals::user_lines::Key;
use profd_analysis::units;
use profd_capture::model::FrameKind;
use profd_frameworks::KernelKind;

use super::item::Item;
use super::topic::Topic;

const TOP: usize = 3;
/// The share of kernel time from which kernels that only move memory are worth a sentence.
const FUSABLE: f64 = 0.4;

/// The largest parts of some whole.
struct Ranking {
    topic: Topic,
    whole: &'static str,
    whole_ns: u64,
    is_sampled: bool,
}

impl Ranking {
    fn top<'a>(self, longest_first: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<Item> {
        let entries = longest_first.into_iter().filter(|&(_, ns)| ns > 0);
        entries
            .take(TOP)
            .map(|(name, ns)| self.item(name, ns))
            .collect()
    }

    fn item(&self, name: &str, ns: u64) -> Item {
        let (time, share) = (units::duration(ns), units::percent(ns, self.whole_ns));
        let text = format!("{name}: {time}, {share} of {}", self.whole);
        Item {
            share: Some(ns as f64 / self.whole_ns.max(1) as f64),
            ..Item::new(self.topic, text)
                .timed(ns, self.is_sampled)
                .named(name)
        }
    }
}

fn gpu_busy(time: Totals, lacks_work: bool) -> Option<Item> {
    let text = format!(
        "{} of the {} from its first operation to its last: {} busy, {} computing{}",
        units::duration(time.busy_ns),
        units::duration(time.span_ns),
        units::percent(time.busy_ns, time.span_ns),
        units::percent(time.compute_ns, time.span_ns),
        if lacks_work {
            ", without what is not recorded"
        } else {
            ""
        },
    );
    (time.span_ns > 0).then(|| Item::new(Topic::GpuBusy, text).measured(time.busy_ns))
}

fn fusable(kinds: &[(KernelKind, u64)], whole_ns: u64) -> Option<Item> {
    use KernelKind::{Copy, Elementwise, Layout, Reduction};
    let moving = kinds
        .iter()
        .filter(|(kind, _)| matches!(kind, Elementwise | Reduction | Layout | Copy));
    let ns = moving.fold(0, |sum: u64, &(_, ns)| sum.saturating_add(ns));
    let share = ns as f64 / whole_ns.max(1) as f64;
    let text = format!(
        "{} of it is element-wise work, reductions and copies, which mostly move memory. Fusing them, \
         as torch.compile does, moves less.",
        units::whole_percent(share, 1.0)
    );
    (share >= FUSABLE).then(|| Item {
        share: Some(share),
        ..Item::new(Topic::FusableKernels, text).measured(ns)
    })
}

fn labelled(timings: &Timings<Key>) -> impl Iterator<Item = (&str, u64)> {
    let timings = timings.longest_first().into_iter();
    timings.map(|((label, _), timing)| (&**label, timing.total_ns.0))
}

pub fn cpu(summary: &Summary<'_>) -> Vec<Item> {
    let cpu_ns = summary.functions.all_ns();
    let text = match summary.quality.samples {
        0 if summary.selection.captures().all(|one| one.is_imported) => {
            "A PyTorch trace has no samples.".to_owned()
        }
        0 => "No samples were kept.".to_owned(),
        count => {
            let (time, samples) = (units::duration(cpu_ns), units::counted(count, "sample"));
            format!("about {time} over all threads, estimated from {samples}")
        }
    };
    let of_cpu = |topic| Ranking {
        topic,
        whole: "CPU time",
        whole_ns: cpu_ns,
        is_sampled: true,
    };
    let waits = &summary.user_lines.waiting_lines;
    let of_waits = Ranking {
        topic: Topic::UserWait,
        whole: "the waiting under your code",
        whole_ns: waits.total_ns(),
        is_sampled: true,
    };
    let native = (summary.functions.by_self_time().into_iter())
        .filter(|function| !matches!(function.kind, FrameKind::Python | FrameKind::Synthetic))
        .map(|function| (function.name.as_str(), function.self_ns.0));
    let mut items = vec![Item::new(Topic::Cpu, text).timed(cpu_ns, true)];
    items.extend(of_cpu(Topic::UserLine).top(labelled(&summary.user_lines.running_lines)));
    items.extend(of_cpu(Topic::UserFunction).top(labelled(&summary.user_lines.running_functions)));
    items.extend(of_cpu(Topic::NativeFunction).top(native));
    items.extend(of_waits.top(labelled(waits)));
    items
}

pub fn gpu(summary: &Summary<'_>) -> Vec<Item> {
    let mut items = Vec::from_iter(gpu_busy(summary.gpu_time, summary.lacks_graph_nodes()));
    items
        .iter_mut()
        .for_each(|busy| busy.is_shown = summary.on_gpu.is_none());
    let (kernels, copies) = (&summary.gpu_work.kernels, &summary.gpu_work.copies);
    if let count @ 1.. = kernels.total(|timing| timing.count) {
        let whole_ns = kernels.total_ns();
        let text = format!(
            "{} in {}",
            units::duration(whole_ns),
            units::counted(count, "kernel")
        );
        items.push(Item::new(Topic::GpuKernels, text).measured(whole_ns));
        let ranking = |topic| Ranking {
            topic,
            whole: "kernel time",
            whole_ns,
            is_sampled: false,
        };
        let timings = kernels.longest_first().into_iter();
        items.extend(
            ranking(Topic::Kernel).top(timings.map(|(name, timing)| (&**name, timing.total_ns.0))),
        );
        let kinds = summary.gpu_work.kinds();
        items.extend(fusable(&kinds, whole_ns));
        if kinds.iter().any(|&(kind, _)| kind != KernelKind::Other) {
            items.extend(
                kinds
                    .into_iter()
                    .map(|(kind, ns)| ranking(Topic::KernelKind).item(kind.name(), ns)),
            );
        }
    }
    if let count @ 1.. = copies.total(|timing| timing.count) {
        let text = format!(
            "{} for {} in {}, memsets included",
            units::duration(copies.total_ns()),
            units::bytes(copies.total(|timing| timing.bytes.0)),
            units::counted(count, "operation"),
        );
        items.push(Item::new(Topic::GpuCopies, text).measured(copies.total_ns()));
    }
    items
}

pub fn trust(summary: &Summary<'_>) -> Vec<Item> {
    let mut items = Vec::new();
    let Quality {
        samples,
        recovered,
        truncated,
        ..
    } = summary.quality;
    if samples > 0 {
        let text = format!(
            "{} reach their thread's root; {} needed a scan past code with no unwind data",
            units::percent(samples - truncated, samples),
            units::percent(recovered, samples),
        );
        items.push(Item::new(Topic::Stacks, text).shown_if(truncated > samples / 10));
    }
    let counters = summary.selection.counters();
    let losses = Vec::from_iter(
        counters
            .losses()
            .map(|(kind, count)| format!("{kind}: {count}")),
    );
    if !losses.is_empty() {
        let text = format!(
            "{}; totals may be too low",
            losses.join(", ").replace('_', " ")
        );
        items.push(Item::new(Topic::Lost, text));
    }
    items
}
