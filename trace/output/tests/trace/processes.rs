//! The summary of jobs of several programs and processes, and of very many cycles and notes.

use profd_analysis::Recording;
use profd_capture::model::*;
use profd_capture::proto;
use profd_capture::proto::record::Kind;
use profd_output::export::{self, Format};
use profd_output::report::{self, View};
use serde_json::{Value, json};

use crate::findings::{cpu_job, of_kind};
use crate::fixtures::*;
use crate::readers::rows;

const NO_STEP: StepPosition = StepPosition {
    cycle: 1,
    step: None,
};

/// A job's events. A program and its main thread have the same id, and times are in ms.
struct Job(Vec<Event>);

impl Job {
    fn new() -> Self {
        Self(opening("node1", 0)[..2].to_vec())
    }

    fn program(&mut self, id: u32, pid: u32, parent_pid: u32, rank: Option<u32>) -> &mut Self {
        self.declare(proto::Process {
            id,
            pid,
            parent_pid,
            rank,
            ..Default::default()
        })
    }

    fn declare(&mut self, process: proto::Process) -> &mut Self {
        let (id, tid, name) = (process.id, process.pid, String::from("job"));
        let thread = proto::Thread {
            id,
            process: id,
            tid,
            name: name.clone(),
        };
        let process = proto::Process { name, ..process };
        (self.0)
            .extend([Kind::Process(Box::new(process)), Kind::Thread(thread)].map(Event::Record));
        self
    }

    fn runs(&mut self, id: u32, stack: &[Frame], from: u64, to: u64) -> &mut Self {
        let samples = (from..to)
            .step_by(2)
            .map(|ms| sample(id, ms * MS, stack, NO_STEP));
        self.0.extend(samples.map(Event::Sample));
        self
    }

    fn waits(&mut self, id: u32, stack: &[Frame], from: u64, to: u64) -> &mut Self {
        self.0.push(wait(id, from * MS, to * MS, stack, NO_STEP));
        self
    }

    fn woken_by(&mut self, waker: u32) -> &mut Self {
        if let Some(Event::Wait(wait)) = self.0.last_mut() {
            wait.waker = Some(waker);
        }
        self
    }

    fn step(&mut self, process: u32, number: u64, from: u64, to: u64) -> &mut Self {
        self.0.push(Event::Record(Kind::Step(proto::Step {
            process,
            number,
            cycle: 1,
            start_ns: from * MS,
            end_ns: to * MS,
            partial: false,
        })));
        self
    }

    fn events(&self) -> Vec<Event> {
        [&self.0[..], &[Event::Record(Kind::End(Default::default()))]].concat()
    }

    fn results(&self) -> Results {
        Results::of(&[self.events()])
    }
}

fn work(function: &str) -> [Frame; 1] {
    [python(function, "/job/train.py", 3)]
}

fn asleep(function: &str, call: &str) -> [Frame; 2] {
    [python(function, "/job/train.py", 5), native(call)]
}

/// The kind, name and cost in ms of each finding.
fn findings(recording: &Recording) -> Value {
    let rows = rows(recording, View::Summary).into_iter();
    let brief = |row: Value| {
        let ns = row["step_ns"].as_f64().or(row["total_ns"].as_f64());
        json!([row["kind"], row["name"], (ns.unwrap() / 1e6).round() as u64])
    };
    rows.filter(|row| row["finding"].is_u64())
        .map(brief)
        .collect()
}

fn first_text(recording: &Recording, column: &str) -> String {
    let first = &rows(recording, View::Summary)[0];
    first[column].as_str().unwrap().to_owned()
}

#[test]
fn each_program_of_an_exec_has_its_own_time() {
    let mut job = Job::new();
    job.program(1, 40, 1, None).program(2, 40, 1, None);
    job.waits(1, &asleep("nap", "clock_nanosleep"), 0, 3000);
    job.runs(2, &work("real"), 3000, 4000);
    assert_eq!(
        findings(&job.results().open()),
        json!([
            ["sleep", "nap (train.py:5)", 3000],
            ["python", "real (train.py:3)", 1000]
        ])
    );
}

