//! `memory_growth`: memory that rises to the end of the recording, and the line that allocates what stays.

use std::ops::Range;

use itertools::Itertools;
use profd_capture::model::{Allocator, FrameKind};
use profd_capture::proto::retained::Allocator as Retainer;
use profd_capture::proto::{Retained, Step};
use profd_capture::trend::Trend;
use rustc_hash::FxHashMap;

use super::blocks::{Block, Origins};
use super::evidence::{Account, Lines, Search, counted};
use super::family::{Families, Source, title};
use super::finding::{MEMORY_GROWTH, MemoryFinding, at, one_for_each_line};
use super::levels::{Levels, Limit, Point, ProcessLevels, Series};
use super::sampled_pages::SampledPages;
use crate::capture::Capture;
use crate::site::Sites;
use crate::{Selection, units};

const MB: f64 = 1e6;
/// Slower growth takes six hours to make a gigabyte.
const LEAST_BYTES_A_SECOND: f64 = 50e3;
/// Growth is reported from the first amount if a search has found what stays. Otherwise it could be an
/// allocator that warms up, so it must be larger and either long or very steady.
const LEAST_FOUND_BYTES: f64 = 2.0 * MB;
const LEAST_LONG_BYTES: f64 = 8.0 * MB;
const LEAST_SHORT_BYTES: f64 = 32.0 * MB;
const LONG_STRETCHES: usize = 12;
const STEADY: f64 = 40.0;
/// A job with no steps may only be loading its data.
const LEAST_SECONDS: f64 = 1.5;
/// What came in this last part of a recording has had no time to go.
const LATEST_PART: u64 = 8;
/// A heap leaves more and more unused for hundreds of steps before it settles. That is reported only when
/// it is this much, or a quarter of the limit.
const LEAST_UNUSED_BYTES: f64 = 1000.0 * MB;

const KEEPS_GRAPH: &str = "find what keeps the model's results, as `total += loss` or a list does. Keep loss.item() or a \
    summary, since a tensor holds its whole graph unless it is detached";
const KEEPS: &str = "find what keeps these, such as a list or a cache that only grows; bound it, or keep only a \
    summary of each";
const NEVER_FREES: &str = "find what keeps these, such as a list or a cache that only grows, or the native code \
    that never frees them";

const FRAGMENTS: &str = "set MALLOC_MMAP_THRESHOLD_=65536, so that large blocks go back to the system, or preload \
    jemalloc or tcmalloc";

/// Whether it is all of a GPU, by NVML's number, or PyTorch's pool on it, by the process's number.
type Gpu = (bool, u32);

struct Growth<'a> {
    capture: &'a Capture,
    process: u32,
    head: u32,
    gpu: Option<Gpu>,
    /// Its x is the step's number or, with no steps, the second.
    trend: Trend,
    step_ns: Option<f64>,
    span: Range<u64>,
    /// A search that ended before this says nothing of the growth.
    telling_ns: u64,
    last_bytes: u64,
    is_from_start: bool,
    /// What came in the span and stayed: sampled pages and, if all were recorded, tensors and arrays.
    pages: SampledPages,
    tensors: Lines,
    arrays: Lines,
}

