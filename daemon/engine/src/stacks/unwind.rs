//! Joins a thread's native, Python and kernel frames into one stack.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Autograd, Outcome};
use profd_ebpf::Stack;
use profd_frameworks::system::is_gpu_driver;
use profd_unwind::Memory;
use profd_unwind::native::{self, Failure, Walk};
use profd_unwind::python::{self, Woven};
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::code::{ProcessCode, Unwinder};
use super::naming::add_names;
use super::raw::{Modules, RawFrame};
use super::{RawStack, greenlet};
use crate::processes::{Codes, LiveMemory, Process};

const ROOM_FOR_LAYERS: usize = 8;
const TRUNCATED: RawFrame = RawFrame::Remark("[truncated]");

pub(crate) fn unwind(
    unwinder: &mut Unwinder,
    (process, codes): (&Process, &Codes),
    tid: u32,
    stack: &Stack,
) -> RawStack {
    // During an exec the registers are the old program's, and the memory the new one's.
    let Some(registers) = stack.registers.filter(|_| !process.is_execing) else {
        return RawStack::new(Vec::new(), Modules::default(), stack.kernel.clone());
    };
    let code = ProcessCode::new(process, tid, unwinder);
    let walk_from = |registers| native::walk(&code, &stack.copy, registers, stack.initial_sp);
    let mut walk = walk_from(registers);
    if walk.recovered
        && let Some(registers) = registers.before_breakpoint(&stack.kernel)
    {
        let again = walk_from(registers);
        if again.failure.is_none() {
            walk = again;
        }
    }
    let (mut frames, cause) = join(&code, codes, &walk, &stack.python);
    frames.reverse();
    let modules = code.modules.take();

    // The lock is the only thing inside `_PyRuntime` on which a futex waits.
    let futex = registers.first_argument();
    RawStack {
        outcome: match (cause, walk.recovered) {
            (Some(_), _) => Outcome::Truncated,
            (None, true) => Outcome::Recovered,
            (None, false) => Outcome::Complete,
        },
        cause,
        wants_gil: process
            .python()
            .zip(futex)
            .is_some_and(|((_, runtime), at)| runtime.contains(&at)),
        autograd: Autograd {
            next: stack.autograd.next,
            node: stack.autograd.node,
        },
        thread_pointer: stack.thread_pointer,
        driver_call: driver_call(&code, &walk, stack),
        ..RawStack::new(
            add_names(process, &modules, frames),
            modules,
            stack.kernel.clone(),
        )
    }
}

/// A digest of the driver's two outermost frames and their callers' nearest. Those stay as they are
/// while a call waits further in, and seldom repeat in the next call.
fn driver_call(code: &ProcessCode, walk: &Walk, stack: &Stack) -> Option<u64> {
    const DEEPEST_CALL: usize = 24;
    let is_drivers = |frame: &native::Frame| {
        let module = code.module_at(frame.address);
        module.is_some_and(|(module, _)| is_gpu_driver(&module.path))
    };
    let frames = walk.frames.iter().filter(|_| code.process.image.has_cuda);
    let outermost = frames.take(DEEPEST_CALL).enumerate();
    let (outermost, _) = outermost.filter(|(_, frame)| is_drivers(frame)).last()?;
    let mut bytes = [0; 1024];
    stack
        .copy
        .read(walk.frames[outermost.saturating_sub(1)].sp, &mut bytes);
    Some(FxBuildHasher.hash_one(bytes))
}

/// The frames from the leaf to the root and, if some are missing, the counter of the cause.
fn join(
    code: &ProcessCode,
    codes: &Codes,
    walk: &Walk,
    chain: &python::Chain,
) -> (Vec<RawFrame>, Option<Counter>) {
    let native_frame = |frame: &native::Frame| code.frame(frame.address);
    if let Some(sure) = greenlet::sure_during_switch(code, codes, &walk.frames, chain) {
        let frames = sure.iter().map(native_frame).chain([TRUNCATED]);
        return (
            frames.collect(),
            Some(Counter::StacksTruncatedGreenletSwitch),
        );
    }
    let minor = code.process.python().map_or(0, |(python, _)| python.minor);
    let woven = python::weave(&walk.frames, chain, minor, |at| code.is_evaluator(at));
    let mut frames = Vec::with_capacity(woven.len() + ROOM_FOR_LAYERS);
    frames.extend(woven.iter().filter_map(|woven| match *woven {
        Woven::Native(index) => Some(native_frame(&walk.frames[index])),
        Woven::Python(index) => python_frame(codes, &chain.frames[index], |one| code.own_code(one)),
        Woven::Gap => Some(TRUNCATED),
    }));
    let mut cause = woven
        .contains(&Woven::Gap)
        .then_some(Counter::StacksTruncatedPythonChain);
    let is_greenlet = greenlet::cut_at_root(&mut frames, &code.modules.borrow());
    let failure = walk.failure.filter(|_| !is_greenlet);
    if let Some(failure) = failure {
        frames.push(TRUNCATED);
        cause = Some(match failure {
            Failure::StackEnded => Counter::StacksTruncatedStackNotCopied,
            Failure::NoCaller => Counter::StacksTruncatedNoCallerFound,
            Failure::TooDeep => Counter::StacksTruncatedTooDeep,
        });
    }
    // Without its code, the callers of a file's frames are guesses, and Python's are not found.
    let is_unread = |frame: &RawFrame| matches!(frame, RawFrame::Unreadable { .. });
    if let Some(outermost) = frames.iter().rposition(is_unread) {
        if failure.is_none() {
            frames.insert(outermost + 1, TRUNCATED);
        }
        cause = Some(Counter::StacksTruncatedFileUnreadable);
    }
    (frames, cause)
}