#[test]
fn a_line_is_not_charged_for_other_programs_load() {
    let mut job = Job::new();
    job.program(1, 40, 1, None).runs(1, &work("real"), 0, 500);
    job.waits(1, &work("real"), 500, 2000);
    if let Some(Event::Wait(wait)) = job.0.last_mut() {
        wait.state = WaitState::Runnable;
    }
    let results = job.results();
    let total = |kind| of_kind(&results.open(), kind, &["total_ns"]);
    assert_eq!(total("step_line"), json!([[500 * MS]]));
    assert_eq!(total("busy_machine"), json!([[1500 * MS]]));
}

#[test]
fn the_time_before_and_after_a_child_is_its_parents() {
    let mut job = Job::new();
    job.program(1, 40, 1, None).program(2, 41, 40, None);
    job.waits(1, &asleep("nap", "clock_nanosleep"), 0, 2000);
    job.runs(2, &work("real"), 2000, 3000);
    job.waits(1, &asleep("start", "waitpid"), 2000, 3000);
    job.waits(1, &asleep("nap", "clock_nanosleep"), 3000, 4000);
    assert_eq!(
        findings(&job.results().open()),
        json!([
            ["sleep", "nap (train.py:5)", 3000],
            ["python", "real (train.py:3)", 998]
        ])
    );
}

#[test]
fn a_few_samples_do_not_stand_for_a_wait_that_was_lost() {
    let mut job = Job::new();
    job.program(1, 40, 1, None);
    job.waits(1, &asleep("nap", "clock_nanosleep"), 0, 10);
    job.runs(1, &work("real"), 3000, 4000);
    job.0.push(Event::Record(Kind::Counter(proto::Counter {
        name: "context_switches_lost".into(),
        increase: 1,
    })));
    let expected = json!([["python", "real (train.py:3)", 1000]]);
    assert_eq!(findings(&job.results().open()), expected);
}

#[test]
fn a_wait_for_many_children_is_followed_to_them_all() {
    for has_wakers in [true, false] {
        let mut job = Job::new();
        job.program(1, 40, 1, None);
        job.runs(1, &work("start"), 0, 200);
        for child in 1..=50 {
            let (id, pid, from) = (2 * child, 40 + child, 180 + 22 * u64::from(child));
            job.program(id, pid, 40, None);
            job.runs(id, &work("real"), from, from + 20);
            job.waits(1, &asleep("start", "waitpid"), from, from + 20);
            if has_wakers {
                job.woken_by(id + 1).declare(proto::Process {
                    id: id + 1,
                    pid,
                    only_woke: true,
                    ..Default::default()
                });
            }
        }
        assert_eq!(
            first_text(&job.results().open(), "headline"),
            "start (train.py:5) starts or waits for a child process, while in 50 processes (job) \
             real (train.py:3) runs Python code."
        );
    }
}

#[test]
fn steps_before_and_after_an_exec_are_those_of_one_process() {
    let mut job = Job::new();
    job.program(1, 40, 1, None).program(2, 40, 1, None);
    for number in 0..20 {
        let (id, from) = (1 + number as u32 / 12, 50 * number);
        job.runs(id, &work("step"), from, from + 10);
        job.runs(id, &work(&format!("part{id}")), from + 10, from + 50);
        job.step(id, number, from, from + 50);
    }
    let results = job.results();
    assert_eq!(
        findings(&results.open()),
        json!([
            ["python", "part1 (train.py:3)", 24],
            ["python", "part2 (train.py:3)", 16],
            ["python", "step (train.py:3)", 10]
        ])
    );
    assert_eq!(rows(&results.open(), View::Ranks), [] as [Value; 0]);
}

