//! The site of work whose stack also shows the code that asked for it.
//!
//! The parts of such a stack ran at different times, so each is read by itself.

use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind};
use profd_frameworks::FrameTraits;
use profd_frameworks::cause::Phase;
use profd_frameworks::layers;
use profd_frameworks::origins::{BACKWARD, CAPTURED, is_joint, is_marker, maker};

use super::{Frames, Line, Site, phase, reading};

/// A stack from a damaged file may have any number, and each is a level of recursion.
const MOST_MARKERS: usize = 32;

pub fn read(stack: &Frames<'_>) -> Site {
    let layer = layers::of_stack(stack.iter().map(|(frame, _)| *frame)).pop();
    Site {
        layer: (layer.filter(|layer| !layer.path.is_empty())).map(|layer| layer.pattern().into()),
        ..joined(stack)
    }
}

fn joined(stack: &Frames<'_>) -> Site {
    let joint = |marker| {
        stack
            .iter()
            .rposition(|(frame, _)| is_marker(frame, marker))
    };
    let parts = |at: usize| (joined(&stack[..at]), joined(&stack[at + 1..]));
    let markers = stack.iter().filter(|(frame, _)| is_joint(frame));
    if markers.count() > MOST_MARKERS {
        reading::read(stack)
    } else if let Some((replay, capture)) = joint(CAPTURED).map(parts) {
        let phase = match capture.phase {
            Phase::Other => replay.phase,
            inner => phase::nested(replay.phase, inner),
        };
        let site = match is_better(&capture, &replay) {
            true => capture,
            false => with_line_of(&replay, capture),
        };
        Site {
            phase,
            label: site.label.clone().or(replay.label),
            scopes: [replay.scopes, site.scopes.clone()].concat(),
            ..site
        }
    } else if let Some((forward, launch)) = joint(BACKWARD).map(parts) {
        // The user's own `backward` method is nearer to the work than the line that made its node.
        match launch.is_users || forward.line.is_none() {
            true => launch,
            false => Site {
                is_forward_line: true,
                // It may lie above a library's Python, such as a tensor subclass's.
                node: stack
                    .iter()
                    .rev()
                    .find_map(|(_, traits)| traits.node.clone()),
                ..with_line_of(&forward, launch)
            },
        }
    } else {
        with_maker(stack, reading::read(stack))
    }
}

/// On a CPU, one frame stands for all of the forward code.
fn with_maker(stack: &Frames<'_>, site: Site) -> Site {
    let is_users_python = |(frame, traits): &(&Frame, Arc<FrameTraits>)| {
        traits.is_users && frame.kind == FrameKind::Python
    };
    let mut inner = stack.iter().rev().take_while(|one| !is_users_python(one));
    match inner.find_map(|(frame, _)| maker(frame)) {
        Some(line) => Site {
            line: Some(Line::of(&line)),
            is_users: true,
            is_forward_line: true,
            caller: None,
            is_direct: false,
            ..site
        },
        None => site,
    }
}

fn is_better(site: &Site, other: &Site) -> bool {
    site.line.is_some() && (site.is_users || !other.is_users)
}

fn with_line_of(other: &Site, site: Site) -> Site {
    Site {
        line: other.line.clone(),
        is_users: other.is_users,
        is_forward_line: other.is_forward_line,
        caller: other.caller.clone(),
        entry: other.entry.clone(),
        inner: site.inner.or_else(|| other.inner.clone()),
        is_direct: false,
        ..site
    }
}
