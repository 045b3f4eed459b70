//! The offsets of the few CPython fields that profd reads, one row per version.

use bytemuck::{Pod, Zeroable};

/// Byte offsets, unless a comment says otherwise. The eBPF programs read this struct too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// CPython's minor version, such as 12 for 3.12.
    pub minor: u32,
    pub runtime_interpreters: u32,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_next: u32,
    pub thread_id: u32,
    /// The current frame or, in 3.11 and 3.12, the `_PyCFrame` that points to it.
    pub thread_frame: u32,
    pub cframe_frame: u32,
    pub cframe_previous: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    /// An index up to 3.10, and a pointer from 3.11.
    pub frame_instruction: u32,
    /// `is_entry` in 3.11, and `owner` from 3.12.
    pub frame_role: u32,
    /// Free-threaded builds give threads their own copies of the bytecode. 0 in other builds.
    pub frame_copy_index: u32,
    pub code_copies: u32,
    pub code_name: u32,
    /// Before 3.11, which added qualified names, this equals `code_name`.
    pub code_qualified_name: u32,
    pub code_file: u32,
    pub code_first_line: u32,
    pub code_lines: u32,
    /// From 3.12, each new code object gets the next number here, or 0 once those run out.
    pub code_version: u32,
    pub code_bytecode: u32,
    pub string_length: u32,
    pub string_state: u32,
    /// The position of the first bit of `kind` in the state.
    pub string_kind_bit: u32,
    pub string_ascii_data: u32,
    pub string_compact_data: u32,
    pub bytes_length: u32,
    pub bytes_data: u32,
    pub frame_locals: u32,
    pub tuple_items: u32,
    /// How many bytes of a frame must be read to get the fields above. From 3.11 that includes its
    /// first local.
    pub frame_bytes: u32,
}

const V3_8: Layout = Layout {
    minor: 8,
    runtime_interpreters: 32,
    interpreter_next: 0,
    interpreter_threads: 8,
    thread_next: 8,
    thread_id: 176,
    thread_frame: 24,
    cframe_frame: 0,
    cframe_previous: 0,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 104,
    frame_role: 0,
    frame_copy_index: 0,
    code_copies: 0,
    code_name: 112,
    code_qualified_name: 112,
    code_file: 104,
    code_first_line: 40,
    code_lines: 120,
    code_version: 0,
    code_bytecode: 0,
    string_length: 16,
    string_state: 32,
    string_kind_bit: 2,
    string_ascii_data: 48,
    string_compact_data: 72,
    bytes_length: 16,
    bytes_data: 32,
    frame_locals: 360,
    tuple_items: 24,
    frame_bytes: 112,
};
const V3_9: Layout = Layout { minor: 9, ..V3_8 };
const V3_10: Layout = Layout {
    minor: 10,
    frame_instruction: 96,
    frame_locals: 352,
    ..V3_9
};
const V3_11: Layout = Layout {
    minor: 11,
    runtime_interpreters: 40,
    interpreter_threads: 16,
    thread_id: 152,
    thread_frame: 56,
    cframe_frame: 8,
    cframe_previous: 16,
    frame_previous: 48,
    frame_instruction: 56,
    frame_role: 68,
    frame_locals: 72,
    frame_bytes: 80,
    code_name: 120,
    code_qualified_name: 128,
    code_file: 112,
    code_first_line: 72,
    code_lines: 136,
    code_bytecode: 184,
    ..V3_10
};
const V3_12: Layout = Layout {
    minor: 12,
    interpreter_threads: 72,
    thread_id: 136,
    cframe_frame: 0,
    cframe_previous: 8,
    frame_previous: 8,
    frame_code: 0,
    frame_role: 70,
    code_first_line: 68,
    code_version: 92,
    code_bytecode: 192,
    string_ascii_data: 40,
    string_compact_data: 56,
    ..V3_11
};

/// Where fields stand in `_Py_DebugOffsets`, counted in words. That struct grows in the middle.
struct DebugOffsets {
    minor: u32,
    interpreter: usize,
    thread: usize,
    thread_id: usize,
    frame: usize,
    code: usize,
    bytes: usize,
}