/// Eight steps of 100 ms, in which each rank runs its function for so long and then communicates.
fn ranks(ranks: &[(u32, &str, u64)]) -> Job {
    let mut job = Job::new();
    for (id, &(rank, function, ms)) in (1..).zip(ranks) {
        job.program(id, 40 + id, 40, Some(rank));
        for (number, from) in (0..8).zip((0..).step_by(100)) {
            let model = [
                work("train")[0].clone(),
                native("at::_ops::mm::call"),
                native("sgemm"),
            ];
            job.runs(id, &model, from, from + 20);
            job.runs(id, &work(function), from + 20, from + 20 + ms);
            job.waits(
                id,
                &asleep("reduce", "c10d::wait"),
                from + 20 + ms,
                from + 100,
            );
            job.step(id, number, from, from + 100);
        }
    }
    job
}

#[test]
fn what_makes_a_straggler_late_is_not_a_second_finding() {
    let results = ranks(&[(0, "pad", 0), (1, "pad", 70)]).results();
    let expected = json!([["straggler", "pad (train.py:3)", 70]]);
    assert_eq!(findings(&results.open()), expected);

    let results = ranks(&[(0, "pad", 30), (1, "pad", 70)]).results();
    assert_eq!(
        findings(&results.open()),
        json!([
            ["straggler", "pad (train.py:3)", 40],
            ["python", "pad (train.py:3)", 30]
        ])
    );
}

#[test]
fn what_two_ranks_do_at_the_same_time_does_not_add_up() {
    let results = ranks(&[(0, "pad", 72), (1, "crop", 70)]).results();
    let expected = json!([["python", "pad (train.py:3)", 72]]);
    assert_eq!(findings(&results.open()), expected);
    let meanwhile = of_kind(&results.open(), "concurrent", &["text"]).to_string();
    assert!(meanwhile.contains("crop (train.py:3)") && meanwhile.contains("Only in rank 1"));
}

#[test]
fn a_wait_for_another_loop_is_not_counted_beside_its_cause() {
    let mut job = Job::new();
    job.program(1, 41, 1, None).program(2, 42, 1, None);
    for (number, from) in (0..8).zip((0..).step_by(100)) {
        let model = [
            work("train")[0].clone(),
            native("at::_ops::mm::call"),
            native("sgemm"),
        ];
        job.runs(2, &work("pad"), from, from + 40);
        job.waits(1, &asleep("fetch", "recv"), from, from + 40)
            .woken_by(2);
        for id in [1, 2] {
            job.runs(id, &model, from + 40, from + 100);
            job.step(id, number, from, from + 100);
        }
    }
    let expected = json!([["python", "pad (train.py:3)", 40]]);
    assert_eq!(findings(&job.results().open()), expected);
}

#[test]
fn a_functions_time_is_not_given_as_one_lines() {
    let mut events = cpu_job(&[40; 6], "pad");
    for event in &mut events {
        if let Event::Sample(sample) = event
            && &*sample.stack[1].function == "pad"
        {
            let line = [3, 3, 4, 5][(sample.time_ns / (2 * MS) % 4) as usize];
            sample.stack = [python("pad", "/job/train.py", line)].into();
        }
    }
    let results = Results::of(&[events]);
    assert_eq!(
        first_text(&results.open(), "text").split(" From ").next(),
        Some(
            "40.00 ms a step (40%): pad (train.py) runs Python code, most of all at line 3. This is \
             the whole function's time, and pad (train.py:3) has 50% of it."
        )
    );
}

#[test]
fn two_processes_with_one_rank_are_told_apart() {
    let results = ranks(&[(0, "pad", 0), (0, "pad", 70)]).results();
    let headline = first_text(&results.open(), "headline");
    assert!(headline.contains("wait for rank 0 (pid 42)"), "{headline}");
    let said = of_kind(&results.open(), "rank_shared", &["text"]).to_string();
    assert!(said.contains("pid 41 on node1, pid 42 on node1"), "{said}");
    assert_eq!(rows(&results.open(), View::Ranks).len(), 2);
}