impl<'a> Growth<'a> {
    fn of(
        (capture, process, head): (&'a Capture, u32, u32),
        gpu: Option<Gpu>,
        all: &[&Series],
    ) -> Option<Self> {
        let is_start_up = |step: &Step| {
            step.number == 0
                && (capture.marker.as_ref()).is_some_and(|one| one.counts_from_process_start)
        };
        let steps = capture
            .steps
            .values()
            .filter(|step| step.process == head && !is_start_up(step));
        let whole_ns = Vec::from_iter(steps.filter(|step| !step.partial).map(Step::ns).sorted());
        let last = capture.steps.values().rfind(|step| step.process == head);
        let x = |point: &Point| match last {
            Some(last) => {
                let step = capture
                    .step_at(point.place)
                    .filter(|step| !is_start_up(step))?;
                // The last one may hold the job's exit.
                (!last.partial || step.number != last.number).then_some(step.number as f64)
            }
            None => Some(point.time_ns as f64 / 1e9),
        };
        let trends = all.iter().filter_map(|series| {
            let mut points = &series.0[..];
            if last.is_none() && capture.exits.contains_key(&process) {
                // What it freed as it exited does not count.
                let top = points.iter().position_max_by_key(|point| point.bytes)?;
                let tail_ns = points.last()?.time_ns.saturating_sub(points[top].time_ns);
                if tail_ns < points[top].time_ns.saturating_sub(points[0].time_ns) / 5 {
                    points = &points[..=top];
                }
            }
            let xy = points
                .iter()
                .filter_map(|point| Some((x(point)?, point.bytes as f64)));
            let x_at = |ns| points.iter().filter(|one| one.time_ns >= ns).find_map(x);
            let counted = counted(retained(capture, process, gpu, last.is_some()), x_at);
            let trend = Trend::of_leak(&Vec::from_iter(xy), counted)?;
            let inside = points
                .iter()
                .filter(|point| x(point).is_some_and(|x| (trend.from..=trend.to).contains(&x)));
            let (first, last) = inside.minmax_by_key(|point| point.time_ns).into_option()?;
            let is_from_start =
                trend.from - points.iter().find_map(x)? < (trend.to - trend.from) / 2.0;
            let telling = (points.iter()).find(|point| x(point) >= Some(trend.telling_from))?;
            Some((
                trend,
                first.time_ns..last.time_ns,
                telling.time_ns,
                last.bytes,
                is_from_start,
            ))
        });
        let steadiness = |trend: &Trend| trend.scatter / trend.rise();
        let (trend, span, telling_ns, last_bytes, is_from_start) = trends.min_by(|a, b| {
            (b.0.is_even.cmp(&a.0.is_even)).then(steadiness(&a.0).total_cmp(&steadiness(&b.0)))
        })?;
        let mean_ns = whole_ns.iter().map(|&ns| ns as f64).sum::<f64>() / whole_ns.len() as f64;
        let step_ns = last.map(|_| match whole_ns.is_empty() {
            true => (span.end - span.start) as f64 / (trend.to - trend.from),
            false => mean_ns,
        });
        // No page is sampled between the cycles of a schedule.
        let kept = (capture.steps.values())
            .filter(|step| step.process == head)
            .filter(|step| (trend.from..trend.to).contains(&(step.number as f64)));
        let kept_share = last.map_or(1.0, |_| kept.count() as f64 / (trend.to - trend.from));
        let watched_share = kept_share * (1.0 - 1.0 / LATEST_PART as f64);
        let growth = Self {
            capture,
            process,
            head,
            gpu,
            trend,
            step_ns,
            span,
            telling_ns,
            last_bytes,
            is_from_start,
            pages: SampledPages::of_rise(watched_share * trend.rise()),
            tensors: Lines::default(),
            arrays: Lines::default(),
        };
        (growth.per_second() >= LEAST_BYTES_A_SECOND).then_some(growth)
    }

    fn heap_share(&self) -> f64 {
        self.gpu.map_or_else(|| self.pages.heap_share(), |_| 0.0)
    }

    fn per_second(&self) -> f64 {
        self.trend.slope * self.step_ns.map_or(1.0, |ns| 1e9 / ns.max(1.0))
    }

    fn searches(&self, sites: &mut Sites) -> Vec<Search> {
        let own = retained(self.capture, self.process, self.gpu, self.step_ns.is_some());
        let (ns, share) = (
            self.span.end - self.span.start,
            1.0 - 1.0 / LATEST_PART as f64,
        );
        let units = share
            * self
                .step_ns
                .map_or(ns as f64 / 1e9, |_| self.trend.to - self.trend.from);
        let recorded = [
            (Retainer::Tensors, &self.tensors),
            (Retainer::Arrays, &self.arrays),
        ];
        let recorded = recorded.map(|(allocator, lines)| Search {
            allocator,
            lines: lines.clone(),
            units,
            is_current: true,
        });
        recorded
            .into_iter()
            .chain(Search::all(own, self.telling_ns, sites))
            .collect()
    }
}

/// What the searches in a process found, of the host's memory or a GPU's.
fn retained(
    capture: &Capture,
    process: u32,
    gpu: Option<Gpu>,
    has_steps: bool,
) -> impl Iterator<Item = &Retained> {
    capture.memory.retained.iter().filter(move |one| {
        one.process == process
            && one.device.is_some() == gpu.is_some()
            && (one.steps > 0) == has_steps
    })
}

/// A capture, a process and a GPU.
type Key<'a> = (Source<'a>, u32, Option<Gpu>);

