//! One page that needs no other file and no network.

mod chart;
mod flame;
mod folding;

use std::io::{self, Write};
use std::path::Path;

use profd_analysis::Recording;
use profd_capture::names;

use super::Metric;
use crate::Error;
use crate::error::Failure;
use crate::report::{self, View, escape};

const MAX_ROWS: usize = 500;
const TABLES: [(View, &str); 12] = [
    (View::Steps, "Steps"),
    (View::Functions, "Functions"),
    (View::Ops, "Operators"),
    (View::Calls, "Calls"),
    (View::Kernels, "Kernels"),
    (View::Copies, "Copies"),
    (View::Collectives, "Collectives"),
    (View::Devices, "Devices"),
    (View::Idle, "Idle"),
    (View::Memory, "Memory"),
    (View::Ranks, "Ranks"),
    (View::Quality, "Quality"),
];

/// Perfetto's UI, and the traces that a served page can hand to it.
pub struct Viewer<'a> {
    pub url: &'a str,
    /// Relative to the page.
    pub traces: Vec<&'a str>,
}

/// The page with a button for each of the viewer's traces.
pub fn page(recording: &Recording, viewer: &Viewer<'_>) -> Result<Vec<u8>, Error> {
    let mut page = Vec::new();
    let written = write(recording, Metric::Cpu, Some(viewer), &mut page);
    written.map_err(|failure| failure.at(Path::new("the page")))?;
    Ok(page)
}

pub(super) fn write(
    recording: &Recording,
    metric: Metric,
    viewer: Option<&Viewer<'_>>,
    out: &mut impl Write,
) -> Result<(), Failure> {
    write_head(recording, viewer, out)?;
    writeln!(out, r#"<section id="summary"><h2>Summary</h2>"#)?;
    report::build(recording, View::Summary, None)?.write_html(out)?;
    writeln!(out, r#"</section><section id="chart"><h2>Step times</h2>"#)?;
    chart::write(&report::build(recording, View::Steps, None)?.table(), out)?;
    writeln!(out, r#"</section><section id="flame"><h2>Flame graph</h2>"#)?;
    flame::write(recording, metric, out)?;
    for (view, title) in TABLES {
        let mut table = report::build(recording, view, None)?;
        table.limit(MAX_ROWS);
        let id = title.to_lowercase();
        writeln!(out, r#"</section><section id="{id}"><h2>{title}</h2>"#)?;
        table.write_html(out)?;
    }
    let script = include_str!("page.js");
    Ok(writeln!(
        out,
        "</section></main><script>\n{script}</script></body></html>"
    )?)
}

fn write_head(
    recording: &Recording,
    viewer: Option<&Viewer<'_>>,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut title = String::from("profd");
    if let Some(first) = recording.captures.first() {
        title += &format!(
            ": {}",
            escape(&names::printable(&first.path.to_string_lossy()))
        );
    }
    if let more @ 1.. = recording.captures.len().saturating_sub(1) {
        title += &format!(" and {more} more");
    }
    writeln!(
        out,
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><link rel="icon" href="data:,"><style>
{}</style></head><body><header><h1>{title}</h1><nav>"#,
        include_str!("page.css")
    )?;
    for title in ["Summary", "Flame"]
        .into_iter()
        .chain(TABLES.map(|(_, title)| title))
    {
        writeln!(out, r##"<a href="#{}">{title}</a>"##, title.to_lowercase())?;
    }
    if let Some(Viewer { url, traces }) = viewer {
        for (number, trace) in (1..).zip(traces) {
            let what = if traces.len() > 1 {
                format!("part {number}")
            } else {
                "the timeline".into()
            };
            let (url, trace) = (escape(url), escape(trace));
            writeln!(
                out,
                r#"<button data-viewer="{url}" data-trace="{trace}">Open {what} in Perfetto</button> <a href="{trace}" download>Download</a>"#
            )?;
        }
    }
    writeln!(out, r#"<output id="status"></output></nav></header><main>"#)?;
    for warning in recording.warnings() {
        writeln!(out, r#"<p class="warning">{}</p>"#, escape(&warning))?;
    }
    Ok(())
}
