//! Rows of integers, stored as columns.

use super::{Malformed, wire};

/// One value of a row, and how its column is coded.
#[derive(Clone, Copy)]
pub enum Cell {
    Plain(u64),
    /// For values that stay near the one in the row before.
    Delta(u64),
}

#[derive(Default)]
pub struct TableWriter {
    columns: Vec<wire::Column>,
    previous: Vec<u64>,
}

impl TableWriter {
    /// Returns the number of cells.
    pub fn push(&mut self, row: impl IntoIterator<Item = Cell>) -> usize {
        for (index, cell) in row.into_iter().enumerate() {
            if index == self.columns.len() {
                self.columns.push(wire::Column {
                    values: Vec::new(),
                    delta: matches!(cell, Cell::Delta(_)),
                });
                self.previous.push(0);
            }
            let stored = match cell {
                Cell::Plain(value) => value,
                Cell::Delta(value) => {
                    value.wrapping_sub(std::mem::replace(&mut self.previous[index], value))
                }
            };
            self.columns[index].values.push(stored as i64);
        }
        self.columns.len()
    }

    pub fn take(&mut self) -> wire::Table {
        wire::Table {
            columns: std::mem::take(self).columns,
        }
    }
}

pub struct TableReader {
    columns: Vec<wire::Column>,
    next_row: usize,
    rows: usize,
}

impl TableReader {
    pub fn new(table: wire::Table) -> Result<Self, Malformed> {
        let mut columns = table.columns;
        let rows = columns.first().map_or(0, |column| column.values.len());
        if columns.iter().any(|column| column.values.len() != rows) {
            return Err(Malformed);
        }
        for column in columns.iter_mut().filter(|column| column.delta) {
            let mut sum = 0i64;
            for value in &mut column.values {
                sum = sum.wrapping_add(*value);
                *value = sum;
            }
        }
        Ok(Self {
            columns,
            next_row: 0,
            rows,
        })
    }

    pub fn next_row(&mut self) -> Option<Row<'_>> {
        (self.next_row < self.rows).then(|| {
            self.next_row += 1;
            Row {
                columns: self.columns.iter(),
                index: self.next_row - 1,
            }
        })
    }
}

/// Hands out one row's values from left to right.
pub struct Row<'a> {
    columns: std::slice::Iter<'a, wire::Column>,
    index: usize,
}

impl Row<'_> {
    pub fn u64(&mut self) -> u64 {
        self.columns
            .next()
            .map_or(0, |column| column.values[self.index] as u64)
    }

    pub fn u32(&mut self) -> u32 {
        self.u64() as u32
    }

    /// Stored as one more than its value, with 0 for none.
    pub fn optional_u32(&mut self) -> Option<u32> {
        self.u64().checked_sub(1).map(|value| value as u32)
    }
}