pub(super) struct Growths<'a>(indexmap::IndexMap<Key<'a>, Growth<'a>>);

impl<'a> Growths<'a> {
    pub fn of(levels: &Levels<'a>) -> Self {
        let mut families = Families::default();
        let all = levels
            .0
            .iter()
            .flat_map(|(&(Source(capture), process), own)| {
                let who = (capture, process, families.head(capture, process));
                let ProcessLevels {
                    anonymous,
                    at_step_ends,
                    on_gpus,
                    ..
                } = own;
                let has_pool = on_gpus.keys().any(|&(is_whole, _)| !is_whole);
                let on_gpus = on_gpus
                    .iter()
                    .filter(move |((is_whole, _), _)| *is_whole != has_pool);
                let on_gpus =
                    on_gpus.map(move |(&gpu, series)| Growth::of(who, Some(gpu), &[series]));
                let on_host = Growth::of(who, None, &[anonymous, at_step_ends]);
                on_gpus.chain([on_host]).flatten()
            });
        Self(
            all.map(|one| ((Source(one.capture), one.process, one.gpu), one))
                .collect(),
        )
    }

    pub fn observe(&mut self, origins: &Origins<'a>, block: Block) {
        let heap = origins.heap_of(block.origin);
        let key = (
            heap.capture,
            heap.process,
            heap.gpu().map(|index| (false, index)),
        );
        let (Some(growth), Some(site)) = (self.0.get_mut(&key), origins.site_of(block.origin))
        else {
            return;
        };
        let Range { start, end } = growth.span;
        if !(start..end - (end - start) / LATEST_PART).contains(&block.start_ns) {
            return;
        }
        let stays = block.end_ns.is_none_or(|ns| ns >= end);
        let lines = match heap.allocator {
            Allocator::Pages | Allocator::HeapPages => {
                let is_in_heap = heap.allocator == Allocator::HeapPages;
                growth.pages.count(block.bytes, is_in_heap, stays);
                let leaf = (origins.stack_of(block.origin)).and_then(|stack| stack.last());
                let is_pythons = leaf.is_some_and(|leaf| leaf.kind == FrameKind::Interpreter);
                if stays && is_pythons && !is_in_heap {
                    growth.pages.reused_bytes += block.bytes as f64;
                }
                &mut growth.pages.lines
            }
            Allocator::Tensors => &mut growth.tensors,
            Allocator::Arrays => &mut growth.arrays,
            _ => return,
        };
        if stays {
            lines.add(site, block.bytes);
        }
    }

    pub fn findings(&self, selection: Selection<'_>, levels: &Levels<'a>) -> Vec<MemoryFinding> {
        let mut sites = Sites::new(&selection.recording.user_code);
        let limit = |growth: &Growth<'a>| {
            levels
                .0
                .get(&(Source(growth.capture), growth.process))?
                .limit
        };
        // All that grows under one limit uses it up.
        let mut rates = FxHashMap::<_, f64>::default();
        for growth in self.0.values().filter(|one| one.gpu.is_none()) {
            *rates
                .entry((Source(growth.capture), limit(growth).map(|one| one.bytes)))
                .or_default() += growth.per_second();
        }
        let mut groups = indexmap::IndexMap::<_, Vec<_>>::new();
        for one in self.0.values() {
            let name = one
                .capture
                .processes
                .get(&one.process)
                .map(|process| &process.name);
            let key = (
                Source(one.capture),
                one.head,
                one.process == one.head,
                name,
                one.gpu,
            );
            groups.entry(key).or_default().push(one);
        }
        let findings = groups.into_values().filter_map(|group| {
            let first = group[0];
            let (limit, rate) = match first.gpu {
                None => (
                    limit(first),
                    rates[&(Source(first.capture), limit(first).map(|one| one.bytes))],
                ),
                Some(_) => (limit_of_gpu(first), first.per_second()),
            };
            finding(&group, &mut sites, limit.map(|limit| (limit, rate)))
        });
        one_for_each_line(findings.collect())
    }
}

