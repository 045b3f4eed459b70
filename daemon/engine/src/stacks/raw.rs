//! A stack that has been unwound, but whose frames have no names yet.

use std::hash::BuildHasher;
use std::ops::{Deref, Index};
use std::sync::{Arc, LazyLock};

use profd_capture::Counter;
use profd_capture::model::{Autograd, Frame, FrameKind, Outcome, Stack, WaitState};
use profd_frameworks::known::pytorch;
use profd_frameworks::may_hide_spins;
use profd_frameworks::system::{SPINNING, is_c_library_file};
use profd_symbols::{Detail, Module};
use profd_unwind::python::Code;
use rustc_hash::FxBuildHasher;

use crate::processes::PerfMap;

/// One thread's hold on a module, so that its stacks do not all count on the module itself.
pub(super) struct OwnModule {
    pub module: Arc<Module>,
    /// It is one of the fused kernels that Inductor compiles.
    pub is_inductors: bool,
}

impl OwnModule {
    pub fn new(module: &Arc<Module>) -> Self {
        Self {
            module: Arc::clone(module),
            is_inductors: pytorch::is_inductors(&module.path),
        }
    }
}

impl Deref for OwnModule {
    type Target = Module;

    fn deref(&self) -> &Module {
        &self.module
    }
}

/// The modules of one stack. Its frames name them by place, since a count of references for each frame
/// would pass back and forth between the unwinder's CPU and the writer's.
#[derive(Default)]
pub(super) struct Modules(Vec<Arc<OwnModule>>);

#[derive(Clone, Copy)]
pub(super) struct ModuleIndex(u32);

impl Modules {
    /// Calls `hold` if the module is new to the stack.
    pub fn add(&mut self, module: &Module, hold: impl FnOnce() -> Arc<OwnModule>) -> ModuleIndex {
        const USUAL_COUNT: usize = 12;
        let known = (self.0.iter()).rposition(|own| std::ptr::eq(&*own.module, module));
        let at = known.unwrap_or_else(|| {
            self.0.reserve(USUAL_COUNT.saturating_sub(self.0.len()));
            self.0.push(hold());
            self.0.len() - 1
        });
        ModuleIndex(at as u32)
    }
}

impl Index<ModuleIndex> for Modules {
    type Output = OwnModule;

    fn index(&self, index: ModuleIndex) -> &OwnModule {
        &self.0[index.0 as usize]
    }
}

pub(super) enum RawFrame {
    Native {
        module: ModuleIndex,
        address: u64,
    },
    Unreadable {
        path: Arc<str>,
        offset: u64,
    },
    Generated {
        names: Arc<PerfMap>,
        address: u64,
    },
    Python {
        code: Arc<Code>,
        offset: i32,
        first_local: u64,
        /// That of the frame itself, or 0.
        address: u64,
        /// A notebook's name for the file.
        cell: Option<Arc<str>>,
    },
    Named(Arc<Frame>),
    Remark(&'static str),
}

#[derive(Clone, Copy)]
pub(crate) struct PythonPlace<'a> {
    pub code: &'a Code,
    pub offset: i32,
    /// That of the frame itself, or 0.
    pub address: u64,
}

/// A Python frame, in few enough bytes to compare two stacks quickly.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct PythonCall {
    /// A digest of the name and the first line.
    pub function: u32,
    pub offset: i32,
}

pub(crate) struct RawStack {
    /// From the root to the leaf.
    pub(super) user: Vec<RawFrame>,
    pub(super) modules: Modules,
    /// From the leaf to the root, as the kernel gives them.
    pub(super) kernel: Vec<Arc<str>>,
    /// From the root to the leaf. The unwinding threads work these out, so that the engine's one
    /// thread need not read the frames.
    pub python_calls: Box<[PythonCall]>,
    /// The innermost Python frame has called no native code but CPython's and the C library's.
    pub is_pure_python: bool,
    pub outcome: Outcome,
    /// For a truncated stack, the counter of its cause.
    pub cause: Option<Counter>,
    /// If the thread is asleep, it is on CPython's global interpreter lock.
    pub wants_gil: bool,
    pub autograd: Autograd,
    /// The thread's `pthread_t`, or 0.
    pub thread_pointer: u64,
    /// Inside the GPU's driver, a digest that tells one call from the next.
    pub driver_call: Option<u64>,
}

fn remark(text: &str) -> Frame {
    Frame::named(FrameKind::Synthetic, text.into())
}

fn python_places(frames: &[RawFrame]) -> impl DoubleEndedIterator<Item = PythonPlace<'_>> {
    frames.iter().filter_map(|frame| match *frame {
        RawFrame::Python {
            ref code,
            offset,
            address,
            ..
        } => Some(PythonPlace {
            code,
            offset,
            address,
        }),
        _ => None,
    })
}

fn is_pure_python(frames: &[RawFrame], modules: &Modules) -> bool {
    let is_native = |frame: &&RawFrame| !matches!(frame, RawFrame::Python { .. });
    (frames.iter().rev().take_while(is_native)).all(|frame| {
        matches!(*frame, RawFrame::Native { module, .. }
            if modules[module].python.is_some() || is_c_library_file(&modules[module].path))
    })
}

