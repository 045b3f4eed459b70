//! Finds libraries in the process, and a libcupti if it has none.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::DirEntry;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use profd_inject_abi::{
    CUPTI_VARIABLE, GRAPH_STACKS_VARIABLE, KEEP_CUPTI_VARIABLE, TRUST_CUPTI_VARIABLE,
};
use rustc_hash::FxHashSet;

use crate::loader::find_module;

/// Each series of CUDA: the first driver that runs it, its runtime and its CUPTI.
const SERIES: [(u32, &str, &str); 3] = [
    (580, "libcudart.so.13", "libcupti.so.13"),
    (525, "libcudart.so.12", "libcupti.so.12"),
    (450, "libcudart.so.11", "libcupti.so.11.8"),
];
/// Where CUPTI is, seen from the runtime's directory: in wheels, and in the toolkit.
const BESIDE_RUNTIME: [&str; 4] = [
    ".",
    "../../cuda_cupti/lib",
    "../extras/CUPTI/lib64",
    "../../../extras/CUPTI/lib64",
];

/// Where CUPTI is, seen from `site-packages`: in NVIDIA's wheels, and in a conda environment.
const IN_PACKAGES: [&str; 3] = ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib", "../.."];

/// What the environment says. It is read early, as the host may change it while our thread runs.
pub struct CuptiSearch {
    configured: Option<PathBuf>,
    toolkits: Vec<PathBuf>,
    /// The prefixes of the Python installations that the job may import from.
    prefixes: Vec<PathBuf>,
    python_path: Vec<PathBuf>,
    /// Where `pip install --user` installs.
    user_base: Option<PathBuf>,
    pub may_finalize: bool,
    pub trusts_any_release: bool,
    /// Whether to follow the capture of graphs outside windows, if the user has said so.
    pub follows_graphs: Option<bool>,
}

impl CuptiSearch {
    pub fn from_environment() -> Self {
        let path = |name| {
            std::env::var_os(name)
                .filter(|path| !path.is_empty())
                .map(PathBuf::from)
        };
        let is_on = |name| path(name).is_some_and(|value| value != Path::new("0"));
        let toolkits = [
            path("CUDA_HOME"),
            path("CUDA_PATH"),
            Some("/usr/local/cuda".into()),
        ];
        // A virtual environment's interpreter is a link, so the path by which it was run counts.
        let programs = [executed_path(), std::env::current_exe().ok()];
        let prefix = |program: PathBuf| {
            let program = std::path::absolute(program).ok()?;
            Some(program.parent()?.parent()?.to_owned())
        };
        Self {
            prefixes: programs.into_iter().flatten().filter_map(prefix).collect(),
            python_path: path("PYTHONPATH")
                .map_or(Vec::new(), |paths| std::env::split_paths(&paths).collect()),
            user_base: (path("PYTHONUSERBASE").or_else(|| Some(path("HOME")?.join(".local"))))
                .filter(|_| path("PYTHONNOUSERSITE").is_none()),
            may_finalize: !is_on(KEEP_CUPTI_VARIABLE) && !is_on(GRAPH_STACKS_VARIABLE),
            follows_graphs: path(GRAPH_STACKS_VARIABLE).map(|_| is_on(GRAPH_STACKS_VARIABLE)),
            trusts_any_release: is_on(TRUST_CUPTI_VARIABLE),
            configured: path(CUPTI_VARIABLE),
            toolkits: toolkits.into_iter().flatten().collect(),
        }
    }

    /// Two CUPTIs in one process would not see each other's subscriber, so one that is there wins.
    pub fn open(&self) -> Option<*mut c_void> {
        if let Some(library) = loaded_cupti() {
            return Some(library);
        }
        if let Some(path) = &self.configured {
            return load(path, 0);
        }
        let driver = driver_release();
        let mut series = Vec::from_iter(
            SERIES
                .iter()
                .filter(|(first, ..)| driver.is_none_or(|driver| driver >= *first)),
        );
        // The driver is known to suit the runtime that the job uses, so that version goes first.
        let packages = self.package_directories();
        let of_torch = packages.iter().find_map(|one| runtime_of_torch(one));
        series.sort_by_key(|(_, runtime, _)| {
            let is_of_torch = of_torch.as_deref() == Some(runtime);
            (loaded(runtime).is_empty(), !is_of_torch)
        });
        let in_wheels = |packages: &PathBuf| IN_PACKAGES.map(|relative| packages.join(relative));
        let runtimes = loaded("libcudart");
        let homes = runtimes
            .iter()
            .filter_map(|path| Some(path.parent()?.to_owned()));
        let homes = homes.chain(self.toolkits.iter().map(|toolkit| toolkit.join("lib64")));
        let directories = homes.flat_map(|home| BESIDE_RUNTIME.map(|relative| home.join(relative)));
        // The empty one stands for the loader's own search.
        let others = Vec::from_iter([PathBuf::new()].into_iter().chain(directories));
        // The loader reuses a library by its soname. So if the job has a release of its own, as for
        // a PyTorch that it has yet to import, any other would take its place and may lack symbols.
        [packages.iter().flat_map(in_wheels).collect(), others]
            .iter()
            .find_map(|directories| {
                series.iter().find_map(|(.., soname)| {
                    directories
                        .iter()
                        .find_map(|directory| load(&directory.join(soname), 0))
                })
            })
    }

