//! The stack of a CUDA call, which the injection library has walked.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use profd_capture::model::{Frame, FrameKind, Stack};
use profd_frameworks::origins;
use profd_frameworks::system::gpu_call;
use profd_symbols::Detail;
use profd_unwind::native;
use profd_unwind::python::{self, Chain, Code, Woven};

use super::code::{ProcessCode, Unwinder};
use super::naming::add_names;
use super::raw::{Modules, RawFrame};
use super::{RawStack, greenlet};
use crate::processes::{Process, is_injection_library};

/// Between the CUDA call and the library's callback lie only these, and the library itself.
const CUDA_LIBRARIES: [&str; 3] = ["libcupti", "libcuda.so", "libcudart"];

/// The stack to which a piece of work is charged. The alignment keeps what the writer reads out of the
/// cache line in which the link counts its references.
#[repr(align(64))]
pub struct LaunchStack {
    /// The launch's own frames do not reach the thread's outermost one.
    pub is_cut: bool,
    /// How many walks it is made of, and about how many frames they have together.
    pub(crate) parts: usize,
    pub(crate) frames: usize,
    content: Content,
    named: OnceLock<Stack>,
}

enum Content {
    /// The engine adds the files that its addresses were in.
    Walked(Walked, OnceLock<Box<RawStack>>),
    Backward {
        forward: Arc<LaunchStack>,
        launch: Arc<LaunchStack>,
    },
    Captured {
        replay: Option<Arc<LaunchStack>>,
        beginning: Option<Arc<LaunchStack>>,
        capture: Arc<LaunchStack>,
    },
}

/// A stack as the library took it. Frames go from the leaf to the root.
pub(crate) struct Walked {
    pub time_ns: u64,
    /// The CUDA function, or empty if the library was not told of one.
    pub call: Arc<str>,
    pub native: Vec<native::Frame>,
    pub is_cut: bool,
    /// Each frame's anchor, and what it runs.
    pub python: Vec<(u64, Option<PythonLine>)>,
    pub python_is_cut: bool,
}

pub(crate) struct PythonLine {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
    pub first_local: u64,
}

impl PartialEq for LaunchStack {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for LaunchStack {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (out.debug_struct("LaunchStack")
            .field("frames", &self.frames))
        .finish_non_exhaustive()
    }
}

impl LaunchStack {
    pub(crate) fn walked(walked: Walked) -> Self {
        Self {
            is_cut: walked.is_cut,
            parts: 1,
            frames: 2 + walked.native.len() + walked.python.len(),
            content: Content::Walked(walked, OnceLock::new()),
            named: OnceLock::new(),
        }
    }

    /// `forward` made the node of the backward pass in which `launch` is.
    pub(crate) fn backward(forward: Arc<Self>, launch: Arc<Self>) -> Self {
        Self {
            is_cut: launch.is_cut,
            parts: forward.parts + launch.parts,
            frames: forward.frames + launch.frames,
            content: Content::Backward { forward, launch },
            named: OnceLock::new(),
        }
    }

    /// `replay` launched the graph into which `capture` had put the work. `beginning` began that capture.
    pub(crate) fn captured(
        replay: Option<Arc<Self>>,
        beginning: Option<Arc<Self>>,
        capture: Arc<Self>,
    ) -> Self {
        let both = || replay.iter().chain([&capture]);
        let is_cut = both().any(|part| part.is_cut);
        let parts = both().map(|part| part.parts).sum();
        let frames = both().map(|part| part.frames).sum();
        Self {
            is_cut,
            parts,
            frames,
            content: Content::Captured {
                replay,
                beginning,
                capture,
            },
            named: OnceLock::new(),
        }
    }

