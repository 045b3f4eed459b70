//! Ids for names and stacks, made from their content. They need to be fast, not secret.

use std::hash::Hasher;

/// An odd multiplier that spreads a small number over a whole word.
pub const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Takes `word` into `state`.
#[inline]
pub fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word ^ 0x2d35_8dcc_aa6c_78a5) * u128::from(SPREAD);
    product as u64 ^ (product >> 64) as u64
}

/// Never 0, which stands for none.
#[inline]
pub fn of_pair(first: u64, second: u64) -> u64 {
    mix(mix(0, first), second).max(1)
}

/// Never 0, which stands for none.
pub fn of_text(text: &[u8]) -> u64 {
    let mut hasher = rustc_hash::FxHasher::default();
    hasher.write(text);
    mix(hasher.finish(), text.len() as u64).max(1)
}
