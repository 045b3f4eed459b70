//! vLLM: an engine that schedules, and workers that it feeds through shared memory.

use profd_capture::model::BatchPhase;

use crate::cause::Cause;
use crate::framework::{Framework, Meaning::*};
use crate::serving::{Objects, Role, Server, function};
use crate::steps::MarkerKind;

const QUEUE: &str = "vllm/distributed/device_communicators/shm_broadcast.py";

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "vllm",
    files: &[
        (Trains, &["vllm/*"]),
        (Blocks, &[QUEUE, "vllm/distributed/utils.py", "zmq/sugar/poll.py"]),
    ],
    python: &[
        (AwaitsWork, &["vllm/v1/engine/core.py"], &["_process_input_queue"]),
        (AwaitsWork, &["vllm/v1/executor/multiproc_executor.py"], &["worker_busy_loop"]),
        (Does(Cause::BusyWait), &[QUEUE], &["acquire_read", "_wait_until_readable", "spin_until_readable"]),
    ],
    servers: &[Server {
        when: &[],
        helps_trainers: true,
        functions: &[
            function("vllm.v1.core.sched.scheduler", "Scheduler.schedule", Role::Step(MarkerKind::ModelCall, None)),
            function("vllm.v1.core.sched.scheduler", "Scheduler._update_after_schedule", Role::Batch(batch)),
            // Where the engine is its own worker, the scheduler marks the steps.
            function("vllm.v1.worker.gpu_worker", "Worker.execute_model", Role::Step(MarkerKind::Batch, Some(batch))),
        ],
    }],
    ..Framework::EMPTY
};

/// From a `SchedulerOutput`. A request that decodes has one token, unless it speculates.
fn batch(objects: &dyn Objects, output: u64) -> Option<(BatchPhase, u64)> {
    let values = |name| objects.values(objects.attribute(output, name)?);
    let counts = values("num_scheduled_tokens")?.into_iter();
    let counts: Vec<u64> = counts
        .map(|count| objects.count(count))
        .collect::<Option<_>>()?;
    let drafts = values("scheduled_spec_decode_tokens")
        .unwrap_or_default()
        .into_iter();
    let speculated: u64 = drafts
        .filter_map(|list| objects.length(list)?.checked_add(1))
        .try_fold(0, u64::checked_add)?;
    let decoded = counts.iter().filter(|&&count| count == 1).count() as u64;
    let decoded = decoded.checked_add(speculated)?;
    let tokens = objects.count(objects.attribute(output, "total_num_scheduled_tokens")?)?;
    let phase = if tokens == 0 {
        BatchPhase::Unknown
    } else {
        BatchPhase::of(tokens, decoded)
    };
    (counts.into_iter().try_fold(0, u64::checked_add)? == tokens).then_some((phase, tokens))
}
