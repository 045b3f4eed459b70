//! A source that gives the events and the time that a test has put into it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use profd_ebpf::{Error, Event, EventKind, Losses, Watch};

use super::Source;
use super::gpu::{GpuOptions, Link, LinkEvent};

/// What the kernel would know. The test and the engine share it.
#[derive(Default)]
pub(crate) struct Kernel {
    pub now_ns: u64,
    pub losses: Losses,
    pub watches: HashMap<u32, Watch>,
    /// Of the timers, while they run.
    pub period_ns: Option<u64>,
    /// By pid: where the events of its injection library go.
    pub gpu_links: HashMap<u32, Box<dyn FnMut(LinkEvent) + Send>>,
    events: Vec<Event>,
}

impl Kernel {
    /// Something happens now in a process's main thread. As with the real programs, it is reported
    /// only if the engine has asked for that.
    pub fn happen(&mut self, pid: u32, kind: EventKind) {
        let Some(&watch) = self.watches.get(&pid) else {
            return;
        };
        let is_reported = match kind {
            EventKind::Tick { .. } => watch.stacks && self.period_ns.is_some(),
            EventKind::SwitchOut(_) | EventKind::Wake { .. } | EventKind::SwitchIn => watch.waits,
            EventKind::Fork { child, .. } => {
                self.watches
                    .extend(watch.children.then_some((child, watch)));
                watch.children || watch.probes
            }
            EventKind::Exit {
                last_thread: true, ..
            } => self.watches.remove(&pid).is_some(),
            _ => true,
        };
        let (time_ns, tid) = (self.now_ns, pid);
        self.events.extend(is_reported.then_some(Event {
            time_ns,
            pid,
            tid,
            kind,
        }));
    }
}

pub(crate) struct Replay(pub Rc<RefCell<Kernel>>);

impl Source for Replay {
    fn now_ns(&self) -> u64 {
        self.0.borrow().now_ns
    }

    fn drain(&mut self) -> (Vec<Event>, u64) {
        let kernel = &mut *self.0.borrow_mut();
        (std::mem::take(&mut kernel.events), kernel.now_ns)
    }

    fn watch(&mut self, pid: u32, watch: Watch) -> Result<(), Error> {
        self.0.borrow_mut().watches.insert(pid, watch);
        Ok(())
    }

    fn change_watch(&mut self, pid: u32, watch: Watch) {
        (self.0.borrow_mut().watches.entry(pid)).and_modify(|old| *old = watch);
    }

    fn is_watched(&self, pid: u32) -> bool {
        self.0.borrow().watches.contains_key(&pid)
    }

    fn unwatch(&mut self, pid: u32) {
        self.0.borrow_mut().watches.remove(&pid);
    }

    fn losses(&self) -> Losses {
        self.0.borrow().losses
    }

    fn sample_every(&mut self, period_ns: Option<u64>) -> Result<(), Error> {
        self.0.borrow_mut().period_ns = period_ns;
        Ok(())
    }

    fn open_gpu_link(
        &mut self,
        pid: u32,
        _: GpuOptions,
        sink: Box<dyn FnMut(LinkEvent) + Send>,
    ) -> Link {
        self.0.borrow_mut().gpu_links.insert(pid, sink);
        Link::unconnected()
    }
}
