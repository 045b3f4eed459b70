fn main() {
    // Its thread, its exit hook and CUPTI's callbacks all outlive a `dlclose` by the driver or NVTX.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