    /// Where the job's Python packages may be, in the order in which Python looks.
    fn package_directories(&self) -> Vec<PathBuf> {
        const NAMES: [&str; 2] = ["site-packages", "dist-packages"];
        let in_use = loaded("").into_iter().filter_map(|library| {
            let is_packages = |path: &&Path| NAMES.iter().any(|name| path.ends_with(name));
            library.ancestors().find(is_packages).map(Path::to_owned)
        });
        let is_python = |entry: &DirEntry| entry.file_name().as_bytes().starts_with(b"python3");
        let libraries = (self.prefixes.iter())
            .flat_map(|prefix| [prefix.join("lib"), prefix.join("local/lib")]);
        let pythons = Vec::from_iter(
            libraries
                .filter_map(|library| library.read_dir().ok())
                .flat_map(|entries| entries.flatten().filter(is_python)),
        );
        // A virtual environment hides the user's own packages.
        let is_virtual = (self.prefixes.iter()).any(|prefix| prefix.join("pyvenv.cfg").exists());
        let of_user = pythons.iter().filter_map(|python| {
            let library = self.user_base.as_ref().filter(|_| !is_virtual)?.join("lib");
            Some(library.join(python.file_name()).join(NAMES[0]))
        });
        let installed =
            (pythons.iter()).flat_map(|python| NAMES.map(|name| python.path().join(name)));
        let mut seen = FxHashSet::default();
        in_use
            .chain(self.python_path.iter().cloned())
            .chain(of_user)
            .chain(installed)
            .filter(|packages| seen.insert(packages.clone()))
            .collect()
    }
}

/// The CUDA runtime of the PyTorch among these packages, which has a line `cuda = '12.8'`.
fn runtime_of_torch(packages: &Path) -> Option<String> {
    let text = std::fs::read_to_string(packages.join("torch/version.py")).ok()?;
    let line = text.lines().find(|line| line.starts_with("cuda"))?;
    let (major, _) = line.split('\'').nth(1)?.split_once('.')?;
    Some(format!("libcudart.so.{major}"))
}

pub fn loaded_cupti() -> Option<*mut c_void> {
    // Wheels rename their libraries, as in `libcupti-1a2b3c4d.so.12`, and some link CUPTI in.
    loaded_with("libcupti", c"cuptiActivityEnable")
}

/// The path that was given to `execve`.
fn executed_path() -> Option<PathBuf> {
    // SAFETY: `getauxval` has no preconditions.
    let path = unsafe { libc::getauxval(libc::AT_EXECFN) } as *const c_char;
    // SAFETY: the kernel put a C string there, at the top of the first thread's stack.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    Some(OsStr::from_bytes(path.to_bytes()).into())
}

/// The 580 of `libcuda.so.580.65.06`. No CUDA call may be made inside `cuInit` to ask.
fn driver_release() -> Option<u32> {
    let file = loaded("libcuda.so").first()?.canonicalize().ok()?;
    let version = file.file_name()?.to_str()?.strip_prefix("libcuda.so.")?;
    version.split_once('.')?.0.parse().ok()
}

/// A library that is loaded and defines `symbol`: one whose name starts so, or the global scope.
pub fn loaded_with(prefix: &str, symbol: &CStr) -> Option<*mut c_void> {
    let named = loaded(prefix)
        .into_iter()
        .filter_map(|path| load(&path, libc::RTLD_NOLOAD));
    // SAFETY: the address is not used.
    named
        .chain([libc::RTLD_DEFAULT])
        .find(|&library| unsafe { function::<usize>(library, symbol) }.is_some())
}

fn load(path: &Path, flags: c_int) -> Option<*mut c_void> {
    let name = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: the name is a C string, and the handle is never closed.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
    (!library.is_null()).then_some(library)
}

fn loaded(prefix: &str) -> Vec<PathBuf> {
    let paths = loaded_libraries()
        .into_iter()
        .map(|path| PathBuf::from(OsStr::from_bytes(path.to_bytes())));
    paths
        .filter(|path| {
            path.file_name()
                .is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
        })
        .collect()
}

/// # Safety
/// `F` is the type of a pointer to the function called `name`.
pub unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the handle is from `dlopen`, or is `RTLD_DEFAULT`.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    // SAFETY: the caller vouches for the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

fn loaded_libraries() -> Vec<CString> {
    let mut paths = Vec::new();
    find_module(|library| {
        if !library.dlpi_name.is_null() {
            // SAFETY: the loader's names are C strings.
            paths.push(unsafe { CStr::from_ptr(library.dlpi_name) }.to_owned());
        }
        None::<()>
    });
    paths
}
