//! The checks that a request must pass before it becomes a session.

use std::path::Path;

use profd_ebpf::Watch;

use crate::Error;
use crate::plan::{Plan, Scope};
use crate::processes::{GroupFinder, ProcessTable, Procfs, procfs};
use crate::session::Session;
use crate::sources::Source;
use crate::steps::Marker;

/// Refuses to autostart a process of a job that is being recorded. One whose parent has gone can be
/// told from a new job only by this.
pub(super) fn check_is_new_job(
    plan: &Plan,
    processes: &ProcessTable,
    sessions: &[Session],
) -> Result<(), Error> {
    let Scope::Started(pid) = plan.scope else {
        return Ok(());
    };
    let parent = (processes.by_pid.get(&pid)).map(|process| process.info.parent);
    let has_orphan = |session: &Session| {
        matches!(session.plan.scope, Scope::Started(root) if root != pid)
            && session.members.pids().any(|member| member == pid)
            && (processes.procfs.parent_and_birth(pid)).map(|(parent, _)| parent) != parent
    };
    match sessions.iter().any(has_orphan) {
        true => Err(Error::AlreadyExists("its job is being recorded".into())),
        false => Ok(()),
    }
}

/// Without eBPF, refuses a plan that has nothing to hope for from the GPU side alone. If the
/// programs should have loaded, that side alone must also be what was asked for.
pub(super) fn check_source(source: &dyn Source, procfs: Procfs, plan: &Plan) -> Result<(), Error> {
    let Some(why) = source.why_no_ebpf() else {
        return Ok(());
    };
    let is_out_of_reach = why.is_about_permission() || matches!(why, profd_ebpf::Error::Lacking(_));
    if !is_out_of_reach && plan.collectors.cpu {
        return Err(without_ebpf(why));
    }
    let may_use_gpu = !plan.collectors.cpu
        || match &plan.scope {
            Scope::Pids(pids) => any_has_cuda(procfs, pids),
            Scope::Launch { is_strict, .. } => !is_strict || Path::new("/dev/nvidiactl").exists(),
            Scope::Group(group) => GroupFinder::new(procfs, group)
                .is_ok_and(|mut finder| any_has_cuda(procfs, &finder.heads(|_| true))),
            Scope::Cgroup(name) => procfs::cgroup_directory(name)
                .is_some_and(|cgroup| any_has_cuda(procfs, &procfs::cgroup_members(&cgroup))),
            Scope::Started(_) | Scope::All => false,
        };
    if !may_use_gpu {
        return Err(Error::Precondition(why.to_string()));
    }
    if plan.schedule.counts_steps() && !matches!(plan.marker, Marker::Gpu(_)) {
        return Err(Error::Precondition(format!(
            "{why}. Until then, GPU work alone can be recorded, with the schedule in time or with --step-on nvtx:GLOB, kernel:GLOB, graph or profiler"
        )));
    }
    Ok(())
}

/// Has the source load the programs of the plan's collectors and of its Python marker.
pub(super) fn prepare_source(source: &mut dyn Source, plan: &Plan) -> Result<(), Error> {
    let options = &plan.collectors;
    let ways = Watch {
        stacks: options.cpu,
        waits: options.cpu && options.waits,
        counters: options.cpu && !options.counters.is_empty(),
        faults: options.memory,
        ..Watch::default()
    };
    source.prepare(ways).map_err(|why| without_ebpf(&why))?;
    let names_python = matches!(plan.marker, Marker::Python(_)) || plan.request_on.is_some();
    let watchpoints = source.watchpoints().filter(|_| names_python);
    let prepared = watchpoints.map_or(Ok(()), |all| all.prepare_for_calls());
    prepared.map_err(|why| Error::Precondition(why.to_string()))
}

fn without_ebpf(why: &profd_ebpf::Error) -> Error {
    Error::Precondition(format!(
        "{why}. Until then, --gpu-only records GPU work without eBPF"
    ))
}

/// Whether one of these processes, or of their descendants, has loaded the CUDA driver.
fn any_has_cuda(procfs: Procfs, pids: &[u32]) -> bool {
    let (mut children, mut pending) = (procfs.children(), pids.to_vec());
    while let Some(pid) = pending.pop() {
        let mappings = procfs::executable_mappings(&procfs.directory(pid));
        let mut names = mappings
            .iter()
            .filter_map(|mapping| mapping.path.file_name());
        if names.any(|name| name.as_encoded_bytes().starts_with(b"libcuda.so")) {
            return true;
        }
        pending.extend(children.remove(&pid).into_iter().flatten());
    }
    false
}
