//! Who is asking, and what they may see.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Group, Uid, User};
use profd_ebpf::Credentials;
use tonic::Status;

use crate::process::procfs;

#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) uid: u32,
    gid: u32,
    /// In the engine's PID namespace, or 0 if it cannot be seen from there.
    pid: u32,
    is_privileged: bool,
    /// For the log.
    pub(crate) origin: String,
}

nix::ioctl_none!(parent_namespace, 0xb7, 2);

fn pid_namespace(pid: u32) -> Option<File> {
    File::open(procfs::directory(pid).join("ns/pid")).ok()
}

fn inode(namespace: &File) -> Option<u64> {
    Some(namespace.metadata().ok()?.ino())
}

fn parent(namespace: &File) -> Option<File> {
    // SAFETY: this request takes no argument, and returns a new descriptor that nothing else owns.
    unsafe {
        Some(File::from_raw_fd(
            parent_namespace(namespace.as_raw_fd()).ok()?,
        ))
    }
}

impl Caller {
    /// The members of `privileged_group` may record any process.
    pub(crate) fn new(uid: u32, gid: u32, pid: u32, privileged_group: &str) -> Self {
        let is_in_group = || {
            let group = Group::from_name(privileged_group).ok()??;
            let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
            Some(
                group.gid.as_raw() == gid
                    || user.is_some_and(|user| group.mem.contains(&user.name)),
            )
        };
        let is_privileged = uid == 0 || is_in_group() == Some(true);
        Self {
            uid,
            gid,
            pid,
            is_privileged,
            origin: format!("pid {pid}"),
        }
    }

    /// One who is not a process on this host, and so names pids as the daemon does.
    pub(crate) fn from_afar(uid: u32, gid: u32, privileged_group: &str, origin: String) -> Self {
        Self {
            origin,
            ..Self::new(uid, gid, std::process::id(), privileged_group)
        }
    }

    /// The same caller, who has shown that they could be root.
    pub(crate) fn trusted(self) -> Self {
        Self {
            is_privileged: true,
            ..self
        }
    }

    /// The engine's own process, which may do whatever its capabilities allow.
    pub(crate) fn embedded() -> Self {
        Self {
            uid: nix::unistd::geteuid().as_raw(),
            gid: nix::unistd::getegid().as_raw(),
            pid: std::process::id(),
            is_privileged: true,
            origin: "the engine".into(),
        }
    }

    pub(crate) fn is_privileged(&self) -> bool {
        self.is_privileged
    }

    pub(crate) fn is_process(&self, pid: u32) -> bool {
        self.pid == pid
    }

    /// Whether the caller could trace the process of which `tid` is a thread.
    pub(crate) fn may_record(&self, tid: u32, credentials: Credentials) -> bool {
        let own = Credentials {
            uids: [self.uid; 3],
            gids: [self.gid; 3],
        };
        // One that has just exited has no owner left to ask about.
        let is_traceable = || {
            procfs::owner(tid) == Some(self.uid)
                || procfs::Status::of(tid).is_none_or(|status| !status.has_memory)
        };
        self.is_privileged || credentials == own && is_traceable()
    }

    /// False for a process that has ended.
    pub(crate) fn may_record_now(&self, pid: u32) -> bool {
        procfs::live_thread(pid).is_some_and(|(tid, now)| self.may_record(tid, now.credentials))
    }

    /// The engine's id for the process that the caller knows as `pid`.
    pub(crate) fn resolve(&self, pid: u32) -> Result<Option<u32>, Status> {
        let caller = procfs::Status::of(self.pid).ok_or_else(|| {
            Status::failed_precondition(
                "the daemon cannot see the caller's PID namespace; run it in the host's, or use --embedded",
            )
        })?;
        let depth = caller.nested_ids.len() - 1;
        if depth == 0 {
            return Ok(Some(pid));
        }
        let namespace = pid_namespace(self.pid).as_ref().and_then(inode);
        Ok(procfs::pids().find(|&candidate| {
            let ids = procfs::Status::of(candidate)
                .map(|status| status.nested_ids)
                .unwrap_or_default();
            // Sibling containers use the same numbers, so it must also be in the caller's namespace.
            let mut enclosing = std::iter::successors(pid_namespace(candidate), parent);
            ids.get(depth) == Some(&pid)
                && enclosing.any(|found| inode(&found).is_some_and(|i| Some(i) == namespace))
        }))
    }
}
