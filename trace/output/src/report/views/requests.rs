//! The `requests` view: one row for each request, in the order of their starts.

use profd_analysis::{Error, Selection};

use crate::report::table::{Table, Value};

pub fn table(selection: Selection<'_>) -> Result<Table, Error> {
    let has_any = selection
        .captures()
        .any(|capture| !capture.requests.is_empty());
    let aggregates = has_any
        .then(|| selection.aggregates(&mut |_, _| {}))
        .transpose()?;
    let all = aggregates
        .iter()
        .flat_map(|aggregates| &aggregates.requests);
    let all = all.flat_map(|times| times.all.iter().map(|served| (times.capture, served)));
    let mut rows = Vec::from_iter(all.filter(|(_, one)| selection.has_request(one.request)));
    rows.sort_by_key(|(capture, one)| capture.on_wall((one.request.start_ns, 0)).0);
    Ok(Table::of("requests", rows)
        .shown("name", "name", |(_, one)| Value::text(&one.request.name))
        .data_only("host", |(capture, _)| Value::text(&capture.header.host))
        .shown("pid", "pid", |(capture, one)| Value::some_id(capture.process_of(one.request.thread).map(|process| process.pid)))
        .data_only("tid", |(capture, one)| Value::some_id(capture.threads.get(&one.request.thread).map(|thread| thread.tid)))
        .data_only("start_ns", |(_, one)| Value::Id(one.request.start_ns))
        .shown("total_ns", "total", |(_, one)| Value::Nanos(one.request.ns()))
        .shown("running_ns", "running", |(_, one)| Value::Nanos(one.running_ns))
        .shown("waited_ns", "waited", |(_, one)| Value::Nanos(one.request.ns() - one.running_ns))
        .shown("partial", "partial", |(_, one)| Value::Flag(one.request.is_partial))
        .shown("source", "source", |(_, one)| Value::source(one.request.is_end_sampled))
        .data_only("running_source", |(_, one)| Value::source(one.request.is_end_sampled || one.request.is_coroutine))
        .finish("No requests were recorded. If the job is a server, name its handler with --request-on."))
}
