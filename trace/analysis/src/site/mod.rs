//! Reduces a stack to a site: the user's line, the phase of the step, and what the thread is doing.

mod phase;
mod reading;
mod sites;
mod spliced;
mod waiting;

use std::collections::BTreeSet;
use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind};
use profd_capture::names;
use profd_frameworks::FrameTraits;
use profd_frameworks::cause::{Cause, Phase};

pub use self::phase::nested as nested_phase;
pub use self::sites::Sites;

/// Stands in place of an operator or a node while activation checkpointing repeats a forward pass.
pub const RECOMPUTATION: &str = "[checkpoint recomputation]";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Line {
    /// Such as `train (train.py:21)`.
    pub label: Arc<str>,
    /// Such as `train (train.py)`.
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub number: u32,
}

impl Line {
    pub(super) fn of(frame: &Frame) -> Self {
        let label = match frame.kind {
            FrameKind::Native if frame.line > 0 => {
                let file = names::base_name(&frame.file);
                format!("{} ({file}:{})", frame.function, frame.line)
            }
            _ => names::frame(frame),
        };
        Self {
            label: label.into(),
            function: names::function(frame).into(),
            file: frame.file.clone(),
            number: frame.line,
        }
    }

    /// Such as `step` for `Trainer.step (train.py)`.
    pub fn bare_function(&self) -> &str {
        let qualified = self.function.split(" (").next().unwrap_or_default();
        qualified.rsplit('.').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The innermost frame of the user's own code or, with none, of any Python.
    pub line: Option<Line>,
    pub is_users: bool,
    /// The line is not on the stack of this backward work. It made the work's node.
    pub is_forward_line: bool,
    /// The user's frame above that, in another function.
    pub caller: Option<Line>,
    /// The user's line that called into the model.
    pub entry: Option<Line>,
    /// The innermost frame of a library such as Transformers that the line has called.
    pub inner: Option<Line>,
    /// The innermost of the job's labels, in an imported trace.
    pub label: Option<Arc<str>>,
    /// The innermost layer, with `*` for the numbers in its path, so that repeated blocks share sites.
    pub layer: Option<Arc<str>>,
    pub phase: Phase,
    /// The functions on the stack that may have another phase than the stack alone shows.
    pub scopes: Vec<Scope>,
    /// A module or a `forward` method is on the stack.
    pub is_in_model: bool,
    /// What a running thread is doing, and what a sleeping one is.
    pub cause: Cause,
    pub wait: Cause,
    /// The operator or library function that the line has called.
    pub callee: Option<Arc<str>>,
    /// The call into CUDA or ROCm that holds the thread up.
    pub gpu_call: Option<Arc<str>>,
    /// Every forward operator on the stack, outermost first.
    pub operators: Vec<Arc<str>>,
    pub node: Option<Arc<str>>,
    /// No Python library stands between the line and the native code.
    pub is_direct: bool,
    /// Asleep here, the thread has handed its work to another thread of the framework.
    pub hands_off: bool,
    /// This is where the thread waits to be given work.
    pub awaits_work: bool,
    /// An event loop runs it. Unless it is the loop's own wait, no other task runs meanwhile.
    pub is_in_event_loop: bool,
    /// Those of its frames, by which a waste is known.
    pub tags: BTreeSet<&'static str>,
}

impl Site {
    /// The best short name that it has.
    pub fn name(&self) -> &str {
        let line = self.line.as_ref().map(|line| &line.label);
        let name = line.or(self.node.as_ref()).or(self.callee.as_ref());
        name.map_or("[unknown]", |name| name)
    }

    pub fn inner_function(&self) -> Option<&str> {
        self.inner.as_ref().map(|line| &*line.function)
    }

    pub fn holds_event_loop(&self) -> bool {
        self.is_in_event_loop && !self.awaits_work
    }

    pub fn recomputes(&self) -> bool {
        self.node.as_deref() == Some(RECOMPUTATION)
    }

    /// Its name without the line's number.
    pub fn function(&self) -> &str {
        (self.line.as_ref()).map_or_else(|| self.name(), |line| &line.function)
    }
}

pub type SiteId = u32;
/// Stands for a stack that is not known.
pub const NOWHERE: SiteId = 0;

/// A function that may be an optimizer's closure or an evaluation loop. One stack cannot tell, as
/// that depends on what else the function calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    pub function: Arc<str>,
    /// The phase that the stack gets if the guess holds: `Evaluation`, or for a closure the phase
    /// of the frames inside it.
    pub phase: Phase,
    /// The function is a training library's, so its name can be trusted.
    pub is_known: bool,
}

/// A stack from the root to the leaf, with what each frame says.
type Frames<'a> = [(&'a Frame, Arc<FrameTraits>)];
