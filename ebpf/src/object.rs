//! Makes an object file's maps, and loads its programs.
//!
//! aya parses and relocates them. Its own loader would parse all of the kernel's types first, and
//! cannot load a program for `uprobe_multi`.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use aya::maps::{Map, MapData, MapError};
use aya_obj::generated::{
    BPF_CALL, BPF_F_SLEEPABLE, BPF_JMP, BPF_PSEUDO_KFUNC_CALL, bpf_attach_type, bpf_cmd,
    bpf_prog_type,
};
use aya_obj::{EbpfSectionKind, ProgramSection};

use crate::error::during;
use crate::kernel_types::KernelTypes;
use crate::records::SCHEDULE_WORK_CALL;
use crate::syscall::{self, create_descriptor, empty_attributes};
use crate::{Error, support};

/// Before 6.4, a longer log loses its end.
const VERIFIER_LOG_BYTES: usize = 64 << 20;
const LOG_LINES_SHOWN: usize = 12;

/// Maps by name. Objects that declare the same map share it.
#[derive(Default)]
pub(crate) struct Maps {
    by_name: HashMap<String, MapData>,
    /// Constants that give the programs the sizes of maps.
    pub sizes: Vec<(&'static str, u32)>,
}

impl Maps {
    /// For a map that aya cannot make.
    pub(crate) fn insert(&mut self, name: &str, map: MapData) {
        self.by_name.insert(name.into(), map);
    }

    pub(crate) fn descriptor(&self, name: &str) -> BorrowedFd<'_> {
        self.by_name[name].fd().as_fd()
    }

    pub(crate) fn take<M: TryFrom<Map, Error = MapError>>(
        &mut self,
        name: &str,
    ) -> Result<M, Error> {
        let data = self
            .by_name
            .remove(name)
            .expect("the programs define this map");
        let map = Map::from_map_data(data).and_then(M::try_from);
        map.map_err(during("open an eBPF map"))
    }
}

/// What a program is loaded for.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    PerfEvent,
    /// With its id among the kernel's types.
    Tracepoint(u32),
    SleepingTracepoint(u32),
    Iterator(u32),
    /// Attached to nothing, and run on request.
    Nothing,
    Uprobe,
    UprobeMulti,
}

/// An object file, relocated for this kernel and its maps.
pub(crate) struct Object {
    object: aya_obj::Object,
    types: OwnedFd,
    _constants: Vec<MapData>,
}

impl Object {
    /// Adds the maps that `maps` lacks. `sizes` gives the bytes or the entries of some of those.
    pub(crate) fn link(
        bytes: &[u8],
        kernel: &KernelTypes,
        maps: &mut Maps,
        sizes: &[(&str, u32)],
    ) -> io::Result<Self> {
        let mut object = aya_obj::Object::parse(bytes).map_err(io::Error::other)?;
        let namespace = support::pid_namespace()?.to_ne_bytes();
        let clues = crate::clues::constant();
        let page_shift = crate::perf::page_size()?.ilog2().to_ne_bytes();
        // Each is a value, and whether every object file has that constant.
        let mut globals = HashMap::from([
            ("pid_namespace", (&namespace[..], true)),
            ("page_shift", (&page_shift[..], false)),
            ("clues", (bytemuck::bytes_of(&clues), false)),
        ]);
        globals.extend(
            (maps.sizes.iter()).map(|(name, size)| (*name, (bytemuck::bytes_of(size), true))),
        );
        object.patch_map_data(globals).map_err(io::Error::other)?;

        // aya finds no support for BTF whenever its trial fails, and does not say why.
        let features = aya::features().btf().ok_or_else(|| {
            let error = load_types(&[]).err();
            error.unwrap_or_else(|| io::ErrorKind::Unsupported.into())
        })?;
        let own = (object.fixup_and_sanitize_btf(features)).map_err(io::Error::other)?;
        let own = own.ok_or(io::ErrorKind::InvalidData)?;
        let (types, kernel) = (load_types(&own.to_bytes())?, kernel.subset_for(own)?);
        object.relocate_btf(&kernel).map_err(io::Error::other)?;

        let mut definitions = std::mem::take(&mut object.maps);
        let mut constants = Maps::default();
        for (name, definition) in &mut definitions {
            if let Some(&(_, size)) = sizes.iter().find(|(map, _)| map == name) {
                definition.set_max_entries(size);
            }
            let is_constant = definition.section_kind() == EbpfSectionKind::Rodata;
            let owner = if is_constant {
                &mut constants
            } else {
                &mut *maps
            };
            if !owner.by_name.contains_key(name) {
                let map = MapData::create(definition.clone(), name, Some(types.as_fd()));
                owner.insert(name, map.map_err(io::Error::other)?);
            }
            if is_constant {
                // SAFETY: aya makes such a map an array of one value, of the size of this data.
                unsafe { syscall::set_entry(owner.descriptor(name), 0, Some(definition.data())) }?;
                syscall::freeze(owner.descriptor(name))?;
            }
        }
        let code = HashSet::from_iter(object.functions.keys().map(|(section, _)| *section));
        let linked = definitions.iter().map(|(name, definition)| {
            let map = (constants.by_name.get(name)).unwrap_or_else(|| &maps.by_name[name]);
            (name.as_str(), map.fd().as_fd().as_raw_fd(), definition)
        });
        object
            .relocate_maps(linked, &code)
            .map_err(io::Error::other)?;
        object.relocate_calls(&code).map_err(io::Error::other)?;
        // Each program now has its own copy of its callees, and the kernel has the types.
        let programs =
            HashSet::<_>::from_iter(object.programs.values().map(|one| one.function_key()));
        object.functions.retain(|key, _| programs.contains(key));
        (object.functions.values_mut()).for_each(|one| one.line_info = Default::default());
        (object.btf, object.btf_ext) = (None, None);
        Ok(Self {
            object,
            types,
            _constants: constants.by_name.into_values().collect(),
        })
    }

