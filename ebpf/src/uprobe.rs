//! Loads uprobe programs for `uprobe_multi` links, which aya can relocate but not load.
//!
//! A uprobe made as a perf event waits for a lock that any other tracer holds while it removes
//! one of its own, and that removal waits for a held thread. These links take no such lock.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya::maps::Map;
use aya::{Btf, Ebpf};
use aya_obj::ProgramSection;
use aya_obj::generated::{BPF_F_SLEEPABLE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};

use crate::perf;

const VERIFIER_LOG_BYTES: usize = 1 << 20;

fn empty_attributes() -> bpf_attr {
    // SAFETY: the union holds only integers, and the kernel wants unused fields to be zero.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// `command` must return a descriptor, and the addresses in `attributes` must be valid for it.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            attributes,
            size_of::<bpf_attr>(),
        )
    };
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(nix::errno::Errno::result(fd)? as i32) })
}

/// An object file, relocated for this kernel and for maps that exist already.
pub(crate) struct Object {
    object: aya_obj::Object,
    types: OwnedFd,
}

impl Object {
    pub(crate) fn link(bytes: &[u8], owner: &Ebpf, kernel: &Btf) -> io::Result<Self> {
        let mut object = aya_obj::Object::parse(bytes).map_err(io::Error::other)?;
        let features = aya::features().btf().ok_or(io::ErrorKind::Unsupported)?;
        let types = object
            .fixup_and_sanitize_btf(features)
            .map_err(io::Error::other)?;
        let types = types.ok_or(io::ErrorKind::InvalidData)?.to_bytes();
        let mut attributes = empty_attributes();
        attributes.__bindgen_anon_7.btf = types.as_ptr() as u64;
        attributes.__bindgen_anon_7.btf_size = types.len() as u32;
        // SAFETY: `types` outlives the call.
        let types = unsafe { bpf(bpf_cmd::BPF_BTF_LOAD, &mut attributes) }?;

        object.relocate_btf(kernel).map_err(io::Error::other)?;
        let code: HashSet<_> = object
            .functions
            .keys()
            .map(|(section, _)| *section)
            .collect();
        let maps = std::mem::take(&mut object.maps);
        let shared = maps
            .iter()
            .filter_map(|(name, map)| match owner.map(name)? {
                Map::Array(data) | Map::HashMap(data) | Map::RingBuf(data) => {
                    Some((name.as_str(), data.fd().as_fd().as_raw_fd(), map))
                }
                _ => None,
            });
        object
            .relocate_maps(shared, &code)
            .map_err(io::Error::other)?;
        object.relocate_calls(&code).map_err(io::Error::other)?;
        Ok(Self { object, types })
    }

    pub(crate) fn load(&self, name: &str, is_multi: bool) -> io::Result<Program> {
        let program = &self.object.programs[name];
        let function = &self.object.functions[&program.function_key()];
        let functions = function.func_info.func_info_bytes();
        let mut log = vec![0_u8; VERIFIER_LOG_BYTES];
        let mut attributes = empty_attributes();
        // SAFETY: every variant of the union is plain integers.
        let fields = unsafe { &mut attributes.__bindgen_anon_3 };
        fields.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
        if matches!(program.section, ProgramSection::UProbe { sleepable: true }) {
            fields.prog_flags = BPF_F_SLEEPABLE;
        }
        if is_multi {
            fields.expected_attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
        }
        (fields.insns, fields.insn_cnt) = (
            function.instructions.as_ptr() as u64,
            function.instructions.len() as u32,
        );
        fields.license = program.license.as_ptr() as u64;
        fields.prog_btf_fd = self.types.as_raw_fd() as u32;
        (fields.func_info, fields.func_info_cnt) =
            (functions.as_ptr() as u64, function.func_info.num_info);
        fields.func_info_rec_size = function.func_info_rec_size as u32;
        (fields.log_level, fields.log_buf, fields.log_size) =
            (1, log.as_mut_ptr() as u64, log.len() as u32);
        // SAFETY: all the buffers outlive the call, and have the sizes given.
        let loaded = unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) };
        let fd = loaded.map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            io::Error::new(error.kind(), format!("{error}: {log}"))
        })?;
        Ok(Program { fd, is_multi })
    }
}

pub(crate) struct Program {
    fd: OwnedFd,
    is_multi: bool,
}

impl Program {
    /// Returns the link.
    pub(crate) fn attach(&self, file: BorrowedFd, offset: u64, cookie: u64) -> io::Result<OwnedFd> {
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let event = (!self.is_multi)
            .then(|| perf::open_uprobe(&path, offset))
            .transpose()?;
        let mut attributes = empty_attributes();
        // SAFETY: every variant of the union is plain integers.
        let fields = unsafe { &mut attributes.link_create };
        fields.__bindgen_anon_1.prog_fd = self.fd.as_raw_fd() as u32;
        if let Some(event) = &event {
            fields.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
            fields.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
            fields.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
        } else {
            fields.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
            fields.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
            fields.__bindgen_anon_3.uprobe_multi.offsets = &raw const offset as u64;
            fields.__bindgen_anon_3.uprobe_multi.cookies = &raw const cookie as u64;
            fields.__bindgen_anon_3.uprobe_multi.cnt = 1;
        }
        // SAFETY: the path, the offset and the cookie outlive the call.
        unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
    }
}
