//! The Python interpreter, and the parts of its standard library that run during a job.

use profd_capture::model::Frame;

use crate::cause::Cause;
use crate::framework::{Framework, Meaning::*};

/// The tag of a thread or process that runs the tasks of a pool.
pub const POOL_WORKER: &str = "pool worker";

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    files: &[
        (Does(Cause::Import), &["<frozen importlib*"]),
        (Does(Cause::Logging), &["*logging/__init__.py"]),
        (Does(Cause::ChildProcess), &["*/subprocess.py", "subprocess.py", "*multiprocessing/popen_*"]),
        (Waits(Cause::Queue), &["*/queue.py", "queue.py", "*multiprocessing/queues.py"]),
        (Blocks, &["selectors.py", "threading.py", "queue.py", "socket.py", "libstdc++*", "libc++*"]),
    ],
    python: &[
        (StartsProcess, &["multiprocess*"], &["_bootstrap"]),
        (Tags(POOL_WORKER), &["*concurrent/futures/*", "*multiprocessing/pool.py"], &["*worker"]),
        (RunsEventLoop, &["asyncio/base_events.py"], &["_run_once"]),
        (AwaitsWork, &["socketserver.py"], &["serve_forever"]),
        (AwaitsWork, &["concurrent/futures/thread.py"], &["_worker"]),
        (Waits(Cause::Lock), &["*/threading.py", "threading.py"], &["wait"]),
    ],
    native: &[
        (Does(Cause::Gc), &[
            "gc_collect*", "_PyGC_Collect*", "PyGC_Collect", "_Py_RunGC", "collect_with_callback*",
            "collect_generations*", "deduce_unreachable*", "<built-in function collect>",
        ]),
        (Does(Cause::Logging), &["builtin_print*", "<built-in function print>"]),
        (Does(Cause::Sleep), &["<built-in function sleep>"]),
        (Does(Cause::Lock), &["<built-in method acquire of _thread.*"]),
        (Dispatches, &["*pybind11::*", "*std::_Function_handler*"]),
    ],
    ..Framework::EMPTY
};

/// The modules of the standard library whose names a job could not give to its own files.
pub const STANDARD_LIBRARY: &str = "\
    _collections_abc _weakrefset abc argparse asyncio bisect codecs collections concurrent \
    contextlib copy copyreg csv ctypes dataclasses encodings enum fnmatch functools \
    genericpath glob gzip heapq http importlib inspect json linecache logging multiprocessing \
    os pathlib pickle posixpath queue random re runpy selectors shutil signal socket \
    socketserver ssl subprocess tarfile tempfile threading tokenize traceback typing urllib \
    uuid warnings weakref zipfile";

/// The methods in `threading` that run a thread, join one and wait on a condition.
pub const RUN_THREAD: &str = "_bootstrap_inner";
pub const JOIN_THREAD: &str = "join";
pub const WAIT_ON_CONDITION: &str = "wait";
/// Its functions that sleep on a lock only to be signalled through it.
pub const SIGNALLED: [&str; 3] = [WAIT_ON_CONDITION, "_wait_for_tstate_lock", "_shutdown"];
/// Attributes of a `Thread`: its name and its `pthread_t`.
pub const THREAD_NAME: &str = "_name";
pub const THREAD_ID: &str = "_ident";
/// The class that wraps a lock in order to wait, and the attribute that holds that lock.
pub const CONDITION: [&str; 2] = ["Condition", "_lock"];

/// Whether a function that mentions this name may read a clock.
pub fn is_clock(name: &str) -> bool {
    const WORDS: [&str; 5] = ["time", "monotonic", "perf_counter", "clock", "elapsed"];
    WORDS.iter().any(|word| name.contains(word)) || name.ends_with("now")
}

/// Whether a function is the method of this name in `threading`.
pub fn is_threading(file: &str, function: &str, method: &str) -> bool {
    file.ends_with("/threading.py") && function.rsplit('.').next() == Some(method)
}

/// Whether a native library is one of the standard library's extension modules.
pub fn is_own_module(path: &str) -> bool {
    path.contains("/lib-dynload/")
}

/// `queue.SimpleQueue` is written in C, and may be built into the interpreter.
pub fn is_simple_queue(frame: &Frame) -> bool {
    frame.module.contains("/lib-dynload/_queue.")
        || frame.function.starts_with("_queue_SimpleQueue")
}
