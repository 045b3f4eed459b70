//! Phases, and the lines to which time is charged, on made-up jobs with the stacks of real ones.

use profd_analysis::Recording;
use profd_capture::model::*;
use profd_capture::proto;
use profd_capture::proto::record::Kind;
use profd_frameworks::code::UserCode;
use profd_frameworks::layers::Layer;
use profd_output::report::{Diff, View};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::kineto::Folder;
use crate::readers::rows;

const STEPS: u64 = 12;
pub const MODULE: &str = "torch/nn/modules/module.py:Module._call_impl";
pub const PRODUCT: &str = "at::_ops::linear::call sgemm";
const LOSS: &str = "at::_ops::log_softmax_int::call softmax_kernel";
pub const ENGINE: &str =
    "torch/autograd/graph.py:_engine_run_backward torch::autograd::Engine::execute";
pub const UPDATE: &str = "torch/optim/optimizer.py:Optimizer.profile_hook_step.<locals>.wrapper";
pub const ADD: &str = "at::_ops::add__Tensor::call add_kernel";

/// A word is `LINE:function` in the script, `path:function` in a package, `@path` for a layer, or a
/// native function.
fn stack(text: &str) -> Vec<Frame> {
    let frame = |word: &str| match word.split_once(':').filter(|_| !word.contains("::")) {
        None => match word.strip_prefix('@') {
            Some(path) => {
                let [model, path, class] = ["Net", path, "Block"].map(String::from);
                Layer { model, path, class }.frame()
            }
            None => native(word),
        },
        Some((place, function)) => match place.parse() {
            Ok(line) => python(function, "/job/train.py", line),
            Err(_) if place.starts_with(['/', '<']) => python(function, place, 1),
            Err(_) => python(function, &format!("/env/site-packages/{place}"), 1),
        },
    };
    text.split_whitespace().map(frame).collect()
}

/// A stack runs for so many ms. If it starts with `[label]`, that label is open meanwhile.
pub type Part = (String, u64);

pub fn events(parts: impl Fn(u64) -> Vec<Part>) -> Vec<Event> {
    let (mut events, mut now_ms) = (opening("node1", 0), 1000);
    for number in 0..STEPS {
        let (start_ms, place) = (now_ms, in_step(number));
        for (text, ms) in parts(number) {
            let labelled = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
            let frames = stack(labelled.map_or(&text, |(_, rest)| rest));
            let times = (now_ms..now_ms + ms).step_by(2);
            events.extend(times.map(|ms| Event::Sample(sample(1, ms * MS, &frames, place))));
            if let Some((label, _)) = labelled {
                events.push(range(now_ms * MS, (now_ms + ms) * MS, label, place));
            }
            now_ms += ms;
        }
        events.push(step(number, 1, start_ms * MS, now_ms * MS));
    }
    events.push(Event::Record(Kind::End(proto::End::default())));
    events
}

pub fn job(parts: impl Fn(u64) -> Vec<Part>) -> Results {
    Results::of(&[events(parts)])
}

pub fn training() -> Vec<Part> {
    vec![
        (format!("1:main 10:train {MODULE} {PRODUCT}"), 30),
        (format!("1:main 11:train {ENGINE} sgemm"), 60),
        (format!("1:main 12:train {UPDATE} {ADD}"), 10),
    ]
}

pub fn of_kind(recording: &Recording, kind: &str) -> Vec<Value> {
    let mut rows = rows(recording, View::Summary);
    rows.retain(|row| row["kind"] == kind);
    rows
}

fn findings(recording: &Recording) -> Vec<Value> {
    let mut rows = rows(recording, View::Summary);
    rows.retain(|row| row["finding"].is_u64());
    rows
}

/// The ms of a mean step in each phase that has any.
fn phases(recording: &Recording) -> Value {
    let parts = of_kind(recording, "anatomy").into_iter().filter_map(|row| {
        let ms = (row["step_ns"].as_u64()? + MS / 2) / MS;
        (ms > 0).then_some((row["name"].as_str()?.to_owned(), ms))
    });
    parts.collect()
}

