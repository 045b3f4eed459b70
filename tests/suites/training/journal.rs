//! Reads the log that `jobs/journal.py` writes.

use std::collections::BTreeMap;

use profd_tests::Finished;

pub struct Journal(Finished);

pub fn last_number(line: &str) -> u64 {
    let last = line.rsplit(' ').next().unwrap();
    last.parse().unwrap_or(0)
}

impl Journal {
    pub fn new(log: Finished) -> Self {
        Self(log)
    }

    /// The processes that step, by pid.
    pub fn ranks(&self) -> BTreeMap<u64, Option<u64>> {
        let steppers = self
            .0
            .logged("step ")
            .into_iter()
            .map(|line| (line[0], None));
        let ranked = self.0.logged("rank ").into_iter();
        steppers
            .chain(ranked.map(|line| (line[0], Some(line[1]))))
            .collect()
    }

    /// The number of the step whose update was between its last hook and its return at this time.
    pub fn step_ending_at(&self, pid: u64, time_ns: u64) -> u64 {
        let all = self.0.logged("step ");
        let own =
            (all.iter()).find(|line| line[0] == pid && (line[2]..=line[3]).contains(&time_ns));
        own.unwrap_or_else(|| panic!("no update of {pid} ends at {time_ns}: {all:?}"))[1]
    }

    /// How long a phase's timers ran within these spans, each a pid, a start and an end, and for how
    /// much of that time their thread was on a CPU.
    pub fn time_in(&self, phase: &str, spans: &[(u64, u64, u64)]) -> [f64; 2] {
        let (mut wall_ns, mut cpu_ns) = (0.0, 0.0);
        for timer in self.0.logged(&format!("{phase} ")) {
            for &(_, start_ns, end_ns) in spans.iter().filter(|(pid, ..)| *pid == timer[0]) {
                let within_ns = end_ns.min(timer[2]).saturating_sub(start_ns.max(timer[1])) as f64;
                wall_ns += within_ns;
                cpu_ns += within_ns * timer[3] as f64 / (timer[2] - timer[1]) as f64;
            }
        }
        [wall_ns, cpu_ns]
    }
}
