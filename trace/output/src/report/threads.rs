//! The threads of a dump: a row for each, or their stacks with the equal ones together.

use itertools::Itertools;
use profd_analysis::hangs::{Doing, Snapshot, Thread, Verdict, wording};
use profd_analysis::units;
use profd_capture::model::{Frame, FrameKind};
use profd_capture::names::{self, printable};
use profd_capture::proto::Variable;
use profd_capture::proto::process_state::Halt;
use profd_capture::proto::thread_state::State;
use profd_frameworks::system::is_c_library;

use super::table::{Table, Value};
use super::terminal::WIDTH;

/// Of each run of native frames, a terminal shows this many at the start and at the end.
const NATIVE_FRAMES: [usize; 2] = [2, 4];
/// Of a library's own thread that sleeps, it shows only this many.
const FRAMES_OF_A_HELPER: usize = 2;
const MOST_NAMED: usize = 4;

fn state(snapshot: &Snapshot<'_>, id: usize) -> &'static str {
    let thread = &snapshot.threads[id];
    match (thread.doing, thread.state.state()) {
        (Doing::Halted, _) if snapshot.process_of(id).state.halt() == Halt::Freezer => "frozen",
        (Doing::Halted, _) => "stopped",
        (_, State::Running | State::Stopped) => "running",
        (_, State::Uninterruptible) => "uninterruptible",
        (Doing::Gil, _) => "gil",
        (_, State::Sleeping) => "sleeping",
    }
}

/// Its variables, by the index of their frame in `frames`.
fn locals<'a>(
    thread: &Thread<'a>,
    frames: &[&Frame],
) -> impl Iterator<Item = (usize, &'a Variable)> + use<'a> {
    let python = Vec::from_iter(
        frames
            .iter()
            .positions(|frame| frame.kind == FrameKind::Python)
            .rev(),
    );
    (thread.state.locals.iter())
        .filter_map(move |one| Some((*python.get(one.frame as usize)?, one)))
}

pub fn table(snapshot: &Snapshot<'_>) -> Table {
    let thread = |id: &usize| &snapshot.threads[*id];
    let process = |id: &usize| snapshot.process_of(*id);
    let frames = |id: &usize| Vec::from_iter(names::without_interpreter(thread(id).stack));
    let line = |id: &usize| {
        thread(id)
            .reading
            .site
            .line
            .as_ref()
            .filter(|line| line.number > 0)
    };
    let some_text = |text: &str| Value::some_text(Some(text).filter(|text| !text.is_empty()));
    Table::of("dump", 0..snapshot.threads.len())
        .data_only("kind", |_| Value::text("thread"))
        .data_only("text", |&id| Value::Text(wording::does(snapshot, id, true)))
        .data_only("host", |id| some_text(&process(id).capture.header.host))
        .data_only("pid", |id| Value::Id(process(id).record.pid.into()))
        .data_only("tid", |id| Value::Id(thread(id).state.tid.into()))
        .data_only("rank", |id| Value::some_id(process(id).record.rank))
        .data_only("name", |id| Value::text(name(thread(id))))
        .data_only("state", |&id| Value::text(state(snapshot, id)))
        .data_only("file", |id| {
            Value::some_text(line(id).map(|line| &*line.file))
        })
        .data_only("line", |id| {
            Value::some_id(line(id).map(|line| line.number))
        })
        .data_only("total_ns", |id| Value::Nanos(thread(id).waited_ns()))
        .data_only("source", |id| {
            Value::source(thread(id).waited_ns() != thread(id).state.asleep_ns)
        })
        .data_only("timeout_ns", |id| {
            thread(id).timeout_ns().map_or(Value::Null, Value::Nanos)
        })
        .data_only("holder_tid", |&id| Value::some_id(holder(snapshot, id)))
        .data_only("holds_gil", |id| Value::Flag(thread(id).state.holds_gil))
        .data_only("stack", |id| {
            Value::List(
                frames(id)
                    .into_iter()
                    .map(|frame| Value::Text(names::frame(frame)))
                    .collect(),
            )
        })
        .data_only("locals", |id| {
            let frames = frames(id);
            let variable = |(at, one): (usize, &Variable)| {
                let fields = [
                    ("frame", names::frame(frames[at])),
                    ("name", one.name.clone()),
                    ("value", one.value.clone()),
                ];
                Value::Fields(fields.into())
            };
            let all = Vec::from_iter(locals(thread(id), &frames).map(variable));
            if all.is_empty() {
                Value::Null
            } else {
                Value::List(all)
            }
        })
        .finish("")
}

fn name<'a>(thread: &Thread<'a>) -> &'a str {
    match thread.state.python_name.as_str() {
        "" => &thread.state.name,
        name => name,
    }
}