#[test]
fn a_closure_is_not_the_optimizer() {
    for (step, closure) in [
        (
            "torch/optim/adam.py:Adam.step",
            "lightning/pytorch/plugins/precision/precision.py:Precision._wrap_closure 20:Net.training_step",
        ),
        (
            "torch/optim/lbfgs.py:LBFGS.step torch/optim/lbfgs.py:LBFGS._directional_evaluate",
            "torch/utils/_contextlib.py:context_decorator.<locals>.decorate_context 20:objective",
        ),
        ("30:Lion.step", "20:<lambda>"),
    ] {
        let step = format!("1:main {UPDATE} {step}");
        let results = job(|_| {
            vec![
                (format!("{step} {closure} {MODULE} {PRODUCT}"), 20),
                (format!("{step} {closure} {LOSS}"), 8),
                (format!("{step} {closure} {ENGINE} sgemm"), 50),
                (format!("{step} {ADD}"), 2),
                (format!("{step} 40:clip_update {ADD}"), 4),
            ]
        });
        let expected = json!({"forward": 28, "backward": 50, "optimizer": 6});
        assert_eq!(phases(&results.open()), expected, "{closure}");
    }
}

/// Training, and in every fourth step an evaluation under these frames.
fn evaluating(frames: &str, model_ms: u64) -> Results {
    job(|number| {
        let evaluation = [
            (format!("1:main {frames} {MODULE} {PRODUCT}"), model_ms),
            (format!("1:main {frames} {LOSS}"), 20),
        ];
        let evaluation = evaluation.into_iter().filter(|_| number % 4 == 3);
        evaluation.chain(training()).collect()
    })
}

#[test]
fn evaluation_is_a_phase_and_a_finding_only_where_it_is_large() {
    for frames in [
        "transformers/trainer.py:Trainer._maybe_log_save_evaluate transformers/trainer.py:Trainer.evaluate",
        "lightning/pytorch/loops/evaluation_loop.py:_EvaluationLoop.run",
        "13:train 50:run_validation",
        "13:train 50:estimate_loss",
    ] {
        let results = evaluating(frames, 100);
        let small = results.open();
        let expected = json!({"forward": 30, "backward": 60, "optimizer": 10, "evaluation": 30});
        assert_eq!(phases(&small), expected, "{frames}");
        assert_eq!(findings(&small), [] as [Value; 0], "{frames}");
        let row = &of_kind(&small, "evaluation")[0];
        assert_eq!(row["total_ns"], 360 * MS);
        assert_eq!(row["percent"].as_f64().unwrap().round(), 23.0);

        let results = evaluating(frames, 580);
        let found = findings(&results.open());
        assert_eq!(found, of_kind(&results.open(), "evaluation"), "{frames}");
        assert_eq!(
            json!([found[0]["total_ns"], found[0]["percent"]]),
            json!([1800 * MS, 60.0])
        );
    }
}

#[test]
fn an_evaluation_loop_with_no_function_is_known_by_its_batches() {
    let with_batches = |label: &'static str| {
        job(move |number| {
            let batch = [
                (format!("[{label}] 1:main 14:train"), 0),
                (format!("1:main 15:train {MODULE} {PRODUCT}"), 20),
            ];
            let count = if number % 4 == 3 { 8 } else { 0 };
            batch
                .into_iter()
                .cycle()
                .take(count)
                .chain(training())
                .collect()
        })
    };
    let loader = with_batches("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__");
    assert_eq!(phases(&loader.open())["evaluation"], 20);
    // The rollouts of reinforcement learning have no gradient either.
    assert_eq!(phases(&with_batches("rollout").open())["forward"], 50);
}

#[test]
fn a_name_alone_makes_no_evaluation() {
    let model = |frames: &str, ms| (format!("1:main {frames} {MODULE} {PRODUCT}"), ms);
    let backward = |frames: &str| (format!("1:main {frames} {ENGINE} sgemm"), 60);
    for (parts, forward_ms) in [
        // A policy's method, whose result is what is trained.
        (
            vec![
                model("5:act", 10),
                model("6:Policy.evaluate", 30),
                backward(""),
            ],
            40,
        ),
        (vec![model("5:test", 30), backward("6:test")], 30),
        (
            vec![
                (format!("1:main 5:validate {LOSS}"), 10),
                model("", 30),
                backward(""),
            ],
            40,
        ),
        (
            vec![model("transformers/trainer.py:Trainer.evaluate", 30)],
            30,
        ),
    ] {
        let results = job(|_| parts.clone());
        let phases = phases(&results.open());
        assert_eq!(phases["forward"], forward_ms, "{parts:?}: {phases}");
    }
}