    /// Points each call of `schedule_work` at the kernel's function, which came with Linux 6.18.
    pub(crate) fn link_work_scheduler(&mut self, kernel: &KernelTypes) -> io::Result<()> {
        // The second is its first name.
        let id = (kernel.function("bpf_task_work_schedule_resume"))
            .or_else(|_| kernel.function("bpf_task_work_schedule_resume_impl"))?;
        let functions = self.object.functions.values_mut();
        for instruction in functions.flat_map(|function| &mut function.instructions) {
            if u32::from(instruction.code) == BPF_JMP | BPF_CALL
                && (instruction.src_reg(), instruction.imm) == (0, SCHEDULE_WORK_CALL)
            {
                instruction.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);
                instruction.imm = id as i32;
            }
        }
        Ok(())
    }

    pub(crate) fn load(&self, name: &str, hook: Hook) -> io::Result<OwnedFd> {
        use bpf_attach_type::{BPF_TRACE_ITER, BPF_TRACE_RAW_TP, BPF_TRACE_UPROBE_MULTI};
        use bpf_prog_type::*;
        let program = &self.object.programs[name];
        let function = &self.object.functions[&program.function_key()];
        let functions = function.func_info.func_info_bytes();
        let mut attributes = empty_attributes();
        // SAFETY: every variant of the union is plain integers.
        let fields = unsafe { &mut attributes.__bindgen_anon_3 };
        let (kind, attachment, target) = match hook {
            Hook::PerfEvent => (BPF_PROG_TYPE_PERF_EVENT, 0, 0),
            Hook::Tracepoint(id) | Hook::SleepingTracepoint(id) => {
                (BPF_PROG_TYPE_TRACING, BPF_TRACE_RAW_TP as u32, id)
            }
            Hook::Iterator(id) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_ITER as u32, id),
            Hook::Nothing => (BPF_PROG_TYPE_RAW_TRACEPOINT, 0, 0),
            Hook::Uprobe => (BPF_PROG_TYPE_KPROBE, 0, 0),
            Hook::UprobeMulti => (BPF_PROG_TYPE_KPROBE, BPF_TRACE_UPROBE_MULTI as u32, 0),
        };
        (fields.prog_type, fields.expected_attach_type) = (kind as u32, attachment);
        fields.attach_btf_id = target;
        if matches!(program.section, ProgramSection::UProbe { sleepable: true })
            || matches!(hook, Hook::SleepingTracepoint(_))
        {
            fields.prog_flags = BPF_F_SLEEPABLE;
        }
        if let [letters @ .., _nul] = &mut fields.prog_name[..] {
            (letters.iter_mut().zip(name.bytes())).for_each(|(to, byte)| *to = byte as c_char);
        }
        fields.insns = function.instructions.as_ptr() as u64;
        fields.insn_cnt = function.instructions.len() as u32;
        fields.license = program.license.as_ptr() as u64;
        fields.prog_btf_fd = self.types.as_raw_fd() as u32;
        fields.func_info = functions.as_ptr() as u64;
        // In a program that calls no function, `num_info` counts those of its whole section.
        fields.func_info_cnt = function.func_info.func_info.len() as u32;
        fields.func_info_rec_size = function.func_info_rec_size as u32;
        loop {
            // SAFETY: the buffers outlive the call and have the sizes given, the kernel only reads
            // them, and the command returns a descriptor.
            match unsafe { create_descriptor(bpf_cmd::BPF_PROG_LOAD, &mut attributes) } {
                Ok(program) => return Ok(program),
                // A signal has interrupted the verifier.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    return Err(explained(name, &error, |log| {
                        attributes.__bindgen_anon_3.log_level = 1;
                        attributes.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
                        attributes.__bindgen_anon_3.log_size = log.len() as u32;
                        // SAFETY: the same buffers are still alive, and the log is borrowed mutably.
                        let _ =
                            unsafe { create_descriptor(bpf_cmd::BPF_PROG_LOAD, &mut attributes) };
                    }));
                }
            }
        }
    }
}

