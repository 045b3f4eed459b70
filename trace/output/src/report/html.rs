//! Tables and names as HTML.

use std::io::{self, Write};

use profd_analysis::units;
use profd_capture::names;
use profd_frameworks::kernels;

use super::table::Table;
use super::terminal;

/// Beyond this a name only makes the page heavy. CSV and JSON have all of it.
const MAX_NAME_WIDTH: usize = 2000;
/// A longer name is shown cut, until it is asked for.
const SHOWN_WIDTH: usize = 90;
const MAX_ROWS: usize = 500;

/// Makes text safe both between tags and in a quoted attribute.
pub fn escape(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => out += "&amp;",
            '<' => out += "&lt;",
            '>' => out += "&gt;",
            '"' => out += "&quot;",
            _ => out.push(character),
        }
    }
    out
}

/// Text from a target, as it can be read, and of a bounded length.
pub fn plain(text: &str) -> String {
    units::shorten(&names::printable(text), MAX_NAME_WIDTH)
}

pub fn text(text: &str) -> String {
    escape(&plain(text))
}

/// A kernel's long name, without what does not tell it from others.
pub fn short_name(name: &str) -> Option<String> {
    kernels::short_name(name)
        .filter(|_| name.len() > SHOWN_WIDTH)
        .map(|short| plain(&short))
}

/// A long name opens to show all of it. The page's script cuts what it shows before that.
pub fn name(name: &str) -> String {
    if name.len() <= SHOWN_WIDTH {
        return text(name);
    }
    let short = escape(&short_name(name).unwrap_or_default());
    format!(
        r#"<details class="name"><summary>{short}</summary><span>{}</span></details>"#,
        text(name)
    )
}

/// For a table whose picture says most of it.
pub fn write_closed_table(title: &str, table: &Table, out: &mut impl Write) -> io::Result<()> {
    write!(out, "<details><summary>{title}</summary>")?;
    write_table(table, out)?;
    writeln!(out, "</details>")
}

pub fn write_table(table: &Table, out: &mut impl Write) -> io::Result<()> {
    let values = |index: usize| table.rows.iter().map(move |row| &row[index]);
    let shown = Vec::from_iter(table.visible());
    write!(
        out,
        r#"<div class="scroll"><table class="sortable"><thead><tr>"#
    )?;
    for &(index, heading) in &shown {
        let class = match values(index).any(|value| value.amount().is_some()) {
            true => "number",
            false => "text",
        };
        write!(
            out,
            r#"<th class="{class}"><button>{}</button></th>"#,
            escape(heading)
        )?;
    }
    writeln!(out, "</tr></thead><tbody>")?;
    for row in table.rows.iter().take(MAX_ROWS) {
        write!(out, "<tr>")?;
        for value in shown.iter().map(|&(index, _)| &row[index]) {
            let cell = terminal::cell(value);
            match value.amount() {
                Some(amount) => write!(out, r#"<td data-amount="{amount}">{cell}</td>"#)?,
                None => write!(out, "<td><div>{}</div></td>", name(&cell))?,
            }
        }
        writeln!(out, "</tr>")?;
    }
    writeln!(out, "</tbody></table></div>")?;
    if let Some(text) = table.footnote {
        writeln!(out, r#"<p class="hint">{}</p>"#, escape(text))?;
    }
    if let rows_left_out @ 1.. = table.rows.len().saturating_sub(MAX_ROWS) {
        let rows = units::counted(rows_left_out as u64, "more row");
        let command = format!("profctl report --view {} --row-limit 0", table.view);
        writeln!(
            out,
            r#"<p class="hint">{rows}; <code>{command}</code> shows all.</p>"#
        )?;
    }
    Ok(())
}