#[test]
fn a_phase_that_the_job_labels_is_what_it_labels() {
    let with_labels = |[forward, backward]: [&'static str; 2]| {
        let results = job(|_| {
            vec![
                (format!("[{forward}] 1:main {MODULE} {PRODUCT}"), 30),
                (format!("2:main {LOSS}"), 14),
                (format!("[{backward}] 3:main {ADD}"), 6),
                (format!("[{backward}] 4:main {ENGINE} sgemm"), 50),
                (format!("5:main {UPDATE} {ADD}"), 10),
            ]
        });
        phases(&results.open())
    };
    assert_eq!(
        with_labels(["## forward ##", "bwd"]),
        json!({"forward": 30, "backward": 56, "optimizer": 10, "other": 14})
    );
    for part in ["DistributedDataParallel.forward", "attention.forward"] {
        assert_eq!(
            with_labels([part, "backward"]),
            json!({"forward": 44, "backward": 56, "optimizer": 10})
        );
    }
}

/// Category, name, thread, start and length in ms, and arguments.
type Span<'a> = (&'a str, &'a str, u64, u64, u64, Value);

/// A PyTorch trace of three steps of 100 ms that each hold these spans.
fn imported(folder: &Folder, spans: &[Span<'_>]) -> Recording {
    let events = (1..4).flat_map(|step| {
        let name = format!("ProfilerStep#{step}");
        let own = [("user_annotation", name.as_str(), 9, 0, 100, json!({}))];
        let events = own
            .iter()
            .chain(spans)
            .map(|(cat, name, tid, at, ms, args)| {
                let mut args = args.clone();
                if let Some(id) = args["correlation"].as_u64() {
                    args["correlation"] = json!(100 * step + id);
                }
                json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": tid,
                   "ts": 1000 * (100 * step + at), "dur": 1000 * ms, "args": args})
            });
        Vec::from_iter(events)
    });
    let trace = json!({"traceEvents": Value::from_iter(events)});
    folder.import(trace.to_string()).unwrap()
}

const NODE: &str = "autograd::engine::evaluate_function: MmBackward0";

#[test]
fn an_imported_trace_agrees_with_its_labels_and_names_the_rest() {
    let (folder, none) = (Folder::default(), || json!({}));
    let recording = imported(
        &folder,
        &[
            ("user_annotation", "## forward ##", 9, 0, 10, none()),
            ("cpu_op", "aten::mm", 9, 1, 2, none()),
            ("user_annotation", "## shuffle ##", 9, 10, 60, none()),
            ("cpu_op", "aten::to", 9, 11, 58, none()),
            ("cuda_runtime", "cudaMemcpyAsync", 9, 12, 56, none()),
            ("user_annotation", "## backward ##", 9, 70, 20, none()),
            ("cpu_op", NODE, 10, 71, 8, none()),
            ("cpu_op", "aten::copy_", 10, 80, 9, none()),
            (
                "user_annotation",
                "Optimizer.step#SGD.step",
                9,
                90,
                10,
                none(),
            ),
        ],
    );
    assert_eq!(
        phases(&recording),
        json!({"forward": 10, "backward": 20, "optimizer": 10, "other": 60})
    );
    let row = &of_kind(&recording, "step_label")[0];
    assert_eq!(
        json!([row["name"], row["step_ns"]]),
        json!(["## shuffle ##, mostly in cudaMemcpyAsync", 60 * MS])
    );
}

#[test]
fn a_closure_shows_in_an_imported_trace_with_no_stacks() {
    let (folder, numbered) = (Folder::default(), || json!({"Sequence number": 7}));
    let recording = imported(
        &folder,
        &[
            (
                "user_annotation",
                "Optimizer.step#LBFGS.step",
                9,
                0,
                100,
                json!({}),
            ),
            ("cpu_op", "aten::mm", 9, 0, 15, numbered()),
            ("cpu_op", NODE, 9, 15, 25, numbered()),
            ("cpu_op", "aten::dot", 9, 40, 10, json!({})),
            ("cpu_op", "aten::mm", 9, 50, 15, numbered()),
            ("cpu_op", NODE, 9, 65, 25, numbered()),
            ("cpu_op", "aten::add_", 9, 90, 10, json!({})),
        ],
    );
    let expected = json!({"forward": 30, "backward": 50, "optimizer": 20});
    assert_eq!(phases(&recording), expected);
}

