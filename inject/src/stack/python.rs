//! The calling thread's Python frames. No other thread changes them, so they are read without the GIL.
//!
//! The exception is `Py_Finalize`, which frees the frames of daemon threads. Each walk first checks
//! that it has not begun, but it can begin in the microseconds that the walk takes.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use profd_inject_abi::PythonFrame;
use profd_unwind::Memory;
use profd_unwind::python::{
    self, Chain, Code, DEBUG_OFFSETS_SIZE, FIRST_ENTRY_OWNER, Layout, MOST_FRAMES, POINTER_TAGS,
};

use super::memory::Trusted;
use crate::discovery::{function, loaded_with};
use crate::hash::{SPREAD, mix};

/// The most of a line table to hash. The main module is in every stack, and its table can be long.
const MOST_DIGESTED_BYTES: u64 = 128;

/// The code through which PyTorch calls each module, once a stack has shown it. Two stacks that differ
/// only in its `self` are in different layers.
static MODULE_CALL: AtomicU64 = AtomicU64::new(0);

pub struct Python {
    layout: Layout,
    /// `PyGILState_GetThisThreadState`. The list of all threads' states could change under us.
    own_state: unsafe extern "C" fn() -> u64,
    /// `Py_IsInitialized`, which turns false before the states of other threads are freed.
    is_running: unsafe extern "C" fn() -> c_int,
    /// `PyGILState_Check`
    holds_gil: unsafe extern "C" fn() -> c_int,
}

impl Python {
    pub fn find() -> Option<Self> {
        let library = loaded_with("libpython", c"_PyRuntime")?;
        // SAFETY: these are the signatures in Python.h. None of these functions needs the GIL, and
        // `_PyRuntime` is longer than its offsets in every version that has them.
        unsafe {
            let version: unsafe extern "C" fn() -> *const c_char =
                function(library, c"Py_GetVersion")?;
            let version = CStr::from_ptr(version()).to_str().ok()?;
            let minor = version
                .strip_prefix("3.")?
                .split('.')
                .next()?
                .parse()
                .ok()?;
            let offsets =
                || Trusted::new().bytes(function(library, c"_PyRuntime")?, DEBUG_OFFSETS_SIZE);
            Some(Self {
                layout: Layout::new(minor, &[])
                    .or_else(|| Layout::new(minor, &(minor > 12).then(offsets)??))?,
                own_state: function(library, c"PyGILState_GetThisThreadState")?,
                is_running: function(library, c"Py_IsInitialized")?,
                holds_gil: function(library, c"PyGILState_Check")?,
            })
        }
    }

    pub fn holds_gil(&self) -> bool {
        // SAFETY: the call does not need the GIL.
        self.state().is_some() && unsafe { (self.holds_gil)() } != 0
    }

    /// The calling thread's `PyThreadState`.
    #[inline]
    fn state(&self) -> Option<u64> {
        // SAFETY: neither call needs the GIL.
        unsafe { ((self.is_running)() != 0).then(|| (self.own_state)()) }
            .filter(|&state| state != 0)
    }

    /// An id for the calling thread's frames. Every launch pays for this, so it decodes nothing.
    #[inline(never)]
    pub fn identify(&self) -> u64 {
        // SAFETY: the code is that of a live frame, and has the field that the layout gives.
        unsafe {
            match self.layout.code_version {
                0 => self.hash_frames(|code| self.fingerprint(code)),
                // The frame's instruction pointer tells the versions of different interpreters apart.
                version => self.hash_frames(|code| match field::<u32>(code, version) {
                    0 => self.fingerprint_out_of_line(code),
                    version => u64::from(version).wrapping_mul(SPREAD),
                }),
            }
        }
    }

    #[inline(always)]
    fn hash_frames(&self, fingerprint: impl Fn(u64) -> u64) -> u64 {
        let (layout, Some(state)) = (&self.layout, self.state()) else {
            return 0;
        };
        // Up to 3.10 the instruction is a 32-bit index, and frames have no role.
        let (instruction_bits, role_bits) = match layout.minor {
            ..=10 => (u32::MAX.into(), 0),
            _ => (u64::MAX, u8::MAX),
        };
        // SAFETY: these are fields of our own thread's state and frames, which keep their code alive,
        // but for the race with `Py_Finalize` that the top of this file describes.
        unsafe {
            let mut frame: u64 = field(state, layout.thread_frame);
            if matches!(layout.minor, 11 | 12) && frame != 0 {
                frame = field(frame, layout.cframe_frame);
            }
            let (mut id, module_call) = (0, MODULE_CALL.load(Relaxed));
            for _ in 0..MOST_FRAMES {
                if frame == 0 {
                    break;
                }
                // In 3.11 the role is 0 or 1, so that no frame there is taken for a mere entry.
                let role = field::<u8>(frame, layout.frame_role) & role_bits;
                let mut word = u64::from(role) << 56;
                let code = field::<u64>(frame, layout.frame_code) & !POINTER_TAGS;
                if role < FIRST_ENTRY_OWNER && code != 0 {
                    let instruction: u64 = field(frame, layout.frame_instruction);
                    word ^= fingerprint(code) ^ instruction & instruction_bits;
                    if code == module_call {
                        id = mix(id, field(frame, layout.frame_locals));
                    }
                }
                id = mix(id, word);
                frame = field(frame, layout.frame_previous);
            }
            id
        }
    }

