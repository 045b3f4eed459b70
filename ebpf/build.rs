//! Compiles the eBPF programs with clang.

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = std::env::var("CLANG").unwrap_or_else(|_| "clang".into());
    println!("cargo::rustc-env=CLANG={clang}");
    let out = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let status = Command::new(&clang)
        .args([
            "-target", "bpfel", "-mcpu=v2", "-O2", "-g", "-Wall", "-Werror",
        ])
        .args(["-fno-stack-protector", "-fdebug-compilation-dir=."])
        .args(["-c", "bpf/profd.c", "-o", &format!("{out}/profd.o")])
        .status();
    match status {
        Ok(status) if status.success() => return ExitCode::SUCCESS,
        Ok(_) => eprintln!("{clang} could not compile the eBPF programs; it must be 12 or later"),
        Err(error) => eprintln!("cannot run {clang}: {error}. Install clang, or set CLANG to it"),
    }
    ExitCode::FAILURE
}
