//! Attaches loaded programs. Closing a link detaches its program.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_cmd};

use crate::object::{Hook, Object};
use crate::perf;
use crate::syscall::{create_descriptor, empty_attributes};

/// Attaches a program to the tracepoint for which it was loaded.
pub(crate) fn attach_to_tracepoint(program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attributes = empty_attributes();
    attributes.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: the attributes hold no address.
    unsafe { create_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// Reading the file runs the program, and gives what it writes.
pub(crate) fn open_iterator(program: BorrowedFd) -> io::Result<File> {
    let mut attributes = empty_attributes();
    attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    attributes.link_create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
    // SAFETY: the attributes hold no address.
    let link = unsafe { create_descriptor(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }?;
    let mut attributes = empty_attributes();
    attributes.iter_create.link_fd = link.as_raw_fd() as u32;
    // SAFETY: the attributes hold no address.
    unsafe { create_descriptor(bpf_cmd::BPF_ITER_CREATE, &mut attributes) }.map(File::from)
}

/// What the kernel's `uprobe_multi` can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MultiSupport {
    None,
    /// Given a pid, it reports that process's main thread alone, so it is of use only without one.
    ForFiles,
    /// Its pid filter works. That was fixed in 6.10, and in later stable releases of 6.6 and 6.9.
    ForProcesses,
}

/// A uprobe made as a perf event waits for a lock that any other tracer holds while it removes
/// one of its own, and that removal waits for a held thread. `uprobe_multi` takes no such lock.
pub(crate) struct UprobeProgram {
    fd: OwnedFd,
    is_multi: bool,
}

impl UprobeProgram {
    pub(crate) fn load(object: &Object, name: &str, is_multi: bool) -> io::Result<Self> {
        let hook = if is_multi {
            Hook::UprobeMulti
        } else {
            Hook::Uprobe
        };
        let fd = object.load(name, hook)?;
        Ok(Self { fd, is_multi })
    }

    /// Tests the kernel by asking for a link to a directory. With `uprobe_multi`, it answers EBADF.
    /// The patch that fixed the pid filter also made it answer EINVAL first for a negative pid.
    pub(crate) fn multi_support(&self) -> MultiSupport {
        let objection = |pid| self.link(c"/", &[0], &[0], pid).err()?.raw_os_error();
        match (objection(None), objection(Some(u32::MAX))) {
            (Some(libc::EBADF), Some(libc::EINVAL)) => MultiSupport::ForProcesses,
            (Some(libc::EBADF), _) => MultiSupport::ForFiles,
            _ => MultiSupport::None,
        }
    }

    /// Returns the link. It can have several probes only if the program is for `uprobe_multi`.
    /// With `task`, only that task's process is probed.
    pub(crate) fn attach(
        &self,
        file: BorrowedFd,
        offsets: &[u64],
        cookies: &[u64],
        task: Option<u32>,
    ) -> io::Result<OwnedFd> {
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        self.link(&path, offsets, cookies, task)
    }

    fn link(
        &self,
        path: &CStr,
        offsets: &[u64],
        cookies: &[u64],
        task: Option<u32>,
    ) -> io::Result<OwnedFd> {
        assert!(offsets.len() == cookies.len() && (self.is_multi || offsets.len() == 1));
        let event = (!self.is_multi)
            .then(|| perf::open_uprobe(path, offsets[0], task))
            .transpose()?;
        let mut attributes = empty_attributes();
        // SAFETY: every variant of the union is plain integers.
        let fields = unsafe { &mut attributes.link_create };
        fields.__bindgen_anon_1.prog_fd = self.fd.as_raw_fd() as u32;
        if let Some(event) = &event {
            fields.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
            fields.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
            fields.__bindgen_anon_3.perf_event.bpf_cookie = cookies[0];
        } else {
            fields.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
            fields.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
            fields.__bindgen_anon_3.uprobe_multi.offsets = offsets.as_ptr() as u64;
            fields.__bindgen_anon_3.uprobe_multi.cookies = cookies.as_ptr() as u64;
            fields.__bindgen_anon_3.uprobe_multi.cnt = offsets.len() as u32;
            fields.__bindgen_anon_3.uprobe_multi.pid = task.unwrap_or(0);
        }
        // SAFETY: the path, the offsets and the cookies outlive the call, both lists have `cnt`
        // entries, and the command returns a descriptor.
        unsafe { create_descriptor(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
    }
}
