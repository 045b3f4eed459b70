//! For steps far longer than the median, what they did that the others did not.

use std::collections::BTreeMap;

use profd_capture::names;
use profd_frameworks::cause::Cause;

use crate::aggregates::{Entry, Group, Starved};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::culprits::Culprits;
use crate::findings::hotspot::Hotspot;
use crate::findings::{Analysis, Finding, Precedence};
use crate::units;

const USUAL: usize = 1;
/// What is odd must add this share of a usual step, and be this many times its own usual length.
const MIN_EXCESS: f64 = 0.4;
const MIN_RATIO: f64 = 3.0;
const MIN_EXCESS_NS: f64 = 2e6;
const MIN_SAMPLES: u64 = 5;
const MAX_MARKS: usize = 20;

#[derive(Default)]
struct Oddity<'a> {
    buckets: Vec<usize>,
    entries: Vec<&'a Entry>,
    excess_ns: f64,
}

pub struct OddSteps;

impl Analysis for OddSteps {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        // Its steps are only the times between arrivals.
        if blocking.stepper.by_request.is_some() {
            return;
        }
        for ((is_caught, cause, _), oddity) in oddities(blocking) {
            let Some(odd) = describe(blocking, cause, &oddity) else {
                continue;
            };
            // A data loader delivers in bursts, so its long steps do not replace its own finding.
            let is_same = |other: &Finding| match cause.is_plain_work() {
                true => other.cause.is_plain_work() && other.function == odd.function,
                false => other.cause == cause,
            };
            let is_own = |other: &Finding| is_caught && is_same(other) && other.line == odd.line;
            let own = findings.iter().position(is_own);
            match own.or_else(|| findings.iter().position(is_same)) {
                Some(at) if findings[at].kind == super::event_loop::KIND => {}
                Some(at) if is_caught && findings[at].kind == odd.kind => findings[at] = odd,
                Some(at) if cause == Cause::Loader || odd.step_ns < 0.7 * findings[at].step_ns => {}
                Some(at) => findings[at] = odd,
                None => findings.push(odd),
            }
        }
    }
}

