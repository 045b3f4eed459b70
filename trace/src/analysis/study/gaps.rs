//! Walks each GPU's work in order of time: divides that time up, and finds the gaps.

use std::io;

use super::Device;
use super::lead::{Lead, OUTSIDE};
use super::spans::{self, IDLE, NO_THREAD, Span, Work};
use crate::sorter::{Sorted, Sorter};

/// How much later than the quickest one a launch may start its work, and still be why it was late.
const LATENCY_SLACK_NS: u64 = 50_000;

pub fn find(
    mut work: Sorted<Work>,
    devices: &mut [Device],
    leads: &[Lead<'_>],
    gaps: &mut Sorter<Span>,
) -> io::Result<()> {
    while let Some(first) = work.peek().copied() {
        let device = &mut devices[first.device as usize];
        let lead = &leads[device.lead];
        if device.latency_ns == u64::MAX {
            device.latency_ns = 0;
        }
        device.parts = vec![[0.0; 4]; lead.buckets.len()];
        let (mut now_ns, mut cycle) = (first.start_ns, first.cycle);
        // For each class, the end of the work that has started.
        let mut reached_ns = [0; IDLE];
        loop {
            let next = work.peek().copied().filter(|op| op.device == first.device);
            let until_ns = next.map_or(u64::MAX, |op| op.start_ns);
            for (class, &end_ns) in reached_ns.iter().enumerate() {
                now_ns = device.spend(lead, class, now_ns, end_ns.min(until_ns));
            }
            let Some(op) = next else { break };
            work.pop()?;
            // What the GPU did between two cycles was not recorded.
            if now_ns < op.start_ns && op.cycle == cycle {
                device.spend(lead, IDLE, now_ns, op.start_ns);
                for gap in blame(&op, now_ns, device.latency_ns) {
                    gaps.push(gap)?;
                }
            }
            (now_ns, cycle) = (op.start_ns, op.cycle);
            let reached_ns = &mut reached_ns[op.class as usize];
            *reached_ns = op.end_ns.max(*reached_ns);
        }
    }
    Ok(())
}

impl Device {
    /// Returns the later of the two times.
    fn spend(&mut self, lead: &Lead<'_>, class: usize, start_ns: u64, end_ns: u64) -> u64 {
        let [from_ns, to_ns] = [start_ns, end_ns].map(|ns| ns.saturating_sub(self.latency_ns));
        for (period, from_ns, to_ns) in lead.pieces(from_ns, to_ns) {
            self.parts[period.map_or(OUTSIDE, |one| one.bucket)][class] += (to_ns - from_ns) as f64;
        }
        start_ns.max(end_ns)
    }
}

/// The gap before `op`, moved back to when a launch could have prevented it. Only the part up to
/// the launch is its thread's doing.
fn blame(op: &Work, idle_since_ns: u64, latency_ns: u64) -> impl Iterator<Item = Span> {
    let [start_ns, end_ns] = [idle_since_ns, op.start_ns].map(|ns| ns.saturating_sub(latency_ns));
    let launched_ns = match op.launch_end_ns {
        ns if ns <= start_ns => start_ns,
        ns if ns.saturating_add(LATENCY_SLACK_NS) >= end_ns => end_ns,
        ns => ns,
    };
    let rest = if op.thread == NO_THREAD {
        spans::UNEXPLAINED
    } else {
        spans::QUEUED
    };
    let parts = [
        (spans::UNLAUNCHED, start_ns, launched_ns),
        (rest, launched_ns, end_ns),
    ];
    let parts = parts
        .into_iter()
        .filter(|(_, from_ns, to_ns)| from_ns < to_ns);
    parts.map(move |(state, from_ns, to_ns)| Span {
        state,
        other: op.device,
        gap_us: ((end_ns - start_ns) / 1000).try_into().unwrap_or(u32::MAX),
        ..Span::new(spans::GAP, op.thread, (from_ns, to_ns), op.site)
    })
}
