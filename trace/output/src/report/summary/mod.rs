//! Words a [`Summary`]: one screen that says why steps are slow.

mod blocks;
mod context;
mod item;
mod latency;
mod local;
mod next;
mod screen;
mod topic;
mod totals;
mod why;

use profd_analysis::summary::Summary;

pub use self::item::{Item, table};
pub use self::local::localize;
pub use self::screen::lines;

/// In the order of JSON and CSV, where the findings come first. A screen orders them by topic.
pub fn items(summary: &Summary<'_>) -> Vec<Item> {
    let parts = [
        why::verdict(summary),
        context::opening(summary.selection),
        latency::items(summary.selection),
        why::anatomy(summary),
        totals::cpu(summary),
        totals::gpu(summary),
        totals::trust(summary),
        context::closing(summary.selection),
        why::ranks(summary),
        Vec::from_iter(next::item(summary)),
    ];
    parts.into_iter().flatten().collect()
}
