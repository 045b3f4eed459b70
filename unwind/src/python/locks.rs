//! CPython's locks: the GIL, and the objects behind `threading.Lock` and `threading.RLock`.

use super::Objects;
use crate::Memory;

const LOCK: &str = "_thread.lock";
const REENTRANT_LOCK: &str = "_thread.RLock";
const BOUND_METHODS: [&str; 3] = ["builtin_function_or_method", "builtin_method", "method"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    pub object: u64,
    /// The `pthread_t` of the thread that holds it. Only an `RLock` keeps that.
    pub owner: Option<u64>,
}

pub struct Locks<'a, M>(pub &'a Objects<'a, M>);

impl<M: Memory> Locks<'_, M> {
    fn lock(&self, object: u64) -> Option<Lock> {
        let owner = match self.0.class_name(object)?.as_str() {
            LOCK => None,
            REENTRANT_LOCK => self.0.member(object, 8).filter(|&owner| owner != 0),
            _ => return None,
        };
        Some(Lock { object, owner })
    }

    /// The object of which `method` is a bound method.
    pub fn receiver(&self, method: u64) -> Option<u64> {
        let class = self.0.class_name(method)?;
        (self.0.member(method, 8)).filter(|_| BOUND_METHODS.contains(&class.as_str()))
    }

    /// The lock for which a thread sleeps on `futex`. It may be among `candidates`, or be the object of one.
    pub fn awaited(&self, futex: u64, candidates: impl Iterator<Item = u64>) -> Option<Lock> {
        let (objects, header) = (self.0, u64::from(self.0.layout.bytes_length));
        // From 3.13 a thread parks on a semaphore of its own, just after the address of the mutex.
        let parked =
            (objects.memory.word(futex.wrapping_sub(8))).filter(|_| objects.layout.minor >= 13);
        parked
            .and_then(|mutex| self.lock(mutex.wrapping_sub(header)))
            .or_else(|| {
                // Before that, the object points to the semaphore.
                let mut all = candidates.map(|one| self.receiver(one).unwrap_or(one));
                all.find_map(|one| {
                    self.lock(one)
                        .filter(|_| objects.member(one, 0) == Some(futex))
                })
            })
    }

    /// The objects of the open `with` statements, from a frame's guarded values.
    pub fn entered(&self, guarded: &[u64]) -> Vec<u64> {
        // From 3.14 a method and its object have a slot each.
        let is_unbound = |value| {
            let class = self.0.class_name(value);
            self.0.layout.minor >= 14
                && matches!(class.as_deref(), Some("method_descriptor" | "function"))
        };
        let entered = |(at, &value)| match is_unbound(value) {
            true => guarded.get(at + 1).copied(),
            false => self.receiver(value),
        };
        guarded.iter().enumerate().filter_map(entered).collect()
    }

    /// The `pthread_t` of the thread that holds the newest interpreter's GIL.
    pub fn gil_holder(&self, runtime: u64) -> Option<u64> {
        const LAST_HOLDER: u32 = 8;
        const LOCKED: u64 = 16;
        let (objects, layout) = (self.0, self.0.layout);
        let interpreter = objects.field(runtime, layout.runtime_interpreters)?;
        let gil = match layout.minor {
            8 => runtime.wrapping_add(1152),
            9 | 10 => runtime.wrapping_add(352),
            11 => runtime.wrapping_add(360),
            12 => objects.field(interpreter, 384)?,
            _ => objects.field(interpreter, 16)?,
        };
        // A free-threaded build has a larger header, and starts this struct with whether the GIL is on.
        let gil = gil.wrapping_add(if layout.bytes_length > 16 { 8 } else { 0 });
        if objects.memory.value::<i32>(gil.wrapping_add(LOCKED))? != 1 {
            return None;
        }
        objects.field(objects.field(gil, LAST_HOLDER)?, layout.thread_id)
    }
}
