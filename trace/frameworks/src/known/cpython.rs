//! The Python interpreter, and the parts of its standard library that run during a job.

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