/// The step that a trigger caught comes last, and apart from others that have its cause.
fn oddities<'a>(blocking: &BlockingTime<'a>) -> BTreeMap<(bool, Cause, &'a str), Oddity<'a>> {
    let sites = blocking.sites;
    let key = |entry: &Entry| match (entry.starved, entry.cause) {
        (Some(Starved::Quota), _) => (Cause::Throttled, ""),
        (Some(_), _) => (Cause::CpuWait, ""),
        (None, cause) if cause.is_plain_work() => (Cause::Python, sites[entry.site].function()),
        (None, cause) => (cause, ""),
    };
    let all = Group::of(blocking.entries.iter().copied());
    let all = all.only(|entry| entry.starved != Some(Starved::OtherPrograms));
    let buckets = BTreeMap::from_iter(all.split(|entry| entry.bucket));
    let mut oddities = BTreeMap::<_, Oddity<'_>>::new();
    let Some(usual) = blocking
        .stepper
        .buckets
        .get(USUAL)
        .filter(|usual| usual.periods > 0)
    else {
        return oddities;
    };
    let starved = blocking
        .starved(Starved::OtherPrograms)
        .only(|entry| entry.bucket == USUAL);
    let usual_step_ns = (usual.ns - usual.idle_ns - starved.ns) / usual.periods as f64;
    let usual_parts = BTreeMap::from_iter(
        buckets
            .get(&USUAL)
            .map(|all| all.split(key))
            .unwrap_or_default(),
    );
    for (&index, entries) in &buckets {
        let bucket = blocking.stepper.buckets[index];
        let periods = bucket.periods as f64;
        // Evaluation has a row of its own, and a step that is long only for that is not odd.
        let evaluation = entries.only(|entry| entry.cause == Cause::Evaluation);
        if evaluation.ns > 0.0 && (bucket.ns - evaluation.ns) / periods < 1.5 * usual_step_ns {
            continue;
        }
        let entries = entries.only(|entry| entry.cause != Cause::Evaluation);
        let parts = entries.split(key).into_iter().map(|(key, part)| {
            let usual_ns = usual_parts.get(&key).map_or(0.0, |part| part.ns);
            (
                part.ns - usual_ns * periods / usual.periods as f64,
                key,
                part,
            )
        });
        let Some((excess_ns, (cause, function), part)) = parts.max_by(|a, b| a.0.total_cmp(&b.0))
        else {
            continue;
        };
        // A trigger has shown that step to be odd, and few samples are taken while one is armed.
        let is_caught = (blocking.stepper.periods.iter())
            .any(|period| period.bucket == index && blocking.stepper.was_caught(period));
        let is_odd = bucket.is_odd
            && excess_ns / periods >= (MIN_EXCESS * usual_step_ns).max(MIN_EXCESS_NS)
            && (is_caught
                || part.ns >= MIN_RATIO * (part.ns - excess_ns)
                    && part.samples().is_none_or(|samples| samples >= MIN_SAMPLES));
        // Communication and waits for a CPU are as long as other ranks or programs make them.
        if is_odd
            && !matches!(
                cause,
                Cause::Communication | Cause::ThreadPool | Cause::CpuWait | Cause::BusyWait
            )
        {
            let oddity = oddities.entry((is_caught, cause, function)).or_default();
            oddity.buckets.push(index);
            oddity.entries.extend(part.entries);
            oddity.excess_ns += excess_ns;
        }
    }
    oddities
}

fn describe(blocking: &BlockingTime<'_>, cause: Cause, oddity: &Oddity<'_>) -> Option<Finding> {
    let all = Group::of(oddity.entries.iter().copied());
    let group = Group {
        ns: oddity.excess_ns,
        ..all.clone()
    };
    let cause = match cause {
        Cause::Python => all.main(|entry| entry.cause)?,
        _ => cause,
    };
    let periods = blocking.stepper.periods.iter();
    let steps = Vec::from_iter(periods.filter(|period| oddity.buckets.contains(&period.bucket)));
    let is_warm_up = cause.is_plain_work()
        || matches!(
            cause,
            Cause::Compile | Cause::Import | Cause::CudaCall | Cause::Loader
        );
    if cause == Cause::Unknown
        || group.ns < blocking.least_occasional_share() * blocking.own_ns
        || is_warm_up && steps.iter().all(|step| step.number == 0)
    {
        return None;
    }
    let hotspot = Hotspot::main(blocking, &all, cause);
    let numbers = names::number_ranges(steps.iter().map(|step| step.number));
    let mean_ns = steps.iter().map(|step| step.busy_ns() as f64).sum::<f64>() / steps.len() as f64;
    let (subject, them) = match steps.len() {
        1 => (format!("Step {numbers} takes"), "it"),
        _ => (format!("Steps {numbers} take"), "them"),
    };
    let what = match cause {
        Cause::Throttled => format!("the job {}", cause.wording().verb),
        _ => hotspot.sentence(),
    };
    let headline = format!(
        "{subject} {}, against a median of {}: in {them}, {what}.",
        units::duration(mean_ns as u64),
        units::duration(blocking.stepper.median_ns),
    );
    let mut finding = Finding::new(blocking, cause, &group, &hotspot.site, headline);
    let extra = units::duration((group.ns / steps.len() as f64) as u64);
    finding.remark(format!("That adds {extra} each time."));
    finding.evidence.extend(hotspot.evidence());
    let followed = all.only(|entry| entry.is_wait && entry.starved.is_none());
    if followed.ns > all.ns / 3.0
        && let Some(hotspot) = Culprits::of(blocking, &followed).hotspot
    {
        finding.remark(format!("Meanwhile, {}.", hotspot.sentence()));
    }
    (finding.kind, finding.precedence) = ("odd_step", Precedence::OddStep);
    finding.examples = Vec::from_iter(steps.iter().take(MAX_MARKS).map(|step| step.start_ns));
    Some(finding)
}
