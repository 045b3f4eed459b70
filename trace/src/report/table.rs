//! The result of a view, before it is given a format.

use std::cmp::Ordering;

use crate::Error;

pub struct Table {
    pub(super) view: &'static str,
    pub(super) columns: &'static [Column],
    pub(super) rows: Vec<Vec<Value>>,
    /// What a terminal shows when there are no rows.
    pub(super) when_empty: &'static str,
    pub(super) rows_left_out: usize,
}

pub(super) struct Column {
    pub name: &'static str,
    /// `None` keeps the column to CSV and JSON.
    pub heading: Option<&'static str>,
}

pub(super) const fn shown(name: &'static str, heading: &'static str) -> Column {
    let heading = Some(heading);
    Column { name, heading }
}

pub(super) const fn data_only(name: &'static str) -> Column {
    Column {
        name,
        heading: None,
    }
}

#[derive(Clone, PartialEq, PartialOrd)]
pub(super) enum Value {
    Null,
    Text(String),
    Flag(bool),
    /// Names something, so it sorts upwards like text.
    Id(u64),
    Count(u64),
    Nanos(u64),
    Bytes(u64),
    BytesPerSecond(u64),
    Percent(f64),
}

impl Value {
    pub fn text(text: &str) -> Self {
        Self::Text(text.to_owned())
    }

    pub fn percent(part: u64, whole: u64) -> Self {
        let share = part as f64 / whole.max(1) as f64;
        Self::Percent((share * 10_000.0).round() / 100.0)
    }

    /// Amounts go from large to small, names from A to Z, and absent values last.
    fn order(&self, other: &Self) -> Ordering {
        let upwards = self.partial_cmp(other).unwrap_or(Ordering::Equal);
        match (self, other) {
            (Self::Text(_), Self::Text(_)) | (Self::Id(_), Self::Id(_)) => upwards,
            _ => upwards.reverse(),
        }
    }
}

impl Table {
    pub(super) fn new(
        view: &'static str,
        columns: &'static [Column],
        rows: impl IntoIterator<Item = Vec<Value>>,
        when_empty: &'static str,
    ) -> Self {
        Self {
            view,
            columns,
            rows: rows.into_iter().collect(),
            when_empty,
            rows_left_out: 0,
        }
    }

    /// Takes a column's name, or its heading in a terminal.
    pub fn sort_by(&mut self, column: &str) -> Result<(), Error> {
        let is_meant = |one: &Column| one.name == column || one.heading == Some(column);
        let Some(index) = self.columns.iter().position(is_meant) else {
            let valid: Vec<_> = self.columns.iter().map(|column| column.name).collect();
            return Err(Error::NoSuchColumn {
                column: column.to_owned(),
                valid: valid.join(", "),
            });
        };
        self.rows.sort_by(|a, b| a[index].order(&b[index]));
        Ok(())
    }

    pub fn limit(&mut self, rows: usize) {
        self.rows_left_out += self.rows.len().saturating_sub(rows);
        self.rows.truncate(rows);
    }
}
