//! The `compiles` view: what `torch.compile` has compiled, how often and why.

use profd_analysis::totals::compiles::{by_function, overlaps};
use profd_analysis::{Error, Selection};
use profd_capture::names::base_name;

use crate::report::table::{Table, Value};

const SOME_UNTIMED: &str = "Dynamo remembers only its last 64 compilations. Earlier ones are counted, \
    but their time is missing.";

pub fn table(selection: Selection<'_>) -> Result<Table, Error> {
    let all = selection.captures().flat_map(|capture| {
        let steps =
            (capture.steps.values()).filter(move |step| Some(step.number) == selection.step);
        let is_wanted = move |one: &&_| {
            let mut spans = steps.clone().map(|step| (step.start_ns, step.end_ns));
            selection.step.is_none() || spans.any(|span| overlaps(capture, one, span))
        };
        (capture.compiles.iter().filter(is_wanted)).map(move |one| (capture, one))
    });
    let rows = by_function(all, selection.step.is_none());
    let footnote = rows
        .iter()
        .any(|row| row.timed < row.count)
        .then_some(SOME_UNTIMED);
    let text = |text: &str| Value::some_text(Some(text).filter(|text| !text.is_empty()));
    Ok(Table::of("compiles", rows)
        .shown("name", "function", |row| match &*row.latest.function {
            "" => Value::text("[unknown]"),
            name => Value::text(name),
        })
        .data_only("file", |row| text(&row.latest.file))
        .data_only("line", |row| Value::some_id(Some(row.latest.line).filter(|&line| line > 0)))
        .shown("place", "at", |row| match row.latest.line {
            0 => Value::Null,
            line => Value::Text(format!("{}:{line}", base_name(&row.latest.file))),
        })
        .shown("count", "count", |row| Value::Count(row.count))
        .data_only("timed", |row| Value::Count(row.timed))
        .shown("total_ns", "total", |row| Value::Nanos(row.total_ns))
        .shown("gave_up", "gave up", |row| Value::Flag(row.gave_up))
        .shown("reason", "last failed guard", |row| text(&row.latest.reason))
        .data_only("source", |_| Value::source(false))
        .footnote(footnote)
        .finish(
            "No compilation by torch.compile is known. profd reads them from a running job of PyTorch \
             2.4 or later; imported traces and always-on sampling do not have them.",
        ))
}