fn limit_of_gpu(growth: &Growth<'_>) -> Option<Limit> {
    let (is_nvmls, index) = growth.gpu?;
    let uuid = growth.capture.gpus.get(&index).map(|gpu| &gpu.uuid);
    let mut devices = growth
        .capture
        .devices
        .values()
        .filter(|one| one.process == growth.process);
    let device = devices.find(|one| {
        if is_nvmls {
            Some(&one.uuid) == uuid
        } else {
            one.index == index
        }
    })?;
    (device.memory_bytes > 0).then(|| Limit {
        bytes: device.memory_bytes,
        is_of_host: false,
        headroom: Some((
            device.memory_bytes.saturating_sub(growth.last_bytes),
            growth.span.end,
        )),
    })
}

/// `group` is one process, or workers of one process. The limit comes with the bytes a second that use it up.
fn finding(
    group: &[&Growth<'_>],
    sites: &mut Sites,
    limit: Option<(Limit, f64)>,
) -> Option<MemoryFinding> {
    let first = group[0];
    let (capture, trend) = (first.capture, first.trend);
    let account = Account::of(
        group
            .iter()
            .map(|one| (one.searches(sites), one.trend.slope, one.heap_share())),
    );
    let found = account.found.as_ref();
    let mut sampled = SampledPages::default();
    group.iter().for_each(|one| sampled.absorb(&one.pages));
    let is_unsampled = first.gpu.is_none() && !sampled.are_telling();
    let pages = match account.is_fragmented || is_unsampled {
        true => &Lines::default(),
        false => &sampled.lines,
    };
    let is_of_heap = group.iter().any(|one| one.heap_share() > 0.5);

    let rise: f64 = group.iter().map(|one| one.trend.rise()).sum();
    let was_killed = capture
        .memory
        .refusals
        .iter()
        .any(|one| !one.holders.is_empty());
    let is_steady = rise >= LEAST_SHORT_BYTES && trend.rise() >= STEADY * trend.scatter;
    let is_enough = match found {
        _ if !trend.is_even && account.is_tentative() => false,
        Some(_) if account.is_most() => rise >= LEAST_FOUND_BYTES,
        // Beside a heap that warms up, a few samples may be blocks on their way through a queue.
        Some(_) => {
            rise >= LEAST_SHORT_BYTES
                && (account.sampled_part(rise)).is_none_or(|bytes| bytes >= LEAST_LONG_BYTES)
        }
        None if account.is_fragmented => {
            was_killed
                || rise
                    >= limit.map_or(LEAST_UNUSED_BYTES, |(limit, _)| {
                        LEAST_UNUSED_BYTES.min(limit.bytes as f64 / 4.0)
                    })
        }
        // Another process may be what fills the GPU.
        None if first.gpu.is_some_and(|(is_whole, _)| is_whole)
            || pages.starting_bytes > pages.bytes =>
        {
            false
        }
        // With no search of `malloc`, a heap's growth may be its warm-up, which comes in bursts.
        // So may growth that no sample shows.
        None if (is_of_heap || is_unsampled) && !was_killed => first.is_from_start && is_steady,
        None if trend.stretches >= LONG_STRETCHES => rise >= LEAST_LONG_BYTES,
        None => is_steady,
    };
    if !is_enough || first.step_ns.is_none() && trend.to - trend.from < LEAST_SECONDS && !was_killed
    {
        return None;
    }

    let lines = found.map_or(pages, |search| &search.lines);
    let top = lines.top().cloned();
    let line = top
        .clone()
        .filter(|_| found.is_some() || sampled.reused_bytes < pages.bytes as f64 / 2.0);
    let (slope, per_second) = group.iter().fold((0.0, 0.0), |sum, one| {
        (sum.0 + one.trend.slope, sum.1 + one.per_second())
    });
    let unit = first.step_ns.map_or("second", |_| "step");
    let amount = |bytes: f64| units::bytes(bytes as u64);
    let subject = match (first.gpu, group.len()) {
        (Some((_, index)), _) => format!("GPU {index}'s memory"),
        (None, 1) if first.process == first.head => "Memory".into(),
        (None, 1) => format!("The memory of {}", title(capture, first.process)),
        (None, count) => format!("The memory of {count} workers"),
    };
    let outlook = limit.filter(|_| !was_killed).and_then(|(limit, rate)| {
        let (headroom_bytes, read_ns) = limit.headroom?;
        let seconds =
            headroom_bytes as f64 / rate - first.span.end.saturating_sub(read_ns) as f64 / 1e9;
        let (size, time) = (units::bytes(limit.bytes), units::rough_duration(seconds));
        Some(match (first.gpu, limit.is_of_host) {
            (Some(_), _) => format!("; at this rate it fills the GPU's {size} in {time}"),
            (None, true) => format!("; at this rate it fills the host's {size} in {time}"),
            (None, false) => format!("; at this rate it meets its limit of {size} in {time}"),
        })
    });
    let length = match first.step_ns {
        Some(_) => format!(
            "{}, which is {} a second",
            units::counted((trend.to - trend.from) as u64, "step"),
            amount(per_second)
        ),
        None => units::duration(first.span.end - first.span.start),
    };
    let mut evidence = vec![format!("It rose by {} in {length}.", amount(rise))];
    evidence.extend(match found {
        Some(search) => Some(format!(
            "{} of {} a {unit}{} are never freed while profd watches: {}.",
            amount(search.rate()),
            search.what(),
            if group.len() > 1 { " in one worker" } else { "" },
            lines.shares(),
        )),
        None if is_unsampled && !account.is_fragmented => Some(
            "The samples of page faults missed most of it, so the line is not known.".into(),
        ),
        None => top.map(|_| {
            format!(
                "The pages that stay were first touched at {}. Other code may be using them by now, as a heap \
                 hands freed memory out again.",
                lines.shares()
            )
        }),
    });
    evidence.extend(account.is_fragmented.then(|| match found {
        Some(_) => "The rest is free memory in the heap, which malloc cannot use again while blocks stay in between.".into(),
        None => "No blocks were seen to stay, so this is free memory in the heap, in pieces that malloc cannot use again.".into(),
    }));
    // A leak that fills holes in the heap outruns the rise, which then shows only as a small one at the end.
    let is_slope_sure = trend.is_even && (first.is_from_start || rise >= LEAST_SHORT_BYTES);
    let makes_steps = first.process == first.head && first.step_ns.is_some();
    let own_share = account.own_share(is_slope_sure, makes_steps);
    let own_slope = slope * own_share;
    let in_all = (own_slope < slope).then(|| format!(", and {} in all", amount(slope)));
    let is_of_forward = match found.map(Search::cause) {
        // A graph's nodes stay even when the backward pass has freed its tensors.
        Some("malloc") => lines.forward_bytes > lines.bytes / 4,
        Some("tensors") => lines.forward_bytes > lines.bytes / 2,
        _ => false,
    };
    evidence.extend(
        is_of_forward
            .then(|| "The forward pass makes them, so something keeps a result of it.".into()),
    );
    Some(MemoryFinding {
        cause: found.map_or(
            if account.is_fragmented {
                "fragmentation"
            } else {
                "pages"
            },
            Search::cause,
        ),
        headline: format!(
            "{subject} grows {} a {unit}{}{}{}.",
            amount(own_slope),
            at(line.as_ref()),
            in_all.unwrap_or_default(),
            outlook.unwrap_or_default()
        ),
        line,
        evidence,
        advice: match found.map(Search::cause) {
            _ if is_of_forward => KEEPS_GRAPH,
            None if account.is_fragmented => FRAGMENTS,
            Some("malloc") | None => NEVER_FREES,
            Some(_) => KEEPS,
        },
        is_tentative: account.is_tentative(),
        bytes: rise as u64,
        bytes_per_step: first.step_ns.map(|_| own_slope as u64),
        bytes_per_second: Some((per_second * own_share) as u64),
        limit_bytes: limit.map(|(limit, _)| limit.bytes),
        ..MemoryFinding::about(
            MEMORY_GROWTH,
            capture,
            group.iter().map(|one| one.process).collect(),
        )
    })
}
