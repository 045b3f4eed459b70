//! Compares the percentiles of two recordings' requests.

use super::rows::{Change, Kind, Verdict};
use crate::requests::Latency;

/// Each with the fewest requests that show it.
const PERCENTILES: [(&str, f64, usize); 3] =
    [("p50", 0.5, 10), ("p90", 0.9, 100), ("p99", 0.99, 1000)];
const SIGMAS: f64 = 3.0;

/// `drift` is the share by which two runs of one server differ. `is_comparable` if nothing was lost.
pub fn changes(sides: &[Latency; 2], drift: f64, is_comparable: bool) -> Vec<Change> {
    let compare = |(name, share, least): (&str, f64, usize)| {
        let [before_ns, after_ns] = sides.each_ref().map(|one| one.quantile_ns(share) as f64);
        // Chance decides how many requests fall under a percentile, and so which of them it is. Each
        // side may thereby lie some way towards the other.
        let towards = |one: &Latency, sign: f64| {
            let error = SIGMAS * (share * (1.0 - share) / one.count() as f64).sqrt();
            one.quantile_ns((share + sign * error).clamp(0.0, 1.0))
                .abs_diff(one.quantile_ns(share)) as f64
        };
        let sign = (after_ns - before_ns).signum();
        let scatter_ns = towards(&sides[0], sign).hypot(towards(&sides[1], -sign));
        let mut change = Change {
            kind: Kind::Latency,
            name: name.into(),
            before_ns,
            after_ns,
            noise_ns: scatter_ns.max(drift * before_ns.min(after_ns)),
            judged_ns: after_ns - before_ns,
            verdict: Verdict::TooLittleEvidence,
            is_sampled: sides.iter().any(|one| one.is_sampled),
            within: None,
            by_phase: Default::default(),
            scatter_ns,
            drift,
        };
        if is_comparable && sides.iter().all(|one| one.count() >= least) {
            change.judge();
        }
        change
    };
    PERCENTILES.map(compare).into()
}
