//! The forward lines of backward kernels, in PyTorch's traces.

use profd_output::export::{self, Format, Metric};
use serde_json::{Value, json};

use crate::kineto::Folder;
use crate::readers::quality;

const AUTOGRAD_THREAD: u32 = 9;

#[derive(Default)]
struct Trace {
    events: Vec<Value>,
    now_us: u64,
}

impl Trace {
    /// Adds calls that lie one inside the other, each with its category, name and arguments.
    fn nest(&mut self, tid: u32, calls: &[(&str, &str, Value)]) {
        self.now_us += 100;
        for (depth, (cat, name, args)) in (0..).zip(calls) {
            let (ts, dur) = (self.now_us + depth, 50 - 2 * depth);
            let event = json!({"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args});
            self.events.push(event);
        }
    }

    fn forward(&mut self, tid: u32, function: &str, operator: &str, sequence: u64) {
        let function = format!("model.py(1): {function}");
        let numbered = json!({"Sequence number": sequence});
        self.nest(
            tid,
            &[
                ("python_function", &function, json!({})),
                ("cpu_op", operator, numbered),
            ],
        );
    }

    fn backward(&mut self, node: &str, sequence: Option<u64>, kernel: &str) {
        let evaluation = format!("autograd::engine::evaluate_function: {node}");
        let numbered = sequence.map_or(json!({}), |number| json!({"Sequence number": number}));
        let correlated = json!({"correlation": self.events.len()});
        let calls = [
            ("cpu_op", &*evaluation, numbered.clone()),
            ("cpu_op", node, numbered),
            ("cuda_runtime", "cudaLaunchKernel", correlated.clone()),
        ];
        self.nest(AUTOGRAD_THREAD, &calls);
        self.nest(7, &[("kernel", kernel, correlated)]);
    }
}

#[test]
fn a_backward_kernel_goes_under_the_last_operator_that_bears_its_number() {
    let mut trace = Trace::default();
    trace.forward(1, "encode", "aten::mm", 10);
    trace.forward(1, "mask", "aten::mm", 11);
    trace.forward(1, "decode", "aten::mm", 11);
    trace.forward(1, "one_thread", "aten::mm", 12);
    trace.forward(2, "another_thread", "aten::mm", 12);
    trace.backward("MmBackward0", Some(12), "ambiguous");
    trace.backward("MmBackward0", Some(11), "second");
    trace.backward("MmBackward0", Some(10), "first");
    trace.backward("MmBackward0", Some(9), "earlier");
    trace.backward("torch::autograd::AccumulateGrad", None, "accumulate");
    let folder = Folder::default();
    let recording = folder
        .import(json!({"traceEvents": trace.events}).to_string())
        .unwrap();
    export::write(
        &recording,
        Format::Folded(Metric::Gpu),
        None,
        &folder.path("out"),
    )
    .unwrap();
    let folded = std::fs::read_to_string(folder.path("out")).unwrap();
    let origin = |kernel: &str| {
        let line = folded
            .lines()
            .find(|line| line.contains(&format!(";{kernel} ")));
        let (forward, _) = line.unwrap().split_once(" (model.py:1);[backward];")?;
        forward.rsplit(';').next()
    };
    assert_eq!(
        ["first", "second", "ambiguous", "earlier", "accumulate"].map(origin),
        [Some("encode"), Some("decode"), None, None, None]
    );
    assert_eq!(quality(&recording)["gpu_backward_without_origin"], 2);
}
