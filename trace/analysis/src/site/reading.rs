//! From the traits of a stack's frames to its site.

use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind};
use profd_capture::names;
use profd_frameworks::FrameTraits;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::known::pytorch::NAN_CHECKS;
use profd_frameworks::known::{numpy, pytorch};
use profd_frameworks::system::{gpu_call, is_c_library};

use super::{Frames, Line, RECOMPUTATION, Site, phase, waiting};

pub fn read(stack: &Frames<'_>) -> Site {
    let own_start = stack.iter().rposition(|(_, traits)| traits.starts_process);
    let stack = &stack[own_start.unwrap_or(0)..];
    let is_python = |frame: &Frame| frame.kind == FrameKind::Python;
    let last_python = stack.iter().rposition(|(frame, _)| is_python(frame));
    let is_users = |(frame, traits): &(&Frame, Arc<FrameTraits>)| {
        traits.is_users && !traits.is_glue && is_python(frame) == last_python.is_some()
    };
    // The line that started an event loop is not to blame for what the loop's tasks do.
    let first_task = (stack.iter().rposition(|(_, traits)| traits.runs_event_loop))
        .filter(|_| !waiting::awaits_work(stack))
        .unwrap_or(0);
    let users_at =
        users_frame(&stack[first_task..], last_python.is_some()).map(|at| first_task + at);
    let library_at = || {
        stack
            .iter()
            .rposition(|(frame, traits)| is_python(frame) && !traits.is_glue)
    };
    let at = users_at.or_else(library_at);
    let (above, below) = stack.split_at(at.map_or(0, |at| at + 1));
    let line = above.last().map(|(frame, _)| Line::of(frame));
    let function = above.last().map(|(frame, _)| &frame.function);
    let caller = (above.iter().skip(first_task))
        .rfind(|one| is_users(one) && Some(&one.0.function) != function);
    let model = (stack.iter()).position(|(_, traits)| traits.phase == Some(Phase::Forward));
    let entry = model.and_then(|model| stack[..model].iter().rfind(|one| is_users(one)));
    let inner = (below.iter()).rfind(|(_, traits)| traits.is_trainer && !traits.is_glue);

    let operators = below
        .iter()
        .filter_map(|(_, traits)| traits.operator.clone());
    let operators = Vec::from_iter(operators);
    let natives = &stack[last_python.map_or(0, |at| at + 1)..];
    let in_framework = (natives.iter().chain(last_python.map(|at| &stack[at])))
        .any(|(_, traits)| traits.is_framework);
    let chore = chore(stack).or(checks_gradients(natives).then_some(Cause::AnomalyDetection));
    let known = chore.or_else(|| waiting::spin(stack));
    let cause = known.unwrap_or_else(|| running(natives, last_python.is_some(), in_framework));
    // The operators of a library such as `copy` are its own work, and not the model's.
    let library = (below.iter()).find(|(frame, traits)| is_python(frame) && !traits.is_glue);
    let is_aside = library.is_some_and(|(_, traits)| !traits.is_framework && !traits.is_trainer);
    let shown_phase = phase::of(stack);
    let (cause, operators) = match (cause, is_aside && shown_phase == Phase::Other) {
        (Cause::Operator, true) => (Cause::Native, Vec::new()),
        (Cause::SmallOperators, true) => (Cause::Python, Vec::new()),
        _ => (cause, operators),
    };
    let computes = chore.is_none() && !operators.is_empty();
    let phase = phase::or_forward(shown_phase, computes);
    let node = match phase::recomputes(stack) {
        true => Some(RECOMPUTATION.into()),
        false => below
            .iter()
            .rev()
            .find_map(|(_, traits)| traits.node.clone()),
    };
    let outside_operators = stack
        .iter()
        .take_while(|(_, traits)| traits.operator.is_none());
    let label = outside_operators
        .filter(|(_, traits)| traits.is_label)
        .last();
    let holder = (below.iter())
        .find(|(frame, traits)| traits.cause.is_some() && gpu_call(&frame.function).is_some());
    let wait = chore.unwrap_or_else(|| asleep(below, cause, phase));
    Site {
        line,
        is_users: users_at.is_some() && last_python.is_some(),
        is_forward_line: false,
        caller: caller.map(|(frame, _)| Line::of(frame)),
        entry: entry.map(|(frame, _)| Line::of(frame)),
        inner: inner.map(|(frame, _)| Line::of(frame)),
        label: label.map(|(frame, _)| frame.function.clone()),
        layer: None,
        phase,
        scopes: phase::scopes(stack, computes),
        is_in_model: model.is_some(),
        cause,
        wait,
        callee: match inner.filter(|_| cause.is_plain_work() && operators.is_empty()) {
            Some((frame, _)) => Some(names::function(frame).into()),
            None => callee(below, cause, &operators, at.is_some()),
        },
        gpu_call: holder.map(|(frame, _)| frame.function.clone()),
        operators,
        node,
        tags: (stack.iter().flat_map(|(_, traits)| &traits.tags).copied()).collect(),
        is_direct: at.is_some() && at == last_python,
        hands_off: wait == Cause::Lock && phase != Phase::Data && in_framework,
        awaits_work: waiting::awaits_work(stack),
        is_in_event_loop: waiting::is_in_event_loop(stack),
    }
}

