//! A table as text that fits a terminal.

use std::hash::BuildHasher;

use profd_analysis::units;
use profd_capture::names;
use profd_frameworks::kernels;
use rustc_hash::{FxBuildHasher, FxHashMap};
use textwrap::core::display_width;

use super::table::{Table, Value};

pub const WIDTH: usize = 100;
const NARROWEST: usize = 12;
const GAP: &str = "  ";

pub fn lines(table: &Table) -> Vec<String> {
    let mut columns = Vec::from_iter(table.visible().filter_map(|one| text_column(table, one)));
    let width = |columns: &[TextColumn]| {
        let widths = columns.iter().map(|column| column.width + GAP.len());
        widths.sum::<usize>().saturating_sub(GAP.len())
    };
    // The widest columns give way together.
    let widest = columns.iter().map(|column| column.width).max().unwrap_or(0);
    let excess = width(&columns).saturating_sub(WIDTH);
    let saved = |limit: &usize| -> usize {
        let savings = columns
            .iter()
            .map(|column| column.width.saturating_sub(*limit));
        savings.sum()
    };
    let limit = (NARROWEST..=widest.min(WIDTH)).rfind(|limit| saved(limit) >= excess);
    let limit = limit.unwrap_or(NARROWEST);
    for column in columns.iter_mut().filter(|column| column.width > limit) {
        column.narrow_to(limit);
    }
    let line = |row: usize| {
        let cells: Vec<_> = columns.iter().map(|column| column.padded(row)).collect();
        cells.join(GAP)
    };
    let mut lines: Vec<_> = (0..=table.rows.len()).map(line).collect();
    lines.insert(1, "-".repeat(width(&columns)));
    let footnote = table.footnote.map(|text| textwrap::fill(text, WIDTH));
    lines.extend(
        footnote
            .iter()
            .flat_map(|text| [""].into_iter().chain(text.lines()))
            .map(String::from),
    );
    lines
}

/// A kernel's name first loses what does not tell it from others.
pub fn shorten(name: &str, width: usize) -> String {
    let short = (display_width(name) > width).then(|| kernels::short_name(name));
    match short.flatten() {
        // Its start says most, so its end is cut.
        Some(short) if display_width(&short) > width => {
            String::from_iter(short.chars().take(width - 1).chain(['…']))
        }
        Some(short) => short,
        None => units::shorten(name, width),
    }
}

fn text_column(table: &Table, (index, heading): (usize, &str)) -> Option<TextColumn> {
    let values = || table.rows.iter().map(|row| &row[index]);
    let cells: Vec<_> = std::iter::once(heading.to_owned())
        .chain(values().map(cell))
        .collect();
    Some(TextColumn {
        width: cells.iter().map(|cell| display_width(cell)).max()?,
        cells,
        is_text: values()
            .all(|value| matches!(value, Value::Text(_) | Value::Shapes(_) | Value::Null)),
    })
}

struct TextColumn {
    /// The heading comes first.
    cells: Vec<String>,
    width: usize,
    is_text: bool,
}

impl TextColumn {
    /// Names that would come out alike each get a tag made from the whole name.
    fn narrow_to(&mut self, width: usize) {
        let mut wholes = FxHashMap::<String, Vec<&str>>::default();
        for cell in &self.cells {
            wholes.entry(shorten(cell, width)).or_default().push(cell);
        }
        let narrowed = self.cells.iter().map(|cell| {
            let short = shorten(cell, width);
            if wholes[&short].iter().all(|whole| whole == cell) {
                return short;
            }
            let tag = format!(" #{:06x}", FxBuildHasher.hash_one(cell) & 0xff_ffff);
            shorten(cell, width - tag.len()) + &tag
        });
        self.cells = narrowed.collect();
        self.width = width;
    }

    fn padded(&self, row: usize) -> String {
        let cell = &self.cells[row];
        let padding = " ".repeat(self.width.saturating_sub(display_width(cell)));
        if self.is_text {
            format!("{cell}{padding}")
        } else {
            format!("{padding}{cell}")
        }
    }
}

pub fn cell(value: &Value) -> String {
    match *value {
        Value::Null => String::new(),
        Value::Text(ref text) => names::printable(text),
        Value::List(_) | Value::Fields(_) => String::new(),
        Value::Shapes(ref shapes) => names::printable(&without_padding(shapes)),
        Value::Flag(flag) => if flag { "yes" } else { "" }.to_owned(),
        Value::Id(number) | Value::Count(number) => number.to_string(),
        Value::Nanos(ns) => units::duration(ns),
        Value::Change(ns) => format!(
            "{}{}",
            if ns < 0 { '-' } else { '+' },
            units::duration(ns.unsigned_abs())
        ),
        Value::Bytes(bytes) => units::bytes(bytes),
        Value::BytesPerSecond(rate) => units::bytes(rate) + "/s",
        Value::FlopsPerSecond(rate) => format!("{:.1}", rate as f64 / 1e12),
        Value::Percent(percent) => format!("{percent:.1}%"),
    }
}

/// `[[8, 3], [3], [], []]` becomes `[8,3] [3]`.
fn without_padding(shapes: &str) -> String {
    let list = shapes
        .strip_prefix('[')
        .and_then(|list| list.strip_suffix(']'));
    let arguments = list.unwrap_or(shapes).trim_end_matches(", []");
    arguments.replace("], ", "] ").replace(", ", ",")
}