    /// Traces its addresses to their files. `process_at` gives the process as it was at a time.
    pub(crate) fn resolve<'a>(&self, process_at: impl FnOnce(u64) -> Option<&'a Process>) {
        if let Content::Walked(walked, raw) = &self.content
            && let Some(process) = process_at(walked.time_ns)
        {
            raw.get_or_init(|| Box::new(walked.resolve(process)));
        }
    }

    /// Empty if it could not be resolved.
    pub(crate) fn symbolize(&self) -> &Stack {
        let name = || match &self.content {
            Content::Walked(walked, raw) => {
                (raw.get()).map_or_else(Stack::default, |raw| walked.symbolize(raw))
            }
            Content::Backward { forward, launch } => {
                let launch = launch.symbolize();
                origins::splice_backward(forward.symbolize(), launch)
                    .unwrap_or_else(|| launch.clone())
            }
            Content::Captured {
                replay,
                beginning,
                capture,
            } => {
                let [replay, beginning] = [replay, beginning].map(|part| {
                    part.as_deref()
                        .map(Self::symbolize)
                        .cloned()
                        .unwrap_or_default()
                });
                origins::splice_captured(&replay, &beginning, capture.symbolize())
            }
        };
        self.named.get_or_init(name)
    }
}

impl Walked {
    fn resolve(&self, process: &Process) -> RawStack {
        let frame = |(anchor, line): &(u64, Option<_>)| python::Frame {
            code: line.is_some().into(),
            anchor: *anchor,
            offset: 0,
            first_local: 0,
            address: 0,
        };
        let chain = Chain {
            frames: self.python.iter().map(frame).collect(),
            broken: self.python_is_cut,
        };
        let mut unwinder = Unwinder::default();
        let code = ProcessCode::new(process, process.info.pid, &mut unwinder);
        let is_evaluator = |address| code.is_evaluator(address);
        let minor = process.python().map_or(0, |(python, _)| python.minor);
        let python_frame = |index: usize| {
            let line = self.python[index].1.as_ref()?;
            // With no table of lines, a code object's every instruction is on its first.
            let code = Code {
                name: line.function.clone(),
                file: line.file.clone(),
                minor,
                first_line: line.line as i32,
                line_table: Arc::default(),
            };
            Some(RawFrame::Python {
                code: Arc::new(code),
                offset: -1,
                first_local: line.first_local,
                address: 0,
                cell: None,
            })
        };
        let woven = python::weave(&self.native, &chain, minor, is_evaluator);
        let frames = woven.into_iter().filter_map(|woven| match woven {
            Woven::Native(index) => Some(code.frame(self.native[index].address)),
            Woven::Python(index) => python_frame(index),
            Woven::Gap => Some(RawFrame::Remark("[truncated]")),
        });
        let frames = frames.skip_while(|frame| is_inside_cuda(frame, &code.modules.borrow()));
        let (mut frames, modules) = (Vec::from_iter(frames), code.modules.take());
        if !greenlet::cut_at_root(&mut frames, &modules) && self.is_cut {
            frames.push(RawFrame::Remark("[truncated]"));
        }
        frames.reverse();
        RawStack::new(add_names(process, &modules, frames), modules, Vec::new())
    }

    /// The last frame is the CUDA call, if that is known.
    fn symbolize(&self, raw: &RawStack) -> Stack {
        let frames = raw.symbolize(Detail::SourceLines);
        // The runtime may be linked into the job's own code.
        if self.call.is_empty() {
            let last_python = frames
                .iter()
                .rposition(|frame| frame.kind == FrameKind::Python);
            let is_call = |&at: &usize| gpu_call(&frames[at].function).is_some();
            let call = (last_python.map_or(0, |at| at + 1)..frames.len()).find(is_call);
            return frames[..call.map_or(frames.len(), |at| at + 1)].into();
        }
        let callers = frames
            .iter()
            .take_while(|frame| frame.kind != FrameKind::Native || frame.function != self.call);
        callers
            .cloned()
            .chain([Frame::named(FrameKind::Native, self.call.clone())])
            .collect()
    }
}

fn is_inside_cuda(frame: &RawFrame, modules: &Modules) -> bool {
    let path = match frame {
        RawFrame::Native { module, .. } => &modules[*module].path,
        RawFrame::Unreadable { path, .. } => path,
        _ => return false,
    };
    let name = path.rsplit('/').next().unwrap_or_default();
    is_injection_library(Path::new(name))
        || CUDA_LIBRARIES.iter().any(|start| name.starts_with(start))
}