    /// # Safety
    /// `code` is a live code object.
    #[cold]
    #[inline(never)]
    unsafe fn fingerprint_out_of_line(&self, code: u64) -> u64 {
        // SAFETY: the caller vouches for the object.
        unsafe { self.fingerprint(code) }
    }

    /// A hash of a code object's contents. Its address will not do, because addresses are reused.
    ///
    /// # Safety
    /// `code` is a live code object.
    #[inline(always)]
    unsafe fn fingerprint(&self, code: u64) -> u64 {
        let layout = &self.layout;
        // SAFETY: a code object keeps its name and its file's alive, and both are strings.
        unsafe {
            // A name is interned, so its hash, which follows its length, has been worked out.
            let name: u64 = field(field(code, layout.code_name), layout.string_length + 8);
            let file: u64 = field(code, layout.code_file);
            let file_length: u64 = field(file, layout.string_length);
            // Generated files differ at the end, as in `<eval_with_key>.12`. Only a compact string
            // is sure to reach that far.
            let is_compact =
                field::<u32>(file, layout.string_state) & 8 << layout.string_kind_bit != 0;
            let end = file + if is_compact { file_length } else { 0 };
            let file_end: u64 = field(end, layout.string_ascii_data - 8);
            let first_line: u32 = field(code, layout.code_first_line);
            let contents = match first_line {
                1 => self.digest_contents(
                    code,
                    file + u64::from(layout.string_ascii_data)
                        ..end + u64::from(layout.string_ascii_data),
                ),
                _ => 0,
            };
            mix(
                code ^ name ^ contents,
                file_end.rotate_left(7) ^ file_length << 32 ^ u64::from(first_line),
            )
        }
    }

    /// A further hash for code that begins at line 1. All modules and `exec`s have the same name and
    /// first line, and each is freed once it has run.
    ///
    /// # Safety
    /// `code` is a live code object, and `file` lies in the string of its file's name.
    #[inline(never)]
    unsafe fn digest_contents(&self, code: u64, file: Range<u64>) -> u64 {
        let layout = &self.layout;
        // SAFETY: a code object keeps its line table alive. Each word ends inside its object's
        // data, and one that starts before that starts in the object's header.
        unsafe {
            let table: u64 = field(code, layout.code_lines);
            let start = table + u64::from(layout.bytes_data);
            let length: u64 = field(table, layout.bytes_length);
            let parts = [file, start..start + length.min(MOST_DIGESTED_BYTES)];
            parts.into_iter().fold(length, |digest, part| {
                let ends = (part.start + 1..part.end + 1).rev().step_by(8);
                ends.fold(digest, |digest, end| mix(digest, field(end - 8, 0)))
            })
        }
    }

    /// The calling thread's frames, and whether they stop short of the root. None if `name` has
    /// failed to give a text its id.
    #[cold]
    pub fn describe(
        &self,
        mut name: impl FnMut(&[u8]) -> Option<u64>,
    ) -> Option<(Vec<PythonFrame>, bool)> {
        // SAFETY: frames keep all that is read through them alive, until `Py_Finalize`.
        let memory = unsafe { Trusted::new() };
        let mut chain = Chain::default();
        if let Some(state) = self.state() {
            python::walk_state(&memory, &self.layout, state, &mut chain);
        }
        let (mut wrapper, mut call) = (None, None);
        let describe = |frame: &python::Frame| {
            // Sending names is slow, so the interpreter may have begun to end since the last frame.
            let code = (frame.code != 0 && self.state().is_some())
                .then(|| Code::read(&memory, &self.layout, frame.code))
                .flatten();
            match code.as_ref().and_then(|code| code.name.rsplit('.').next()) {
                Some("_wrapped_call_impl") => wrapper = Some(frame.code),
                Some("_call_impl") => call = Some(frame.code),
                _ => {}
            }
            let (anchor, first_local) = (frame.anchor, frame.first_local);
            Some(match code.filter(|code| !code.is_trampoline()) {
                Some(code) => PythonFrame {
                    anchor,
                    function: name(code.name.as_bytes())?,
                    file: name(code.file.as_bytes())?,
                    line: code.line(i32::try_from(frame.offset).unwrap_or(-1)),
                    first_local,
                },
                None => PythonFrame {
                    anchor,
                    function: 0,
                    file: 0,
                    line: 0,
                    first_local: 0,
                },
            })
        };
        let frames: Option<_> = chain.frames.iter().map(describe).collect();
        // From PyTorch 2.1 there is a wrapper, and the call's own `self` may be in a new cell each time.
        let is_first = frames.is_some() && !chain.broken && MODULE_CALL.load(Relaxed) == 0;
        if let Some(code) = wrapper.or(call.filter(|_| is_first)) {
            MODULE_CALL.store(code, Relaxed);
        }
        Some((frames?, chain.broken))
    }
}

/// # Safety
/// The object is alive, and has a `T` at that offset.
#[inline(always)]
unsafe fn field<T>(object: u64, offset: u32) -> T {
    // SAFETY: the caller vouches for the place.
    unsafe { ((object + u64::from(offset)) as *const T).read_unaligned() }
}
