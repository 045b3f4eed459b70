//! Removes probes side by side: the kernel waits for a grace period after each, and can wait for many at once.

use std::thread::{Builder, Scope, ScopedJoinHandle};

use crate::processes::headroom;

/// Dropping one of `probes` removes it. `pid` is a process that has them in its code.
pub(crate) fn remove<'scope>(
    scope: &'scope Scope<'scope, '_>,
    pid: Option<u32>,
    probes: Vec<impl Send + 'scope>,
) -> Vec<ScopedJoinHandle<'scope, ()>> {
    if let Some(pid) = pid.filter(|_| !probes.is_empty()) {
        // A removal can copy a page too, but has to be made in the end.
        let _ = headroom::await_enough(pid, 0);
    }
    let remove = |probe| Builder::new().spawn_scoped(scope, move || drop(probe));
    probes.into_iter().flat_map(remove).collect()
}
