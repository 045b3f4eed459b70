//! Who is who on the timeline. Viewers know processes and threads by number alone, so numbers
//! that two hosts share are replaced.

use std::sync::Arc;

use profd_analysis::Recording;
use profd_analysis::capture::Capture;
use rustc_hash::{FxHashMap, FxHashSet};

/// Linux's ids end here.
const FIRST_SPARE_ID: u32 = 1 << 22;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Process {
    pub pid: u32,
    pub name: Arc<str>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Thread {
    pub process: Process,
    pub tid: u32,
    pub name: Arc<str>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Track {
    /// Beside the main thread of the process that counts them.
    Steps(Thread),
    /// Beside the main thread of the process that serves them.
    Requests(Thread),
    /// Ranges and API calls.
    Thread(Thread),
    Stacks(Thread),
    Stream {
        process: Process,
        device: u32,
        device_name: Arc<str>,
        stream: u32,
    },
}

/// A track has further lanes where its slices overlap without nesting.
pub struct Lane {
    /// Unique on the timeline.
    pub id: u64,
    pub track: Track,
    pub is_first: bool,
}

pub struct Identities<'a> {
    several_hosts: bool,
    /// By host and pid. The programs that one pid runs in turn share an entry. Imported traces
    /// seldom name their host, so their rank tells them apart.
    processes: FxHashMap<(&'a str, u32, Option<u32>), Process>,
    /// By the timeline's pid, and the real tid.
    threads: FxHashMap<(u32, u32), Thread>,
    pids: FxHashSet<u32>,
    tids: FxHashSet<u32>,
    spare_ids_used: u32,
}

impl<'a> Identities<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let mut hosts = recording.captures.iter().map(|one| &one.header.host);
        let first = hosts.next();
        let mut identities = Self {
            several_hosts: hosts.any(|host| Some(host) != first),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            pids: FxHashSet::default(),
            tids: FxHashSet::default(),
            spare_ids_used: 0,
        };
        // Newest first, so that a process goes by the name that its last exec gave it.
        for capture in &recording.captures {
            for &id in capture.processes.keys().rev() {
                identities.process(capture, Some(id));
            }
            for &id in capture.threads.keys().rev() {
                identities.thread(capture, id);
            }
        }
        identities
    }

    pub fn process(&mut self, capture: &'a Capture, id: Option<u32>) -> Process {
        let record = id.and_then(|id| capture.processes.get(&id));
        let host = capture.header.host.as_str();
        let real = record.map_or(0, |record| record.pid);
        let rank = record.and_then(|record| record.rank);
        let key = (host, real, rank.filter(|_| capture.is_imported));
        if let Some(process) = self.processes.get(&key) {
            return process.clone();
        }
        let mut name = record.map_or("[unknown]", |record| &record.name).to_owned();
        if let Some(rank) = rank {
            name += &format!(" (rank {rank})");
        }
        if let Some(record) = record.filter(|record| !record.pod.is_empty()) {
            let names = [&*record.pod_namespace, &record.pod, &record.container_name];
            name += &format!(" in {}", names.join("/").trim_end_matches('/'));
        }
        if self.several_hosts {
            name += &format!(" on {host}");
        }
        let pid = claim(&mut self.pids, real, &mut self.spare_ids_used);
        if pid != real {
            name += &format!(" (pid {real})");
        }
        let name = name.into();
        let entry = self.processes.entry(key);
        entry.or_insert(Process { pid, name }).clone()
    }

    pub fn thread(&mut self, capture: &'a Capture, id: u32) -> Thread {
        match capture.threads.get(&id) {
            Some(record) => {
                self.thread_by_tid(capture, Some(record.process), record.tid, &record.name)
            }
            None => self.thread_by_tid(capture, None, id | FIRST_SPARE_ID, "[unknown]"),
        }
    }

    pub fn main_thread(&mut self, capture: &'a Capture, process: u32) -> Thread {
        let pid = capture.pid_of(process);
        self.thread_by_tid(capture, Some(process), pid, "main")
    }

    fn thread_by_tid(
        &mut self,
        capture: &'a Capture,
        process: Option<u32>,
        tid: u32,
        name: &str,
    ) -> Thread {
        let process = self.process(capture, process);
        let entry = self.threads.entry((process.pid, tid));
        let thread = entry.or_insert_with(|| Thread {
            process,
            tid: claim(&mut self.tids, tid, &mut self.spare_ids_used),
            name: name.into(),
        });
        thread.clone()
    }
}

fn claim(taken: &mut FxHashSet<u32>, wanted: u32, spare_ids_used: &mut u32) -> u32 {
    if (1..FIRST_SPARE_ID).contains(&wanted) && taken.insert(wanted) {
        return wanted;
    }
    *spare_ids_used += 1;
    FIRST_SPARE_ID + *spare_ids_used
}
