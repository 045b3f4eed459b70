//! One page that needs no other file and no network.
//!
//! The answer, the bars and the tables are written here. The page's script draws what changes with
//! a click, which is the steps, the flame graphs and the critical path, from data in the script.

mod answer;
mod bars;
mod flame;
mod folding;
mod idle;
mod labels;
mod layers;
mod memory;
mod path;
mod ranks;
mod requests;
mod steps;
mod tree;

use std::io::{self, Write};
use std::path::Path;

use profd_analysis::memory::Memory;
use profd_analysis::requests::Latency;
use profd_analysis::summary::{Summary, Sums};
use profd_analysis::totals::collectives::Collectives;
use profd_analysis::totals::layers::LayerGatherer;
use profd_analysis::{Recording, Selection};
use serde_json::{Value, json};

use self::labels::Labels;
use self::steps::Steps;
use super::Metric;
use crate::Error;
use crate::error::Failure;
use crate::report::html::{self, escape};
use crate::report::{self, views};

const SCRIPTS: [&str; 5] = [
    include_str!("names.js"),
    include_str!("flame.js"),
    include_str!("path.js"),
    include_str!("steps.js"),
    include_str!("page.js"),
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

/// The sections come before the head is written, as it links only to those that have something.
#[derive(Default)]
struct Sections {
    html: Vec<u8>,
    links: Vec<(&'static str, &'static str)>,
    /// The titles of those that are empty, and why they are.
    missing: Vec<(&'static str, &'static str)>,
}

impl Sections {
    /// `why_empty` leaves it out.
    fn add(
        &mut self,
        (id, title): (&'static str, &'static str),
        why_empty: Option<&'static str>,
        write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(why) = why_empty {
            self.missing.push((title, why));
            return Ok(());
        }
        self.links.push((id, title));
        writeln!(self.html, r#"<section id="{id}"><h2>{title}</h2>"#)?;
        write(&mut self.html)?;
        writeln!(self.html, "</section>")
    }
}

pub(super) fn write(
    recording: &Recording,
    metric: Metric,
    viewer: Option<&Viewer<'_>>,
    out: &mut impl Write,
) -> Result<(), Failure> {
    // The sections share one pass over the events wherever they can.
    let selection = Selection::new(recording, None)?;
    let (mut step_totals, mut collectives) = <(views::steps::Steps, Collectives)>::default();
    let mut layers = LayerGatherer::new(selection);
    let mut kernels = views::kernels::Kernels::default();
    let (aggregates, sums) = Sums::gather(selection, |capture, event| {
        step_totals.observe(capture, event);
        collectives.observe(event);
        layers.observe(capture, event);
        kernels.observe(capture, event);
    })?;
    let layers = layers.finish();
    let step_table = views::steps::of(selection, &step_totals, &aggregates.steppers);
    let (steps, mut labels, mut paths) = (Steps::of(&step_table), Labels::default(), Vec::new());
    let totals = Summary::of_sums(sums, &aggregates, |model| {
        path::all(model, &steps.numbers(), &mut labels).map(|all| paths = all)
    })?;
    let (kernels, rates) = views::kernels::with_rates(&totals.gpu_work, kernels)?;
    let summary = report::summary_table(&totals);
    let graphs = flame::graphs(recording, &aggregates, &steps.numbers(), &mut labels)?;

    let mut sections = Sections::default();
    sections.add(("summary", "Answer"), None, |out| {
        answer::write(&summary, selection.median_step_ns(), out)
    })?;
    if let Some(latency) = Latency::of(selection.whole_requests()) {
        sections.add(("requests", "Requests"), None, |out| {
            requests::write(&aggregates, &latency, out)
        })?;
    }
    sections.add(("steps", "Steps"), step_table.when_empty(), |out| {
        writeln!(out, "{}", steps::CHART)?;
        html::write_closed_table("Each step as a table", &step_table, out)
    })?;
    let no_stacks = graphs.is_empty().then_some("No stacks were recorded.");
    sections.add(("flame", "Flame graph"), no_stacks, |out| {
        writeln!(out, "{}", flame::CONTROLS)
    })?;
    let no_path = paths
        .is_empty()
        .then_some("No thread or GPU shows what the steps waited for.");
    sections.add(("path", "Critical path"), no_path, |out| {
        writeln!(out, "{}", path::FRAME)
    })?;
    let (_, layer_table) = views::layers::tables(layers.clone());
    sections.add(("layers", "Layers"), layer_table.when_empty(), |out| {
        layers::write(&layers, out)?;
        html::write_closed_table("Each layer as a table", &layer_table, out)
    })?;
    let ranks = views::ranks::of(&aggregates);
    let one_rank = (aggregates.steppers.len() < 2).then_some("There are no ranks to compare.");
    sections.add(("ranks", "Ranks"), ranks.when_empty().or(one_rank), |out| {
        ranks::write(&aggregates, ranks, out)
    })?;
    let collectives = views::collectives::of(collectives, &aggregates);
    let idle = views::idle::of(selection, &aggregates);
    drop(aggregates);
    let held = Memory::of(selection, memory::POINTS)?;
    let no_memory = held.charts.is_empty().then_some("No memory was recorded.");
    sections.add(("peak", "Memory"), no_memory, |out| {
        answer::write_peak(&summary, out)?;
        memory::write(&held.charts, out)?;
        let parts = views::peak::of(&held);
        match parts.when_empty() {
            Some(_) => Ok(()),
            None => html::write_closed_table("The peak by layer and line", &parts, out),
        }
    })?;
    drop(held);
    let tables = [
        ("lines", "Your lines", views::lines::of(&totals.user_lines)),
        (
            "functions",
            "Functions",
            views::functions::of(&totals.functions),
        ),
        (
            "operators",
            "Operators",
            views::ops::of(selection, || Ok(rates))?,
        ),
        ("compiles", "Compiles", views::compiles::table(selection)?),
        ("calls", "Calls", views::calls::table(selection)?),
        ("kernels", "Kernels", kernels),
        ("copies", "Copies", views::copies::of(&totals.gpu_work)),
        ("collectives", "Collectives", collectives),
        ("devices", "Devices", views::devices::table(selection)?),
        ("idle", "GPU idle", idle),
        ("memory", "Allocations", views::memory::table(selection)?),
        (
            "quality",
            "Quality",
            views::quality::of(selection, &totals.quality, totals.gpu_time),
        ),
    ];
    for (id, title, table) in tables {
        sections.add((id, title), table.when_empty(), |out| {
            html::write_table(&table, out)
        })?;
    }
    let missing = std::mem::take(&mut sections.missing);
    sections.add(("recording", "Recording"), None, |out| {
        answer::write_context(&summary, out)?;
        write_missing(&missing, out)
    })?;

    write_head(recording, &sections.links, viewer, out)?;
    out.write_all(&sections.html)?;
    let data = json!({
        "metric": flame::name_of(metric),
        "labels": labels.to_json(),
        "steps": steps.to_json(),
        "graphs": graphs,
        "paths": paths,
    });
    Ok(write_script(&data, out)?)
}

fn write_missing(missing: &[(&str, &str)], out: &mut impl Write) -> io::Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    writeln!(out, r#"<h3>Not in this recording</h3><dl id="missing">"#)?;
    for (title, why) in missing {
        writeln!(out, "<dt>{title}</dt><dd>{}</dd>", escape(why))?;
    }
    writeln!(out, "</dl>")
}

fn write_script(data: &Value, out: &mut impl Write) -> io::Result<()> {
    // `<` can only be in a string, where `</script>` or `<!--` would end the script.
    let data = data.to_string().replace('<', "\\x3c");
    writeln!(out, "</main><script>\n'use strict';\nconst DATA = {data};")?;
    writeln!(out, "{}</script></body></html>", SCRIPTS.join("\n"))
}

fn write_head(
    recording: &Recording,
    links: &[(&str, &str)],
    viewer: Option<&Viewer<'_>>,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut title = String::from("profd");
    if let Some(first) = recording.captures.first() {
        title += &format!(": {}", html::text(&first.path.to_string_lossy()));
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
    for (id, title) in links {
        writeln!(out, r##"<a href="#{id}">{title}</a>"##)?;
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
