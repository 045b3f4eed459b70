//! Which lines the memory that stays comes from.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use profd_capture::proto::retained::Allocator;
use profd_capture::proto::{Retained, StackFrame};
use profd_capture::trend::Counted;
use profd_frameworks::cause::{Cause, Phase};

use crate::site::{Line, Site, Sites};
use crate::units;

/// Bytes by line.
#[derive(Clone, Default)]
pub(super) struct Lines {
    sums: BTreeMap<Option<Line>, u64>,
    pub bytes: u64,
    /// The part that the model's forward pass made, and the part that a job makes only as it starts.
    pub forward_bytes: u64,
    pub starting_bytes: u64,
}

impl Lines {
    pub fn add(&mut self, site: &Site, bytes: u64) {
        let is_start = matches!(site.cause, Cause::Import | Cause::Compile);
        let own = (!is_start).then(|| self.sums.entry(site.line.clone()).or_default());
        let part = match site.phase {
            _ if is_start => Some(&mut self.starting_bytes),
            Phase::Forward => Some(&mut self.forward_bytes),
            _ => None,
        };
        for sum in own
            .into_iter()
            .chain(part)
            .chain((!is_start).then_some(&mut self.bytes))
        {
            *sum = sum.saturating_add(bytes);
        }
    }

    pub fn absorb(&mut self, other: &Self) {
        for (line, &bytes) in &other.sums {
            let sum = self.sums.entry(line.clone()).or_default();
            *sum = sum.saturating_add(bytes);
        }
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.forward_bytes = self.forward_bytes.saturating_add(other.forward_bytes);
        self.starting_bytes = self.starting_bytes.saturating_add(other.starting_bytes);
    }

    /// Largest first.
    pub fn ranked(&self) -> Vec<(&Line, u64)> {
        let known = self
            .sums
            .iter()
            .filter_map(|(line, &bytes)| Some((line.as_ref()?, bytes)));
        known.sorted_by_key(|&(_, bytes)| Reverse(bytes)).collect()
    }

    pub fn top(&self) -> Option<&Line> {
        self.ranked().first().map(|&(line, _)| line)
    }

    /// The largest few, such as `a (a.py:1) 80%, b (a.py:2) 15%`.
    pub fn list(&self, amount: impl Fn(u64) -> String) -> String {
        const MOST: usize = 3;
        let large = self.ranked().into_iter().take(MOST).enumerate();
        let large = large.filter(|&(at, (_, bytes))| at == 0 || bytes >= self.bytes / 10);
        large
            .map(|(_, (line, bytes))| format!("{} {}", line.label, amount(bytes)))
            .join(", ")
    }

    pub fn shares(&self) -> String {
        self.list(|bytes| units::whole_percent(bytes as f64, self.bytes as f64))
    }
}

/// How many steps or, with none, seconds a record's allocations were traced for.
fn units_of(record: &Retained) -> f64 {
    match record.steps {
        0 => record.end_ns.saturating_sub(record.start_ns).max(1) as f64 / 1e9,
        steps => steps.into(),
    }
}

/// What the latest searches of tensors and arrays saw stay, if the last saw any. `x` says where a time lies.
pub(super) fn counted<'a>(
    records: impl Iterator<Item = &'a Retained>,
    x: impl Fn(u64) -> Option<f64>,
) -> Option<Counted> {
    let mut rates = BTreeMap::<u64, f64>::new();
    for one in records.filter(|one| is_counted(one.allocator())) {
        *rates.entry(one.start_ns).or_default() += one.bytes as f64 / units_of(one);
    }
    let mut latest = (rates.into_iter().rev()).take_while(|&(_, rate)| rate > 0.0);
    let (last_ns, rate) = latest.next()?;
    Some(Counted {
        rate,
        first: x(latest.last().map_or(last_ns, |(first_ns, _)| first_ns))?,
        last: x(last_ns)?,
    })
}

/// The others are sampled.
fn is_counted(allocator: Allocator) -> bool {
    matches!(allocator, Allocator::Tensors | Allocator::Arrays)
}

/// What one search found to stay of an allocator's blocks.
pub(super) struct Search {
    pub allocator: Allocator,
    pub lines: Lines,
    /// In how many steps or, with none, seconds.
    pub units: f64,
    /// It did not end before the growth began.
    pub is_current: bool,
}