impl RawFrame {
    /// Gives its function, and then those inlined into it.
    pub fn name(&self, modules: &Modules, detail: Detail, mut add: impl FnMut(&Frame)) {
        match self {
            Self::Native { module, address } => modules[*module]
                .frames(*address, detail)
                .iter()
                .for_each(add),
            Self::Unreadable { path, offset } => add(&Frame {
                module: Arc::clone(path),
                offset: *offset,
                ..Frame::named(FrameKind::Native, Arc::default())
            }),
            Self::Generated { names, address } => add(&match names.name(*address) {
                Some(name) => Frame::named(FrameKind::Native, name),
                None => remark("[generated code]"),
            }),
            Self::Named(frame) => add(frame),
            Self::Python {
                code, offset, cell, ..
            } => add(&Frame {
                file: Arc::clone(cell.as_ref().unwrap_or(&code.file)),
                line: code.line(*offset),
                ..Frame::named(FrameKind::Python, Arc::clone(&code.name))
            }),
            Self::Remark(text) => add(&remark(text)),
        }
    }
}

impl RawStack {
    /// For a wait of a thread that switches too often to send a stack each time.
    pub fn not_sampled() -> Arc<Self> {
        static STACK: LazyLock<Arc<RawStack>> = LazyLock::new(|| {
            let frames = ["[truncated]", "[stack not sampled]"].map(RawFrame::Remark);
            Arc::new(RawStack {
                outcome: Outcome::Truncated,
                ..RawStack::new(frames.into(), Modules::default(), Vec::new())
            })
        });
        Arc::clone(&STACK)
    }

    pub(super) fn new(user: Vec<RawFrame>, modules: Modules, kernel: Vec<Arc<str>>) -> Self {
        let mut python_calls = Vec::with_capacity(python_places(&user).count());
        python_calls.extend(
            python_places(&user).map(|PythonPlace { code, offset, .. }| {
                let function = FxBuildHasher.hash_one((code.first_line, &code.name)) as u32;
                PythonCall { function, offset }
            }),
        );
        Self {
            python_calls: python_calls.into(),
            is_pure_python: is_pure_python(&user, &modules),
            user,
            modules,
            kernel,
            outcome: Outcome::Complete,
            cause: None,
            wants_gil: false,
            autograd: Autograd::default(),
            thread_pointer: 0,
            driver_call: None,
        }
    }

    /// From the root to the leaf, each with its frame's address.
    pub fn python_frames(&self) -> impl DoubleEndedIterator<Item = (&Code, u64)> {
        (self.python_places()).map(|place| (place.code, place.address))
    }

    /// From the root to the leaf.
    pub fn python_places(&self) -> impl DoubleEndedIterator<Item = PythonPlace<'_>> {
        python_places(&self.user)
    }

    /// From the outermost coroutine to the innermost, each with its offset in its code.
    pub fn of_coroutines(frames: impl Iterator<Item = (Arc<Code>, i64)>) -> Self {
        let frames = frames.map(|(code, offset)| RawFrame::Python {
            code,
            offset: i32::try_from(offset).unwrap_or(-1),
            first_local: 0,
            address: 0,
            cell: None,
        });
        Self::new(frames.collect(), Modules::default(), Vec::new())
    }

    pub fn symbolize(&self, detail: Detail) -> Stack {
        self.frames(detail, None)
    }

    /// The stack of a wait. Its last frame says what is waited for, unless the thread is blocked.
    pub fn symbolize_wait(&self, state: WaitState) -> Stack {
        self.frames(Detail::SourceLines, Some(state))
    }

    fn frames(&self, detail: Detail, wait: Option<WaitState>) -> Stack {
        let mut frames = Vec::with_capacity(self.user.len() + self.kernel.len());
        let mut add = |frame: &Frame| frames.push(frame.clone());
        (self.user.iter()).for_each(|frame| frame.name(&self.modules, detail, &mut add));
        self.name_ending(detail, wait, add);
        frames.into()
    }

    /// Gives what follows the frames in user space.
    pub(super) fn name_ending(
        &self,
        detail: Detail,
        wait: Option<WaitState>,
        mut add: impl FnMut(&Frame),
    ) {
        match (self.user.last(), &self.kernel[..]) {
            (None, []) => add(&remark("[unknown]")),
            (Some(RawFrame::Native { module, address }), [])
                if wait.is_none()
                    && self.modules[*module].spins_at(*address)
                    && (self.modules[*module].frames(*address, detail).last())
                        .is_some_and(may_hide_spins) =>
            {
                add(&remark(SPINNING))
            }
            _ => {}
        }
        for name in self.kernel.iter().rev() {
            add(&Frame::named(FrameKind::Kernel, Arc::clone(name)));
            // What follows is profd's own program, taking the stack.
            if wait.is_some() && &**name == "__schedule" {
                break;
            }
        }
        match wait {
            None | Some(WaitState::Blocked) => {}
            Some(WaitState::Runnable) => add(&remark("[waiting for a CPU]")),
            Some(WaitState::Gil) => add(&remark("[waiting for the GIL]")),
            Some(WaitState::Throttled) => add(&remark("[throttled by cgroup]")),
        }
    }
}
