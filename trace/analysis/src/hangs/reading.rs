//! What a stack alone says of a thread that may be stuck.

use profd_capture::model::{Frame, FrameKind, Stack};
use profd_capture::names;
use profd_frameworks::FrameTraits;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::known::{cpython, pytorch};
use profd_frameworks::system::{is_c_library, is_gpu_driver, locks_mutex, synchronizes_with_gpu};

use crate::site::{Line, Site, Sites};

#[derive(Default)]
pub struct Reading {
    pub site: Site,
    /// The user's lines that lead to the site.
    pub path: Vec<Line>,
    /// The site's name or, in a stack with no line of the user's, that of its innermost function.
    pub place: String,
    /// The collective or other exchange between ranks that it is in.
    pub collective: Option<String>,
    pub synchronizes_with_gpu: bool,
    pub has_python: bool,
    /// It is in a library that has threads of its own: a native one, or one that monitors the job.
    pub is_in_library: bool,
    pub is_in_queue: bool,
    pub locks_mutex: bool,
    /// The user's line waits on an `Event` or a `Condition`, which is also how a program idles.
    pub is_bare_wait: bool,
    /// The thread is a library's own, and does not end the waits of the user's threads.
    pub is_bystander: bool,
    /// Its process is one that `multiprocessing` has started.
    pub is_worker: bool,
}

impl Reading {
    pub fn of(stack: &Stack, sites: &mut Sites) -> Self {
        let id = sites.of(stack);
        let site = sites[id].clone();
        let frames = Vec::from_iter(stack.iter().map(|frame| (frame, sites.traits(frame))));
        let own_start = frames.iter().rposition(|(_, traits)| traits.starts_process);
        let frames = &frames[own_start.unwrap_or(0)..];
        let is_python = |frame: &Frame| frame.kind == FrameKind::Python;
        let after = |at: Option<usize>| &frames[at.map_or(0, |at| at + 1)..];
        let last_python = frames.iter().rposition(|(frame, _)| is_python(frame));
        let last_users = frames
            .iter()
            .rposition(|(frame, traits)| is_python(frame) && traits.is_users);
        let (called, natives) = (after(last_users), after(last_python));
        let is_library = |frame: &Frame| frame.kind == FrameKind::Native && !is_c_library(frame);
        let is_helper = |frame: &Frame, traits: &FrameTraits| match last_python {
            Some(_) => traits.monitors,
            None => traits.is_framework || traits.is_thread_pool || is_gpu_driver(&frame.module),
        };
        let called_python = || {
            called
                .iter()
                .map(|one| one.0)
                .filter(|frame| is_python(frame))
        };
        let communication = || {
            called
                .iter()
                .filter(|(_, traits)| traits.phase == Some(Phase::Communication))
        };
        let named = stack
            .iter()
            .rev()
            .filter(|frame| frame.kind != FrameKind::Kernel && !frame.function.is_empty());
        let innermost = named
            .clone()
            .find(|frame| !is_c_library(frame))
            .or(named.clone().next());
        Self {
            place: match (&site.line, innermost) {
                (Some(line), _) => line.label.to_string(),
                (None, frame) => frame.map_or("an unknown place".into(), names::frame),
            },
            path: sites.path(stack),
            collective: communication()
                .next()
                .map(|(frame, _)| collective_name(frame)),
            synchronizes_with_gpu: natives
                .iter()
                .any(|(frame, _)| synchronizes_with_gpu(frame)),
            has_python: last_python.is_some(),
            is_in_library: called.iter().any(|(_, traits)| traits.monitors)
                || natives
                    .iter()
                    .any(|(frame, _)| is_library(frame) && !cpython::is_own_module(&frame.module)),
            is_in_queue: called.iter().any(|(frame, traits)| {
                traits.wait == Some(Cause::Queue) || cpython::is_simple_queue(frame)
            }),
            locks_mutex: natives.iter().any(|(frame, _)| locks_mutex(frame)),
            is_bare_wait: called_python().next().is_some()
                && called_python().all(|frame| {
                    cpython::is_threading(&frame.file, &frame.function, cpython::WAIT_ON_CONDITION)
                }),
            is_bystander: last_users.is_none()
                && frames
                    .iter()
                    .any(|(frame, traits)| is_helper(frame, traits)),
            is_worker: own_start.is_some(),
            site,
        }
    }

    /// Work that is known to take long, and to end.
    pub fn chore(&self) -> Option<&'static str> {
        match self.site.cause {
            Cause::Checkpoint => Some("saves a checkpoint"),
            Cause::Compile => Some("compiles"),
            Cause::Import => Some("imports modules"),
            Cause::Gc => Some("collects garbage"),
            _ => None,
        }
    }

    /// It waits to be given work, as a server's threads and a pool's do.
    pub fn is_idle(&self) -> bool {
        self.site.awaits_work || !self.site.is_users && (self.is_in_queue || self.is_bystander)
    }
}

fn collective_name(frame: &Frame) -> String {
    match frame.kind {
        FrameKind::Python => frame.function.to_string(),
        _ if pytorch::reduces_gradients(&frame.function) => "the all-reduce of gradients".into(),
        _ if frame.function.contains("::") => "a collective".into(),
        _ => frame.function.to_string(),
    }
}
