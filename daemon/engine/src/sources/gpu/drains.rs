//! Works out before which time all launched work has ended and been reported.
//!
//! A synchronisation of a context waits for all that was launched into it. A launch does not name its
//! context, so only a synchronisation of every context that has been seen says anything of it.

use profd_capture::model::SyncKind;
use rustc_hash::FxHashMap;

use super::event::Wait;

/// A process that seems to have more is sending nonsense.
const MOST_CONTEXTS: usize = 256;

#[derive(Default)]
struct Context {
    drained_ns: u64,
    /// The start of a synchronisation, and when its record came. Records come in any order, so
    /// those of its work may be in CUPTI's buffers until the watermark has passed that.
    pending: Option<(u64, u64)>,
}

#[derive(Default)]
pub(super) struct Drains(FxHashMap<u32, Context>);

impl Drains {
    pub fn see(&mut self, context: u32) {
        if self.0.len() < MOST_CONTEXTS {
            self.0.entry(context).or_default();
        }
    }

    pub fn wait_ended(&mut self, wait: &Wait, now_ns: u64) {
        if wait.kind != SyncKind::Context {
            return;
        }
        self.see(wait.context);
        if let Some(context) = self.0.get_mut(&wait.context) {
            // One that came earlier is not replaced, or a busy job would put the answer off for good.
            let pending = context.pending.get_or_insert((wait.start_ns, now_ns));
            if pending.1 == now_ns {
                pending.0 = pending.0.max(wait.start_ns);
            }
        }
    }

    /// A launch before this time has given all the operations that it ever will.
    pub fn advance(&mut self, watermark_ns: u64) -> u64 {
        let drained = self.0.values_mut().map(|context| {
            let passed = context.pending.take_if(|pending| pending.1 <= watermark_ns);
            context.drained_ns = context.drained_ns.max(passed.map_or(0, |one| one.0));
            context.drained_ns
        });
        drained.min().unwrap_or(0)
    }
}
