//! Kineto's `External id`: an operator or label has its own, which the CUDA calls inside it and
//! their GPU work repeat. Without it, TensorBoard's plugin can take every kernel for communication.

use crate::recent::Recent;
use crate::timeline::{Argument, Flow, Slice};

const NAME: &str = "External id";
/// For a call that is inside no operator or label.
const NONE: u64 = 0;

#[derive(Default)]
pub struct ExternalIds {
    last: u64,
    by_flow: Recent<u64, u64>,
}

impl ExternalIds {
    /// `around` is the innermost slice that is open on the same row.
    pub fn add_to(&mut self, slice: &mut Slice, around: Option<&Slice>) {
        let id = match (slice.category, slice.flow) {
            ("sampled_stack", _) => return,
            ("cpu_op" | "user_annotation", _) => {
                self.last += 1;
                self.last
            }
            (_, Some(Flow::To(flow))) => self.by_flow.get(&flow).copied().unwrap_or(NONE),
            _ => match around.and_then(|outer| outer.arguments.last()) {
                Some(&(NAME, Argument::Number(id))) => id,
                _ => NONE,
            },
        };
        if let Some(Flow::From(flow)) = slice.flow {
            self.by_flow.insert(flow, id);
        }
        slice.arguments.push((NAME, Argument::Number(id)));
    }
}