#[rustfmt::skip]
const DEBUG_OFFSETS: [DebugOffsets; 3] = [
    DebugOffsets { minor: 13, interpreter: 6, thread: 19, thread_id: 24, frame: 28, code: 34, bytes: 64 },
    DebugOffsets { minor: 14, interpreter: 6, thread: 22, thread_id: 27, frame: 31, code: 39, bytes: 74 },
    DebugOffsets { minor: 15, interpreter: 6, thread: 22, thread_id: 30, frame: 39, code: 47, bytes: 86 },
];

/// How much of the start of `_PyRuntime` [`Layout::new`] needs.
pub const DEBUG_OFFSETS_SIZE: usize = 1024;
/// No field that profd reads is further into its struct than this.
const LARGEST_OFFSET: u32 = 1 << 20;

impl Layout {
    /// The layout of CPython 3.`minor`, given the first bytes of its `_PyRuntime`.
    pub fn new(minor: u32, runtime: &[u8]) -> Option<Self> {
        [V3_8, V3_9, V3_10, V3_11, V3_12]
            .into_iter()
            .find(|layout| layout.minor == minor)
            .or_else(|| Self::from_debug_offsets(minor, runtime))
    }

    fn from_debug_offsets(minor: u32, runtime: &[u8]) -> Option<Self> {
        let at = DEBUG_OFFSETS.iter().find(|row| row.minor == minor)?;
        let words: [u64; DEBUG_OFFSETS_SIZE / 8] =
            bytemuck::try_pod_read_unaligned(runtime.strip_prefix(b"xdebugpy").and(Some(runtime))?)
                .ok()?;
        let word = |index: usize| u32::try_from(words[index]).unwrap_or(u32::MAX);
        let copies_bytecode = word(2) != 0 && minor >= 14;
        let if_copied = |index| if copies_bytecode { word(index) } else { 0 };
        let string = at.bytes + 3;
        let layout = Self {
            minor,
            runtime_interpreters: word(5),
            interpreter_next: word(at.interpreter + 2),
            interpreter_threads: word(at.interpreter + 3),
            thread_next: word(at.thread + 2),
            thread_id: word(at.thread_id),
            thread_frame: word(at.thread + 4),
            cframe_frame: 0,
            cframe_previous: 0,
            frame_previous: word(at.frame + 1),
            frame_code: word(at.frame + 2),
            frame_instruction: word(at.frame + 3),
            frame_role: word(at.frame + 5),
            frame_copy_index: if_copied(at.frame + 7),
            code_copies: if_copied(at.code + 10),
            code_file: word(at.code + 1),
            code_name: word(at.code + 2),
            code_qualified_name: word(at.code + 3),
            code_lines: word(at.code + 4),
            code_first_line: word(at.code + 5),
            // The debug offsets lack the version, but it has kept its distance from the first line.
            code_version: word(at.code + 5)
                .saturating_add(V3_12.code_version - V3_12.code_first_line),
            code_bytecode: word(at.code + 9),
            string_state: word(string + 1),
            string_length: word(string + 2),
            // Free-threaded builds from 3.14 widen `interned`, which comes before `kind`, to a byte.
            string_kind_bit: if copies_bytecode { 8 } else { 2 },
            string_ascii_data: word(string + 3),
            string_compact_data: word(string + 3).saturating_add(16),
            bytes_length: word(at.bytes + 1),
            bytes_data: word(at.bytes + 2),
            frame_locals: word(at.frame + 4),
            frame_bytes: word(at.frame + 4).saturating_add(8),
            // From 3.14, a tuple keeps its hash before its items.
            tuple_items: word(at.bytes + 1).saturating_add(if minor >= 14 { 16 } else { 8 }),
        };
        let fields: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&layout));
        let plausible = fields.iter().all(|&offset| offset <= LARGEST_OFFSET);
        plausible.then_some(layout)
    }
}
