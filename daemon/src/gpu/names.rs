//! Turns the names that CUPTI gives into those that people read.

use std::fmt;
use std::sync::Arc;

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};
use profd_inject_abi::ring::MAX_NAME_BYTES;
use rustc_hash::FxHashMap;

/// What one window's names may take, since the process decides how many there are.
const BUDGET_BYTES: usize = 64 << 20;
const OVERHEAD_BYTES: usize = 64;
/// Template libraries such as CUTLASS nest deeper than the demangler allows by default.
const MAX_NESTING: u32 = 256;

#[derive(Default)]
pub(super) struct Names {
    by_id: FxHashMap<u64, Arc<str>>,
    bytes: usize,
}

impl Names {
    /// Returns false if there is no room left for the name.
    pub fn define(&mut self, id: u64, text: &[u8]) -> bool {
        if self.bytes > BUDGET_BYTES {
            return false;
        }
        let name = demangle(text).unwrap_or_else(|| String::from_utf8_lossy(text).into_owned());
        self.bytes += name.len() + OVERHEAD_BYTES;
        self.by_id.insert(id, name.into());
        true
    }

    pub fn get(&self, id: u64) -> Arc<str> {
        self.by_id
            .get(&id)
            .cloned()
            .unwrap_or_else(|| "[unknown]".into())
    }
}

fn demangle(text: &[u8]) -> Option<String> {
    // Without this test a C kernel called `f` would become the type `float`.
    if !text.starts_with(b"_Z") {
        return None;
    }
    let parsing = ParseOptions::default().recursion_limit(MAX_NESTING);
    let symbol = Symbol::new_with_options(text, &parsing).ok()?;
    let mut name = Bounded(String::new());
    let printing = DemangleOptions::new().recursion_limit(2 * MAX_NESTING);
    symbol.structured_demangle(&mut name, &printing).ok()?;
    Some(name.0)
}

/// Back-references let a short mangled name stand for an exponentially long one.
struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_BYTES {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_are_changed() {
        let mut names = Names::default();
        for (given, shown) in [
            ("_Z4fillIfEvPT_i", "void fill<float>(float*, int)"),
            ("f", "f"),
            ("_Z9cut", "_Z9cut"),
        ] {
            assert!(names.define(1, given.as_bytes()));
            assert_eq!(&*names.get(1), shown);
        }
    }
}