fn holder(snapshot: &Snapshot<'_>, id: usize) -> Option<u32> {
    snapshot
        .holder(id)
        .map(|holder| snapshot.threads[holder].state.tid)
}

/// The culprits come first, then main threads, Python's other threads, and the libraries' own.
pub fn lines(verdict: &Verdict<'_>) -> Vec<String> {
    let snapshot = &verdict.snapshot;
    let weight = |&id: &usize| {
        let thread = &snapshot.threads[id];
        (
            !snapshot.is_main(id),
            !thread.reading.has_python,
            thread.doing != Doing::Running,
        )
    };
    let rest = (0..snapshot.threads.len()).sorted_by_key(weight);
    let mut groups = indexmap::IndexMap::<_, Vec<usize>, rustc_hash::FxBuildHasher>::default();
    for id in verdict.named_threads().chain(rest).unique() {
        let key = (
            snapshot.is_main(id),
            doing(snapshot, id),
            stack(snapshot, id),
        );
        groups.entry(key).or_default().push(id);
    }
    let mut lines = Vec::new();
    for ((_, doing, stack), ids) in groups {
        let waits = ids.iter().map(|&id| snapshot.threads[id].waited_ns());
        let length = waits
            .min()
            .filter(|&ns| ns >= 100_000_000)
            .map(|ns| format!(", for {}", wording::duration(ns)));
        let heading = format!(
            "{}: {doing}{}",
            owners(snapshot, &ids),
            length.unwrap_or_default()
        );
        let options = textwrap::Options::new(WIDTH).subsequent_indent("  ");
        lines.push(String::new());
        lines.extend(
            textwrap::wrap(&printable(&heading), options)
                .into_iter()
                .map(String::from),
        );
        lines.extend(stack);
    }
    lines
}

fn doing(snapshot: &Snapshot<'_>, id: usize) -> String {
    let thread = &snapshot.threads[id];
    let mut words = wording::does(snapshot, id, true);
    if let Some(tid) = holder(snapshot, id) {
        words += &format!(" (thread {tid})");
    }
    if thread.is_uninterruptible() && thread.doing != Doing::Halted {
        words += ", uninterruptibly";
    }
    if thread.state.holds_gil {
        words += ", with the GIL";
    }
    words
}

/// Such as `ranks 0-2, 4-7, main thread (pids 10-12, 14-17)`.
fn owners(snapshot: &Snapshot<'_>, ids: &[usize]) -> String {
    let records = || ids.iter().map(|&id| snapshot.process_of(id).record);
    let is_own = |&id: &usize| snapshot.own_rank(snapshot.threads[id].process).is_some();
    let plural = |noun: &str, numbers: Vec<u32>| {
        let ending = if numbers.iter().all_equal() { "" } else { "s" };
        format!("{noun}{ending} {}", wording::numbers(numbers))
    };
    let pids = plural("pid", records().map(|record| record.pid).collect());
    let ranks = Vec::from_iter(records().filter_map(|record| record.rank));
    let mut hosts = ids
        .iter()
        .map(|&id| &snapshot.process_of(id).capture.header.host)
        .unique();
    let pids = match (snapshot.has_several_hosts, hosts.next(), hosts.count()) {
        (true, Some(host), 0) => format!("{pids} on {host}"),
        (true, _, more) => format!("on {} hosts", more + 1),
        _ => pids,
    };
    let processes = match ranks.len() == ids.len() {
        true if ids.iter().any(is_own) => wording::ranks(ranks),
        true => format!("helpers of {}", wording::ranks(ranks)),
        false => records()
            .map(|record| &record.name)
            .unique()
            .take(MOST_NAMED)
            .join(", "),
    };
    let threads = || ids.iter().map(|&id| &snapshot.threads[id]);
    let names = threads()
        .map(name)
        .unique()
        .take(MOST_NAMED)
        .map(|name| format!("\"{name}\""))
        .join(", ");
    let threads = match ids {
        _ if snapshot.is_main(ids[0]) => "main thread".into(),
        &[id] => format!("thread {} {names}", snapshot.threads[id].state.tid),
        _ => format!("{} threads {names}", ids.len()),
    };
    format!("{processes} ({pids}), {threads}")
}

