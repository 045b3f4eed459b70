//! The site of GPU work whose stack also shows the code that asked for it.
//!
//! The parts of such a stack ran at different times, so each is read by itself.

use profd_frameworks::cause::Phase;
use profd_frameworks::origins::{BACKWARD, CAPTURED, is_joint, is_marker};

use super::{Frames, Site, phase, reading};

/// A stack from a damaged file may have any number, and each is a level of recursion.
const MOST_MARKERS: usize = 32;

pub fn read(stack: &Frames<'_>) -> Site {
    let joint = |marker| {
        stack
            .iter()
            .rposition(|(frame, _)| is_marker(frame, marker))
    };
    let parts = |at: usize| (read(&stack[..at]), read(&stack[at + 1..]));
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
        reading::read(stack)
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
