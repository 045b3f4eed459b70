//! A process's executable mappings. The kernel reports no unmapping, so one stays until another
//! takes its place, which is harmless: nothing runs there in between.

use std::ops::Range;
use std::sync::Arc;

use profd_symbols::Module;

use super::range_map::RangeMap;

#[derive(Clone)]
pub(crate) enum Backing {
    /// `bias` is what was added to the file's own addresses.
    Module {
        module: Arc<Module>,
        bias: u64,
    },
    /// A file that could not be read. `base` is where its first byte would be.
    Unreadable {
        path: Arc<str>,
        base: u64,
    },
    Generated,
}

#[derive(Clone, Default)]
pub(crate) struct AddressSpace {
    /// Forked workers share their parent's until they map something, so it stays in the CPU's cache.
    mappings: Arc<RangeMap<Backing>>,
}

impl AddressSpace {
    pub fn insert(&mut self, range: Range<u64>, backing: Backing) {
        let mappings = Arc::make_mut(&mut self.mappings);
        for (old, backing) in mappings.insert(range.clone(), backing) {
            mappings.insert(old.start..range.start, backing.clone());
            mappings.insert(range.end..old.end, backing);
        }
    }

    pub fn find(&self, address: u64) -> Option<&Backing> {
        self.mappings.get(address)
    }

    /// Also gives the mapping's addresses.
    pub fn mapping(&self, address: u64) -> Option<(Range<u64>, &Backing)> {
        self.mappings.entry(address)
    }

    /// The module at `address`, and that address in the module's own terms.
    pub fn module_at(&self, address: u64) -> Option<(&Arc<Module>, u64)> {
        match self.find(address)? {
            Backing::Module { module, bias } => Some((module, address.wrapping_sub(*bias))),
            _ => None,
        }
    }

    /// Where an address of the module with this id is in the process.
    pub fn address_of(&self, id: u64, address: u64) -> Option<u64> {
        self.mappings.values().find_map(|backing| match backing {
            Backing::Module { module, bias } if module.id == id => {
                Some(address.wrapping_add(*bias))
            }
            _ => None,
        })
    }

    /// A module that is mapped in pieces comes more than once.
    pub fn modules(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.mappings.values().filter_map(|backing| match backing {
            Backing::Module { module, .. } => Some(module),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_mapping_replaces_only_what_it_covers() {
        let mut space = AddressSpace::default();
        for (range, base) in [(10..50, 1), (60..70, 2), (20..30, 3), (45..65, 4)] {
            let path = Arc::default();
            space.insert(range, Backing::Unreadable { path, base });
        }
        let base_at = |address| match space.find(address) {
            Some(Backing::Unreadable { base, .. }) => *base,
            _ => 0,
        };
        let addresses = [9, 10, 19, 20, 29, 30, 44, 45, 64, 65, 69, 70];
        assert_eq!(addresses.map(base_at), [0, 1, 1, 3, 3, 1, 1, 4, 4, 2, 2, 0]);
    }
}
