//! The lines of a frame. They hold no control character.

use profd_analysis::live::{Job, State};
use profd_analysis::units::{bytes, counted, duration, whole_percent};
use profd_capture::names::printable;

use super::feeds::{Frame, Shown, job_name};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// A smaller change is not worth a figure, nor a smaller phase a name.
const NOTABLE: f64 = 0.05;

fn title(shown: &Shown) -> String {
    let (job, first) = (&shown.job, &shown.job.workers[0].process);
    let who = match job.workers.len() {
        1 => format!("pid {}", first.pid),
        count => format!(
            "{} under pid {}",
            counted(count as u64, "rank"),
            first.parent_pid
        ),
    };
    let hint = match job.state() {
        State::Stalled if job.workers.len() > 1 => {
            format!("; try `profctl dump --pid {}`", first.parent_pid)
        }
        State::Stalled => format!("; try `profctl dump --pid {}`", first.pid),
        _ => String::new(),
    };
    format!(
        "{} ({who} on {}): {}{hint}",
        job_name(first),
        shown.host,
        job.state().name()
    )
}

/// Bars from zero up, so that a steady job looks steady.
fn trend(lengths: &[u64]) -> String {
    let ([first, .., last], Some(&most)) = (lengths, lengths.iter().max()) else {
        return String::new();
    };
    let bar = |ns: &u64| BARS[(*ns as f64 / most.max(1) as f64 * 7.0).round() as usize];
    let change = *last as f64 / (*first).max(1) as f64 - 1.0;
    let change = match change.abs() < NOTABLE {
        true => "steady".into(),
        false => format!("{:+.0}%", 100.0 * change),
    };
    format!(" {} {change}", String::from_iter(lengths.iter().map(bar)))
}

fn resources(job: &Job) -> String {
    let gpu_bytes = job
        .gpu_bytes
        .map_or(String::new(), |used| format!(" with {}", bytes(used)));
    let parts = [
        Some(format!("CPU {:.0}%", 100.0 * job.cpus)),
        (job.gpu_busy).map(|busy| format!("GPU {} busy{gpu_bytes}", whole_percent(busy, 1.0))),
        Some(format!("memory {}", bytes(job.resident_bytes))),
        (job.workers.len() > 1).then(|| match job.slowest_rank {
            Some(rank) => format!("slowest rank {rank}"),
            None => "no rank is slower".into(),
        }),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// The phases or, outside a known framework, the costliest lines.
fn parts(job: &Job) -> String {
    let has_phases = job.phases.first().is_some_and(|(name, _)| name != "other");
    let all = if has_phases { &job.phases } else { &job.lines };
    let notable = all
        .iter()
        .filter(|(_, share)| *share >= NOTABLE)
        .take(if has_phases { 6 } else { 2 });
    Vec::from_iter(notable.map(|(name, share)| format!("{} {name}", whole_percent(*share, 1.0))))
        .join("; ")
}

/// Each job has this many lines.
pub const LINES_OF_A_JOB: usize = 6;

pub fn jobs(frame: &Frame, chosen: Option<usize>) -> Vec<String> {
    let block = |(at, shown): (usize, &Shown)| -> [String; LINES_OF_A_JOB] {
        let job = &shown.job;
        let unit = if job.workers[0].has_steps {
            "Step   "
        } else {
            "Request"
        };
        let mark = chosen.map_or("", |chosen| if chosen == at { "> " } else { "  " });
        [
            format!("{mark}{}", title(shown)),
            format!(
                "    {unit}  {}{}",
                duration(job.step_ns()),
                trend(&shown.trend)
            ),
            format!("    Goes to  {}", parts(job)),
            format!("    Uses     {}", resources(job)),
            format!("    Finding  {}", job.finding.as_deref().unwrap_or("none")),
            String::new(),
        ]
    };
    let lines = frame.jobs.iter().enumerate().flat_map(block);
    lines.map(|line| printable(&line)).collect()
}

pub fn hottest_lines(shown: &Shown) -> Vec<String> {
    let lines = shown.job.lines.iter();
    let lines = lines.map(|(what, share)| format!("{:6.1}%  {what}", 100.0 * share));
    let all = [title(shown), String::new()].into_iter().chain(lines);
    all.map(|line| printable(&line)).collect()
}

pub fn remarks(frame: &Frame) -> Vec<String> {
    let quiet = match (frame.quiet, frame.jobs.len()) {
        (0, 0) => Some("No process that you can see uses Python, a framework or CUDA.".into()),
        (0, _) => None,
        (count, _) => Some(format!(
            "No step or request was seen in {}; give --step-on, or try `profctl dump`.",
            counted(count as u64, "target")
        )),
    };
    (quiet.iter().chain(&frame.problems))
        .map(|line| printable(line))
        .collect()
}
