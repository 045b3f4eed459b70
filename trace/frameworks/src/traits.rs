//! What one frame says of its stack. Only libraries, runtimes and the kernel are known by name.

use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind};
use profd_capture::names::base_name;

use crate::cause::{Cause, Phase};
use crate::code::{self, UserCode};
use crate::framework::Meaning;
use crate::glob::Globs;
use crate::known::pytorch;
use crate::{labels, layers, operators, rules, system};

#[derive(Clone, Default)]
pub struct FrameTraits {
    /// What the thread is doing under this frame.
    pub cause: Option<Cause>,
    /// What the thread waits for, if it is asleep.
    pub wait: Option<Cause>,
    pub phase: Option<Phase>,
    pub operator: Option<Arc<str>>,
    /// The name of a node of the backward pass.
    pub node: Option<Arc<str>>,
    /// The user's Python or, for a stack with no Python, the program's own native code.
    pub is_users: bool,
    pub is_framework: bool,
    /// It is in a library that builds or trains models on top of a framework.
    pub is_trainer: bool,
    /// It is a decorator's wrapper or generated code, and only passes a call on.
    pub is_glue: bool,
    /// It is the call of a layer or a model.
    pub calls_module: bool,
    /// It is where activation checkpointing runs a forward pass again.
    pub recomputes: bool,
    /// Its name is that of an evaluation loop.
    pub evaluates: bool,
    /// It stands for one of the job's labels, in an imported trace.
    pub is_label: bool,
    pub is_arithmetic: bool,
    pub is_thread_pool: bool,
    pub has_thread_pool: bool,
    /// The thread gives up its CPU, or pauses, in order to look again at once.
    pub spins: bool,
    pub awaits_work: bool,
    pub only_blocks: bool,
    pub monitors: bool,
    pub runs_event_loop: bool,
    pub runs_cell: bool,
    /// The frames above it belong to the parent of a forked process.
    pub starts_process: bool,
    pub tags: Vec<&'static str>,
}

impl FrameTraits {
    pub fn of(frame: &Frame, user_code: &UserCode) -> Self {
        let name = &*frame.function;
        match frame.kind {
            FrameKind::Python => Self {
                is_users: user_code.holds(frame),
                ..Self::of_python(&frame.file, name)
            },
            FrameKind::Kernel => Self {
                cause: system::work_in(name),
                wait: system::wait_in(name),
                awaits_work: system::ACCEPTS.matches(name),
                is_arithmetic: system::ARITHMETIC.matches(name),
                ..Self::default()
            },
            FrameKind::Interpreter => Self {
                cause: (Self::by_rules(rules::of_native(name)).cause)
                    .or((name == "collect").then_some(Cause::Gc)),
                wait: system::wait_in(name).filter(|&wait| wait == Cause::Sleep),
                spins: system::SPINS.matches(name),
                ..Self::default()
            },
            // In the backward pass it only says whose node runs, and is no call of a module.
            FrameKind::Synthetic if layers::is_layer(frame) => Self::default(),
            FrameKind::Native | FrameKind::Synthetic => Self::of_native(frame),
        }
    }

    fn by_rules(meanings: impl Iterator<Item = Meaning>) -> Self {
        let (mut traits, mut preprocesses) = (Self::default(), false);
        for meaning in meanings {
            traits.phase = traits.phase.or(meaning.phase());
            match meaning {
                Meaning::Does(cause) => traits.cause = traits.cause.or(Some(cause)),
                Meaning::Waits(cause) => traits.wait = traits.wait.or(Some(cause)),
                Meaning::AwaitsWork => traits.awaits_work = true,
                Meaning::Monitors => traits.monitors = true,
                Meaning::Blocks => traits.only_blocks = true,
                Meaning::RunsEventLoop => {
                    (traits.awaits_work, traits.runs_event_loop) = (true, true)
                }
                Meaning::RunsCell => traits.runs_cell = true,
                Meaning::HasThreadPool => traits.has_thread_pool = true,
                Meaning::Computes => traits.is_framework = true,
                Meaning::Trains => traits.is_trainer = true,
                Meaning::Preprocesses => preprocesses = true,
                Meaning::CallsModule => traits.calls_module = true,
                Meaning::Recomputes => traits.recomputes = true,
                Meaning::Evaluates => traits.evaluates = true,
                Meaning::StartsProcess => traits.starts_process = true,
                Meaning::Arithmetic => traits.is_arithmetic = true,
                Meaning::In(_) | Meaning::Dispatches | Meaning::OwnLabel | Meaning::HooksNode => {}
                Meaning::Tags(tag) => traits.tags.push(tag),
            }
        }
        traits.is_trainer &= !preprocesses;
        traits
    }

