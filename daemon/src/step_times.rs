//! The step times of the jobs that have asked, with `--metrics`, to be among the daemon's metrics.

use std::collections::BTreeMap;
use std::sync::Mutex;

use profd_analysis::history::History;
use profd_ebpf::monotonic_ns;
use profd_engine::lock;

use crate::metrics::{Gauge, Labels};

const LONGEST_NAME: usize = 64;

struct Series {
    labels: Labels,
    median_ns: u64,
    steps: u64,
    last_ns: u64,
}

/// By session.
static ALL: Mutex<BTreeMap<u64, Vec<Series>>> = Mutex::new(BTreeMap::new());

/// One session's series, which go when it does.
#[derive(Default)]
pub(crate) struct StepTimes {
    pub session: u64,
}

impl StepTimes {
    pub fn update(&self, history: &History) {
        let live = (history.paces.iter()).filter(|(_, pace)| pace.ended_ns.is_none());
        let series = live.filter_map(|(id, pace)| {
            let process = history.processes.get(id)?;
            let names = [&history.header.worker_name, &process.pod, &process.name];
            let name = names.into_iter().find(|name| !name.is_empty());
            let plain = |c: char| {
                if c == '"' || c == '\\' || c.is_control() {
                    '_'
                } else {
                    c
                }
            };
            let name = name.into_iter().flat_map(|name| name.chars().map(plain));
            Some(Series {
                labels: [
                    ("session", self.session.to_string()),
                    ("name", name.take(LONGEST_NAME).collect()),
                    ("pid", process.pid.to_string()),
                    (
                        "rank",
                        process.rank.map_or(String::new(), |rank| rank.to_string()),
                    ),
                ],
                median_ns: pace.median_ns()?.0,
                steps: pace.last().number + 1,
                last_ns: pace.last().end_ns,
            })
        });
        let series = series.collect();
        lock(&ALL).insert(self.session, series);
    }
}

impl Drop for StepTimes {
    fn drop(&mut self) {
        lock(&ALL).remove(&self.session);
    }
}

/// Those of one name come together.
pub(crate) fn gauges() -> Vec<(Gauge, Labels)> {
    let (all, now_ns) = (lock(&ALL), monotonic_ns());
    let of_one = |one: &Series| {
        let silent_ns = now_ns.saturating_sub(one.last_ns);
        [
            (
                "profd_job_step_seconds",
                "The median of a process's last 64 steps",
                one.median_ns as f64 / 1e9,
            ),
            (
                "profd_job_steps_total",
                "The steps that a process has been seen to make",
                one.steps as f64,
            ),
            (
                "profd_job_since_step_seconds",
                "The time since a process's last step",
                silent_ns as f64 / 1e9,
            ),
        ]
        .map(|gauge| (gauge, one.labels.clone()))
    };
    let mut gauges = Vec::from_iter(all.values().flatten().flat_map(of_one));
    gauges.sort_by_key(|((name, ..), _)| *name);
    gauges
}
