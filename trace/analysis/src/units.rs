//! Amounts as people read them.

use textwrap::core::display_width;

/// In nanoseconds.
pub const SECOND: u64 = 1_000_000_000;

pub fn duration(ns: u64) -> String {
    scaled(ns, &["ns", "us", "ms", "s"])
}

/// Such as `14 minutes`, for a forecast.
pub fn rough_duration(seconds: f64) -> String {
    const UNITS: [(f64, &str); 3] = [(86_400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
    let unit = UNITS
        .into_iter()
        .find(|(length, _)| seconds >= 2.0 * length);
    let (length, name) = unit.unwrap_or((1.0, "second"));
    counted((seconds / length).round().max(1.0) as u64, name)
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes, &["B", "kB", "MB", "GB", "TB"])
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// Such as `42%`, for a share that is only an estimate.
pub fn whole_percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole.max(f64::MIN_POSITIVE))
}

/// Such as `1 kernel` or `2 kernels`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Each unit is a thousand of the one before.
fn scaled(amount: u64, units: &[&str]) -> String {
    let mut value = amount as f64;
    let mut unit = 0;
    while value >= 999.95 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let decimals = match unit {
        0 => 0,
        _ if value < 99.995 => 2,
        _ => 1,
    };
    format!("{value:.decimals$} {}", units[unit])
}

/// Cuts out the middle, since templates differ at their end as often as at their start.
pub fn shorten(text: &str, width: usize) -> String {
    if display_width(text) <= width {
        return text.to_owned();
    }
    let tail_width = width / 3;
    let head = fitting(text.chars(), width - tail_width - 1);
    let tail = fitting(text.chars().rev(), tail_width);
    head.into_iter()
        .chain(['…'])
        .chain(tail.into_iter().rev())
        .collect()
}

fn fitting(chars: impl Iterator<Item = char>, width: usize) -> Vec<char> {
    let mut used = 0;
    let fits = |c: &char| {
        used += display_width(c.encode_utf8(&mut [0; 4]));
        used <= width
    };
    chars.take_while(fits).collect()
}
