//! A made-up capture of steps 5 to 10 of a training loop, whose totals are easy to work out.
//!
//! A step takes 100 ms: 20 waiting for data, 30 forward, 40 backward and 10 in the optimizer.
//! It has 40 samples of 2 ms, 40 kernels of 1.5 ms, and one copy of 4 MB that takes 1 ms.

use profd_capture::model::{Event, Frame, FrameKind, Outcome, Sample};
use profd_capture::proto;
use profd_capture::proto::record::Kind;

use crate::fixtures::*;

pub const START_NS: u64 = 7_000 * MS;
const LINEAR: &str = "/opt/lib/python3.12/site-packages/torch/nn/linear.py";

fn under_line(line: u32, rest: &[Frame]) -> Vec<Frame> {
    let evaluator = frame(FrameKind::Interpreter, "_PyEval_EvalFrameDefault");
    [
        &[
            native("_start"),
            evaluator,
            python("train", "/job/train.py", line),
        ],
        rest,
    ]
    .concat()
}

pub fn events() -> Vec<Event> {
    let mut events = opening("node1", 1_700_000_000_000 * MS);
    events.push(Event::Record(Kind::Marker(proto::Marker {
        name: "label:Optimizer.step#AdamW.step".into(),
        closes_step: true,
        counts_from_process_start: false,
    })));
    events.extend((5..=10).flat_map(one_step));
    events.push(window(1, START_NS, START_NS + 600 * MS));
    let lost = Kind::Counter(proto::Counter {
        name: "samples_lost".into(),
        increase: 2,
    });
    let end = Kind::End(proto::End {
        reason: "schedule_done".into(),
        ..Default::default()
    });
    events.extend([lost.clone(), lost, end].map(Event::Record));
    events
}

fn one_step(number: u64) -> Vec<Event> {
    let place = in_step(number);
    let at = |ms: u64| START_NS + ((number - 5) * 100 + ms) * MS;
    let loading = under_line(20, &[native("poll"), frame(FrameKind::Kernel, "schedule")]);
    let nameless = Frame {
        offset: 0x1a2b,
        ..native("")
    };
    let forward = under_line(
        21,
        &[
            python("forward", LINEAR, 125),
            native("at::_ops::addmm::call"),
            nameless,
        ],
    );
    let backward = [
        native("clone3"),
        native("evaluate"),
        native("evaluate"),
        native("sgemm"),
    ];
    let update = under_line(23, &[frame(FrameKind::Interpreter, "PyNumber_Add")]);
    let mut events = vec![
        wait(1, at(0), at(20), &loading, place),
        wait(
            1,
            at(50),
            at(90),
            &under_line(22, &[native("futex_wait")]),
            place,
        ),
        call(at(19), "cudaMemcpyAsync", number * 100, place),
        range(at(90), at(100), "Optimizer.step#AdamW.step", place),
    ];
    let mut late = vec![gpu(
        at(19) + MS / 2,
        MS,
        upload(4_000_000),
        number * 100,
        place,
    )];
    for ms in (20..100).step_by(2) {
        let (thread, frames, outcome, name) = match ms {
            ..50 => (1, &forward[..], Outcome::Recovered, "gemm<float, 128>"),
            50..90 => (2, &backward[..], Outcome::Complete, "gemm_backward"),
            _ => (1, &update[..], Outcome::Truncated, "adamw"),
        };
        events.push(Event::Sample(Sample {
            outcome,
            autograd: Default::default(),
            ..sample(thread, at(ms), frames, place)
        }));
        events.push(call(at(ms), "cudaLaunchKernel", number * 100 + ms, place));
        late.push(gpu(
            at(ms + 1),
            3 * MS / 2,
            kernel(name),
            number * 100 + ms,
            place,
        ));
    }
    events.push(step(number, 1, at(0), at(100)));
    events.extend(late.into_iter().rev());
    events
}