#[test]
fn a_launcher_with_a_rank_is_no_rank() {
    let with_launcher = |mut job: Job| {
        job.program(0, 40, 1, Some(7));
        job.waits(0, &asleep("monitor", "clock_nanosleep"), 0, 800);
        job.events()
    };
    let equal = || ranks(&[(0, "pad", 70), (1, "pad", 70)]);
    let mut stepless = equal();
    (stepless.0).retain(|event| !matches!(event, Event::Record(Kind::Step(_))));
    for captures in [
        vec![with_launcher(equal())],
        vec![with_launcher(stepless)],
        vec![equal().events(), with_launcher(Job::new())],
    ] {
        let results = Results::of(&captures);
        let ranks = rows(&results.open(), View::Ranks);
        assert_eq!(Vec::from_iter(ranks.iter().map(|row| &row["rank"])), [0, 1]);
        let findings = findings(&results.open());
        assert!(
            findings[0][0] == "python" && findings[1].is_null(),
            "{findings}"
        );
        let left_out = of_kind(&results.open(), "made_no_steps", &["text"]);
        assert_eq!(left_out[0].is_null(), captures.len() == 1);
    }
}

/// Each cycle has two steps of 10 ms, a thread of its own, and two notes.
fn cycles(count: u32) -> Vec<Event> {
    let mut job = Job::new();
    job.program(1, 40, 1, None);
    for cycle in 1..=count {
        let (first, from) = (3 * u64::from(cycle), 30 * u64::from(cycle) * MS);
        job.program(1 + cycle, 40 + cycle, 40, None);
        for (number, start_ns) in [(first, from), (first + 1, from + 10 * MS)] {
            let step_id = Some(StepId { process: 1, number });
            let place = StepPosition {
                cycle,
                step: step_id,
            };
            for thread in [1, 1 + cycle] {
                let stack = work(&format!("cycle{cycle}"));
                job.0
                    .push(Event::Sample(sample(thread, start_ns, &stack, place)));
            }
            job.0
                .push(step(number, cycle, start_ns, start_ns + 10 * MS));
        }
        job.0.push(window(cycle, from, from + 20 * MS));
        for kind in ["same".into(), format!("kind{cycle}")] {
            let text = format!("Process {cycle} has something to say. ").repeat(4);
            job.0
                .push(Event::Record(Kind::Note(proto::Note { kind, text })));
        }
    }
    job.events()
}

#[test]
fn the_summary_stays_on_one_screen() {
    let mut busy = ranks(&[(0, "pad", 30), (0, "crop", 70)]).events();
    busy.splice(
        0..0,
        cycles(50)
            .into_iter()
            .filter(|event| matches!(event, Event::Record(Kind::Note(_)))),
    );
    for captures in [vec![cycles(1000)], vec![cycles(12); 40], vec![busy]] {
        let results = Results::of(&captures);
        let summary = report::build(&results.open(), View::Summary, None).unwrap();
        let screen = summary.to_text();
        assert!(screen.lines().count() <= 30, "{screen}");
        assert!(screen.contains("Process 1 has something"), "{screen}");
        assert!(screen.contains("of the notes; `profctl report"), "{screen}");
        assert!(of_kind(&results.open(), "same", &["text"])[11].is_array());
    }
}

#[test]
fn a_file_for_each_cycle_does_not_read_the_capture_for_each() {
    let results = Results::of(&[cycles(20)]);
    let (recording, path) = (results.open(), results.path().join("cycle.json"));
    for cycle in recording.cycles() {
        export::write(&recording, Format::Chrome, Some(cycle), &path).unwrap();
        _ = std::fs::remove_dir_all(results.path().join("host0"));
        let trace: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let slices = events.filter(|event| event["name"].as_str().unwrap().starts_with("cycle"));
        let mut seen = Vec::from_iter(slices.map(|one| json!([one["name"], one["pid"]])));
        seen.sort_by_key(|one| one[1].as_u64());
        seen.dedup();
        let name = format!("cycle{cycle} (train.py:3)");
        assert_eq!(seen, [json!([name, 40]), json!([name, 40 + cycle])]);
    }
}
