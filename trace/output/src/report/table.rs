//! Rows of typed values under named columns.

use std::cmp::Ordering;

use crate::Error;

const TORCH_SORT_KEYS: [(&str, &str); 6] = [
    ("cpu_time_total", "total_ns"),
    ("self_cpu_time_total", "self_ns"),
    ("cpu_time", "mean_ns"),
    ("cuda_time_total device_time_total", "gpu_ns"),
    ("self_cuda_time_total self_device_time_total", "self_gpu_ns"),
    ("cuda_time device_time", "mean_gpu_ns"),
];

#[derive(Clone)]
pub struct Table {
    pub(super) view: &'static str,
    pub(super) columns: Vec<Column>,
    pub(super) rows: Vec<Vec<Value>>,
    /// What a terminal shows when there are no rows.
    pub(super) when_empty: &'static str,
    /// What people must know to read the rows.
    pub(super) footnote: Option<&'static str>,
}

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    /// `None` keeps the column to CSV and JSON.
    pub heading: Option<String>,
}

/// Makes a table column by column, with a row for each item.
pub struct Builder<T> {
    table: Table,
    items: Vec<T>,
}

impl<T> Builder<T> {
    /// With no heading, the column is only in CSV and JSON.
    pub fn column(
        mut self,
        name: &str,
        heading: Option<&str>,
        value: impl Fn(&T) -> Value,
    ) -> Self {
        let (name, heading) = (name.into(), heading.map(String::from));
        self.table.columns.push(Column { name, heading });
        for (row, item) in self.table.rows.iter_mut().zip(&self.items) {
            row.push(value(item));
        }
        self
    }

    pub fn shown(self, name: &str, heading: &str, value: impl Fn(&T) -> Value) -> Self {
        self.column(name, Some(heading), value)
    }

    pub fn data_only(self, name: &str, value: impl Fn(&T) -> Value) -> Self {
        self.column(name, None, value)
    }

    /// Keeps the column out of a terminal if it holds only zeros.
    pub fn unless_zero(self, name: &str, heading: &str, value: impl Fn(&T) -> Value) -> Self {
        let has_any = self
            .items
            .iter()
            .any(|one| value(one).amount() != Some(0.0));
        self.column(name, has_any.then_some(heading), value)
    }

    pub fn footnote(mut self, text: Option<&'static str>) -> Self {
        self.table.footnote = text;
        self
    }

    /// `when_empty` is what a terminal shows if there are no rows.
    pub fn finish(mut self, when_empty: &'static str) -> Table {
        self.table.when_empty = when_empty;
        self.table
    }
}

