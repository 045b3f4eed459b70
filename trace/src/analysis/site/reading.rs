//! From the traits of a stack's frames to its site.

use std::sync::Arc;

use super::frames::{Traits, matches};
use super::{Line, Site};
use crate::analysis::cause::{Cause, Phase};
use crate::model::{Frame, FrameKind};
use crate::names;

type Frames<'a> = [(&'a Frame, Arc<Traits>)];

pub fn read(stack: &Frames<'_>) -> Site {
    let own_start = stack.iter().rposition(|(_, traits)| traits.starts_process);
    let stack = &stack[own_start.unwrap_or(0)..];
    let is_python = |frame: &Frame| frame.kind == FrameKind::Python;
    let last_python = stack.iter().rposition(|(frame, _)| is_python(frame));
    let is_users = |(frame, traits): &(&Frame, Arc<Traits>)| {
        traits.is_users && is_python(frame) == last_python.is_some()
    };
    let at = stack.iter().rposition(is_users).or(last_python);
    let (above, below) = stack.split_at(at.map_or(0, |at| at + 1));
    let line = above.last().map(|(frame, _)| Line::of(frame));
    let function = above.last().map(|(frame, _)| &frame.function);
    let caller = (above.iter()).rfind(|one| is_users(one) && Some(&one.0.function) != function);
    let model = (stack.iter()).position(|(_, traits)| traits.phase == Some(Phase::Forward));
    let entry = model.and_then(|model| stack[..model].iter().rfind(|one| is_users(one)));

    let operators = below
        .iter()
        .filter_map(|(_, traits)| traits.operator.clone());
    let operators = Vec::from_iter(operators);
    let natives = &stack[last_python.map_or(0, |at| at + 1)..];
    let in_framework = (natives.iter().chain(last_python.map(|at| &stack[at])))
        .any(|(_, traits)| traits.is_framework);
    let chore = chore(stack);
    let cause = chore.unwrap_or_else(|| running(natives, last_python.is_some(), in_framework));
    // The operators of a library such as `copy` are its own work, and not the model's.
    let library = (below.iter()).find(|(frame, _)| is_python(frame));
    let is_aside = library.is_some_and(|(_, traits)| !traits.is_framework);
    let (cause, operators) = match (cause, is_aside && phase(stack) == Phase::Other) {
        (Cause::Operator, true) => (Cause::Native, Vec::new()),
        (Cause::SmallOperators, true) => (Cause::Python, Vec::new()),
        _ => (cause, operators),
    };
    let phase = match phase(stack) {
        Phase::Other if chore.is_none() && !operators.is_empty() => Phase::Forward,
        phase => phase,
    };
    let wait = chore.unwrap_or_else(|| asleep(below, cause, phase));
    Site {
        line,
        caller: caller.map(|(frame, _)| Line::of(frame)),
        entry: entry.map(|(frame, _)| Line::of(frame)),
        phase,
        cause,
        wait,
        callee: callee(below, cause, &operators, at.is_some()),
        operators,
        node: below
            .iter()
            .rev()
            .find_map(|(_, traits)| traits.node.clone()),
        is_direct: at.is_some() && at == last_python,
        hands_off: wait == Cause::Lock && phase != Phase::Data && in_framework,
    }
}

/// Garbage is collected in the middle of anything. Otherwise the outermost purpose counts.
fn chore(stack: &Frames<'_>) -> Option<Cause> {
    let causes = || stack.iter().filter_map(|(_, traits)| traits.cause);
    // A job that runs while it is being imported is not importing.
    let last_users = stack.iter().rposition(|(_, traits)| traits.is_users);
    let mut inner = stack[last_users.unwrap_or(0)..].iter();
    let imports = inner.any(|(_, traits)| traits.cause == Some(Cause::Import));
    let counts = |&cause: &Cause| match cause {
        Cause::Import => imports,
        _ => cause.is_chore() || cause == Cause::ChildProcess,
    };
    (causes().find(|&cause| cause == Cause::Gc)).or_else(|| causes().find(counts))
}

fn phase(stack: &Frames<'_>) -> Phase {
    let phases = stack.iter().filter_map(|(_, traits)| traits.phase);
    phases.fold(Phase::Other, |outer, inner| match (outer, inner) {
        (Phase::Data, _) | (Phase::Backward | Phase::Communication, Phase::Forward) => outer,
        _ => inner,
    })
}

