//! Protobuf's coding of signed numbers, in which those near zero are small whatever their sign.

#[inline]
pub fn encode(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[inline]
pub fn decode(coded: u64) -> i64 {
    (coded >> 1) as i64 ^ -((coded & 1) as i64)
}
