//! A stack that has been unwound, but whose frames have no names yet.

use std::sync::{Arc, LazyLock, OnceLock};

use profd_capture::Counter;
use profd_capture::model::{Autograd, Frame, FrameKind, Outcome, Stack, WaitState};
use profd_frameworks::may_hide_spins;
use profd_frameworks::system::{SPINNING, is_c_library_file};
use profd_symbols::{Detail, Module};
use profd_unwind::python::Code;

use crate::processes::PerfMap;

pub(super) enum RawFrame {
    Native {
        module: Arc<Module>,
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

pub(crate) struct RawStack {
    /// From the root to the leaf.
    pub(super) user: Vec<RawFrame>,
    /// From the leaf to the root, as the kernel gives them.
    pub(super) kernel: Vec<Arc<str>>,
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
    /// Waits share a stack, so its names are kept, for each state.
    pub(super) named: [OnceLock<Stack>; 4],
}

fn remark(text: &str) -> Frame {
    Frame::named(FrameKind::Synthetic, text.into())
}

impl RawStack {
    /// For a wait of a thread that switches too often to send a stack each time.
    pub fn not_sampled() -> Arc<Self> {
        static STACK: LazyLock<Arc<RawStack>> = LazyLock::new(|| {
            let frames = ["[truncated]", "[stack not sampled]"].map(RawFrame::Remark);
            Arc::new(RawStack {
                outcome: Outcome::Truncated,
                ..RawStack::new(frames.into(), Vec::new())
            })
        });
        Arc::clone(&STACK)
    }

    pub(super) fn new(user: Vec<RawFrame>, kernel: Vec<Arc<str>>) -> Self {
        Self {
            user,
            kernel,
            outcome: Outcome::Complete,
            cause: None,
            wants_gil: false,
            autograd: Autograd::default(),
            thread_pointer: 0,
            driver_call: None,
            named: Default::default(),
        }
    }

    /// From the root to the leaf, each with its frame's address.
    pub fn python_frames(&self) -> impl DoubleEndedIterator<Item = (&Code, u64)> {
        (self.python_places()).map(|place| (place.code, place.address))
    }

    /// From the root to the leaf.
    pub fn python_places(&self) -> impl DoubleEndedIterator<Item = PythonPlace<'_>> {
        self.user.iter().filter_map(|frame| match *frame {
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

    /// Whether the innermost Python frame has called no native code but CPython's and the C library's.
    pub fn is_pure_python(&self) -> bool {
        let is_native = |frame: &&RawFrame| !matches!(frame, RawFrame::Python { .. });
        (self.user.iter().rev().take_while(is_native)).all(|frame| {
            matches!(frame, RawFrame::Native { module, .. }
                if module.python.is_some() || is_c_library_file(&module.path))
        })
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
        Self::new(frames.collect(), Vec::new())
    }

    pub fn symbolize(&self, detail: Detail) -> Stack {
        self.frames(detail, false).into()
    }

    /// The stack of a wait. Its last frame says what is waited for, unless the thread is blocked.
    pub fn symbolize_wait(&self, state: WaitState) -> Stack {
        let (slot, ending) = match state {
            WaitState::Blocked => (0, None),
            WaitState::Runnable => (1, Some("[waiting for a CPU]")),
            WaitState::Gil => (2, Some("[waiting for the GIL]")),
            WaitState::Throttled => (3, Some("[throttled by cgroup]")),
        };
        let name = || {
            self.frames(Detail::SourceLines, true)
                .into_iter()
                .chain(ending.map(remark))
                .collect()
        };
        Arc::clone(self.named[slot].get_or_init(name))
    }

    fn frames(&self, detail: Detail, is_wait: bool) -> Vec<Frame> {
        let mut frames = Vec::with_capacity(self.user.len() + self.kernel.len());
        for frame in &self.user {
            match frame {
                RawFrame::Native { module, address } => {
                    frames.extend_from_slice(&module.frames(*address, detail));
                }
                RawFrame::Unreadable { path, offset } => frames.push(Frame {
                    module: Arc::clone(path),
                    offset: *offset,
                    ..Frame::named(FrameKind::Native, Arc::default())
                }),
                RawFrame::Generated { names, address } => frames.push(match names.name(*address) {
                    Some(name) => Frame::named(FrameKind::Native, name),
                    None => remark("[generated code]"),
                }),
                RawFrame::Named(frame) => frames.push(Frame::clone(frame)),
                RawFrame::Python {
                    code, offset, cell, ..
                } => frames.push(Frame {
                    file: Arc::clone(cell.as_ref().unwrap_or(&code.file)),
                    line: code.line(*offset),
                    ..Frame::named(FrameKind::Python, Arc::clone(&code.name))
                }),
                RawFrame::Remark(text) => frames.push(remark(text)),
            }
        }
        if let Some(RawFrame::Native { module, address }) = self.user.last()
            && !is_wait
            && self.kernel.is_empty()
            && module.spins_at(*address)
            && frames.last().is_some_and(may_hide_spins)
        {
            frames.push(remark(SPINNING));
        }
        for name in self.kernel.iter().rev() {
            frames.push(Frame::named(FrameKind::Kernel, Arc::clone(name)));
            // What follows is profd's own program, taking the stack.
            if is_wait && &**name == "__schedule" {
                break;
            }
        }
        if frames.is_empty() {
            frames.push(remark("[unknown]"));
        }
        frames
    }
}
