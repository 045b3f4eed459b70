//! What is said of made-up servers with an event loop.

use profd_capture::model::*;
use profd_capture::proto::{self, record::Kind};
use profd_output::export::{Format, Metric};
use profd_output::report::View;
use serde_json::Value;

use crate::diffs::diff;
use crate::fixtures::*;
use crate::readers::{rows, use_page};

const PLACE: StepPosition = StepPosition {
    cycle: 1,
    step: None,
};
const LOOP: u32 = 1;
const POOL: u32 = 2;

fn own(function: &str, line: u32) -> Frame {
    python(function, "/job/app.py", line)
}

fn in_loop(frames: &[Frame]) -> Vec<Frame> {
    let file = "/usr/lib/python3.12/asyncio/base_events.py";
    [&[python("BaseEventLoop._run_once", file, 1987)], frames].concat()
}

fn of_pool(function: &str) -> Frame {
    python(function, "/site-packages/anyio/_backends/_asyncio.py", 9)
}

/// Times are in milliseconds from the start of the present turn.
struct Server {
    events: Vec<Event>,
    start: u64,
    requests: u32,
}

impl Server {
    fn with_turns(count: u64, length: u64, turn: impl Fn(&mut Self, u64)) -> Vec<Event> {
        let mut server = Self {
            events: opening("node1", 0),
            start: 1000,
            requests: 0,
        };
        for number in 0..count {
            turn(&mut server, number);
            server.start += length;
        }
        let end = Event::Record(Kind::End(proto::End::default()));
        let last = [window(1, 1000 * MS, server.at(0)), end];
        server.events.extend(last);
        server.events
    }

    fn at(&self, ms: u64) -> u64 {
        (self.start + ms) * MS
    }

    fn request(&mut self, from: u64, to: u64) {
        self.requests += 1;
        self.events.push(Event::Request(Request {
            thread: LOOP,
            start_ns: self.at(from),
            end_ns: self.at(to),
            id: self.requests,
            name: "handle".into(),
            function: "handle".into(),
            is_partial: false,
            is_end_sampled: false,
            is_coroutine: true,
            place: PLACE,
        }));
    }

    /// With no frames, the last request has the loop's thread.
    fn part(&mut self, awaits: &[Frame], from: u64, to: u64) {
        self.events.push(Event::RequestPart(RequestPart {
            thread: LOOP,
            start_ns: self.at(from),
            end_ns: self.at(to),
            request: self.requests,
            awaits: awaits.into(),
            place: PLACE,
        }));
    }

    fn run(&mut self, thread: u32, frames: &[Frame], from: u64, to: u64) {
        for ms in (from..to).step_by(2) {
            let sample = sample(thread, self.at(ms + 1), frames, PLACE);
            self.events.push(Event::Sample(sample));
        }
    }

    fn sleep(&mut self, thread: u32, frames: &[Frame], from: u64, to: u64) {
        let wait = wait(thread, self.at(from), self.at(to), frames, PLACE);
        self.events.push(wait);
    }

    fn idle(&mut self, from: u64, to: u64) {
        let file = "/usr/lib/python3.12/selectors.py";
        let frames = [
            python("EpollSelector.select", file, 468),
            native("epoll_wait"),
        ];
        self.sleep(LOOP, &in_loop(&frames), from, to);
    }

    /// A request that computes on the loop throughout.
    fn compute(&mut self, function: &str, from: u64, to: u64) {
        self.request(from, to);
        self.part(&[], from, to);
        let frames = in_loop(&[own("handle", 3), own(function, 9)]);
        self.run(LOOP, &frames, from, to);
    }
}

fn summary(events: Vec<Event>) -> Vec<Value> {
    rows(&Results::of(&[events]).open(), View::Summary)
}

#[test]
fn computing_blocks_the_loop_only_for_a_request_that_waits() {
    for has_victim in [true, false] {
        let rows = summary(Server::with_turns(20, 100, |server, _| {
            if has_victim {
                server.request(0, 61);
                server.part(&[own("handle", 4)], 0, 61);
            }
            server.idle(0, 10);
            server.compute("embed", 10, 60);
            server.idle(62, 100);
        }));
        let blocked = rows.iter().find(|row| row["kind"] == "event_loop_blocked");
        assert_eq!(blocked.is_some(), has_victim, "{rows:#?}");
        if let Some(row) = blocked {
            let text = row["text"].to_string();
            assert_eq!(row["line"], 9);
            assert!(text.contains("20 times, for 50.00 ms on average"), "{text}");
        }
    }
}

