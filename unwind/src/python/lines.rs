//! CPython's three formats for mapping bytecode offsets to lines.

/// The line of the instruction `offset` bytes into the bytecode, if it has one.
pub(super) fn line_at(minor: u32, table: &[u8], first_line: i32, offset: u32) -> Option<u32> {
    let delta = match minor {
        ..=9 => Some(lnotab(table, offset)),
        10 => line_table(table, offset),
        _ => location_table(table, offset),
    }?;
    u32::try_from(i64::from(first_line) + delta).ok()
}

/// Up to 3.9: pairs of increments, each saying where a new line starts.
fn lnotab(table: &[u8], offset: u32) -> i64 {
    let (mut start, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        start += u32::from(bytes);
        if start > offset {
            break;
        }
        line += i64::from(lines as i8);
    }
    line
}

/// 3.10: pairs of a range's length and its line increment.
fn line_table(table: &[u8], offset: u32) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let (mut end, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        let has_line = lines as i8 != NO_LINE;
        end += u32::from(bytes);
        line += if has_line { i64::from(lines as i8) } else { 0 };
        if end > offset {
            return has_line.then_some(line);
        }
    }
    None
}

/// From 3.11: entries of varying length. Only an entry's first byte has its top bit set.
fn location_table(table: &[u8], offset: u32) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        end += 2 * (u32::from(entry[0] & 7) + 1);
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        if end > offset {
            return (form != NO_LOCATION).then_some(line);
        }
    }
    None
}

fn signed_varint(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    }
}
