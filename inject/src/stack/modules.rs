//! What the dynamic loader knows of the module at an address.
//!
//! glibc 2.35 and later answer without a lock. Older ones take the lock that `dlopen` takes for a
//! moment, as they do for every C++ exception.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::OnceLock;

use crate::discovery::function;
use crate::hash;
use crate::loader::find_module;

/// `struct dl_find_object`
#[repr(C)]
struct Found {
    flags: u64,
    start: u64,
    end: u64,
    link_map: *const LinkMap,
    eh_frame_header: u64,
    reserved: [u64; 7],
}

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: u64,
    name: *const c_char,
}

type FindObject = unsafe extern "C" fn(u64, *mut Found) -> c_int;

/// Libraries that cannot go while CUDA is in use, or that we keep loaded to call their functions.
const PERMANENT: [&str; 5] = [
    "libc.so",
    "libcuda.so",
    "libcupti",
    "libpython3",
    "libtorch_cpu.so",
];
/// In the names of CPython's extension modules, which it never unloads.
const EXTENSION: &[u8] = b".cpython-3";

static FIND_OBJECT: OnceLock<Option<FindObject>> = OnceLock::new();

pub fn prepare() {
    // SAFETY: this is the signature in dlfcn.h.
    FIND_OBJECT.get_or_init(|| unsafe { function(libc::RTLD_DEFAULT, c"_dl_find_object") });
}

pub fn needs_loaders_lock() -> bool {
    FIND_OBJECT.get().is_none_or(Option::is_none)
}

#[derive(Clone)]
pub struct Module {
    pub addresses: Range<u64>,
    /// 0 if the module has no `.eh_frame_hdr`.
    pub eh_frame_header: u64,
    /// Differs from that of another file that is later loaded in its place.
    pub id: u64,
    /// None for a module that is never unloaded.
    pub module_check: Option<ModuleCheck>,
}

/// Tells cheaply whether a module, in which there is a live frame, is still the same one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModuleCheck {
    /// Compares `tail` with the end of the module's path, which is `offset` bytes into `name`.
    Name {
        address: u64,
        name: u64,
        offset: u32,
        tail: u128,
    },
    /// Compares the count of modules that have been unloaded.
    Unloads(u64),
}

impl ModuleCheck {
    pub fn holds(&self) -> bool {
        match *self {
            Self::Name {
                address,
                name,
                offset,
                tail,
            } => find_object(address).is_some_and(|found| {
                let place = (name + u64::from(offset)) as *const u128;
                // SAFETY: a module with a live frame stays loaded, and its name is a C string. The
                // tail is read only if that is as long as before, as a shorter one can take its place.
                unsafe {
                    let now = (*found.link_map).name;
                    now as u64 == name
                        && libc::strlen(now) + 1 == offset as usize + size_of::<u128>()
                        && place.read_unaligned() == tail
                }
            }),
            Self::Unloads(count) => find_module(|module| Some(module.dlpi_subs)) == Some(count),
        }
    }
}

fn find_object(address: u64) -> Option<Found> {
    let mut found = MaybeUninit::zeroed();
    // SAFETY: the result is writable, and all zeroes is a valid one.
    unsafe {
        ((*FIND_OBJECT.get()?)?(address, found.as_mut_ptr()) == 0).then(|| found.assume_init())
    }
}

pub fn module_at(address: u64) -> Option<Module> {
    if FIND_OBJECT.get()?.is_none() {
        return find_module(|module| by_headers(module, address));
    }
    let found = find_object(address)?;
    // SAFETY: a loaded module has a link map, whose name is a C string. One race remains: a module
    // that only a stale word on the stack points to can be unloaded at this instant.
    let name = unsafe { CStr::from_ptr((*found.link_map).name) }.to_bytes_with_nul();
    // A shorter name is the main program's or the vDSO's, or else it is looked at in the slow way.
    let file_name = name.rsplit(|&byte| byte == b'/').next().unwrap_or(name);
    let module_check = match name.last_chunk() {
        _ if is_permanent(file_name) => None,
        Some(tail) => Some(ModuleCheck::Name {
            address: found.start,
            name: name.as_ptr() as u64,
            offset: (name.len() - tail.len()) as u32,
            tail: u128::from_ne_bytes(*tail),
        }),
        None if name.contains(&b'/') => {
            find_module(|module| Some(ModuleCheck::Unloads(module.dlpi_subs)))
        }
        None => None,
    };
    Some(Module {
        addresses: found.start..found.end,
        eh_frame_header: found.eh_frame_header,
        id: hash::mix(hash::of_text(name), found.eh_frame_header),
        module_check,
    })
}

fn is_permanent(file_name: &[u8]) -> bool {
    (PERMANENT.iter()).any(|start| file_name.starts_with(start.as_bytes()))
        || (file_name.windows(EXTENSION.len())).any(|part| part == EXTENSION)
}

/// How many modules have ever been loaded.
pub fn loads() -> u64 {
    find_module(|module| Some(module.dlpi_adds)).unwrap_or(0)
}

/// The modules of a stack that is kept after its frames have returned.
pub struct Loaded {
    /// For each that can be unloaded, an address in it and its id.
    modules: Vec<(u64, u64)>,
}

impl Loaded {
    /// The addresses are those of live frames.
    pub fn at(addresses: impl Iterator<Item = u64>) -> Self {
        let identify = |address| {
            let module = module_at(address)?;
            module.module_check.map(|_| (address, module.id))
        };
        let mut modules = Vec::from_iter(addresses.filter_map(identify));
        modules.sort_unstable_by_key(|&(_, id)| id);
        modules.dedup_by_key(|&mut (_, id)| id);
        modules.shrink_to_fit();
        Self { modules }
    }

    pub fn are_still_loaded(&self) -> bool {
        let id_at = |address| find_module(|module| Some(by_headers(module, address)?.id));
        (self.modules.iter()).all(|&(address, id)| id_at(address) == Some(id))
    }
}

fn by_headers(module: &libc::dl_phdr_info, address: u64) -> Option<Module> {
    // SAFETY: the loader gives this many headers.
    let headers = unsafe { std::slice::from_raw_parts(module.dlpi_phdr, module.dlpi_phnum.into()) };
    let of_type = |kind| {
        let matching = headers.iter().filter(move |header| header.p_type == kind);
        matching.map(|header| {
            module.dlpi_addr.wrapping_add(header.p_vaddr)
                ..module.dlpi_addr.wrapping_add(header.p_vaddr) + header.p_memsz
        })
    };
    let addresses = of_type(libc::PT_LOAD).find(|segment| segment.contains(&address))?;
    let eh_frame_header = of_type(libc::PT_GNU_EH_FRAME)
        .next()
        .map_or(0, |segment| segment.start);
    // SAFETY: the loader's names are C strings.
    let name = unsafe { CStr::from_ptr(module.dlpi_name) }.to_bytes_with_nul();
    Some(Module {
        addresses,
        eh_frame_header,
        id: hash::mix(hash::of_text(name), eh_frame_header),
        module_check: Some(ModuleCheck::Unloads(module.dlpi_subs)),
    })
}
