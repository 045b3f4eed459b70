//! What NCCL's NVTX payloads say of its kernels.

use profd_capture::model::Event;
use profd_tests::Job;

use crate::rig::Rig;

const HELPERS: &str = "
import contextlib
nccl = load(LIBRARY)
def call(name, comm, size, peer=0): nccl.nccl_call(b'nccl' + name.encode(), comm, size, peer)
@contextlib.contextmanager
def group():
    nccl.nccl_group_start()
    yield
    nccl.nccl_group_end()
cuda.cuInit(0)
";

fn program(library: &str, body: &str) -> String {
    format!("LIBRARY = {library:?}{HELPERS}{body}\ncuda.standin_synchronize()")
}

/// The name, group, size and bytes of each kernel, in the order in which they ran.
fn collectives(rig: &Rig) -> Vec<String> {
    let mut operations = rig.operations();
    operations.sort_by_key(|op| op.start_ns);
    Vec::from_iter(operations.iter().map(|op| match &op.collective {
        Some(it) => {
            let bytes = it.bytes.map_or("?".into(), |bytes| bytes.to_string());
            format!("{}/{}/{}/{bytes}", it.name, it.group, it.size)
        }
        None => "none".into(),
    }))
}

fn run(library: &str, body: &str) -> Rig {
    let rig = Rig::default();
    Job::run(&mut rig.python_command(&program(library, body))).succeeded();
    rig
}

fn unsized_count(rig: &Rig) -> u64 {
    rig.scratch.results().count("gpu_collectives_unsized")
}

#[test]
fn each_collective_has_the_bytes_that_nccl_tests_counts() {
    let rig = run(
        "libnccl.so.2",
        "
nccl.nccl_init(0, 1, 8, 3)
for name in 'AllReduce AllGather ReduceScatter Broadcast Reduce AlltoAll Gather Scatter Send Recv'.split():
    call(name, 0, 1000)
call('AllReduce', 0, 0)
cuda.standin_kernel(b'other', 21, 1000, 1, 1)",
    );
    assert_eq!(
        collectives(&rig),
        [
            "allreduce/0xc0de0001/8/1000",
            "allgather/0xc0de0001/8/8000",
            "reduce_scatter/0xc0de0001/8/8000",
            "broadcast/0xc0de0001/8/1000",
            "reduce/0xc0de0001/8/1000",
            "all_to_all/0xc0de0001/8/8000",
            "gather/0xc0de0001/8/8000",
            "scatter/0xc0de0001/8/8000",
            "send/0xc0de0001/8/1000",
            "recv/0xc0de0001/8/1000",
            "none"
        ]
    );
    assert_eq!(unsized_count(&rig), 0);
    let rows = rig.scratch.results().rows("collectives");
    let row = rows.iter().find(|row| row["name"] == "allreduce").unwrap();
    let number = |column: &str| row[column].as_f64();
    assert_eq!(
        ["ranks", "bytes", "waited_ns"].map(number),
        [Some(8.0), Some(1000.0), None]
    );
    let bus_rate = 1.75 * (1e12 / number("total_ns").unwrap());
    assert_eq!(number("bus_bytes_per_second"), Some(bus_rate.round()));
    // The range of a communicator's creation is popped through the extension.
    let ranges = Vec::from_iter(
        rig.scratch
            .results()
            .events()
            .filter_map(|event| match event {
                Event::Range(range) => Some(range),
                _ => None,
            }),
    );
    let range = |name| ranges.iter().find(|range| &*range.name == name).unwrap();
    assert!(range("ncclCommInitRankConfig").end_ns < range("ncclAllGather").start_ns);
}