impl Search {
    /// Those of one process, for a GPU's memory or the host's.
    pub fn all<'a>(
        records: impl Iterator<Item = &'a Retained>,
        since_ns: u64,
        sites: &mut Sites,
    ) -> Vec<Self> {
        let mut searches = BTreeMap::<u64, (Self, u64)>::new();
        let records =
            Vec::from_iter(records.map(|one| (one, sites.of(&StackFrame::to_stack(&one.frames)))));
        // A line of which one search saw all freed, but late, fills a queue. Shorter searches take it for a leak.
        let mut sums = BTreeMap::<_, bool>::new();
        for &(record, site) in &records {
            *sums
                .entry((&sites[site].line, record.start_ns))
                .or_default() |= record.bytes > 0;
        }
        let is_queue = |line: &Option<Line>| {
            line.is_some()
                && sums
                    .range((line, 0)..=(line, u64::MAX))
                    .any(|(_, &stays)| !stays)
        };
        for &(record, site) in &records {
            let (search, most_bytes) = searches.entry(record.start_ns).or_insert_with(|| {
                let search = Self {
                    allocator: record.allocator(),
                    lines: Lines::default(),
                    is_current: record.end_ns >= since_ns,
                    units: units_of(record),
                };
                (search, 0)
            });
            // Tensors and arrays are traced together.
            if record.bytes > *most_bytes {
                (search.allocator, *most_bytes) = (record.allocator(), record.bytes);
            }
            if record.bytes > 0 && !is_queue(&sites[site].line) {
                search.lines.add(&sites[site], record.bytes);
            }
        }
        searches.into_values().map(|(search, _)| search).collect()
    }

    /// In bytes a step or, with no steps, a second.
    pub fn rate(&self) -> f64 {
        self.lines.bytes as f64 / self.units
    }

    pub fn cause(&self) -> &'static str {
        match self.allocator {
            Allocator::Tensors => "tensors",
            Allocator::Arrays => "arrays",
            Allocator::Python => "python_objects",
            Allocator::Malloc | Allocator::Unknown => "malloc",
        }
    }

    pub fn what(&self) -> &'static str {
        match self.allocator {
            Allocator::Tensors => "tensors",
            Allocator::Arrays => "NumPy arrays",
            Allocator::Python => "Python objects",
            Allocator::Malloc | Allocator::Unknown => "blocks from malloc",
        }
    }
}

/// What the searches in some processes say of their growth.
#[derive(Default)]
pub(super) struct Account {
    /// The one that names the line, and the share of the growth that it found.
    pub found: Option<Search>,
    share: f64,
    /// Much of the growth is in the heap, and is no block that stays.
    pub is_fragmented: bool,
}

impl Account {
    /// A search with this share of the growth accounts for it, and with the second leaves no need for more.
    const MOST: f64 = 0.3;
    const ENOUGH: f64 = 0.5;
    /// With less, samples may be chance, and even tensors may not be what splits the heap.
    const SOME: f64 = 0.08;
    /// Blocks that were counted, and come so much faster than memory grows, must be freed later.
    const TOO_MUCH: f64 = 2.0;

    /// Each process comes with its searches, its slope, and the share of its rise that was in its heap.
    pub fn of(processes: impl Iterator<Item = (Vec<Search>, f64, f64)>) -> Self {
        let accounts = processes.map(|(searches, slope, heap_share)| {
            let malloc = searches
                .iter()
                .rfind(|search| search.allocator == Allocator::Malloc);
            let unused_share = malloc.map_or(0.0, |malloc| heap_share - malloc.rate() / slope);
            let is_fragmented = unused_share >= Self::ENOUGH;
            let counts = |(share, search): &(f64, Search)| match is_fragmented {
                true => *share >= Self::SOME || *share > 0.0 && is_counted(search.allocator),
                false => *share >= Self::MOST,
            };
            // The latest search counts. But what one sees in `malloc` and another as tensors is tensors.
            let all = searches
                .into_iter()
                .filter(|search| search.is_current)
                .map(|search| (search.rate() / slope, search))
                .filter(|(share, search)| *share < Self::TOO_MUCH || !is_counted(search.allocator))
                .filter(counts);
            let best = all.reduce(|best, one| {
                let is_news =
                    one.1.allocator == best.1.allocator || one.1.lines.top() != best.1.lines.top();
                let is_better = best.0 < Self::ENOUGH && one.0 > 2.0 * best.0
                    || !is_news && is_counted(one.1.allocator) && 2.0 * one.0 >= best.0;
                if is_better || is_news && one.0 >= Self::ENOUGH {
                    one
                } else {
                    best
                }
            });
            let (share, found) = best.unzip();
            Self {
                found,
                share: share.unwrap_or(0.0),
                is_fragmented,
            }
        });
        let best = accounts.max_by(|a, b| {
            a.share
                .total_cmp(&b.share)
                .then(a.is_fragmented.cmp(&b.is_fragmented))
        });
        best.unwrap_or_default()
    }

    pub fn is_most(&self) -> bool {
        self.share >= Self::MOST
    }

    /// How much of a rise is known to be blocks that stay, if those were only sampled.
    pub fn sampled_part(&self, rise: f64) -> Option<f64> {
        let found = self.found.as_ref();
        (!is_counted(found?.allocator)).then_some(rise * self.share)
    }

    pub fn is_tentative(&self) -> bool {
        self.share < Self::SOME
    }

    /// The share of the growth that is the line's own. It is all, unless the search clearly says otherwise.
    /// With `makes_steps`, the search has covered whole steps.
    pub fn own_share(&self, is_slope_sure: bool, makes_steps: bool) -> f64 {
        let Some(search) = &self.found else {
            return 1.0;
        };
        // The shares by which a search can stray from the slope, if both are of one leak.
        let agreeing = match (is_slope_sure, is_counted(search.allocator)) {
            (false, _) => 1.0..=1.0,
            (true, true) if makes_steps => 0.92..=1.0,
            (true, true) => 0.92..=Self::TOO_MUCH,
            (true, false) => 0.75..=Self::TOO_MUCH,
        };
        match agreeing.contains(&self.share) || self.share >= Self::TOO_MUCH {
            true => 1.0,
            false => self.share,
        }
    }
}
