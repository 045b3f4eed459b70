//! Finds the loop around an instruction, and what that loop can do.
//!
//! `opcodes.txt` has two rows for each version, with a character for each opcode: its kind, and how
//! many words of cache follow it. `tests/fixtures/workloads/opcodes.py` prints them.

use std::ops::RangeInclusive;

const OPCODES: &str = include_str!("opcodes.txt");
const WORD_BYTES: usize = 2;

const UNKNOWN: u8 = b'?';
const EXTENDS_ARGUMENT: u8 = b'e';
const LEAVES_FUNCTION: u8 = b'x';
const CALLS: u8 = b'c';
const STORES: u8 = b's';
const COMPARES: u8 = b'<';
const ITERATES: u8 = b'i';
// The capital of each of these is a jump that has no condition.
const JUMPS_TO_OFFSET: u8 = b'a';
const JUMPS_FORWARD: u8 = b'f';
const JUMPS_BACKWARD: u8 = b'b';

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loop {
    /// Those of its instructions, in bytes.
    pub offsets: Vec<usize>,
    /// Something other than an exception can end it.
    pub has_exit: bool,
    pub iterates: bool,
    pub stores: bool,
    pub compares: bool,
    pub calls: usize,
}

struct Instruction {
    /// From its first `EXTENDED_ARG` to the end of its cache.
    bytes: RangeInclusive<usize>,
    kind: u8,
    target: Option<usize>,
}

impl Loop {
    /// The innermost loop that holds the byte at `offset`. None if there is none, or if a debugger or
    /// the JIT has replaced an instruction.
    pub fn around(minor: u32, bytecode: &[u8], offset: usize) -> Option<Self> {
        let instructions = decode(minor, bytecode)?;
        let back_jumps = || {
            let spans =
                (instructions.iter()).filter_map(|one| Some(one.target?..=*one.bytes.end()));
            spans.filter(|span| !span.is_empty())
        };
        let holding = back_jumps().filter(|span| span.contains(&offset));
        let mut span = holding.max_by_key(|span| *span.start())?;
        // Each `continue`, and each branch of an `if`, can have a jump of its own to the loop's test.
        for other in back_jumps() {
            let overlaps = other.start() < span.start() && span.contains(other.end());
            if overlaps || other.start() == span.start() {
                span = *other.start()..=*other.end().max(span.end());
            }
        }
        let body =
            Vec::from_iter((instructions.iter()).filter(|one| span.contains(one.bytes.end())));
        let count = |kind| body.iter().filter(|one| one.kind == kind).count();
        let jumps_out = |one: &&Instruction| one.target.is_some_and(|to| !span.contains(&to));
        let falls_out = !body.last()?.kind.is_ascii_uppercase();
        Some(Self {
            offsets: body.iter().map(|one| *one.bytes.start()).collect(),
            has_exit: falls_out || count(LEAVES_FUNCTION) > 0 || body.iter().any(jumps_out),
            iterates: count(ITERATES) > 0,
            stores: count(STORES) > 0,
            compares: count(COMPARES) > 0,
            calls: count(CALLS),
        })
    }
}

fn decode(minor: u32, bytecode: &[u8]) -> Option<Vec<Instruction>> {
    let version = format!("{minor} ");
    let mut rows = OPCODES.lines().filter_map(|row| row.strip_prefix(&version));
    let (kinds, caches) = (rows.next()?.as_bytes(), rows.next()?.as_bytes());
    // Jumps count bytes up to 3.9, and words after that.
    let unit = if minor <= 9 { 1 } else { WORD_BYTES };
    let (mut instructions, mut start, mut at, mut argument) = (Vec::new(), 0, 0, 0_u32);
    while let Some(&[opcode, low_byte]) = bytecode.get(at..at + WORD_BYTES) {
        let kind = kinds[usize::from(opcode)];
        let cache = char::from(caches[usize::from(opcode)]).to_digit(16)? as usize;
        at += WORD_BYTES * (1 + cache);
        argument = argument << 8 | u32::from(low_byte);
        let distance = unit * argument as usize;
        let target = match kind.to_ascii_lowercase() {
            UNKNOWN => return None,
            EXTENDS_ARGUMENT => continue,
            JUMPS_TO_OFFSET => Some(distance),
            JUMPS_FORWARD | ITERATES => Some(at + distance),
            JUMPS_BACKWARD => Some(at.checked_sub(distance)?),
            _ => None,
        };
        instructions.push(Instruction {
            bytes: start..=at - 1,
            kind,
            target,
        });
        (start, argument) = (at, 0);
    }
    Some(instructions)
}