#[derive(Clone, PartialEq, PartialOrd)]
pub enum Value {
    Null,
    Text(String),
    /// Text, of which a terminal shows a shorter form.
    Shapes(String),
    Flag(bool),
    /// Names something, so it sorts upwards like text.
    Id(u64),
    Count(u64),
    Nanos(u64),
    /// A difference of two times.
    Change(i64),
    Bytes(u64),
    BytesPerSecond(u64),
    /// A terminal shows it in TFLOP/s.
    FlopsPerSecond(u64),
    Percent(f64),
    /// These two are only for JSON and CSV.
    List(Vec<Value>),
    Fields(Vec<(&'static str, String)>),
}

impl Value {
    pub fn text(text: &str) -> Self {
        Self::Text(text.to_owned())
    }

    pub fn some_text(text: Option<impl Into<String>>) -> Self {
        text.map_or(Self::Null, |text| Self::Text(text.into()))
    }

    pub fn some_id(id: Option<impl Into<u64>>) -> Self {
        id.map_or(Self::Null, |id| Self::Id(id.into()))
    }

    pub fn percent(part: u64, whole: u64) -> Self {
        Self::share(part as f64 / whole.max(1) as f64)
    }

    pub fn share(share: f64) -> Self {
        Self::Percent((share * 10_000.0).round() / 100.0)
    }

    /// Says whether an amount is an estimate or a measurement.
    pub fn source(is_sampled: bool) -> Self {
        Self::text(if is_sampled { "sampled" } else { "exact" })
    }

    pub fn nanos(ns: f64) -> Self {
        Self::Nanos(ns.round() as u64)
    }

    /// None unless it is a number.
    pub(super) fn amount(&self) -> Option<f64> {
        match *self {
            Self::Change(ns) => Some(ns as f64),
            Self::Null
            | Self::Text(_)
            | Self::Shapes(_)
            | Self::Flag(_)
            | Self::List(_)
            | Self::Fields(_) => None,
            Self::Percent(percent) => Some(percent),
            Self::Id(number)
            | Self::Count(number)
            | Self::Nanos(number)
            | Self::Bytes(number)
            | Self::FlopsPerSecond(number)
            | Self::BytesPerSecond(number) => Some(number as f64),
        }
    }

    /// Amounts go from large to small, names from A to Z, and absent values last.
    fn order(&self, other: &Self) -> Ordering {
        let upwards = self.partial_cmp(other).unwrap_or(Ordering::Equal);
        match (self, other) {
            (Self::Text(_), Self::Text(_))
            | (Self::Shapes(_), Self::Shapes(_))
            | (Self::Id(_), Self::Id(_)) => upwards,
            _ => upwards.reverse(),
        }
    }
}

impl Table {
    pub fn of<T>(view: &'static str, items: impl IntoIterator<Item = T>) -> Builder<T> {
        let items = Vec::from_iter(items);
        let table = Self {
            view,
            columns: Vec::new(),
            rows: vec![Vec::new(); items.len()],
            when_empty: "",
            footnote: None,
        };
        Builder { table, items }
    }

    /// Puts the rows of `other` after its own. A row has null in the columns that only the other table has.
    pub(super) fn followed_by(mut self, other: Self) -> Self {
        let place = |column: Column| {
            let known = self.columns.iter().position(|own| own.name == column.name);
            known.unwrap_or_else(|| {
                self.columns.push(column);
                self.columns.len() - 1
            })
        };
        let places = Vec::from_iter(other.columns.into_iter().map(place));
        let width = self.columns.len();
        self.rows
            .iter_mut()
            .for_each(|row| row.resize(width, Value::Null));
        for values in other.rows {
            let mut row = vec![Value::Null; width];
            (places.iter().zip(values)).for_each(|(&place, value)| row[place] = value);
            self.rows.push(row);
        }
        Self {
            view: other.view,
            ..self
        }
    }

    /// The indices and headings of the columns that people see: those that say something.
    pub(super) fn visible(&self) -> impl Iterator<Item = (usize, &str)> {
        self.columns
            .iter()
            .enumerate()
            .filter_map(|(index, column)| {
                let is_blank =
                    |row: &Vec<_>| matches!(row[index], Value::Null | Value::Flag(false));
                let heading = column.heading.as_deref()?;
                (!self.rows.iter().all(is_blank)).then_some((index, heading))
            })
    }

    /// The indices of the rows when they are sorted by a column. That goes by its name, its heading
    /// in a terminal, or torch.profiler's key for it.
    pub(super) fn order_by(&self, column: &str) -> Result<Vec<usize>, Error> {
        let name = (TORCH_SORT_KEYS.iter())
            .find_map(|&(keys, name)| keys.split(' ').any(|key| key == column).then_some(name));
        let is_meant = |one: &Column| {
            one.name == name.unwrap_or(column) || one.heading.as_deref() == Some(column)
        };
        let Some(index) = self.columns.iter().position(is_meant) else {
            let valid: Vec<_> = self.columns.iter().map(|column| &*column.name).collect();
            return Err(Error::NoSuchColumn {
                column: column.to_owned(),
                valid: valid.join(", "),
            });
        };
        let mut order = Vec::from_iter(0..self.rows.len());
        order.sort_by(|&a, &b| self.rows[a][index].order(&self.rows[b][index]));
        Ok(order)
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let columns = &self.columns;
        self.rows.iter().map(move |values| Row { columns, values })
    }

    /// Gives columns other headings, by their names, for a reader with more room than a terminal.
    pub(crate) fn retitle(&mut self, headings: &[(&str, &str)]) {
        for column in &mut self.columns {
            if let Some((_, heading)) = headings.iter().find(|(name, _)| *name == column.name) {
                column.heading = Some((*heading).into());
            }
        }
    }

    pub(crate) fn when_empty(&self) -> Option<&'static str> {
        self.rows.is_empty().then_some(self.when_empty)
    }
}

/// Gives a row's values by the names that they have in JSON.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    columns: &'a [Column],
    values: &'a [Value],
}

impl<'a> Row<'a> {
    fn get(self, name: &str) -> Option<&'a Value> {
        self.values
            .get(self.columns.iter().position(|one| one.name == name)?)
    }

    pub fn amount(self, name: &str) -> Option<f64> {
        self.get(name)?.amount()
    }

    /// Empty if it has none.
    pub fn text(self, name: &str) -> &'a str {
        match self.get(name) {
            Some(Value::Text(text)) => text,
            _ => "",
        }
    }

    pub fn is(self, name: &str) -> bool {
        self.get(name) == Some(&Value::Flag(true))
    }
}