#[test]
fn rocm_gets_the_diagnosis_that_cuda_gets() {
    for (call, kind) in [("StreamSynchronize", "sync"), ("Malloc", "cuda_call")] {
        let [cuda, hip] = ["cuda", "hip"].map(|prefix| {
            let (launch, call) = (format!("{prefix}LaunchKernel"), format!("{prefix}{call}"));
            let (folder, id) = (Folder::default(), || json!({"correlation": 1}));
            let spans = [
                ("cuda_runtime", &*launch, 9, 0, 1, id()),
                ("kernel", "gemm", 7, 1, 40, id()),
                ("cuda_runtime", &*call, 9, 2, 97, json!({"correlation": 2})),
            ];
            let first = findings(&imported(&folder, &spans)).remove(0);
            json!([first["kind"], first["step_ns"]])
        });
        assert_eq!(cuda[0], kind);
        assert_eq!(hip, cuda);
    }
}

#[test]
fn recomputation_is_named_and_no_node_is_charged_for_it() {
    let node = "torch::autograd::generated::MulBackward0::apply";
    let reentrant = "torch/utils/checkpoint.py:CheckpointFunction.backward";
    let hook = "torch/utils/checkpoint.py:_checkpoint_hook.__init__.<locals>.unpack_hook";
    for (again, backward) in [
        (format!("{node} {hook} 20:block"), String::new()),
        (
            format!("{reentrant} 20:block"),
            format!("{reentrant} {ENGINE}"),
        ),
        (
            format!("acme/reversible.py:Block.backward {MODULE}"),
            String::new(),
        ),
    ] {
        let with = |ms| {
            job(|_| {
                vec![
                    (format!("1:main {MODULE} {PRODUCT}"), 30),
                    (format!("2:main {ENGINE} {again} {PRODUCT}"), ms),
                    (format!("2:main {ENGINE} {backward} {node} {ADD}"), 60),
                ]
            })
        };
        let (before, after) = (with(0), with(30));
        let (before, after) = (before.open(), after.open());
        assert_eq!(phases(&after), json!({"forward": 30, "backward": 90}));
        assert_eq!(of_kind(&after, "recomputation")[0]["step_ns"], 30 * MS);
        assert!(of_kind(&before, "recomputation").is_empty());
        let ops = rows(&after, View::Ops);
        let total = |name: &str| &ops.iter().find(|row| row["name"] == name).unwrap()["total_ns"];
        assert_eq!(total("[checkpoint recomputation]"), STEPS * 30 * MS);
        assert_eq!(total("MulBackward0"), STEPS * 60 * MS);
        let changes = Diff::new(&before, &after).unwrap().report(false).to_text();
        assert!(changes.contains("[checkpoint recomputation]"), "{changes}");
        assert!(!changes.contains("MulBackward0"), "{changes}");
    }
}

fn line_of(frames: &str, user_code: UserCode) -> Value {
    let results = job(|_| vec![(frames.into(), 20)]);
    let rows = of_kind(&results.open().with_user_code(user_code), "user_line");
    rows.first().map_or(Value::Null, |row| row["name"].clone())
}

