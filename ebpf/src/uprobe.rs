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
/// The addresses in `attributes` must be valid for `command`.
unsafe fn command(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the caller vouches for the attributes.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            attributes,
            size_of::<bpf_attr>(),
        )
    };
    // nix has no name for the kernel's own ENOTSUPP, and would call it a success.
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result as i32),
    }
}

/// # Safety
/// The same, and `making` must return a descriptor.
unsafe fn bpf(making: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and nothing else owns the new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(command(making, attributes)?) })
}

/// For an array of perf events, which aya fills only with its own.
pub(crate) fn set_entry(map: BorrowedFd, key: u32, value: Option<u32>) -> io::Result<()> {
    let mut attributes = empty_attributes();
    attributes.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    attributes.__bindgen_anon_2.key = &raw const key as u64;
    let mut action = bpf_cmd::BPF_MAP_DELETE_ELEM;
    if let Some(value) = &value {
        attributes.__bindgen_anon_2.__bindgen_anon_1.value = std::ptr::from_ref(value) as u64;
        action = bpf_cmd::BPF_MAP_UPDATE_ELEM;
    }
    // SAFETY: such a map's keys and values have four bytes, and these outlive the call.
    unsafe { command(action, &mut attributes) }.map(drop)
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
                Map::Array(data)
                | Map::HashMap(data)
                | Map::LruHashMap(data)
                | Map::PerCpuArray(data)
                | Map::PerfEventArray(data)
                | Map::RingBuf(data) => Some((name.as_str(), data.fd().as_fd().as_raw_fd(), map)),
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
        fields.func_info = functions.as_ptr() as u64;
        // In a program that calls no function, `num_info` counts those of its whole section.
        fields.func_info_cnt = function.func_info.func_info.len() as u32;
        fields.func_info_rec_size = function.func_info_rec_size as u32;
        // SAFETY: all the buffers outlive the call, and have the sizes given.
        let loaded = unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) };
        let fd = loaded.map_err(|error| {
            // The log slows the verifier, so it is asked for only now.
            let mut log = vec![0_u8; VERIFIER_LOG_BYTES];
            attributes.__bindgen_anon_3.log_level = 1;
            attributes.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
            attributes.__bindgen_anon_3.log_size = log.len() as u32;
            // SAFETY: as above.
            let _ = unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) };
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
    /// Returns the link. It can have several probes only if the program is for `uprobe_multi`.
    pub(crate) fn attach(
        &self,
        file: BorrowedFd,
        offsets: &[u64],
        cookies: &[u64],
    ) -> io::Result<OwnedFd> {
        assert!(offsets.len() == cookies.len() && (self.is_multi || offsets.len() == 1));
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let event = (!self.is_multi)
            .then(|| perf::open_uprobe(&path, offsets[0]))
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
        }
        // SAFETY: the path, the offsets and the cookies outlive the call.
        unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
    }
}