/// `natives` are the frames below all Python.
fn running(natives: &Frames<'_>, has_python: bool, in_framework: bool) -> Cause {
    let traits = || natives.iter().map(|(_, traits)| traits);
    let causes = || traits().filter_map(|traits| traits.cause);
    let code = || (natives.iter()).filter(|(frame, _)| frame.kind == FrameKind::Native);
    let leaf = code().rfind(|(frame, _)| !is_c_library(frame));
    let operator = traits().rposition(|traits| traits.operator.is_some());
    if let Some(cause) = causes()
        .find(|&cause| cause == Cause::Pipe)
        .or(causes().next())
    {
        cause
    } else if leaf.is_some_and(|(_, traits)| traits.is_thread_pool) {
        Cause::ThreadPool
    } else if in_framework {
        let is_torch = operator.is_some() || leaf.is_none_or(|(frame, _)| is_torch(frame));
        let inside = &natives[operator.unwrap_or(0)..];
        let is_timed = leaf.is_some_and(|(frame, _)| frame.module.is_empty());
        match !is_torch || is_timed || inside.iter().any(|(_, traits)| traits.is_arithmetic) {
            true => Cause::Operator,
            false => Cause::SmallOperators,
        }
    } else if leaf.map_or(has_python, |(frame, _)| frame.module.is_empty())
        || (code()
            .map(|(frame, _)| frame)
            .find(|frame| !is_c_library(frame)))
        .is_some_and(|frame| is_numpy_scalar(frame))
            && !leaf.is_some_and(|(frame, _)| is_numpy_loop(frame))
    {
        Cause::Python
    } else if code().next().is_none() {
        Cause::Unknown
    } else {
        Cause::Native
    }
}

fn asleep(below: &Frames<'_>, running: Cause, phase: Phase) -> Cause {
    let waits = || below.iter().filter_map(|(_, traits)| traits.wait);
    match running {
        _ if phase == Phase::Communication => Cause::Communication,
        Cause::Sync | Cause::CudaCall | Cause::ThreadPool => running,
        _ => (waits().next())
            .or((running == Cause::FileIo).then_some(running))
            .unwrap_or(Cause::Blocked),
    }
}

fn callee(
    below: &Frames<'_>,
    cause: Cause,
    operators: &[Arc<str>],
    has_line: bool,
) -> Option<Arc<str>> {
    let mut code = below.iter().filter(|(frame, _)| match frame.kind {
        FrameKind::Python => true,
        FrameKind::Native if matches(&["*_vectorcall", "pybind11::*"], &frame.function) => false,
        FrameKind::Native => !(has_line && is_c_library(frame) && cause.is_plain_work()),
        _ => false,
    });
    let (frame, _) = match cause {
        Cause::Compile | Cause::AnomalyDetection if has_line => return None,
        Cause::CudaCall => code.find(|(_, traits)| traits.cause == Some(cause))?,
        _ if !operators.is_empty() && !cause.is_chore() => return operators.first().cloned(),
        Cause::Sync => code.find(|(_, traits)| traits.cause == Some(cause))?,
        _ if has_line => code.next()?,
        _ => code.next_back()?,
    };
    if cause == Cause::Python && is_numpy_scalar(frame) {
        return None;
    }
    Some(match frame.function.is_empty() {
        true => names::base_name(&frame.module).into(),
        false => names::function(frame).into(),
    })
}

fn is_c_library(frame: &Frame) -> bool {
    let system = [
        "libc.so*",
        "libc-*",
        "libm.so*",
        "libm-*",
        "libpthread*",
        "ld-*",
        "[vdso]",
    ];
    matches(&system, names::base_name(&frame.module))
}

/// Arithmetic on one element, which is the body of a loop in Python.
fn is_numpy_scalar(frame: &Frame) -> bool {
    #[rustfmt::skip]
    const TYPES: &[&str] = &[
        "gentype_*", "byte_*", "ubyte_*", "short_*", "ushort_*", "int_*", "uint_*", "long_*",
        "ulong_*", "longlong_*", "ulonglong_*", "half_*", "float_*", "double_*", "longdouble_*",
        "cfloat_*", "cdouble_*", "clongdouble_*",
    ];
    frame.module.contains("_multiarray_umath") && matches(TYPES, &frame.function)
}

/// Such as `DOUBLE_multiply`, in which a scalar times a large array spends its time.
fn is_numpy_loop(frame: &Frame) -> bool {
    let parts = frame.function.split_once('_');
    parts.is_some_and(|(kind, _)| kind.len() > 2 && kind.bytes().all(|c| c.is_ascii_uppercase()))
}

fn is_torch(frame: &Frame) -> bool {
    matches(
        &["libtorch*", "libc10*", "libstdc++*"],
        names::base_name(&frame.module),
    )
}
