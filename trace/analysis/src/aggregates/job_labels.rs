//! The time inside the labels that a job has chosen itself, with `record_function` or NVTX.

use std::collections::VecDeque;
use std::sync::Arc;

use profd_capture::model::Range;
use profd_frameworks::labels;
use rustc_hash::FxHashMap;

/// A job may put a counter in each label's name. Later names are passed over.
const MAX_NAMES: usize = 1 << 14;
/// How many ranges are remembered, for one of the same name that encloses them.
const MAX_RECENT: usize = 64;

/// By name and thread. None for a label that is not the job's.
#[derive(Default)]
pub struct JobLabels(FxHashMap<(Arc<str>, u32), Option<LabelSum>>);

#[derive(Default)]
pub struct LabelSum {
    /// A range inside another of its name adds nothing.
    pub ns: f64,
    pub count: u64,
    /// The start, the end and the counted time of the last outermost ranges.
    recent: VecDeque<(u64, u64, u64)>,
}

impl JobLabels {
    /// `ns` is the part of the range that counts. A recording gives the inner of two ranges first,
    /// and an imported trace the outer.
    pub(super) fn add(&mut self, range: &Range, ns: u64) {
        let key = (range.name.clone(), range.thread);
        if ns == 0 || self.0.len() >= MAX_NAMES && !self.0.contains_key(&key) {
            return;
        }
        let is_jobs =
            || labels::is_chosen_by_job(&range.name) && !labels::is_librarys_domain(&range.domain);
        let known = self.0.entry(key);
        let Some(sum) = known.or_insert_with(|| is_jobs().then(LabelSum::default)) else {
            return;
        };
        sum.count += 1;
        let (start_ns, end_ns) = (range.start_ns, range.end_ns);
        if (sum.recent.back()).is_some_and(|last| last.0 <= start_ns && end_ns <= last.1) {
            return;
        }
        let is_inside = |last: &mut (u64, u64, u64)| start_ns <= last.0 && last.1 <= end_ns;
        while let Some(inner) = sum.recent.pop_back_if(is_inside) {
            sum.ns -= inner.2 as f64;
        }
        sum.ns += ns as f64;
        sum.recent.push_back((start_ns, end_ns, ns));
        if sum.recent.len() > MAX_RECENT {
            sum.recent.pop_front();
        }
    }

    /// Each name with a thread that has it.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u32, &LabelSum)> {
        (self.0.iter()).filter_map(|((name, thread), sum)| Some((&**name, *thread, sum.as_ref()?)))
    }
}
