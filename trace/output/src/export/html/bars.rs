//! Bars made of parts, for phases, layers and ranks.

use std::io::{self, Write};

use profd_analysis::units;

use crate::report::html::text;

pub struct Part {
    /// The class that gives it its colour.
    pub class: String,
    pub name: String,
    pub ns: f64,
}

pub fn duration(ns: f64) -> String {
    units::duration(ns.round() as u64)
}

/// The full width stands for `whole_ns`.
pub fn write_bar(parts: &[Part], whole_ns: f64, out: &mut impl Write) -> io::Result<()> {
    write!(out, r#"<div class="bar">"#)?;
    for Part { class, name, ns } in parts.iter().filter(|part| part.ns > 0.0) {
        let (name, time, percent) = (text(name), duration(*ns), 100.0 * ns / whole_ns.max(1.0));
        write!(
            out,
            r#"<span class="{class}" style="width: {percent:.2}%" title="{name}: {time}"><b>{name}</b></span>"#
        )?;
    }
    write!(out, "</div>")
}

/// A bar between its name and its amount, which are HTML. It belongs in a `div` of the class `rows`.
pub fn write_row(
    name: &str,
    parts: &[Part],
    whole_ns: f64,
    amount: &str,
    out: &mut impl Write,
) -> io::Result<()> {
    write!(out, r#"<div class="row"><div>{name}</div>"#)?;
    write_bar(parts, whole_ns, out)?;
    writeln!(out, "<div>{amount}</div></div>")
}

/// From classes, and what each stands for.
pub fn write_legend(
    entries: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    out: &mut impl Write,
) -> io::Result<()> {
    write!(out, r#"<p class="legend">"#)?;
    for (class, meaning) in entries {
        write!(
            out,
            r#"<span><i class="{}"></i>{}</span> "#,
            class.as_ref(),
            text(meaning.as_ref())
        )?;
    }
    writeln!(out, "</p>")
}