    fn of_python(file: &str, function: &str) -> Self {
        let method = function.rsplit('.').next().unwrap_or_default();
        match code::library_path(file) {
            _ if code::is_generated(file, function) => Self {
                is_framework: pytorch::is_inductors(file)
                    || rules::file_means(file, Meaning::Computes),
                is_glue: true,
                ..Self::default()
            },
            Some(file) => Self::of_library(file, function, method),
            None => Self {
                phase: match method {
                    "forward" => Some(Phase::Forward),
                    "backward" => Some(Phase::Backward),
                    _ => None,
                },
                // A function of the user's may have a wrapper's name and yet hold the whole loop.
                is_glue: matches!(function, "wrapper" | "wrapped")
                    || function.contains("<locals>.") && is_wrapper(method),
                evaluates: labels::names_evaluation(method),
                ..Self::default()
            },
        }
    }

    fn of_library(file: &str, function: &str, method: &str) -> Self {
        static SAVERS: Globs = Globs::new(&["*save_checkpoint", "save_state", "save_pretrained"]);
        static GLUE_FILES: Globs =
            Globs::new(&["contextlib.py", "functools.py", "wrapt/*", "decorator.py"]);
        let known = Self::by_rules(rules::of_file(file).chain(rules::of_python(file, function)));
        let saves = known.is_trainer && SAVERS.matches(method);
        Self {
            cause: known.cause.or(saves.then_some(Cause::Checkpoint)),
            is_glue: is_wrapper(method)
                || matches!(method, "inner" | "_inner" | "_fn" | "caller" | "fun")
                || GLUE_FILES.matches(file),
            evaluates: known.is_trainer && (known.evaluates || labels::names_evaluation(method)),
            ..known
        }
    }

    fn of_native(frame: &Frame) -> Self {
        let (name, module) = (&*frame.function, &*frame.module);
        let (operator, node) =
            match pytorch::implied_operator(frame).or_else(|| operators::operator(frame)) {
                Some(operator) if operator.is_backward => (None, Some(operator.name)),
                operator => (operator.map(|operator| operator.name), None),
            };
        let means = |meaning| rules::library_means(module, meaning);
        // A program of the user's may have a matrix product linked in.
        let is_product = name.contains("gemm");
        let is_framework = is_product || means(Meaning::Computes) || pytorch::is_inductors(module);
        let runs_event_loop = means(Meaning::RunsEventLoop);
        let is_library = is_framework && !is_product || system::is_installed(frame);
        // An imported trace gives its labels as frames that are in no binary.
        let is_label = frame.kind == FrameKind::Native
            && module.is_empty()
            && operator.is_none()
            && !name.starts_with('<');
        let known = Self::by_rules(rules::of_native(name));
        Self {
            cause: known.cause.or_else(|| system::cause_of_gpu_call(name)),
            wait: known.wait.or_else(|| system::wait_in(name)),
            phase: match (&node, is_label) {
                (Some(_), _) => Some(Phase::Backward),
                (None, true) => labels::phase(name),
                (None, false) => known.phase,
            },
            is_users: !(name.is_empty() || module.is_empty() || is_library),
            is_framework: is_framework || operator.is_some() || node.is_some(),
            is_arithmetic: known.is_arithmetic || system::ARITHMETIC.matches(name),
            is_thread_pool: system::THREAD_POOLS.matches(base_name(module)),
            has_thread_pool: means(Meaning::HasThreadPool),
            spins: system::SPINS.matches(name),
            awaits_work: known.awaits_work || runs_event_loop || means(Meaning::AwaitsWork),
            only_blocks: system::is_c_library(frame) || means(Meaning::Blocks),
            runs_event_loop,
            recomputes: known.recomputes || node.as_deref() == Some(pytorch::RECOMPUTING_NODE),
            evaluates: is_label && labels::names_evaluation(name),
            is_label: is_label
                && node.is_none()
                && system::gpu_call(name).is_none()
                && labels::is_chosen_by_job(name),
            operator,
            node,
            ..known
        }
    }
}

/// Whether the frame is of a framework's dispatcher or bindings, which only pass a call on.
pub fn dispatches(frame: &Frame) -> bool {
    match frame.kind {
        FrameKind::Native => rules::native_means(&frame.function, Meaning::Dispatches),
        FrameKind::Python => {
            rules::of_python(&frame.file, &frame.function).any(|one| one == Meaning::Dispatches)
        }
        _ => false,
    }
}

/// Whether a spin in this native code says something that the code's name does not.
pub fn may_hide_spins(frame: &Frame) -> bool {
    rules::library_means(&frame.module, Meaning::HasThreadPool) || !system::is_installed(frame)
}

/// Whether it is a name that decorators give to the function that they put around another.
fn is_wrapper(method: &str) -> bool {
    #[rustfmt::skip]
    static NAMES: Globs = Globs::new(&[
        "wrap", "wrapper*", "wrapped*", "*_wrapper", "*_wrapped", "decorator", "decorated*",
        "decorate_*", "new_f*",
    ]);
    NAMES.matches(method.trim_start_matches('_'))
}
