//! What the names of Linux's, the C library's and the GPU drivers' functions say.

use profd_capture::model::Frame;
use profd_capture::names::base_name;

use crate::cause::Cause;
use crate::glob::Globs;

/// Calls into CUDA's runtime, its driver and ROCm, less the prefix that tells these apart.
#[rustfmt::skip]
static GPU_CALLS: [(Cause, Globs); 2] = [
    (Cause::Sync, Globs::new(&[
        "DeviceSynchronize*", "CtxSynchronize*", "StreamSynchronize*", "EventSynchronize*",
        // ROCm's copy that also waits for its stream.
        "MemcpyWithStream",
    ])),
    (Cause::CudaCall, Globs::new(&[
        "Malloc*", "ExtMalloc*", "MemAlloc*", "Free*", "MemFree*", "HostAlloc*", "HostMalloc*",
        "HostFree*", "HostRegister*", "Memcpy*", "StreamCreate*", "GraphInstantiate*", "DeviceGet*",
        "GetDeviceProp*", "MemGetInfo*", "ModuleLoad*", "LibraryLoad*",
    ])),
];

/// Functions of the C library and of the kernel, for a thread that is asleep in them.
#[rustfmt::skip]
static WAITS: [(Cause, Globs); 5] = [
    (Cause::Sleep, Globs::new(&["*nanosleep*", "time_sleep*", "pysleep*", "usleep"])),
    (Cause::ChildProcess, Globs::new(&["do_wait", "*wait4", "*waitpid", "*waitid", "*vfork*", "kernel_clone"])),
    (Cause::Lock, Globs::new(&["futex_wait*", "*pthread_cond_*", "*sem_wait*", "*sem_clockwait*", "*_flock", "fcntl_setlk"])),
    (Cause::Pipe, Globs::new(&[
        "*pipe_read", "*pipe_write", "unix_stream_*", "tcp_*", "inet_*", "sock_recvmsg", "do_sys_poll",
        "do_select", "*epoll_wait", "*poll", "select", "__select", "recv", "__libc_recv",
    ])),
    (Cause::FileIo, Globs::new(&["io_schedule*", "*fsync*", "*fdatasync*", "nfs*", "fuse_*", "ext4_*", "xfs_*"])),
];

/// Kernel functions, for a thread that is running in them.
#[rustfmt::skip]
static KERNEL_WORK: [(Cause, Globs); 3] = [
    (Cause::Pipe, Globs::new(&["*pipe_read", "*pipe_write", "sock_*", "unix_stream_*"])),
    (Cause::FileIo, Globs::new(&[
        "vfs_*", "ksys_read", "ksys_write", "do_sys_open*", "*_sys_close", "*_sys_getdents*",
        "*_sys_fsync", "*_sys_fdatasync", "*_sys_newfstat*", "filemap_fault",
    ])),
    (Cause::ChildProcess, Globs::new(&["copy_process"])),
];

/// The leaf of a sample that found the processor's instruction for spin loops.
pub const SPINNING: &str = "[spinning]";
pub(crate) static SPINS: Globs = Globs::new(&["*sched_yield", "os_sched_yield*", SPINNING]);
/// Where the kernel keeps a thread that waits for a new connection.
pub(crate) static ACCEPTS: Globs = Globs::new(&["inet_csk_accept", "unix_accept"]);
pub(crate) static THREAD_POOLS: Globs = Globs::new(&["libgomp*", "libomp*", "libiomp*", "libtbb*"]);
/// Functions that do an operator's arithmetic, or move its memory, in any framework.
#[rustfmt::skip]
pub(crate) static ARITHMETIC: Globs = Globs::new(&[
    "*_kernel*", "*_stub*", "dnnl*", "mkl_*", "*gemm*", "[generated code]", "*memcpy*", "*memmove*",
    "*memset*", "*page_fault", "*munmap*",
]);

fn find(rules: &[(Cause, Globs)], name: &str) -> Option<Cause> {
    let rule = rules.iter().find(|(_, globs)| globs.matches(name));
    rule.map(|&(cause, _)| cause)
}

/// What a thread that is asleep in this function waits for.
pub(crate) fn wait_in(function: &str) -> Option<Cause> {
    find(&WAITS, function)
}

/// What a thread that is running in this function of the kernel does.
pub(crate) fn work_in(function: &str) -> Option<Cause> {
    find(&KERNEL_WORK, function)
}

/// What follows the prefix in the name of a call into CUDA or ROCm.
pub fn gpu_call(name: &str) -> Option<&str> {
    let mut stems = ["cuda", "cu", "hip"]
        .into_iter()
        .filter_map(|prefix| name.strip_prefix(prefix));
    stems.find(|stem| stem.starts_with(|c: char| c.is_ascii_uppercase()))
}

/// The cause that the name of a call into CUDA or ROCm implies.
pub fn cause_of_gpu_call(name: &str) -> Option<Cause> {
    find(&GPU_CALLS, gpu_call(name)?)
}

pub fn is_gpu_driver(path: &str) -> bool {
    let name = base_name(path);
    name.starts_with("libcuda.so") || name.starts_with("libamdhip")
}

/// Whether a thread under this frame waits for work on a GPU to end.
pub fn synchronizes_with_gpu(frame: &Frame) -> bool {
    cause_of_gpu_call(&frame.function) == Some(Cause::Sync)
        || gpu_call(&frame.function).is_some_and(|call| call.starts_with("Memcpy"))
        || is_gpu_driver(&frame.module) && frame.function.contains("ynchronize")
}

pub fn locks_mutex(frame: &Frame) -> bool {
    static FUNCTIONS: Globs = Globs::new(&["*pthread_mutex_*lock*", "mtx_*lock"]);
    FUNCTIONS.matches(&frame.function)
}

pub fn is_c_library(frame: &Frame) -> bool {
    is_c_library_file(&frame.module)
}

pub fn is_c_library_file(path: &str) -> bool {
    #[rustfmt::skip]
    static FILES: Globs =
        Globs::new(&["libc.so*", "libc-*", "libm.so*", "libm-*", "libpthread*", "ld-*", "[vdso]"]);
    FILES.matches(base_name(path))
}

/// Whether the native frame is of an installed library or of a language's runtime.
pub(crate) fn is_installed(frame: &Frame) -> bool {
    #[rustfmt::skip]
    static FILES: Globs = Globs::new(&[
        "/lib*", "/usr/lib*", "*-packages/*", "*/lib/*", "*/libcu*", "*/libnccl*", "*/libamdhip*",
        "*/librccl*", "*profd*.so", "[*",
    ]);
    static FUNCTIONS: Globs = Globs::new(&["_start", "cuda*", "std::*", "core::*", "__*"]);
    FILES.matches(&frame.module)
        || frame.inlined && frame.file.starts_with("/usr/")
        || gpu_call(&frame.function).is_some()
        || FUNCTIONS.matches(&frame.function)
}
