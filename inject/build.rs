fn main() {
    // Its thread, its exit hook and CUPTI's callbacks all outlive a `dlclose` by the driver or NVTX.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // `profd_inject_abi::SONAME`
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libprofd_inject.so");

    // Packages link against an old glibc, since the library must load in any job's container.
    println!("cargo::rerun-if-env-changed=PROFD_INJECT_SYSROOT");
    if let Ok(root) = std::env::var("PROFD_INJECT_SYSROOT") {
        println!("cargo::rustc-cdylib-link-arg=--sysroot={root}");
        // Ahead of the compiler's own directories, which lead to this machine's glibc.
        println!("cargo::rustc-cdylib-link-arg=-B{root}/usr/lib64");
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,defs");
    }
}
