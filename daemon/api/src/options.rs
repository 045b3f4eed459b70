//! The options that say what a session keeps, for `record`, `run` and `PROFD_AUTOSTART`.

use std::time::Duration;

use clap::{Args, value_parser};

use crate::proto::{Amount, RecordRequest, Schedule, amount::Unit};

const SCHEDULE: &str = "Schedule (each N is a count of steps, such as 6, or a time, such as 2s)";
const TRIGGERS: &str = "Watching for long";
const HIGHEST_RANK: u32 = 1 << 20;

#[derive(Args)]
pub struct Options {
    /// The longest time to record, such as 500ms or 2m
    #[arg(short, long, value_name = "T", value_parser = positive_time)]
    duration: Option<u64>,
    /// Begin this much later, and on all hosts together
    #[arg(long, value_name = "T", value_parser = time)]
    delay: Option<u64>,
    /// Leave the session with the daemon, and print its id for `fetch` and the like
    #[arg(long)]
    detach: bool,
    /// Samples per CPU-second [default: 499; 99 with --trigger; 19 for --all]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = value_parser!(u32).range(1..))]
    frequency: Option<u32>,
    /// Leave out descendants, present and future
    #[arg(long)]
    no_children: bool,
    /// Record only these ranks, such as 0,4-7
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = rank_range)]
    ranks: Vec<(u32, u32)>,
    /// The name to use for this host in file names
    #[arg(long, value_name = "NAME")]
    worker_name: Option<String>,
    /// Load the GPU library into running CUDA processes that were started without it
    #[arg(long)]
    attach: bool,
    /// A call of this function is a request: py:GLOB or symbol:GLOB [default: found in known servers]
    #[arg(long, value_name = "MARKER")]
    request_on: Option<String>,
    /// Count and time every call of these native functions; may be given again
    #[arg(long, value_name = "GLOB")]
    trace_fn: Vec<String>,
    /// Count and time every operator, by the shapes of its arguments
    #[arg(long)]
    record_shapes: bool,
    /// Count these perf events for each step and traced call, such as page-faults,instructions
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    counters: Vec<String>,
    /// Record each tensor, array and CUDA allocation, to see what the peak of memory is made of
    #[arg(long)]
    profile_memory: bool,
    /// Take no CPU samples; this works even where eBPF is not permitted
    #[arg(long)]
    gpu_only: bool,
    /// Store command lines whole, with any secret in their arguments
    #[arg(long)]
    keep_arguments: bool,

    /// Stay armed, and keep only what surrounds these events: slow[:FACTOR], stall[:TIME], memory[:PERCENT] or exit
    #[arg(long, value_name = "T", value_delimiter = ',', help_heading = TRIGGERS)]
    trigger: Vec<String>,
    /// End after this many events, not counting the first chore of each kind; 0 goes on [default: 1]
    #[arg(long, value_name = "N", requires = "trigger", help_heading = TRIGGERS)]
    max_triggers: Option<u32>,
    /// Give the job's step times to Prometheus through the daemon, and keep nothing but what --trigger catches
    #[arg(long, help_heading = TRIGGERS)]
    metrics: bool,

    /// Ignore this much before the first cycle
    #[arg(long, value_name = "N", value_parser = amount, help_heading = SCHEDULE)]
    skip_first: Option<Amount>,
    /// Watch only the marker for this long, at the start of each cycle
    #[arg(long, value_name = "N", value_parser = amount, help_heading = SCHEDULE)]
    wait: Option<Amount>,
    /// Then collect for this long, but keep nothing
    #[arg(long, value_name = "N", value_parser = amount, help_heading = SCHEDULE)]
    warmup: Option<Amount>,
    /// Then keep this much
    #[arg(long, value_name = "N", value_parser = amount, help_heading = SCHEDULE)]
    active: Option<Amount>,
    /// How many cycles; 0 goes on until stopped
    #[arg(long, value_name = "CYCLES", default_value_t = 1, help_heading = SCHEDULE)]
    repeat: u32,
    /// Leave out the first cycle's wait
    #[arg(long, help_heading = SCHEDULE)]
    skip_first_wait: bool,
    /// What marks a step: auto, label:GLOB, py:GLOB, symbol:GLOB, nvtx:GLOB, kernel:GLOB, graph or profiler
    #[arg(long, value_name = "MARKER", default_value = "auto", help_heading = SCHEDULE)]
    step_on: String,
    /// How many markers make one step
    #[arg(long, value_name = "MARKERS", default_value_t = 1, value_parser = value_parser!(u32).range(1..), help_heading = SCHEDULE)]
    step_every: u32,
    /// Give up when no boundary comes for this long
    #[arg(long, value_name = "T", default_value = "2m", value_parser = positive_time, help_heading = SCHEDULE)]
    step_timeout: u64,
}

