//! The `memory` view: CUDA's allocations, by the code that asked for them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::Saturating;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::table::{Column, Table, Value, shown};
use super::user_code::is_users;
use super::{Analysis, Scope};
use crate::model::{Event, Frame, MemoryKind};
use crate::names;
use crate::recording::Capture;
use crate::stack_cache::StackCache;

const COLUMNS: &[Column] = &[
    shown("name", "allocated by"),
    shown("memory", "memory"),
    shown("device", "device"),
    shown("count", "count"),
    shown("bytes", "bytes"),
    shown("peak_bytes", "peak"),
    shown("live_bytes", "not freed"),
    shown("source", "source"),
];

/// The code, the kind of memory and the device.
type Site = (Arc<str>, &'static str, u32);

struct Change {
    time_ns: u64,
    address: u64,
    bytes: u64,
    /// None for a release.
    site: Option<Site>,
}

#[derive(Default)]
struct Totals {
    count: u64,
    bytes: Saturating<u64>,
    live: Saturating<u64>,
    peak: Saturating<u64>,
}

#[derive(Default)]
pub struct Memory {
    /// By capture and process. They come in any order, but are few: frameworks keep pools.
    changes: BTreeMap<(PathBuf, u32), Vec<Change>>,
    callers: StackCache<Arc<str>>,
}

/// The innermost line of the user's own Python, or else the caller of the CUDA function.
fn caller(stack: &[Frame]) -> Arc<str> {
    let frame = stack
        .iter()
        .rfind(|frame| is_users(frame))
        .or(stack.iter().nth_back(1));
    frame.map_or("[unknown]".into(), |frame| names::frame(frame).into())
}

impl Analysis for Memory {
    fn observe(&mut self, capture: &Capture, event: &Event) {
        let Event::Allocation(change) = event else {
            return;
        };
        let memory = match change.memory {
            MemoryKind::Pinned => "pinned",
            MemoryKind::Managed => "managed",
            MemoryKind::Pageable => "pageable",
            MemoryKind::Device | MemoryKind::Array => "device",
            MemoryKind::Unknown => "unknown",
        };
        let name = self.callers.get(&change.stack, || caller(&change.stack));
        self.changes
            .entry((capture.path.clone(), change.process))
            .or_default()
            .push(Change {
                time_ns: change.time_ns,
                address: change.address,
                bytes: change.bytes,
                site: (!change.is_release).then(|| (name.clone(), memory, change.device)),
            });
    }

    fn finish(self, _: Scope<'_>) -> Table {
        let mut sites = BTreeMap::<Site, Totals>::new();
        for mut changes in self.changes.into_values() {
            changes.sort_by_key(|change| change.time_ns);
            let (mut own, mut live) = (BTreeMap::<Site, Totals>::new(), FxHashMap::default());
            for Change {
                address,
                bytes,
                site,
                ..
            } in changes
            {
                // A release of what was allocated before the recording has no row.
                if let Some((site, bytes)) = live.remove(&address) {
                    own.entry(site).or_default().live -= bytes;
                }
                if let Some(site) = site {
                    let totals = own.entry(site.clone()).or_default();
                    totals.count += 1;
                    totals.bytes += bytes;
                    totals.live += bytes;
                    totals.peak = totals.peak.max(totals.live);
                    live.insert(address, (site, bytes));
                }
            }
            for (site, own) in own {
                let all = sites.entry(site).or_default();
                *all = Totals {
                    count: all.count + own.count,
                    bytes: all.bytes + own.bytes,
                    live: all.live + own.live,
                    peak: all.peak.max(own.peak),
                };
            }
        }
        let mut sites = Vec::from_iter(sites);
        sites.sort_by_key(|(_, totals)| Reverse(totals.peak));
        let rows = sites.into_iter().map(|((name, memory, device), totals)| {
            vec![
                Value::text(&name),
                Value::text(memory),
                Value::Id(device.into()),
                Value::Count(totals.count),
                Value::Bytes(totals.bytes.0),
                Value::Bytes(totals.peak.0),
                Value::Bytes(totals.live.0),
                Value::text("exact"),
            ]
        });
        Table::new(
            "memory",
            COLUMNS,
            rows,
            "No allocations were recorded. Record with --profile-memory.",
        )
    }
}
