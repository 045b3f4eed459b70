//! A report as HTML.

use std::io::{self, Write};

use profd_analysis::units;

use super::summary::{self, Item, Part};
use super::table::{Table, Value};
use super::terminal;

/// Beyond this a name only makes the page heavy. CSV and JSON have all of it.
const MAX_NAME_WIDTH: usize = 2000;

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

fn cell(value: &Value) -> String {
    escape(&units::shorten(&terminal::cell(value), MAX_NAME_WIDTH))
}

pub fn write_table(table: &Table, rows_left_out: usize, out: &mut impl Write) -> io::Result<()> {
    if table.rows.is_empty() {
        return writeln!(out, r#"<p class="empty">{}</p>"#, table.when_empty);
    }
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
    for row in &table.rows {
        write!(out, "<tr>")?;
        for value in shown.iter().map(|&(index, _)| &row[index]) {
            match value.amount() {
                Some(amount) => write!(out, r#"<td data-amount="{amount}">{}</td>"#, cell(value))?,
                None => write!(out, "<td><div>{}</div></td>", cell(value))?,
            }
        }
        writeln!(out, "</tr>")?;
    }
    writeln!(out, "</tbody></table></div>")?;
    if let Some(text) = table.footnote {
        writeln!(out, r#"<p class="hint">{}</p>"#, escape(text))?;
    }
    if rows_left_out > 0 {
        let rows = units::counted(rows_left_out as u64, "more row");
        let command = format!("profctl report --view {} --row-limit 0", table.view);
        writeln!(
            out,
            r#"<p class="hint">{rows}; <code>{command}</code> shows all.</p>"#
        )?;
    }
    Ok(())
}

pub fn write_summary(items: &[Item], out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "<dl>")?;
    let text = |text: &str| escape(&units::shorten(text, MAX_NAME_WIDTH));
    for block in summary::blocks(items) {
        let class = match block.label.starts_with(' ') {
            _ if block.is_finding() => "finding",
            true => "minor",
            false => "major",
        };
        let label = block.label.trim().replace("\n  ", ",");
        write!(out, r#"<dt class="{class}">{label}</dt>"#)?;
        for part in &block.parts {
            match part {
                Part::Sentence(sentence) => writeln!(out, "<dd>{}</dd>", text(sentence))?,
                Part::Headline(headline) => {
                    writeln!(out, r#"<dd class="finding">{}</dd>"#, text(headline))?
                }
                Part::Entry(entry) => {
                    let [total, percent, name] = entry.each_ref().map(|cell| text(cell));
                    writeln!(
                        out,
                        r#"<dd class="entry"><b>{total}</b><b>{percent}</b><code title="{name}">{name}</code></dd>"#
                    )?
                }
            }
        }
    }
    writeln!(out, "</dl>")
}
