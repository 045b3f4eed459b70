//! How often the engine wakes, and when its periodic work is due.

use crate::plan::Retention;
use crate::processes::procfs;
use crate::session::Session;
use crate::{MILLISECOND, SECOND};

/// Says when something is due again.
#[derive(Default)]
struct Every {
    last_ns: u64,
}

impl Every {
    fn is_due(&mut self, now_ns: u64, interval_ns: u64) -> bool {
        let is_due = now_ns >= self.last_ns + interval_ns;
        if is_due {
            self.last_ns = now_ns;
        }
        is_due
    }
}

/// The periodic work that is due now.
pub(super) struct Due {
    /// Losses, ranks, markers and the members of cgroups.
    pub checks: bool,
    /// A look through /proc for processes that no fork has brought.
    pub search: bool,
    /// Long waits, caches and the list of CPUs.
    pub upkeep: bool,
}

pub(super) struct Pace {
    checks: Every,
    searches: Every,
    upkeep: Every,
    between_slow_searches_ns: u64,
}

/// Whether nobody is waiting for any session's capture.
pub(super) fn is_unhurried(sessions: &[Session]) -> bool {
    (sessions.iter()).all(|session| matches!(session.plan.retention, Retention::Ring { .. }))
}

/// The longest that the engine sleeps.
pub(super) fn poll_ms(sessions: &[Session]) -> u16 {
    if is_unhurried(sessions) {
        1000
    } else if sessions.iter().any(Session::has_coroutines) {
        // Only a look from outside shows where a request awaits.
        4
    } else if sessions.iter().all(|session| session.needs.stacks) {
        // Stacks do not wake the engine, so this is how often it collects them.
        40
    } else {
        // A session must start its collectors in time.
        10
    }
}

impl Pace {
    pub fn new() -> Self {
        Self {
            checks: Every::default(),
            searches: Every::default(),
            upkeep: Every::default(),
            // Only into a container do processes come that are not forks of known ones.
            between_slow_searches_ns: match procfs::is_first_namespace() {
                true => 10 * SECOND,
                false => SECOND,
            },
        }
    }

    pub fn due(&mut self, sessions: &[Session], now_ns: u64) -> Due {
        let (search_ns, upkeep_ns) = match is_unhurried(sessions) {
            true => (self.between_slow_searches_ns, 10 * SECOND),
            false => (SECOND, SECOND),
        };
        Due {
            checks: self.checks.is_due(now_ns, 50 * MILLISECOND),
            search: self.searches.is_due(now_ns, search_ns),
            upkeep: self.upkeep.is_due(now_ns, upkeep_ns),
        }
    }
}
