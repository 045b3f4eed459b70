//! The calling thread's Python frames. They cannot change under it, with or without the GIL.

use std::ffi::{CStr, c_char, c_int};

use profd_inject_abi::PythonFrame;
use profd_unwind::Memory;
use profd_unwind::python::{self, Chain, Code, DEBUG_OFFSETS_SIZE, Layout};

use super::memory::Trusted;
use crate::discovery::{function, loaded_with};
use crate::hash::mix;
use crate::outlet::Outlet;

pub struct Python {
    layout: Layout,
    /// `PyGILState_GetThisThreadState`. The list of all threads' states could change under us.
    own_state: unsafe extern "C" fn() -> u64,
    /// `Py_IsInitialized`, which turns false before the states of other threads are freed.
    is_running: unsafe extern "C" fn() -> c_int,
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
            })
        }
    }

    /// Refills `chain`, and returns an id for it.
    #[inline]
    pub fn walk(&self, chain: &mut Chain) -> u64 {
        // SAFETY: neither call needs the GIL. Frames keep all that is read through them alive.
        let (state, memory) = unsafe {
            (
                if (self.is_running)() == 0 {
                    0
                } else {
                    (self.own_state)()
                },
                Trusted::new(),
            )
        };
        if state == 0 {
            *chain = Chain::default();
            return 0;
        }
        python::walk_state(&memory, &self.layout, state, chain);
        chain.frames.iter().fold(0, |id, frame| {
            let code = self.fingerprint(&memory, frame.code).unwrap_or(0);
            mix(
                id,
                code ^ (frame.offset as u64) << 1 ^ u64::from(frame.anchor != 0),
            )
        })
    }

    /// Code objects die, and new ones take their addresses and even those of their names.
    #[inline]
    fn fingerprint(&self, memory: &Trusted, code: u64) -> Option<u64> {
        (code != 0).then_some(())?;
        let layout = &self.layout;
        let word = |object: u64, offset: u32| memory.word(object + u64::from(offset));
        // A name is interned, so its hash, which follows its length, has been worked out.
        let name = word(word(code, layout.code_name)?, layout.string_length + 8)?;
        let file = word(code, layout.code_file)?;
        let file_length = word(file, layout.string_length)?;
        // Generated files differ at the end, as in `<eval_with_key>.12`. Only a compact string is
        // sure to reach that far.
        let state: u32 = memory.value(file + u64::from(layout.string_state))?;
        let is_compact = state >> layout.string_kind_bit & 8 != 0;
        let file_end = word(
            file + if is_compact { file_length } else { 0 },
            layout.string_ascii_data - 8,
        )?;
        let first_line: u32 = memory.value(code + u64::from(layout.code_first_line))?;
        Some(mix(
            code ^ name,
            file_end.rotate_left(7) ^ file_length << 32 ^ u64::from(first_line),
        ))
    }

    /// None if the ring has no room for the names.
    #[cold]
    pub fn describe(&self, chain: &Chain, outlet: &Outlet) -> Option<Vec<PythonFrame>> {
        // SAFETY: frames keep their code objects alive.
        let memory = unsafe { Trusted::new() };
        let describe = |frame: &python::Frame| {
            let code = (frame.code != 0)
                .then(|| Code::read(&memory, &self.layout, frame.code))
                .flatten();
            let anchor = frame.anchor;
            Some(match code.filter(|code| !code.is_trampoline()) {
                Some(code) => PythonFrame {
                    anchor,
                    function: outlet.name(code.name.as_bytes())?,
                    file: outlet.name(code.file.as_bytes())?,
                    line: code.line(i32::try_from(frame.offset).unwrap_or(-1)),
                },
                None => PythonFrame {
                    anchor,
                    function: 0,
                    file: 0,
                    line: 0,
                },
            })
        };
        chain.frames.iter().map(describe).collect()
    }
}