/// From the root to the leaf. The user's own lines have a mark.
fn stack(snapshot: &Snapshot<'_>, id: usize) -> Vec<String> {
    let thread = &snapshot.threads[id];
    let shows_kernel = thread.is_uninterruptible() && thread.doing != Doing::Halted;
    let is_shown = |frame: &&Frame| frame.kind != FrameKind::Kernel || shows_kernel;
    let mut frames = Vec::from_iter(names::without_interpreter(thread.stack).filter(is_shown));
    if !thread.reading.has_python
        && thread.reading.site.line.is_none()
        && !snapshot.is_main(id)
        && !shows_kernel
    {
        // What such a thread is for shows in its innermost frames that are not the C library's.
        let own = |frame: &&Frame| !is_c_library(frame);
        frames = Vec::from_iter(frames.iter().copied().filter(own).tail(FRAMES_OF_A_HELPER));
    }
    // The first frame in the C library names the call, and the rest only carry it out.
    let in_c_library = frames
        .iter()
        .rev()
        .take_while(|frame| is_c_library(frame))
        .count();
    frames.truncate(frames.len() - in_c_library.saturating_sub(1));
    let variables = locals(thread, &frames).into_group_map();
    let is_native =
        |frame: &Frame| matches!(frame.kind, FrameKind::Native | FrameKind::Interpreter);
    let (mut lines, indexed) = (
        Vec::new(),
        Vec::from_iter(frames.iter().copied().enumerate()),
    );
    for run in
        indexed.chunk_by(|a, b| is_native(a.1) && is_native(b.1) && thread.reading.has_python)
    {
        // The frames that start a Python thread or program are always the same.
        if run[0].0 == 0 && is_native(run[0].1) && thread.reading.has_python {
            continue;
        }
        let hidden = NATIVE_FRAMES[0]..run.len().saturating_sub(NATIVE_FRAMES[1]);
        for (place, &(at, frame)) in run.iter().enumerate() {
            if hidden.len() > 1 && hidden.contains(&place) {
                lines.extend(
                    (place == hidden.start)
                        .then(|| format!("    ({} more native frames)", hidden.len())),
                );
                continue;
            }
            let is_users = thread
                .reading
                .path
                .iter()
                .any(|line| (&line.file, line.number) == (&frame.file, frame.line));
            let mark = if is_users && thread.reading.site.is_users {
                '>'
            } else {
                ' '
            };
            lines.push(format!(
                "  {mark} {}",
                units::shorten(&printable(&label(frame)), WIDTH - 4)
            ));
            let values = variables.get(&at).into_iter().flatten();
            lines.extend(
                values.map(|one| printable(&format!("        {} = {}", one.name, one.value))),
            );
        }
    }
    lines
}

fn label(frame: &Frame) -> String {
    match frame.kind {
        FrameKind::Native if !frame.function.is_empty() => match frame.line {
            0 => format!("{} ({})", frame.function, names::base_name(&frame.module)),
            line => format!(
                "{} ({}:{line})",
                frame.function,
                names::base_name(&frame.file)
            ),
        },
        _ => names::frame(frame),
    }
}
