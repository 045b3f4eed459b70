//! Finds the processes that are worth recording. It needs no privilege for the caller's own.

use nix::unistd::{Uid, User};
use profd_frameworks::command_line;
use profd_frameworks::known::FRAMEWORKS;
use profd_symbols::Modules;

use crate::processes::rank::{Ranks, Reader};
use crate::processes::{PROC, Process};

/// A running process that is worth recording.
pub struct Candidate {
    pub pid: u32,
    pub user: String,
    pub rank: Option<u32>,
    pub python: Option<String>,
    pub framework: Option<String>,
    pub has_cuda: bool,
    pub is_injected: bool,
    pub command: String,
}

pub fn survey(keeps_arguments: bool) -> std::io::Result<Vec<Candidate>> {
    profd_symbols::allow_many_files()?;
    let mut modules = Modules::new(profd_symbols::PATIENCE);
    // Kept until the end, so that a file that many map is read once.
    let mut processes: Vec<_> = PROC
        .pids()
        .filter_map(|pid| Process::read(PROC, pid, &mut modules, 0).ok())
        .collect();
    let (mut ranks, reader) = (Ranks::default(), Reader::default());
    for process in &processes {
        ranks.add(&process.info, reader.claim(process));
    }
    ranks.settle();
    for process in &mut processes {
        ranks.apply(&mut process.info);
    }
    Ok(processes
        .iter()
        .filter_map(|process| describe(process, keeps_arguments))
        .collect())
}

/// The pids of a process and its ancestors, nearest first.
pub fn ancestors(pid: u32) -> Vec<u32> {
    PROC.lineage(pid).map(|(pid, _)| pid).collect()
}

fn describe(process: &Process, keeps_arguments: bool) -> Option<Candidate> {
    let maps = |start: &str| {
        let mut names = process
            .image
            .space
            .modules()
            .filter_map(|module| module.path.rsplit('/').next());
        names.any(|name| name.starts_with(start))
    };
    let loaded = FRAMEWORKS
        .iter()
        .filter(|one| one.libraries.iter().any(|name| maps(name)));
    let frameworks = Vec::from_iter(loaded.map(|one| one.name));
    let python = process.python().map(|(python, _)| python.version());
    if python.is_none() && frameworks.is_empty() && !process.image.has_cuda {
        return None;
    }
    let uid = PROC.status(process.info.pid)?.credentials.uids[0];
    let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
    Some(Candidate {
        pid: process.info.pid,
        user: user.map_or_else(|| uid.to_string(), |user| user.name),
        rank: process.info.rank,
        python,
        framework: (!frameworks.is_empty()).then(|| frameworks.join(", ")),
        has_cuda: process.image.has_cuda,
        is_injected: process.image.is_injected,
        command: match keeps_arguments {
            true => process.info.command.join(" "),
            false => command_line::without_values(&process.info.command).join(" "),
        },
    })
}
