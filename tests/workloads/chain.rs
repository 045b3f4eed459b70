//! A known call chain in Rust.

use std::hint::black_box;

struct Model<T>(T);

impl<T> Model<T> {
    #[inline(never)]
    fn inner(&self) -> u64 {
        (0..1_000_000_000).fold(0, |sum, i| sum ^ black_box(i))
    }
}

#[inline(never)]
fn outer() -> u64 {
    black_box(black_box(Model(1_u8)).inner())
}

fn main() {
    black_box(outer());
}
