//! C++ and Rust symbol names, as their authors wrote them.

use std::fmt::Write;
use std::time::Duration;

use cpp_demangle::DemangleOptions;

use super::expiring::parse_within;

/// Substitutions let a short symbol expand without limit.
const LONGEST_NAME: usize = 256 << 10;
const LONGEST_PARSE: Duration = Duration::from_millis(20);

/// Without arguments, return type, or the suffix of a compiler's clone such as `.cold`.
pub(crate) fn demangle(symbol: &str) -> String {
    let symbol = without_clone_suffix(symbol);
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return format!("{rust:#}");
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    demangle_cpp(symbol.as_bytes(), options, LONGEST_NAME).unwrap_or_else(|| symbol.to_owned())
}

/// A C++ function's name and the types of its arguments.
pub(crate) fn demangle_with_arguments(symbol: &str) -> Option<String> {
    let options = DemangleOptions::new().no_return_type();
    demangle_cpp(
        without_clone_suffix(symbol).as_bytes(),
        options,
        LONGEST_NAME,
    )
}

/// With its return type too, as CUDA's tools name a kernel.
pub(crate) fn demangle_fully(symbol: &[u8], most_bytes: usize) -> Option<String> {
    demangle_cpp(symbol, DemangleOptions::new(), most_bytes)
}

fn without_clone_suffix(symbol: &str) -> &str {
    const CLONES: [&str; 7] = [
        ".cold",
        ".part.",
        ".isra.",
        ".constprop.",
        ".lto_priv.",
        ".llvm.",
        ".localalias",
    ];
    let is_suffix = |at: usize, clone: &str| {
        !symbol[at + clone.len()..].starts_with(|c: char| c.is_alphabetic() || c == '_')
    };
    let starts = CLONES.iter().filter_map(|clone| {
        symbol
            .find(clone)
            .filter(|&at| at > 0 && is_suffix(at, clone))
    });
    &symbol[..starts.min().unwrap_or(symbol.len())]
}

fn demangle_cpp(symbol: &[u8], options: DemangleOptions, most_bytes: usize) -> Option<String> {
    // Without this test, a C function named `f` would read as the type `float`.
    symbol.starts_with(b"_Z").then_some(())?;
    // Template libraries such as CUTLASS nest deeper than the demangler allows by default.
    let parse = cpp_demangle::ParseOptions::default().recursion_limit(256);
    let options = options.recursion_limit(512);
    let attempt = |_| {
        parse_within(LONGEST_PARSE, symbol, |symbol| {
            let parsed = cpp_demangle::Symbol::new_with_options(symbol, &parse).ok()?;
            let mut name = Bounded(String::new(), most_bytes);
            parsed.structured_demangle(&mut name, &options).ok()?;
            Some(name.0)
        })
    };
    // A virtual machine that stalls may be charged for the time.
    (0..2).find_map(attempt)?
}

struct Bounded(String, usize);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        (self.0.len() <= self.1)
            .then_some(())
            .ok_or(std::fmt::Error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_arguments_and_clone_suffixes() {
        for (symbol, name) in [
            ("f", "f"),
            ("work.constprop.0.cold", "work"),
            ("main.coldStart", "main.coldStart"),
            (
                "_ZN2at4_ops5addmm4callERKNS_6TensorE",
                "at::_ops::addmm::call",
            ),
            ("_ZN2ns4stepEi.cold", "ns::step"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_ZN3job4main17h0123456789abcdefE", "job::main"),
            ("_RNvCs1234_3job4main", "job::main"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
        let full = demangle_with_arguments("_ZN2ns4stepEi");
        assert_eq!(full.as_deref(), Some("ns::step(int)"));
    }

    #[test]
    fn a_name_that_makes_the_demangler_backtrack_is_left_as_it_is() {
        let nested = format!("_Z1fI{}i", "St6vectorI".repeat(40));
        assert_eq!(demangle(&nested), nested);
        let whole = format!("{nested}{}vv", "E".repeat(41));
        assert_eq!(demangle(&whole).matches("std::vector<").count(), 40);
    }
}