impl Options {
    /// Adds these options to a request that names its target.
    pub fn request(&self, target: RecordRequest) -> RecordRequest {
        RecordRequest {
            no_children: self.no_children,
            ranks: each_once(self.ranks.clone()),
            frequency_hz: self.frequency.unwrap_or(0),
            duration_ns: self.duration.unwrap_or(0),
            delay_ns: self.delay.unwrap_or(0),
            detach: self.detach,
            schedule: Some(Schedule {
                skip_first: self.skip_first,
                wait: self.wait,
                warmup: self.warmup,
                active: self.active,
                repeat: self.repeat,
                skip_first_wait: self.skip_first_wait,
            }),
            step_on: self.step_on.clone(),
            step_every: self.step_every,
            step_timeout_ns: self.step_timeout,
            worker_name: self.worker_name.clone().unwrap_or_default(),
            attach: self.attach,
            profile_memory: self.profile_memory,
            gpu_only: self.gpu_only,
            keep_arguments: self.keep_arguments,
            request_on: self.request_on.clone().unwrap_or_default(),
            trace_fn: self.trace_fn.clone(),
            record_shapes: self.record_shapes,
            counters: self.counters.clone(),
            triggers: self.trigger.clone(),
            max_triggers: (self.max_triggers).unwrap_or(u32::from(!self.trigger.is_empty())),
            metrics: self.metrics,
            ..target
        }
    }
}

/// In nanoseconds. A bare number is seconds.
fn time(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let length = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // As typed first, because `M` is months. The zero lets it begin with a point.
        Err(_) => (humantime::parse_duration(text).ok()).or_else(|| {
            let zero = if text.starts_with('.') { "0" } else { "" };
            humantime::parse_duration(&format!("{zero}{}", text.to_lowercase())).ok()
        }),
    };
    length
        .and_then(|length| length.as_nanos().try_into().ok())
        .ok_or_else(|| "give a time such as 500ms, 0.2s or 2m".into())
}

pub fn positive_time(text: &str) -> Result<u64, String> {
    Some(time(text)?)
        .filter(|&ns| ns > 0)
        .ok_or_else(|| "the time must be more than zero".into())
}

fn amount(text: &str) -> Result<Amount, String> {
    let unit = match text.trim().parse() {
        Ok(steps) => Some(Unit::Steps(steps)),
        // Without a unit, 1.5 could be steps or seconds.
        Err(_) if text.trim().parse::<f64>().is_ok() => None,
        Err(_) => time(text).ok().map(Unit::Ns),
    };
    unit.map(|unit| Amount { unit: Some(unit) })
        .ok_or_else(|| "give a whole number of steps, such as 6, or a time, such as 2s".into())
}

fn rank_range(text: &str) -> Result<(u32, u32), String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok());
    range
        .filter(|&(first, last)| first <= last && last < HIGHEST_RANK)
        .ok_or_else(|| format!("give ranks under {HIGHEST_RANK} and ranges of them, such as 0,4-7"))
}

/// Ranges that overlap would otherwise let a short text stand for gigabytes.
fn each_once(mut ranges: Vec<(u32, u32)>) -> Vec<u32> {
    ranges.sort_unstable();
    let mut ranks: Vec<u32> = Vec::new();
    for (first, last) in ranges {
        let next = ranks.last().map_or(0, |rank| rank + 1);
        ranks.extend(first.max(next)..=last);
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, ms) in [
            ("500ms", 500),
            ("0.2s", 200),
            ("2m", 120_000),
            ("3", 3000),
            ("1.5", 1500),
            ("1m30s", 90_000),
            (".2s", 200),
            ("2MIN", 120_000),
            (" 500 MS", 500),
        ] {
            assert_eq!(positive_time(text), Ok(ms * 1_000_000), "{text}");
        }
        for text in ["", "s", "0", "-1", "nan", "inf", "1e30", "5 parsecs"] {
            assert!(positive_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_amount_is_steps() {
        assert_eq!(amount("6").unwrap().unit, Some(Unit::Steps(6)));
        assert_eq!(amount("6s").unwrap().unit, Some(Unit::Ns(6_000_000_000)));
        assert!(amount("1.5").is_err());
        assert!(amount("-2").is_err());
    }

    #[test]
    fn ranks_that_are_given_again_count_once() {
        assert_eq!(
            each_once(vec![(4, 6), (0, 0), (5, 7), (4, 4)]),
            [0, 4, 5, 6, 7]
        );
    }
}
