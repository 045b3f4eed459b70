//! The probes that report calls, and what they report. Their programs are loaded on first use.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use profd_unwind::python::Chain;

use crate::error::during;
use crate::links::UprobeProgram;
use crate::object::Object;
use crate::probes::Toll;
use crate::records::{self, ARGUMENT_SLOTS, COOKIE_READS_SHIFT, COOKIE_SLOTS_SHIFT};
use crate::{Error, Identity, Probe};

/// How many integer arguments, or elements of a list, are read.
pub const MOST_ARGUMENTS: usize = ARGUMENT_SLOTS as usize;
/// How many bits the id of a [`CallSite`] may have.
pub const SITE_ID_BITS: u32 = COOKIE_SLOTS_SHIFT;

/// What a probe reads, besides the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    Nothing,
    /// A bit for each integer argument, in registers and then on the stack, that points to an
    /// `at::Tensor` or an optional one.
    Tensors(u32),
    /// The vector of tensors that a backward node takes.
    Gradients,
    /// TVM's `(self, TVMFFIAny *, count)`.
    TvmAnys,
    /// TVM's older `(TVMValue *, int *types, count)`.
    TvmValues,
    /// The stack pointer that `longjmp` is about to restore.
    JumpBuffer,
}

#[derive(Clone, Copy, Debug)]
pub struct CallSite {
    /// In the file.
    pub offset: u64,
    pub id: u64,
    pub reads: Reads,
}

impl CallSite {
    fn cookie(&self) -> u64 {
        let (reads, slots) = match self.reads {
            Reads::Nothing => (0, 0),
            Reads::Tensors(slots) => (records::READS_TENSORS, slots % (1 << ARGUMENT_SLOTS)),
            Reads::Gradients => (records::READS_GRADIENTS, 0),
            Reads::TvmAnys => (records::READS_TVM_ANYS, 0),
            Reads::TvmValues => (records::READS_TVM_VALUES, 0),
            Reads::JumpBuffer => (records::READS_JUMP_BUFFER, 0),
        };
        reads << COOKIE_READS_SHIFT | u64::from(slots) << COOKIE_SLOTS_SHIFT | self.id
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallProgram {
    /// Gives [`crate::What::Call`].
    Plain,
    /// The same, with the thread's Python frames.
    FromPython,
    /// Gives [`crate::What::NewCaller`] and, from Linux 6.1, holds the thread.
    Callers,
}

/// One hit of a [`CallSite`].
#[derive(Debug)]
pub struct Call {
    pub identity: Identity,
    pub id: u64,
    pub sp: u64,
    /// The word at `sp`, which at a function's entry is its return address.
    pub top: u64,
    pub flags: u64,
    pub result: u64,
    /// The first argument, unless the site reads something: then a list's length, or a jump
    /// buffer's stack pointer.
    pub value: u64,
    pub tensors: Vec<Tensor>,
    pub python: Option<Chain>,
}

/// What may be a tensor, unchecked.
#[derive(Debug)]
pub struct Tensor {
    /// Its argument, or its place in a list.
    pub slot: u32,
    /// The byte after PyTorch's handle, or TVM's code for the argument's type.
    pub tag: u32,
    /// 0 if it could not be read.
    pub address: u64,
    /// A `DLTensor`, or a `TensorImpl` from [`Tensor::WINDOW`] on.
    pub words: [u64; 17],
    /// Those that the object points to.
    pub sizes: Vec<u64>,
}

impl Tensor {
    pub const WINDOW: u64 = records::TENSOR_WINDOW;
}

#[derive(Clone)]
pub struct CallProbes {
    object: Arc<Object>,
    programs: Arc<[OnceLock<Result<UprobeProgram, String>>; 3]>,
    is_multi: bool,
    can_hold: bool,
    pub(crate) toll: Toll,
}

impl CallProbes {
    pub(crate) fn new(object: Arc<Object>, is_multi: bool, can_hold: bool, toll: Toll) -> Self {
        Self {
            object,
            programs: Arc::default(),
            is_multi,
            can_hold,
            toll,
        }
    }

    /// Whether many probes can be placed and removed at once, as from Linux 6.6.
    pub fn is_fast(&self) -> bool {
        self.is_multi
    }

    /// Of two probes on one instruction, the later one runs first.
    pub fn attach(
        &self,
        file: BorrowedFd,
        program: CallProgram,
        sites: &[CallSite],
    ) -> Result<Vec<Probe>, Error> {
        let name = match program {
            CallProgram::Plain => "call",
            CallProgram::FromPython => "call_from_python",
            CallProgram::Callers if self.can_hold => "await_caller",
            CallProgram::Callers => "report_caller",
        };
        if sites.is_empty() {
            return Ok(Vec::new());
        }
        let load = || {
            UprobeProgram::load(&self.object, name, self.is_multi)
                .map_err(|error| error.to_string())
        };
        let program = self.programs[program as usize].get_or_init(load).as_ref();
        let program = program.map_err(|error| io::Error::other(error.clone()));
        let program = program.map_err(during("load the uprobe programs"))?;
        let offsets = Vec::from_iter(sites.iter().map(|site| site.offset));
        let cookies = Vec::from_iter(sites.iter().map(CallSite::cookie));
        let batch = if self.is_multi { sites.len() } else { 1 };
        let batches = offsets.chunks(batch).zip(cookies.chunks(batch));
        let probes =
            batches.map(|(offsets, cookies)| self.toll.attach(program, file, offsets, cookies));
        let probes: io::Result<_> = probes.collect();
        probes.map_err(during("attach a uprobe"))
    }
}
