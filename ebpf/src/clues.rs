//! The names that `bpf/callers.h` looks for, from the frameworks' descriptions.

use profd_frameworks::known::FRAMEWORKS;
use profd_frameworks::steps::Clue;

const MOST_CLUES: usize = 4;

/// A word and a mask.
type Name = [u64; 2];
const ANY: Name = [0, 0];
const NOTHING: Name = [1, 0];

/// A name that is shorter than a word ends in a NUL, after which memory may hold anything.
fn whole(text: &str) -> Name {
    start_of(&format!("{text}\0"))
}

fn start_of(text: &str) -> Name {
    let (mut word, mut mask) = ([0; 8], [0; 8]);
    for (at, byte) in text.bytes().take(8).enumerate() {
        (word[at], mask[at]) = (byte, 0xff);
    }
    [word, mask].map(u64::from_ne_bytes)
}

/// The value of the programs' constant `clues`.
pub(crate) fn constant() -> [[Name; MOST_CLUES]; 4] {
    let [mut labels, mut wrappers, mut nesting, mut nested] = [const { Vec::new() }; 4];
    for clue in FRAMEWORKS.iter().flat_map(|one| one.step_clues) {
        match *clue {
            Clue::Label(start) => labels.push(start_of(start)),
            Clue::Wrapper(function) => wrappers.push(whole(function)),
            Clue::Nests(function, callee) => {
                nesting.push(whole(function));
                nested.push(callee.map_or(ANY, whole));
            }
        }
    }
    [labels, wrappers, nesting, nested].map(|names| {
        assert!(names.len() <= MOST_CLUES, "raise MOST_CLUES, in Rust and C");
        std::array::from_fn(|at| names.get(at).copied().unwrap_or(NOTHING))
    })
}