#[test]
fn the_calls_of_a_group_are_added_up_only_if_they_share_a_kernel() {
    let rig = run(
        "libnccl.so.2",
        "
nccl.nccl_init(0, 1, 2, 0); nccl.nccl_init(1, 2, 4, 1); nccl.nccl_init(2, 2, 4, 2); nccl.nccl_init(3, 3, 1, 0)
with group():
    call('AllGather', 0, 100)
    with group(): call('AllGather', 0, 20)
    cuda.standin_kernel(b'other', 21, 1000, 1, 1)
    call('AllReduce', 0, 0); call('AllReduce', 3, 7); call('AllGather', 0, 3)
with group():
    for peer in (1, 0): call('Send', 0, 10 + peer, peer); call('Recv', 0, 30, peer)
with group():
    for peer in (1, 1): call('Send', 0, 40, peer); call('Recv', 0, 30, peer)
with group(): call('AllReduce', 0, 100); call('Broadcast', 0, 100)
with group(): call('AllReduce', 0, 100); call('AllReduce', 1, 200)
# One process with two GPUs of a group.
with group(): call('AllGather', 1, 50); call('AllGather', 2, 50)",
    );
    assert_eq!(
        collectives(&rig),
        [
            "none",
            "allgather/0xc0de0001/2/246",
            "all_to_all/0xc0de0001/2/60",
            "sendrecv/0xc0de0001/2/80",
            "/0xc0de0001/2/?",
            "allreduce//0/?",
            "allreduce//0/?",
            "allgather/0xc0de0002/4/200",
            "allgather/0xc0de0002/4/200",
        ]
    );
    assert_eq!(unsized_count(&rig), 3);
}

#[test]
fn communicators_and_a_group_from_before_the_recording_are_known() {
    let rig = Rig::default();
    let mut job = rig.prepared_python(&program(
        "libnccl.so.2",
        "
nccl.nccl_init(0, 1, 8, 5); nccl.nccl_split(1, 0, 2, 4, 1); nccl.nccl_split(2, 1, 3, 2, 0)
with group(): nccl.nccl_init(3, 4, 6, 5)
call('AllReduce', 1, 1); cuda.standin_synchronize()
with group():
    call('AllGather', 0, 100)
    print('ready'); input()
    call('AllGather', 0, 11)
for comm in (1, 2, 3, 1): call('AllGather', comm, 10)",
    ));
    let recorder = rig.scratch.start_recording(&job, "");
    rig.await_tracing(1);
    job.go();
    job.finish().succeeded();
    recorder.finish().succeeded();
    assert_eq!(
        collectives(&rig),
        [
            "allgather/0xc0de0001/8/888",
            "allgather/0xc0de0002/4/40",
            "allgather/0xc0de0003/2/20",
            "allgather/0xc0de0004/6/60",
            "allgather/0xc0de0002/4/40",
        ]
    );
}

#[test]
fn an_nccl_that_names_no_communicator_gives_no_group_even_beside_one_that_does() {
    let rig = run(
        "libnccl.so.2.21",
        "
old, new = nccl, load('libnccl.so.2')
old.nccl_init(0, 1, 8, 3); new.nccl_init(0, 2, 4, 3)
for name in ('AllReduce', 'AllGather', 'Broadcast', 'Send'):
    for nccl in (old, new): call(name, 0, 1000)
nccl = old
with group(): call('Send', 0, 5, 1); call('Recv', 0, 7, 1)",
    );
    assert_eq!(
        collectives(&rig),
        [
            "allreduce//0/1000",
            "allreduce/0xc0de0002/4/1000",
            "allgather//0/?",
            "allgather/0xc0de0002/4/4000",
            "broadcast//0/1000",
            "broadcast/0xc0de0002/4/1000",
            "send//0/1000",
            "send/0xc0de0002/4/1000",
            "sendrecv//0/7",
        ]
    );
    assert_eq!(unsized_count(&rig), 5);
}

#[test]
fn a_captured_collective_is_described_at_each_replay() {
    let rig = run(
        "libnccl.so.2",
        "
nccl.nccl_init(0, 1, 8, 3)
call('AllGather', 0, 1000)
cuda.standin_begin_capture()
call('AllGather', 0, 1000)
cuda.standin_kernel(b'other', 21, 1000, 1, 1)
graph = cuda.standin_end_capture()
for _ in range(2):
    cuda.standin_graph(graph)
    cuda.standin_synchronize()",
    );
    let mut described = collectives(&rig);
    let eager = described.remove(0);
    assert!(
        eager.starts_with("allgather/") && eager.ends_with("/8/8000"),
        "{eager}"
    );
    described.sort();
    assert_eq!(described, [&eager, &eager, "none", "none"]);
}
