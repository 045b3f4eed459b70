//! Packs sorted rows for a temporary file.
//!
//! Each word is stored as its difference from the same word of the row before, in as few bytes as that
//! takes. zstd makes a smaller file, but takes a tenth of a report's time.

use profd_capture::zigzag;

const WORD: usize = size_of::<u64>();

/// Appends the size of each difference, and then the differences. A row has `width` words.
pub fn pack(words: &[u64], width: usize, packed: &mut Vec<u8>) {
    let start = packed.len();
    packed.resize(start + words.len() * (1 + WORD), 0);
    let (sizes, bytes) = packed[start..].split_at_mut(words.len());
    let mut used = 0;
    for (at, size) in sizes.iter_mut().enumerate() {
        let before = at.checked_sub(width).map_or(0, |at| words[at]);
        let coded = zigzag::encode(words[at].wrapping_sub(before) as i64);
        bytes[used..used + WORD].copy_from_slice(&coded.to_le_bytes());
        *size = (u64::BITS - coded.leading_zeros()).div_ceil(8) as u8;
        used += usize::from(*size);
    }
    // So that the last difference can be read as a whole word too.
    packed.resize(start + words.len() + used + WORD, 0);
}

/// `words` must be as long as those that were packed.
pub fn unpack(packed: &[u8], width: usize, words: &mut [u64]) {
    let (sizes, bytes) = packed.split_at(words.len());
    let mut used = 0;
    for (at, &size) in sizes.iter().enumerate() {
        let word = u64::from_le_bytes(
            *bytes[used..]
                .first_chunk()
                .expect("a word follows the last"),
        );
        let coded = word & !u64::MAX.unbounded_shl(8 * u32::from(size));
        let before = at.checked_sub(width).map_or(0, |at| words[at]);
        words[at] = before.wrapping_add_signed(zigzag::decode(coded));
        used += usize::from(size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_of_every_size_and_sign_come_back() {
        let rows =
            (0..64).flat_map(|bit| [1 << bit, u64::MAX >> bit, 7, u64::from(bit % 2 == 0) << 63]);
        let (words, mut packed) = (Vec::from_iter(rows), vec![9]);
        pack(&words, 4, &mut packed);
        let mut unpacked = vec![1; words.len()];
        unpack(&packed[1..], 4, &mut unpacked);
        assert_eq!(unpacked, words);
    }

    #[test]
    fn a_word_that_repeats_takes_one_byte_and_a_small_step_two() {
        let mut packed = Vec::new();
        pack(
            &Vec::from_iter((1..=100).flat_map(|row| [0, row])),
            2,
            &mut packed,
        );
        assert_eq!(packed.len(), 300 + WORD);
    }
}
