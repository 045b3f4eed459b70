//! A map for ids that count up, with gaps. They are used nearly in order, so neighbours lie together.
//! A hash table of a million would miss the cache for each.

use rustc_hash::FxHashMap;

const PAGE_IDS: u64 = u64::BITS as u64;

pub(super) struct IdMap<T> {
    pages: FxHashMap<u64, Page<T>>,
    len: usize,
}

struct Page<T> {
    /// A bit for each id that has a value.
    present: u64,
    values: Vec<T>,
}

fn bit(id: u64) -> u64 {
    1 << (id % PAGE_IDS)
}

impl<T> Page<T> {
    /// Where the value is, or else where it belongs.
    fn find(&self, id: u64) -> Result<usize, usize> {
        // Counting bits is slow where the program may not assume an instruction for it.
        if self.present == u64::MAX {
            return Ok((id % PAGE_IDS) as usize);
        }
        let index = (self.present & (bit(id) - 1)).count_ones() as usize;
        match self.present & bit(id) {
            0 => Err(index),
            _ => Ok(index),
        }
    }
}

impl<T> Default for IdMap<T> {
    fn default() -> Self {
        let pages = FxHashMap::default();
        Self { pages, len: 0 }
    }
}

impl<T: Default> IdMap<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, id: u64) -> Option<&T> {
        let page = self.pages.get(&(id / PAGE_IDS))?;
        page.values.get(page.find(id).ok()?)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        let page = self.pages.get_mut(&(id / PAGE_IDS))?;
        let index = page.find(id).ok()?;
        page.values.get_mut(index)
    }

    pub fn get_or_default(&mut self, id: u64) -> &mut T {
        let number = id / PAGE_IDS;
        // The gaps are likely to go on as they were. Where there are none, a page begins with its first id.
        let before = id
            .is_multiple_of(PAGE_IDS)
            .then(|| self.pages.get(&number.wrapping_sub(1)));
        let room = before.flatten().map_or(1, |page| page.values.len());
        let page = self.pages.entry(number).or_insert_with(|| Page {
            present: 0,
            values: Vec::with_capacity(room),
        });
        let index = page.find(id).unwrap_or_else(|index| {
            page.present |= bit(id);
            page.values.insert(index, T::default());
            self.len += 1;
            index
        });
        &mut page.values[index]
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.pages.values().flat_map(|page| &page.values)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.pages.retain(|_, page| {
            let (mut unseen, before) = (page.present, page.values.len());
            page.values.retain(|value| {
                let own = unseen & unseen.wrapping_neg();
                unseen ^= own;
                let is_kept = keep(value);
                page.present ^= if is_kept { 0 } else { own };
                is_kept
            });
            if page.values.len() < before {
                self.len -= before - page.values.len();
                page.values.shrink_to_fit();
            }
            page.present != 0
        });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_an_ordinary_map() {
        let (mut map, mut model) = (IdMap::<u64>::default(), BTreeMap::<u64, u64>::new());
        // These lie on both sides of 0, and come in a scrambled order, many of them twice.
        let id_of = |index: u64| (index * 331 % 701).wrapping_sub(350);
        for round in 0..6 {
            for id in (round * 400..round * 400 + 900).step_by(3).map(id_of) {
                *map.get_or_default(id) += id % 11;
                *model.entry(id).or_default() += id % 11;
            }
            map.retain(|value| value % 5 != round);
            model.retain(|_, value| *value % 5 != round);
            assert_eq!(map.len(), model.len());
            assert_eq!(map.values().sum::<u64>(), model.values().sum::<u64>());
            for id in (0..701).map(id_of) {
                assert_eq!(map.get(id), model.get(&id));
                assert_eq!(map.get_mut(id), model.get_mut(&id));
            }
        }
        map.retain(|_| false);
        assert_eq!((map.len(), map.pages.len()), (0, 0));
    }
}
