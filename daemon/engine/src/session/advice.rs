//! Why a session's marker has not fired, and what to try.

use std::time::Duration;

use profd_frameworks::known::FRAMEWORKS;
use profd_symbols::{most_alike, near_matches};

use super::markers::{Evidence, INJECTION_LIBRARY};
use crate::SECOND;
use crate::output::LateText;
use crate::plan::Plan;
use crate::steps::Marker;

const OTHERWISE: &str = "name the function that runs once a step with --step-on py:NAME or \
    symbol:NAME, or give the schedule in time, such as --active 5s";

fn list(title: &str, names: &[String]) -> String {
    match names.is_empty() {
        true => String::new(),
        false => format!("; {title}: {}", names.join(", ")),
    }
}

/// How long a schedule waits for its first boundary before the user is told why it has not come.
pub(super) fn patience_ns(plan: &Plan, evidence: &Evidence) -> u64 {
    // A launched job has to load first.
    let usual_ns = if plan.is_launch() {
        10 * SECOND
    } else {
        5 * SECOND
    };
    let has_advice = plan.marker.is_auto() && !evidence.python.suggestions.is_empty();
    if has_advice { usual_ns / 2 } else { usual_ns }
}

/// For the user, while the session goes on.
pub(super) fn why_waiting(plan: &Plan, evidence: &Evidence) -> LateText {
    let cause = why_no_boundary(plan, evidence);
    let patience = Duration::from_nanos(plan.step_timeout_ns);
    let next = match plan.is_launch() {
        true => "Waiting for as long as the command runs".into(),
        false => format!("Waiting up to {patience:?} (--step-timeout)"),
    };
    Box::new(move || format!("no step so far: {}. {next}", cause()))
}

pub(super) fn why_no_boundary(plan: &Plan, evidence: &Evidence) -> LateText {
    let marker = &plan.marker;
    let is_probed = !evidence.found_in.is_empty();
    let labels = evidence.labels_seen.iter().map(|label| label.to_string());
    let text = match marker {
        Marker::None => "the recording has no marker".into(),
        Marker::Gpu(marker) => {
            let seen = evidence.gpu_names.keys().map(|(_, name)| name.to_string());
            marker.why_not_seen(
                evidence.found_in.contains(&INJECTION_LIBRARY),
                seen.collect(),
            )
        }
        Marker::Auto => why_no_automatic_marker(evidence),
        Marker::Symbol(_) if is_probed => format!(
            "{marker} was found, but the target did not call it; it may be inlined where it is used"
        ),
        Marker::Symbol(pattern) => {
            let (pattern, modules) = (pattern.clone(), evidence.unmatched.clone());
            return Box::new(move || {
                let near = list("near matches", &near_matches(&pattern, &modules));
                format!("symbol:{pattern} matches no function of the target{near}")
            });
        }
        Marker::Label(_) if !is_probed => format!(
            "--step-on {marker} needs PyTorch 1.8 or later, which the target has not loaded; {OTHERWISE}"
        ),
        Marker::Label(glob) => format!(
            "{marker} matches no label that the target opened{}",
            list("near matches", &most_alike(&glob.to_string(), labels))
        ),
        Marker::Python(_) if evidence.python_has_failed => format!("{marker} could not be watched"),
        Marker::Python(_) if !evidence.python.has_python => format!(
            "--step-on {marker} needs CPython 3.8 to 3.15, which the target has not run; \
                 name a native function with --step-on symbol:NAME"
        ),
        Marker::Python(_) if evidence.python.has_match => format!(
            "{marker} was found, but the target has not called it since; name a function that \
                 is called at each step, not the one that holds the loop"
        ),
        Marker::Python(_) => format!(
            "{marker} matches no Python function of the target{}",
            list("near matches", &evidence.python.suggestions)
        ),
    };
    Box::new(|| text)
}

fn why_no_automatic_marker(evidence: &Evidence) -> String {
    let cause = match &evidence.unknown_release {
        Some(problem) => problem.clone(),
        None if evidence.found_in.is_empty() => {
            let known = FRAMEWORKS.iter().filter(|one| !one.step_functions.is_empty());
            let names = Vec::from_iter(known.map(|one| one.name));
            let (last, others) = names.split_last().expect("some frameworks have markers");
            let others = others.join(", ");
            format!("--step-on auto knows {others} and {last}, and the target has loaded none of them")
        }
        None => "--step-on auto saw no loop of optimizer steps, backward passes, batches or compiled calls".into(),
    };
    let labels = evidence.labels_seen.iter().take(3);
    let labels = labels.map(|label| format!("label:{label}"));
    let functions = evidence.python.suggestions.iter().cloned();
    let option = |marker: String| {
        let quoted = shlex::try_quote(&marker).unwrap_or_default();
        format!("--step-on {quoted}")
    };
    let options: Vec<_> = functions.chain(labels).map(option).collect();
    match options.is_empty() {
        true => format!("{cause}; {OTHERWISE}"),
        false => format!("{cause}{}", list("these were seen firing", &options)),
    }
}
