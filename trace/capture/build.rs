fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let schemas = ["capture.proto", "chunk.proto"];
    // Unboxed, these rare records would set the size of every event.
    prost_build::Config::new()
        .boxed(".profd.capture.v1.Record.kind.trigger")
        .boxed(".profd.capture.v1.Record.kind.process")
        .boxed(".profd.capture.v1.Record.kind.compile")
        .boxed(".profd.capture.v1.Record.kind.process_state")
        .boxed(".profd.capture.v1.Record.kind.thread_state")
        .boxed(".profd.capture.v1.Record.kind.out_of_memory")
        .extern_path(".profd.chunk.v1.Column", "crate::column::Column")
        .compile_fds(protox::compile(schemas, ["proto"])?)?;
    Ok(())
}
