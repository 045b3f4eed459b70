//! A diff of code that has other names, and of steps that are not the summary's.

use profd_capture::model::{Event, Frame, Wait, WaitState};
use profd_capture::proto::End;
use profd_capture::proto::record::Kind;
use profd_output::report::Diff;
use serde_json::Value;

use crate::fixtures::*;

/// Eight steps. Each runs these functions for so many ms, and then waits for a CPU.
fn job(parts: &[(Frame, u64)], wait_ms: u64) -> Vec<Event> {
    let (mut events, mut now_ms) = (opening("node1", 0), 1000);
    for number in 0..8 {
        let (start_ms, place) = (now_ms, in_step(number));
        for (frame, ms) in parts {
            let frames = std::slice::from_ref(frame);
            let times = (now_ms..now_ms + ms).step_by(2);
            events.extend(times.map(|ms| Event::Sample(sample(1, ms * MS, frames, place))));
            now_ms += ms;
        }
        let (start_ns, end_ns) = (now_ms * MS, (now_ms + wait_ms) * MS);
        if let Event::Wait(wait) = wait(1, start_ns, end_ns, &[parts[0].0.clone()], place) {
            let state = WaitState::Runnable;
            events.extend((wait_ms > 0).then_some(Event::Wait(Wait { state, ..wait })));
        }
        now_ms += wait_ms;
        events.push(step(number, 1, start_ms * MS, now_ms * MS));
    }
    events.push(Event::Record(Kind::End(End::default())));
    events
}

pub fn diff(before: Vec<Event>, after: Vec<Event>) -> (Diff, Vec<Value>) {
    let [before, after] = [before, after].map(|events| Results::of(&[events]));
    let diff = Diff::new(&before.open(), &after.open()).unwrap();
    let mut json = Vec::new();
    diff.report(true).write_json(&mut json).unwrap();
    let mut table: Value = serde_json::from_slice(&json).unwrap();
    (diff, serde_json::from_value(table["rows"].take()).unwrap())
}

#[test]
fn code_in_another_file_or_line_is_compared_with_itself() {
    let cell = |function, file| python(function, &format!("/tmp/ipykernel_{file}.py"), 1);
    let train = python("work", "/job/train.py", 3);
    for (before, after, name) in [
        (
            train.clone(),
            python("work", "/other/train.py", 30),
            "work (train.py)",
        ),
        (
            train,
            python("work", "/job/train (1).py", 3),
            "work (train.py -> train (1).py)",
        ),
        (
            cell("<module>", "7/12"),
            cell("<module>", "8/34"),
            "<module> (12.py -> 34.py)",
        ),
        (
            cell("<cell line: 4>", "7/12"),
            cell("<cell line: 5>", "7/34"),
            "<module> (12.py -> 34.py)",
        ),
    ] {
        for (ms, verdict) in [(216, "noise"), (184, "noise"), (260, "slower")] {
            let before = job(&[(before.clone(), 200)], 0);
            let (_, rows) = diff(before, job(&[(after.clone(), ms)], 0));
            assert_eq!((rows.len(), &rows[1]["name"]), (2, &name.into()));
            assert!(rows.iter().all(|row| row["verdict"] == verdict), "{rows:?}");
        }
    }
}

#[test]
fn time_that_only_moves_to_other_functions_explains_no_change_of_the_step() {
    let part = |function, ms| (python(function, "/job/train.py", 3), ms);
    let slowdown = |after: &[_]| {
        let before = job(&[part("work", 160), part("log", 40)], 0);
        diff(before, job(after, 0)).0.slowdown().unwrap()
    };
    assert_eq!(slowdown(&[part("renamed", 172), part("log", 40)]), 0.0);
    let split = [part("work", 20), part("helper", 152), part("log", 40)];
    assert_eq!(slowdown(&split), 0.0);
    let added = [part("work", 160), part("log", 40), part("new", 12)];
    assert_eq!(slowdown(&added), 6.0);
    assert_eq!(slowdown(&[part("work", 160), part("renamed", 52)]), 6.0);
}

#[test]
fn a_step_that_is_not_the_summarys_says_why() {
    let work = [(python("work", "/job/train.py", 3), 100)];
    let (quiet, rows) = diff(job(&work, 0), job(&work, 0));
    assert_eq!(
        (quiet.verdict().lines().count(), &rows[0]["note"]),
        (1, &Value::Null)
    );
    let (busy, rows) = diff(job(&work, 10), job(&work, 30));
    assert_eq!(rows[0]["after_ns"], 100 * MS);
    for text in [
        busy.verdict().replace('\n', " "),
        rows[0]["note"].to_string(),
    ] {
        assert!(
            text.contains("median: 110.0 ms before and 130.0 ms after"),
            "{text}"
        );
        assert!(
            text.contains("held: 10.00 ms before and 30.00 ms after"),
            "{text}"
        );
    }
}
