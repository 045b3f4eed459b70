//! CPython's frames: where its structures keep them, and how they fit among the native frames.

mod bytecode;
mod code;
mod containers;
mod coroutines;
mod frames;
mod layout;
mod lines;
mod locks;
mod objects;
mod variables;
mod weave;

pub use bytecode::Loop;
pub use code::{Code, decode_string};
pub use containers::Entries;
pub use coroutines::{Coroutines, Progress};
pub use frames::{
    Chain, FIRST_ENTRY_OWNER, Frame, MOST_FRAMES, POINTER_TAGS, outermost_frames, thread_states,
    walk, walk_all, walk_state,
};
pub use layout::{DEBUG_OFFSETS_SIZE, Layout};
pub use locks::{Lock, Locks};
pub use objects::Objects;
pub use variables::Variables;
pub use weave::{Woven, weave};
