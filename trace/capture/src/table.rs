//! Rows of integers, stored as columns.

use prost::encoding;

use self::Cell::{Delta, Plain};
use crate::column::{DELTA_FIELD, VALUES_FIELD};
use crate::{Malformed, wire, zigzag};

/// One value of a row, and how its column is coded.
#[derive(Clone, Copy)]
pub enum Cell {
    Plain(u64),
    /// For values that stay near the one in the row before.
    Delta(u64),
}

/// The field of `Table` in `chunk.proto`.
const COLUMNS_FIELD: u32 = 1;

/// Encodes values as they come. prost would hold each as 8 bytes, and go over it four times.
#[derive(Default)]
pub struct TableWriter {
    columns: Vec<ColumnWriter>,
    rows: usize,
}

/// Most columns repeat one value for many rows, so a run is encoded only when it ends.
#[derive(Default)]
struct ColumnWriter {
    packed: Vec<u8>,
    /// The rows in `packed`. Those after them all store `repeated`.
    packed_rows: usize,
    repeated: u64,
    is_delta: bool,
    previous: u64,
}

impl ColumnWriter {
    #[inline(always)]
    fn push(&mut self, row: usize, cell: Cell) {
        let stored = match cell {
            Plain(value) => value,
            Delta(value) => {
                self.is_delta = true;
                value.wrapping_sub(std::mem::replace(&mut self.previous, value))
            }
        };
        if stored != self.repeated {
            self.end_run(row);
            self.repeated = stored;
        }
    }

    fn end_run(&mut self, rows: usize) {
        let coded = zigzag::encode(self.repeated as i64);
        let length = rows - std::mem::replace(&mut self.packed_rows, rows);
        if length > 1 && coded < 0x80 {
            return self.packed.resize(self.packed.len() + length, coded as u8);
        }
        (0..length).for_each(|_| push_varint(coded, &mut self.packed));
    }

    /// The size of its `Column` message.
    fn encoded_len(&self) -> usize {
        encoding::bytes::encoded_len(VALUES_FIELD, &self.packed)
            + usize::from(self.is_delta) * encoding::bool::encoded_len(DELTA_FIELD, &true)
    }
}

/// Times differ by unforeseeable amounts, so the usual lengths take no branch of their own.
#[inline(always)]
fn push_varint(value: u64, into: &mut Vec<u8>) {
    if value >> 28 != 0 {
        return encoding::encode_varint(value, into);
    }
    let more_bytes = (value | 1).ilog2() / 7;
    let groups = [0, 1, 2, 3].map(|at| (value >> (7 * at)) as u8 & 0x7f);
    let marks = 0x80_8080 >> (8 * (3 - more_bytes));
    let end = into.len() + 1 + more_bytes as usize;
    into.extend_from_slice(&(u32::from_le_bytes(groups) | marks).to_le_bytes());
    into.truncate(end);
}

/// Begins a field that is a message of this size.
fn begin_message(field: u32, size: usize, into: &mut Vec<u8>) {
    encoding::encode_key(field, encoding::WireType::LengthDelimited, into);
    encoding::encode_varint(size as u64, into);
}

impl TableWriter {
    /// Every row must be given the same number of cells.
    #[inline(always)]
    pub fn next_row(&mut self) -> RowWriter<'_> {
        self.rows += 1;
        RowWriter {
            columns: &mut self.columns,
            number: self.rows - 1,
            cells: 0,
        }
    }

    /// Appends the table to a message as this field, and starts a new one in the same memory.
    pub fn take_into(&mut self, field: u32, message: &mut Vec<u8>) {
        let rows = std::mem::take(&mut self.rows);
        let columns = if rows > 0 {
            &mut self.columns[..]
        } else {
            &mut []
        };
        columns.iter_mut().for_each(|column| column.end_run(rows));
        let framed =
            |size| encoding::key_len(COLUMNS_FIELD) + prost::length_delimiter_len(size) + size;
        let size = columns
            .iter()
            .map(ColumnWriter::encoded_len)
            .map(framed)
            .sum();
        begin_message(field, size, message);
        message.reserve(size);
        for column in columns {
            begin_message(COLUMNS_FIELD, column.encoded_len(), message);
            encoding::bytes::encode(VALUES_FIELD, &column.packed, message);
            if column.is_delta {
                encoding::bool::encode(DELTA_FIELD, &true, message);
            }
            column.packed.clear();
            *column = ColumnWriter {
                packed: std::mem::take(&mut column.packed),
                ..ColumnWriter::default()
            };
        }
    }
}

/// Takes one row's values from left to right.
pub struct RowWriter<'a> {
    columns: &'a mut Vec<ColumnWriter>,
    number: usize,
    pub cells: usize,
}

impl RowWriter<'_> {
    #[inline(always)]
    pub fn put<const N: usize>(&mut self, cells: [Cell; N]) -> &mut Self {
        let (start, end) = (self.cells, self.cells + N);
        if self.columns.len() < end {
            self.columns.resize_with(end, ColumnWriter::default);
        }
        for (column, cell) in self.columns[start..end].iter_mut().zip(&cells) {
            column.push(self.number, *cell);
        }
        self.cells = end;
        self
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

    pub fn next_row(&mut self) -> Option<RowReader<'_>> {
        (self.next_row < self.rows).then(|| {
            self.next_row += 1;
            RowReader {
                columns: self.columns.iter(),
                index: self.next_row - 1,
            }
        })
    }
}

/// Hands out one row's values from left to right.
pub struct RowReader<'a> {
    columns: std::slice::Iter<'a, wire::Column>,
    index: usize,
}

impl RowReader<'_> {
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

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn a_varint_of_each_width_is_as_prost_writes_it() {
        let edges = (0..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (u64::MAX / 3) >> bit]);
        let (mut own, mut prosts) = (Vec::new(), Vec::new());
        for value in edges {
            push_varint(value, &mut own);
            encoding::encode_varint(value, &mut prosts);
        }
        assert_eq!(own, prosts);
    }

    #[test]
    fn runs_of_any_length_and_width_come_back_as_they_were_written() {
        const EVENTS_FIELD: u32 = 10;
        let runs = [
            (0, 3),
            (5, 1),
            (63, 200),
            (64, 2),
            (u64::MAX, 4),
            (1 << 63, 2),
            (0, 1),
            (7, 9),
        ];
        let values = Vec::from_iter(runs.iter().flat_map(|&(value, rows)| vec![value; rows]));
        let mut writer = TableWriter::default();
        for _ in 0..2 {
            for (row, &value) in (0..).zip(&values) {
                (writer.next_row())
                    .put([Plain(value), Delta(value)])
                    .put([Delta(1000 * row), Plain(0)]);
            }
            let mut bytes = Vec::new();
            writer.take_into(EVENTS_FIELD, &mut bytes);
            let table = wire::Chunk::decode(&bytes[..]).unwrap().events.remove(0);
            let mut reader = TableReader::new(table).ok().unwrap();
            for (row, &value) in (0..).zip(&values) {
                let mut cells = reader.next_row().unwrap();
                assert_eq!([(); 4].map(|()| cells.u64()), [value, value, 1000 * row, 0]);
            }
            assert!(reader.next_row().is_none());
        }
    }
}