fn load_types(types: &[u8]) -> io::Result<OwnedFd> {
    let mut attributes = empty_attributes();
    attributes.__bindgen_anon_7.btf = types.as_ptr() as u64;
    attributes.__bindgen_anon_7.btf_size = types.len() as u32;
    // SAFETY: `types` outlives the call.
    unsafe { create_descriptor(bpf_cmd::BPF_BTF_LOAD, &mut attributes) }.map_err(|error| {
        explained("their types", &error, |log| {
            attributes.__bindgen_anon_7.btf_log_level = 1;
            attributes.__bindgen_anon_7.btf_log_buf = log.as_mut_ptr() as u64;
            attributes.__bindgen_anon_7.btf_log_size = log.len() as u32;
            // SAFETY: `types` and `log` outlive the call.
            let _ = unsafe { create_descriptor(bpf_cmd::BPF_BTF_LOAD, &mut attributes) };
        })
    })
}

/// Whether the kernel will not take a program, as opposed to a lack of rights, descriptors or memory.
pub(crate) fn is_rejection(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::Other | io::ErrorKind::InvalidInput
    )
}

/// A log slows the verifier, so `load_again` asks for one only after a failure.
fn explained(what: &str, error: &io::Error, load_again: impl FnOnce(&mut [u8])) -> io::Error {
    let mut log = vec![0; VERIFIER_LOG_BYTES];
    load_again(&mut log);
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
    let log = log.to_string_lossy();
    // The reason comes last, and the message must fit in a gRPC status.
    let lines = Vec::from_iter(log.lines());
    match lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n") {
        _ if error.raw_os_error() == Some(libc::EMFILE) => {
            io::Error::from_raw_os_error(libc::EMFILE)
        }
        // The number says who has refused.
        end if end.is_empty()
            && let Some(denial @ (libc::EPERM | libc::EACCES)) = error.raw_os_error() =>
        {
            io::Error::from_raw_os_error(denial)
        }
        end if end.is_empty() => io::Error::new(error.kind(), format!("{what}: {error}")),
        // The verifier answers EACCES too, which then says nothing of the caller's rights.
        end => io::Error::other(format!(
            "{what}: please report that this kernel's verifier says:\n{end}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use aya_obj::generated::BPF_PSEUDO_CALL;

    use super::*;

    /// The stack of the function at `start` and of its deepest callees. The verifier of 6.1
    /// rounds each frame up to 32 bytes.
    fn stack_bytes(program: &aya_obj::Function, start: usize) -> i32 {
        const FRAME_POINTER: u8 = 10;
        const MOVE_REGISTER: u8 = 0xbf;
        const ADD_CONSTANT: u8 = 0x07;
        let code = &program.instructions;
        let callee = |at: usize| {
            let is_call = u32::from(code[at].code) == BPF_JMP | BPF_CALL
                && u32::from(code[at].src_reg()) == BPF_PSEUDO_CALL;
            is_call.then(|| (at as i32 + 1 + code[at].imm) as usize)
        };
        let starts = (program.func_info.func_info.iter()).map(|one| one.insn_off as usize);
        let later = starts.filter(|at| *at > start);
        let body = start..later.min().unwrap_or(code.len());
        let used = code[body.clone()].windows(2).map(|pair| match pair {
            [copy, add] if (copy.code, copy.src_reg()) == (MOVE_REGISTER, FRAME_POINTER) => {
                -add.imm * i32::from(add.code == ADD_CONSTANT)
            }
            [access, _] if [access.src_reg(), access.dst_reg()].contains(&FRAME_POINTER) => {
                -i32::from(access.off)
            }
            _ => 0,
        });
        let own = (used.fold(1, i32::max) + 31) / 32 * 32;
        let callees = HashSet::<usize>::from_iter(body.filter_map(callee));
        own + (callees.into_iter().map(|at| stack_bytes(program, at))).fold(0, i32::max)
    }

    #[test]
    fn every_program_fits_the_stack_of_older_kernels() {
        for bytes in [crate::programs::OBJECT, crate::probes::OBJECT] {
            let mut object = aya_obj::Object::parse(bytes).unwrap();
            let code = HashSet::from_iter(object.functions.keys().map(|(section, _)| *section));
            object.relocate_calls(&code).unwrap();
            let stacks = object.programs.iter().map(|(name, program)| {
                let function = &object.functions[&program.function_key()];
                (stack_bytes(function, 0), name)
            });
            let (deepest, name) = stacks.max().unwrap();
            // The lower bound shows that calls are followed. arm64's frames take 32 bytes more.
            assert!(
                (384..=480).contains(&deepest),
                "{name} takes {deepest} of 512 bytes"
            );
        }
    }

    #[test]
    fn a_program_that_the_verifier_rejects_is_no_lack_of_permission() {
        let is_denied = |errno, said: &str| {
            let write = |log: &mut [u8]| log[..said.len()].copy_from_slice(said.as_bytes());
            let error = explained("tick", &io::Error::from_raw_os_error(errno), write);
            assert_eq!(is_rejection(&error), !said.is_empty());
            during("load")(error).is_about_permission()
        };
        assert!(is_denied(libc::EPERM, "") && is_denied(libc::EACCES, ""));
        assert!(!is_denied(libc::EACCES, "R1 invalid mem access 'scalar'"));
        assert!(!is_denied(libc::ENOMEM, "") && !is_denied(libc::ENOSYS, ""));
    }
}
