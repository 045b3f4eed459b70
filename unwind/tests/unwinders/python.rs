//! The CPython unwinder, against each build's headers and its own account of itself.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use profd_tests::{Job, Scratch, pythons, workload};
use profd_unwind::Memory;
use profd_unwind::python::{self, Code, DEBUG_OFFSETS_SIZE, Layout};
use serde_json::Value;

/// A child's memory, which remembers what was read of it.
pub struct Recorder {
    memory: File,
    reads: RefCell<HashMap<(u64, usize), Vec<u8>>>,
}

impl Memory for Recorder {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let length = self.memory.read_at(buffer, address).unwrap_or(0);
        self.reads
            .borrow_mut()
            .insert((address, buffer.len()), buffer[..length].into());
        length
    }
}

struct Replay(HashMap<(u64, usize), Vec<u8>>);

impl Memory for Replay {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let bytes = self
            .0
            .get(&(address, buffer.len()))
            .map_or(&[][..], Vec::as_slice);
        buffer[..bytes.len()].copy_from_slice(bytes);
        bytes.len()
    }
}

pub fn for_each_build(mut check: impl FnMut(&str, &Value, &Layout, Recorder)) {
    for python in pythons() {
        let mut job = Job::start(Command::new(&python).arg(workload("introspect.py")));
        let facts: Value = serde_json::from_str(&job.expect("facts ")["facts ".len()..]).unwrap();
        // Its frames hold still once it waits in `read`.
        while !std::fs::read_to_string(format!("/proc/{}/syscall", job.pid()))
            .unwrap()
            .starts_with("0 0x0")
        {}
        let memory = File::open(format!("/proc/{}/mem", job.pid())).unwrap();
        let memory = Recorder {
            memory,
            reads: RefCell::default(),
        };
        let runtime = memory
            .bytes(number(&facts["runtime"]), DEBUG_OFFSETS_SIZE)
            .unwrap();
        let layout = Layout::new(number(&facts["minor"]) as u32, &runtime).unwrap();
        memory.reads.borrow_mut().clear();
        check(&python, &facts, &layout, memory);
    }
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn offsets_are_those_of_the_headers() {
    for_each_build(|python, _, layout, _| {
        let printed = Scratch::default().shell(&format!(
            "headers=$({python} -c 'import sysconfig; print(sysconfig.get_path(\"include\"))'); \
             cc -w -I$headers -I$headers/internal -I$headers/internal/mimalloc $W/python_offsets.c; ./a.out"
        ));
        let ours = format!("{layout:#?}");
        assert!(printed.lines().count() >= 20);
        for field in printed.lines() {
            assert!(
                ours.lines().any(|line| line.trim() == field),
                "{python}: {field} in {ours}"
            );
        }
    });
}

#[test]
fn names_and_lines_are_those_that_cpython_gives() {
    for_each_build(|python, facts, layout, memory| {
        let codes = facts["codes"].as_array().unwrap();
        assert!(codes.len() > 100);
        for expected in codes {
            let code = Code::read(&memory, layout, number(&expected["address"])).unwrap();
            assert_eq!(
                (&*code.name, &*code.file),
                (expected["name"].as_str().unwrap(), "argparse.py")
            );
            for start in expected["lines"].as_array().unwrap() {
                assert_eq!(
                    code.line(number(&start[0]) as i32),
                    start[1],
                    "{python}: {}",
                    code.name
                );
            }
        }
    });
}

#[test]
fn each_read_fault_gives_fewer_frames_and_never_wrong_ones() {
    for_each_build(|python, facts, layout, memory| {
        let expected: Vec<_> = facts["frames"]
            .as_array()
            .unwrap()
            .iter()
            .map(number)
            .collect();
        let (runtime, thread) = (number(&facts["runtime"]), number(&facts["thread"]));
        let codes = |chain: &python::Chain| -> Vec<u64> {
            chain
                .frames
                .iter()
                .map(|frame| frame.code)
                .filter(|&code| code != 0)
                .collect()
        };
        let whole = python::walk(&memory, layout, runtime, thread);
        assert_eq!(
            (codes(&whole), whole.broken),
            (expected.clone(), false),
            "{python}"
        );

        let reads = memory.reads.into_inner();
        for fault in reads.keys() {
            let mut replay = Replay(reads.clone());
            replay.0.remove(fault);
            let chain = python::walk(&replay, layout, runtime, thread);
            assert!(expected.starts_with(&codes(&chain)), "{python}");
            let is_partial = !chain.frames.is_empty() && chain.frames != whole.frames;
            assert!(chain.broken || !is_partial, "{python}");
        }
    });
}

#[test]
fn of_too_many_deep_threads_the_oldest_are_kept() {
    /// Words by their address. The rest is zero.
    struct Words(HashMap<u64, u64>);
    impl Memory for Words {
        fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
            let word = self.0.get(&address).copied().unwrap_or(0);
            buffer.copy_from_slice(&word.to_le_bytes()[..buffer.len()]);
            buffer.len()
        }
    }
    let layout = Layout::new(10, &[0; DEBUG_OFFSETS_SIZE]).unwrap();
    let [runtime, interpreter, frame] = [1, 2, 3].map(|page| page << 12);
    // CPython lists the newest first. Each has a frame that is its own caller.
    let states = Vec::from_iter((4..504).map(|page: u64| page << 12));
    let links = [
        (runtime, layout.runtime_interpreters, interpreter),
        (interpreter, layout.interpreter_threads, states[0]),
        (frame, layout.frame_previous, frame),
    ];
    let next = (states.windows(2)).map(|pair| (pair[0], layout.thread_next, pair[1]));
    let frames = (states.iter()).map(|&state| (state, layout.thread_frame, frame));
    let words = links.into_iter().chain(next).chain(frames);
    let words = words.map(|(object, field, word)| (object + u64::from(field), word));
    let chains = python::walk_all(&Words(words.collect()), &layout, runtime);
    let kept = Vec::from_iter(chains.iter().map(|one| one.0));
    assert!((200..states.len()).contains(&kept.len()), "{}", kept.len());
    assert!(states.ends_with(&kept));
}

#[test]
fn threads_and_frames_that_all_go_round_in_circles_take_little_memory() {
    /// Every pointer leads to the same place.
    struct Circle;
    impl Memory for Circle {
        fn read(&self, _: u64, buffer: &mut [u8]) -> usize {
            buffer.fill(1);
            buffer.len()
        }
    }
    for_each_build(|name, _, layout, _| {
        let chains = python::walk_all(&Circle, layout, 1);
        let frames: usize = chains.iter().map(|(_, chain)| chain.frames.len()).sum();
        assert!((250_000..270_000).contains(&frames), "{name}: {frames}");
    });
}
