//! A table as JSON or CSV, with whole names and exact numbers.

use std::io::{self, Write};

use profd_capture::names;
use serde_json::Value as Json;

use super::table::{Table, Value};

/// One row a line, with the keys in the order of the columns.
pub fn write_json(table: &Table, mut out: impl Write) -> io::Result<()> {
    write!(out, "{{\"view\": \"{}\", \"rows\": [", table.view)?;
    for (index, row) in table.rows.iter().enumerate() {
        let fields: Vec<_> = (table.columns.iter().zip(row))
            .map(|(column, value)| format!("{}: {}", Json::from(&*column.name), json(value)))
            .collect();
        let separator = if index == 0 { "" } else { "," };
        write!(out, "{separator}\n  {{{}}}", fields.join(", "))?;
    }
    writeln!(out, "\n]}}")
}

pub fn write_csv(table: &Table, mut out: impl Write) -> io::Result<()> {
    // Through memory, because csv's errors hide their kind, and with it a closed pipe.
    let mut csv = csv::Writer::from_writer(Vec::new());
    let names = table.columns.iter().map(|column| Value::text(&column.name));
    csv.write_record(names.map(|name| csv_field(&name)))?;
    for row in &table.rows {
        csv.write_record(row.iter().map(csv_field))?;
    }
    out.write_all(&csv.into_inner().map_err(|error| error.into_error())?)
}

fn json(value: &Value) -> Json {
    match *value {
        Value::Null => Json::Null,
        Value::Text(ref text) | Value::Shapes(ref text) => text.as_str().into(),
        Value::List(ref items) => items.iter().map(json).collect(),
        Value::Fields(ref fields) => fields.iter().cloned().collect(),
        Value::Flag(flag) => flag.into(),
        Value::Change(ns) => ns.into(),
        Value::Percent(percent) => percent.into(),
        Value::Id(number)
        | Value::Count(number)
        | Value::Nanos(number)
        | Value::Bytes(number)
        | Value::FlopsPerSecond(number)
        | Value::BytesPerSecond(number) => number.into(),
    }
}

fn csv_field(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run it as a formula.
        Value::Text(text) | Value::Shapes(text)
            if text.trim_start().starts_with(['=', '+', '-', '@']) =>
        {
            format!("'{}", names::printable(text))
        }
        Value::Text(text) | Value::Shapes(text) => names::printable(text),
        _ => json(value).to_string(),
    }
}