/// A stack of which only the Python frames were taken.
pub(crate) fn python_only(
    (process, codes): (&Process, &Codes),
    chain: Option<&python::Chain>,
) -> RawStack {
    let frames = chain.iter().flat_map(|chain| chain.frames.iter().rev());
    let frames = frames.filter(|frame| frame.code != 0);
    let frames = frames.filter_map(|frame| python_frame(codes, frame, Arc::clone));
    let modules = Modules::default();
    RawStack::new(
        add_names(process, &modules, frames.collect()),
        modules,
        Vec::new(),
    )
}

/// The stack of an event about memory, which may have only Python frames, or none.
pub(crate) fn of_memory(
    unwinder: &mut Unwinder,
    target: (&Process, &Codes),
    tid: u32,
    stack: Option<&Stack>,
) -> RawStack {
    match stack {
        Some(stack) if stack.registers.is_some() => unwind(unwinder, target, tid, stack),
        _ => python_only(target, stack.map(|stack| &stack.python)),
    }
}

fn python_frame(
    codes: &Codes,
    frame: &python::Frame,
    hold: impl FnOnce(&Arc<python::Code>) -> Arc<python::Code>,
) -> Option<RawFrame> {
    let Some(code) = codes.get(frame.code) else {
        return Some(RawFrame::Remark("[unknown]"));
    };
    let offset = i32::try_from(frame.offset).unwrap_or(-1);
    (!code.is_trampoline()).then(|| RawFrame::Python {
        code: hold(code),
        offset,
        first_local: frame.first_local,
        address: frame.address,
        cell: None,
    })
}

/// What the sleeping threads of one process share while they are read in one go. To look it up for each
/// would take seconds with thousands of threads.
#[derive(Default)]
pub(crate) struct Sleepers {
    /// The addresses of Python's thread states, by `pthread_t`.
    states: Option<BTreeMap<u64, u64>>,
    read_codes: FxHashSet<u64>,
}

/// Fills in the memory and Python frames of a thread that is asleep.
pub(crate) fn read_sleeping(
    process: &Process,
    (codes, sleepers): (&mut Codes, &mut Sleepers),
    tid: u32,
    stack: &mut Stack,
) {
    /// A copy of a stack is made of blocks of this size, as the kernel programs send them.
    const BLOCK: u64 = 4096;
    let live = LiveMemory(tid);
    let mut block = [0; BLOCK as usize];
    let mut sp = stack.registers.map(|registers| registers.sp());
    // A signal handler on an alternate stack has its callers on a second one.
    for _ in 0..2 {
        let Some(span) = sp.and_then(|sp| stack.span(sp)) else {
            break;
        };
        for address in (span.start & !(BLOCK - 1)..span.end).step_by(block.len()) {
            if live.read(address, &mut block) == block.len() {
                stack.copy.add(address, &block);
            }
        }
        sp =
            profd_unwind::interrupted_sp(&stack.copy, span.clone()).filter(|sp| !span.contains(sp));
    }
    if let Some((python, runtime)) = process.python()
        && let Some(layout) = &python.layout
    {
        // In reverse, so that the first of a thread's states counts.
        let list = || {
            python::thread_states(&live, layout, runtime.start)
                .into_iter()
                .rev()
                .collect()
        };
        let states = sleepers.states.get_or_insert_with(list);
        let pthreads = profd_unwind::pthread_addresses(stack.thread_pointer);
        if let Some((_, &state)) = states.range(pthreads).next_back() {
            python::walk_state(&live, layout, state, &mut stack.python);
        }
        // The ids that the kernel makes are odd, so an address can serve as one.
        for frame in stack.python.frames.iter().filter(|frame| frame.code != 0) {
            if sleepers.read_codes.insert(frame.code)
                && let Some(code) = python::Code::read(&live, layout, frame.code)
            {
                codes.insert(frame.code, code.into());
            }
        }
    }
}
