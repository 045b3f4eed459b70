//! The columns that say how fast a kernel or an operator does its arithmetic.

use profd_analysis::totals::arithmetic::Rate;

use crate::report::table::{Builder, Value};

pub fn add<T>(table: Builder<T>, rate: impl Fn(&T) -> Option<Rate>) -> Builder<T> {
    table
        .shown("flops_per_second", "TFLOP/s", |row| {
            let flops = rate(row).and_then(|rate| rate.flops_per_second());
            flops.map_or(Value::Null, |flops| {
                Value::FlopsPerSecond(flops.round() as u64)
            })
        })
        .shown("percent_of_peak", "peak", |row| {
            rate(row)
                .and_then(|rate| rate.share_of_peak())
                .map_or(Value::Null, Value::share)
        })
}