/// The index of the innermost frame that the user can edit, and that does more than pass a call on.
fn users_frame(stack: &Frames<'_>, has_python: bool) -> Option<usize> {
    let own = (0..stack.len()).rev().filter(|&at| {
        let (frame, traits) = &stack[at];
        traits.is_users && (frame.kind == FrameKind::Python) == has_python
    });
    let is_place = |&at: &usize| !stack[at].1.is_glue || is_wrappers_own_work(&stack[at + 1..]);
    // Libraries that build functions with `exec` get the file name of `python -c`.
    let has_file = |&at: &usize| &*stack[at].0.file != "<string>";
    let mut places = own.filter(is_place);
    (places.clone().find(has_file)).or_else(|| places.next())
}

/// Whether the frames below a wrapper are its own doing, such as a sleep between two attempts.
fn is_wrappers_own_work(below: &Frames<'_>) -> bool {
    let calls_on = |frame: &Frame| match frame.kind {
        FrameKind::Python => true,
        FrameKind::Native => !is_c_library(frame),
        _ => false,
    };
    let stalls = |traits: &FrameTraits| traits.cause.is_some() || traits.wait == Some(Cause::Sleep);
    let is_model =
        |traits: &FrameTraits| traits.is_trainer || traits.calls_module || traits.is_users;
    !below.iter().any(|(frame, _)| calls_on(frame))
        || below.iter().any(|(_, traits)| stalls(traits))
            && !(below.iter())
                .any(|(frame, traits)| frame.kind == FrameKind::Python && is_model(traits))
}

/// The housekeeping that a stack shows. Garbage collection can interrupt anything, so it comes
/// first. Otherwise the outermost chore counts.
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
        let dispatches =
            |frame: &Frame| pytorch::DISPATCHING_LIBRARIES.matches(names::base_name(&frame.module));
        let is_torch = operator.is_some() || leaf.is_none_or(|(frame, _)| dispatches(frame));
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
        .is_some_and(|frame| numpy::is_scalar_operation(frame))
            && !leaf.is_some_and(|(frame, _)| numpy::is_array_loop(frame))
    {
        Cause::Python
    } else if code().next().is_none() {
        Cause::Unknown
    } else {
        Cause::Native
    }
}

/// Whether autograd's engine itself, and no node, looks for NaN.
fn checks_gradients(natives: &Frames<'_>) -> bool {
    let traits = || natives.iter().map(|(_, traits)| traits);
    let operator = traits().find_map(|one| one.operator.as_deref());
    operator.is_some_and(|name| NAN_CHECKS.contains(&name))
        && traits().any(|one| one.phase == Some(Phase::Backward))
        && traits().all(|one| one.node.is_none())
}

fn asleep(below: &Frames<'_>, running: Cause, phase: Phase) -> Cause {
    let waits = || below.iter().filter_map(|(_, traits)| traits.wait);
    match running {
        _ if phase == Phase::Communication => Cause::Communication,
        Cause::Sync | Cause::CudaCall | Cause::ThreadPool | Cause::NoWork => running,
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
    let is_binding = |name: &str| name.ends_with("_vectorcall") || name.starts_with("pybind11::");
    let mut code = below.iter().filter(|(frame, traits)| match frame.kind {
        FrameKind::Python => !traits.is_glue,
        FrameKind::Native if is_binding(&frame.function) => false,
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
    if cause == Cause::Python && numpy::is_scalar_operation(frame) {
        return None;
    }
    Some(match frame.function.is_empty() {
        true => names::base_name(&frame.module).into(),
        false => names::function(frame).into(),
    })
}
