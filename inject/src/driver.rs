//! The two CUDA calls that we make. Only our own thread does, and never inside a callback.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use crate::discovery::{function, loaded_with};

/// # Safety
/// `F` is the type of a pointer to the function called `name`.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { function(loaded_with("libcuda.so", name)?, name) }
}

pub fn device_name(index: u32) -> Option<Vec<u8>> {
    type GetName = unsafe extern "C" fn(*mut u8, c_int, c_int) -> u32;
    let mut name = [0; 256];
    // SAFETY: this is the signature in cuda.h, and the buffer has that length. A `CUdevice` is the
    // device's ordinal.
    let result = unsafe {
        find::<GetName>(c"cuDeviceGetName")?(name.as_mut_ptr(), name.len() as c_int, index as c_int)
    };
    let name = CStr::from_bytes_until_nul(&name)
        .ok()
        .filter(|_| result == 0)?;
    Some(name.to_bytes().into())
}

/// Gives CUPTI an exit callback in which to be finalized.
pub fn make_harmless_call() {
    type GetContext = unsafe extern "C" fn(*mut *mut c_void) -> u32;
    // SAFETY: this is the signature in cuda.h, and the context is writable.
    unsafe { find::<GetContext>(c"cuCtxGetCurrent").map(|get| get(&mut null_mut())) };
}