#[test]
fn time_goes_to_the_users_line_and_never_to_glue() {
    let generated = "/cache/lq/clqpcrqlyb5gmtz7v44icl6z2hn7ff5rhzxce2yzn4h4vducqp7t.py";
    for (frames, line) in [
        (
            format!("/env/bin/acme:<module> acme/loop.py:fit {MODULE} sgemm"),
            "fit (loop.py:1)",
        ),
        (
            format!("3:main {MODULE} {generated}:Runner.call kernel"),
            "main (train.py:3)",
        ),
        (
            format!("3:main 9:timed.<locals>.wrapper {MODULE} sgemm"),
            "main (train.py:3)",
        ),
        ("3:main <string>:__init__".into(), "main (train.py:3)"),
        (
            "<string>:<module> <string>:work".into(),
            "work (<string>:1)",
        ),
        (
            "3:main 9:retry.<locals>.wrapper".into(),
            "retry.<locals>.wrapper (train.py:9)",
        ),
    ] {
        assert_eq!(line_of(&frames, UserCode::default()), line, "{frames}");
    }
    let frames = "3:main acme/loop.py:fit timm/layers/mlp.py:Mlp.forward sgemm";
    let (mut own, mut foreign) = <(UserCode, UserCode)>::default();
    own.packages.push("timm".parse().unwrap());
    foreign.libraries.push("acme".parse().unwrap());
    assert_eq!(line_of(frames, own), "Mlp.forward (mlp.py:1)");
    assert_eq!(line_of(frames, foreign), "main (train.py:3)");
}

#[test]
fn a_forked_child_is_not_at_its_parents_line() {
    for fork in [
        "/usr/lib/python3.12/multiprocessing/process.py:BaseProcess._bootstrap",
        "multiprocess/process.py:BaseProcess._bootstrap",
        "billiard/process.py:_bootstrap",
    ] {
        let idle = format!("3:main {fork} torch/utils/data/_utils/worker.py:_worker_loop");
        assert_eq!(line_of(&idle, UserCode::default()), Value::Null, "{fork}");
        let busy = format!("{idle} 8:Images.__getitem__");
        assert_eq!(
            line_of(&busy, UserCode::default()),
            "Images.__getitem__ (train.py:8)"
        );
    }
}

#[test]
fn a_trainers_costly_function_is_named_and_its_overhead_is_no_finding() {
    let generate = "8:answer transformers/utils/deprecation.py:deprecate_kwarg.<locals>.wrapped_func \
                    transformers/generation/utils.py:GenerationMixin.generate";
    let top_p = "transformers/generation/logits_process.py:TopPLogitsWarper.__call__";
    let results = job(|_| {
        let overhead =
            (0..20).map(|at| (format!("{generate} transformers/cache_utils.py:f{at}"), 2));
        let work = [
            (format!("{generate} {MODULE} {PRODUCT}"), 30),
            (
                format!("{generate} {top_p} at::_ops::sort::call sort_kernel"),
                30,
            ),
        ];
        overhead.chain(work).collect()
    });
    let headlines = findings(&results.open())
        .into_iter()
        .map(|row| row["headline"].clone());
    assert_eq!(
        Vec::from_iter(headlines),
        [
            "answer (train.py:8) computes on the CPU, in aten::sort, called by \
          TopPLogitsWarper.__call__ (logits_process.py)."
        ]
    );
}

#[test]
fn each_line_has_its_time_in_a_view() {
    let rows = rows(&job(|_| training()).open(), View::Lines);
    let step_ms = |row: &Value| row["running_ns"].as_u64().unwrap() / STEPS / MS;
    assert_eq!(
        Value::from_iter(rows.iter().map(|row| json!([row["name"], step_ms(row)]))),
        json!([
            ["train (train.py:11)", 60],
            ["train (train.py:10)", 30],
            ["train (train.py:12)", 10]
        ])
    );
}

#[test]
fn a_slow_layer_is_named_by_its_finding_and_by_a_diff() {
    let with = |ms| {
        job(|_| {
            let in_block = |at| format!("1:main 10:train @blocks.{at} {MODULE} 20:forward");
            [training(), vec![(in_block(0), ms), (in_block(1), ms)]].concat()
        })
    };
    let (before, after) = (with(2), with(20));
    let finding = &of_kind(&after.open(), "python")[0];
    assert!(
        finding["text"].to_string().contains("layer blocks.*"),
        "{finding}"
    );
    let mut text = Vec::new();
    let diff = Diff::new(&before.open(), &after.open()).unwrap();
    diff.report(false).write_json(&mut text).unwrap();
    let all: Value = serde_json::from_slice(&text).unwrap();
    let layers = (all["rows"].as_array().unwrap().iter()).filter(|row| row["kind"] == "layer");
    assert_eq!(
        Value::from_iter(layers.map(|row| json!([row["name"], row["change_ns"]]))),
        json!([["blocks.*", 36 * MS]])
    );
}