#[test]
fn a_pools_work_counts_even_if_no_look_tied_it_to_a_request() {
    let rows = summary(Server::with_turns(50, 20, |server, _| {
        let (thread, hand_off) = (of_pool("WorkerThread.run"), "run_sync_in_worker_thread");
        let get = python("Queue.get", "/usr/lib/python3.12/queue.py", 171);
        let asleep = [thread.clone(), get, native("sem_wait")];
        server.sleep(POOL, &asleep, 0, 4);
        server.request(4, 14);
        server.part(&[own("handle", 3), of_pool(hand_off)], 4, 14);
        server.run(POOL, &[thread, own("score", 9)], 4, 14);
        server.sleep(POOL, &asleep, 14, 20);
        server.run(LOOP, &in_loop(&[]), 14, 16);
        server.idle(0, 14);
        server.idle(16, 20);
    }));
    let first = rows.iter().find(|row| row["finding"] == 1).unwrap();
    assert_eq!(
        (&first["line"], &first["step_ns"]),
        (&9.into(), &(10 * MS).into()),
        "{first}"
    );
    assert!(rows.iter().all(|row| row["cause"] != "await"));
}

#[test]
fn on_a_busy_loop_only_a_request_that_nobody_overtakes_is_waiting_its_turn() {
    for (is_overtaken, expected) in [
        (true, "query (app.py:7)"),
        (false, "a turn on the event loop"),
    ] {
        let rows = summary(Server::with_turns(100, 4, |server, number| {
            if number == 40 {
                server.request(0, 80);
                server.part(&[own("handle", 3), own("query", 7)], 0, 80);
            }
            match is_overtaken || !(40..60).contains(&number) {
                true => server.compute("embed", 0, 4),
                false => server.run(LOOP, &in_loop(&[own("other_task", 1)]), 0, 4),
            }
        }));
        let row = rows.iter().find(|row| row["kind"] == "slow_requests");
        let headline = row.unwrap()["headline"].to_string();
        assert!(headline.contains(expected), "{headline}");
    }
}

#[test]
fn a_longer_await_is_a_real_change() {
    let awaiting = |ms: u64| {
        Server::with_turns(40, 100, |server, _| {
            server.request(0, ms);
            server.part(&[own("handle", 3), own("fetch", 9)], 0, ms);
            server.idle(0, 100);
        })
    };
    let (_, rows) = diff(awaiting(20), awaiting(60));
    let is_its = |row: &&Value| row["name"].to_string().contains("fetch");
    let row = rows.iter().find(is_its).unwrap();
    assert_eq!(
        (&row["verdict"], &row["after_ns"]),
        (&"slower".into(), &(60 * MS).into()),
        "{row}"
    );
}

#[test]
fn an_idle_loop_with_no_requests_may_be_awaiting_something() {
    let rows = summary(Server::with_turns(20, 100, |server, _| {
        server.run(LOOP, &in_loop(&[own("parse", 3)]), 0, 10);
        server.idle(10, 100);
    }));
    let row = rows.iter().find(|row| row["kind"] == "no_work").unwrap();
    assert!(row["text"].to_string().contains("--request-on"), "{row}");
}

#[test]
fn a_click_on_the_histogram_opens_a_slow_request() {
    let events = Server::with_turns(30, 200, |server, number| {
        let (function, ms) = match number {
            7 => ("reload", 160),
            19 => ("retry", 60),
            _ => ("embed", 4),
        };
        server.compute(function, 0, ms);
        server.idle(ms, 200);
    });
    let results = Results::of(&[events]);
    let page = results.export(Format::Html(Metric::Cpu), None);
    let looks: [Value; 2] = use_page(&page, &["look", "click [href='#request-1']", "look"]);
    let texts = looks.map(|look| look["sections"]["requests"]["text"].to_string());
    assert!(texts[0].contains("reload (app.py:9)"), "{}", texts[0]);
    assert_eq!(texts.map(|text| text.contains("retry")), [false, true]);
}
