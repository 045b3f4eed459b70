//! Reads the JSON traces of PyTorch's profiler, Kineto, as captures.
//!
//! The file is scanned once into rows, which are sorted on disk and then become events in order of
//! time. Only distinct names and settings stay in memory.

mod collectives;
mod document;
mod events;
mod fields;
mod json;
mod kineto;
mod last_step;
mod origins;
mod processes;
mod rows;
mod source;
mod tables;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::mem::take;
use std::path::Path;

use profd_capture::model::Event;
use profd_capture::proto::record::Kind;
use profd_capture::proto::{ClockAnchor, End, Header, Note};

use self::document::Document;
use self::events::Events;
pub(crate) use self::last_step::mark_unfinished_steps;
use self::processes::ImportedProcesses;
use self::rows::Ordering;
use self::source::{BYTE_ORDER_MARK, GZIP_MAGIC, Source};
use self::tables::Texts;
use crate::ImportError;
use crate::capture::{Capture, Spooler, UNKNOWN_HOST};
use crate::spool::Spool;

/// Whether the file starts as gzip or JSON does.
pub fn recognises(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(4096).read_to_end(&mut start)?;
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start);
    let is_json = matches!(text.trim_ascii_start(), [] | [b'{' | b'[', ..]);
    // An empty file is a capture that broke off at once, unless its name says otherwise.
    let is_named_json = path
        .extension()
        .is_some_and(|extension| extension == "json");
    Ok(start.starts_with(GZIP_MAGIC) || is_json && (!start.is_empty() || is_named_json))
}

/// The capture's events go to `spool`.
pub(crate) fn read(path: &Path, spool: &Spool) -> Result<Capture, ImportError> {
    let mut source = Source::new(File::open(path)?)?;
    let document = Document::read(&mut source, Ordering::new(&Spool::new()?));
    let mut document = document.map_err(|error| source.cause_of(error))?;
    let texts = Texts::decode(take(&mut document.tables.texts));
    let earliest_ns = document.earliest_ns.unwrap_or(0);
    let shift_ns = earliest_ns.min(0).unsigned_abs();
    let imported = ImportedProcesses::new(&mut document.tables, &texts.decoded, shift_ns);

    let mut spooler = Spooler::new(&Capture::imported(path), spool);
    let tables = &document.tables;
    let host = tables.host.map(|host| &*texts.decoded[host as usize]);
    let opening = [
        Kind::Header(Header {
            host: host.unwrap_or(UNKNOWN_HOST).into(),
            start_ns: earliest_ns.max(0) as u64,
            ..Header::default()
        }),
        Kind::ClockAnchor(ClockAnchor {
            monotonic_ns: shift_ns,
            realtime_ns: tables.base_time_ns,
        }),
    ];
    let end = (!document.is_cut_short).then(|| End {
        reason: "imported".into(),
        ..End::default()
    });
    let records = (opening
        .into_iter()
        .chain(imported.records(tables, &texts.decoded)))
    .chain(notes(&document, &texts, &imported).map(Kind::Note))
    .chain(end.map(Kind::End));
    for record in records {
        spooler.push(&Event::Record(record))?;
    }

    let stated_occupancy = document.tables.stated_occupancy();
    let settings = document.tables.settings;
    let operator_details = document.tables.operator_details;
    let mut events = Events::new(&imported, &texts.decoded, settings, operator_details);
    let mut rows = document.rows.finish()?;
    let mut calls = BTreeMap::<_, u64>::new();
    while let Some(row) = rows.pop()? {
        let event = events.convert(&row);
        if let (rows::RANGE..=rows::DRIVER, Some(id)) =
            (row.kind, event.place().and_then(|at| at.step))
        {
            *calls.entry((id.number, id.process)).or_default() += 1;
        }
        spooler.push(&event)?;
    }
    let mut capture = spooler.finish()?;
    if !document.tables.marks_partial_steps {
        let count = |key| (key, calls.get(&key).copied().unwrap_or(0));
        capture.calls_by_step = capture.steps.keys().copied().map(count).collect();
    }
    capture.stated_occupancy = stated_occupancy.into();
    Ok(capture)
}

fn notes(
    document: &Document,
    texts: &Texts,
    imported: &ImportedProcesses,
) -> impl Iterator<Item = Note> {
    let counts = [
        (
            "bare_backslashes",
            texts.with_bare_backslashes,
            "Names with unescaped backslashes, which were kept as they are written",
        ),
        (
            "invalid_utf8",
            texts.with_invalid_utf8,
            "Names with invalid UTF-8, whose bad bytes were replaced",
        ),
        (
            "unsupported_events",
            document.unsupported_events,
            "Events of kinds that profd does not import, which were left out",
        ),
        (
            "negative_durations",
            document.tables.negative_lengths,
            "Events with a negative `dur`, which had not ended and count as taking no time",
        ),
        (
            "repeated_steps",
            imported.repeated_steps,
            "Steps that repeat an earlier number, whose events are in no step",
        ),
    ];
    let found = counts.into_iter().filter(|&(_, count, _)| count > 0);
    found.map(|(kind, count, text)| Note {
        kind: kind.into(),
        text: format!("{text}: {count}."),
    })
}
