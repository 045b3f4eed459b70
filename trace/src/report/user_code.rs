//! Charges time to the innermost frame of the user's own Python code.

use std::sync::Arc;

use super::timings::Timings;
use crate::model::{Event, Frame, FrameKind};
use crate::names;
use crate::stack_cache::StackCache;

const LIBRARY_FOLDERS: [&str; 4] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
];

/// PyTorch's profiler cuts the library folder off a path, which leaves only these to go by.
const LIBRARY_STARTS: [&str; 25] = [
    "torch/",
    "torchvision/",
    "torchaudio/",
    "transformers/",
    "accelerate/",
    "deepspeed/",
    "lightning/",
    "pytorch_lightning/",
    "numpy/",
    "PIL/",
    "tqdm/",
    "triton/",
    "multiprocessing/",
    "concurrent/",
    "asyncio/",
    "logging/",
    "collections/",
    "threading.py",
    "queue.py",
    "selectors.py",
    "contextlib.py",
    "functools.py",
    "dataclasses.py",
    "typing.py",
    "runpy.py",
];

/// A label, and the file that tells equal labels apart.
pub type Key = (Arc<str>, Arc<str>);

#[derive(Default)]
pub struct UserCode {
    pub running_lines: Timings<Key>,
    pub running_functions: Timings<Key>,
    pub waiting_lines: Timings<Key>,
    /// The line and the function.
    innermost: StackCache<Option<[Key; 2]>>,
}

impl UserCode {
    pub fn observe(&mut self, event: &Event) {
        let (stack, ns) = match event {
            Event::Sample(sample) => (&sample.stack, sample.weight_ns),
            Event::Wait(wait) => (&wait.stack, wait.end_ns - wait.start_ns),
            _ => return,
        };
        let innermost = self.innermost.get(stack, || {
            let frame = stack.iter().rfind(|frame| is_users(frame))?;
            let labels = [names::frame(frame), names::function(frame)];
            Some(labels.map(|label| (label.into(), frame.file.clone())))
        });
        let Some([line, function]) = innermost.clone() else {
            return;
        };
        if let Event::Sample(_) = event {
            self.running_lines.add(line, ns);
            self.running_functions.add(function, ns);
        } else {
            self.waiting_lines.add(line, ns);
        }
    }
}

pub fn is_users(frame: &Frame) -> bool {
    frame.kind == FrameKind::Python
        && !frame.file.starts_with("<frozen ")
        && !LIBRARY_STARTS
            .iter()
            .any(|start| frame.file.starts_with(start))
        && !LIBRARY_FOLDERS
            .iter()
            .any(|folder| frame.file.contains(folder))
}
