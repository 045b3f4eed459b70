//! SGLang, whose scheduler polls for requests and runs the model itself.

use profd_capture::model::BatchPhase;

use crate::cause::Cause;
use crate::framework::{Framework, Meaning::*};
use crate::serving::{Objects, Role, Server, function};
use crate::steps::MarkerKind;

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "sglang",
    files: &[(Trains, &["sglang/*"])],
    python: &[(Does(Cause::NoWork), &["sglang/srt/managers/scheduler*"], &["on_idle", "self_check_during_idle"])],
    servers: &[Server {
        when: &[],
        helps_trainers: true,
        functions: &[function("sglang.srt.managers.scheduler", "Scheduler.run_batch", Role::Step(MarkerKind::ModelCall, Some(batch)))],
    }],
    ..Framework::EMPTY
};

/// From a `ScheduleBatch`. The numbers are those of `ForwardMode`.
fn batch(objects: &dyn Objects, batch: u64) -> Option<(BatchPhase, u64)> {
    let count = |name| objects.count(objects.attribute(batch, name)?);
    Some(match count("forward_mode")? {
        1 => (BatchPhase::Prefill, count("extend_num_tokens")?),
        2 => (
            BatchPhase::Decode,
            objects.length(objects.attribute(batch, "reqs")?)?,
        ),
        3 => (BatchPhase::Mixed, count("extend_num_tokens")?),
        _ => (BatchPhase::Unknown, 0),
    })
}
