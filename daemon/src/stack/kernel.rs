//! Names of kernel functions. Addresses never leave this module.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

/// Beyond this from the last symbol, an address is in code that was loaded since.
const LARGEST_FUNCTION: u64 = 64 << 10;

#[derive(Default)]
struct Symbols {
    /// Sorted by address, each with its place in `names`.
    functions: Vec<(u64, Range<u32>)>,
    names: String,
}

static SYMBOLS: LazyLock<Symbols> = LazyLock::new(|| {
    let mut symbols = Symbols::default();
    let Ok(file) = File::open("/proc/kallsyms") else {
        return symbols;
    };
    for line in BufReader::with_capacity(1 << 16, file)
        .lines()
        .map_while(Result::ok)
    {
        let mut fields = line.split_ascii_whitespace();
        if let (Some(address), Some("t" | "T" | "w" | "W"), Some(name)) =
            (fields.next(), fields.next(), fields.next())
            // Without the right to see them, all addresses read as 0.
            && let Ok(address @ 1..) = u64::from_str_radix(address, 16)
            && !name.starts_with("__pfx_")
        {
            let start = symbols.names.len() as u32;
            symbols.names.push_str(name);
            symbols
                .functions
                .push((address, start..symbols.names.len() as u32));
        }
    }
    symbols.functions.sort_by_key(|(address, _)| *address);
    symbols.functions.shrink_to_fit();
    symbols.names.shrink_to_fit();
    symbols
});

pub(super) fn name(address: u64) -> Arc<str> {
    let Symbols { functions, names } = &*SYMBOLS;
    let before = functions.partition_point(|(start, _)| *start <= address);
    let function = functions[..before].last();
    function
        .filter(|(start, _)| address - start < LARGEST_FUNCTION)
        .map_or("[unknown]", |(_, at)| {
            &names[at.start as usize..at.end as usize]
        })
        .into()
}
