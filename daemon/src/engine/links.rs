//! One link to each process's injection library, shared by the sessions that record it.

use std::collections::HashMap;

use super::inbox::{Mailbox, Message};
use crate::gpu::{Link, LinkEvent};
use crate::process::{Process, Serial};
use crate::session::Session;

struct Shared {
    /// None once it has closed, so that a library that misbehaved is not tried again.
    link: Option<Link>,
    is_tracing: bool,
    /// When its process went. The link stays until the records up to then are in.
    retired_ns: Option<u64>,
    /// For sessions that join later.
    problem: Option<LinkEvent>,
}

pub(super) struct Links {
    by_process: HashMap<Serial, Shared>,
    mailbox: Mailbox,
}

fn is_traced(serial: Serial, sessions: &[Session]) -> bool {
    let traces = |session: &Session| {
        session.needs.gpu && session.records(serial) || session.awaits_gpu(serial)
    };
    sessions.iter().any(traces)
}

impl Links {
    pub fn new(mailbox: Mailbox) -> Self {
        Self {
            by_process: HashMap::new(),
            mailbox,
        }
    }

    pub fn open(&mut self, process: &Process, sessions: &mut [Session], now_ns: u64) {
        let serial = process.serial;
        let shared = self.by_process.entry(serial).or_insert_with(|| {
            let (mailbox, is_tracing) = (self.mailbox.clone(), is_traced(serial, sessions));
            let sink = move |event| mailbox.send(Message::Gpu(serial, event));
            Shared {
                link: Some(Link::open(process.info.pid, is_tracing, sink)),
                is_tracing,
                retired_ns: None,
                problem: None,
            }
        });
        if let Some(problem) = &shared.problem {
            sessions
                .iter_mut()
                .for_each(|session| session.gpu_event(serial, problem, now_ns));
        }
    }

    /// Asks for the rest of the records of a window that has ended.
    pub fn settle_for(&self, session: &mut Session) {
        let Some(through_ns) = session.take_gpu_request() else {
            return;
        };
        for (&serial, shared) in &self.by_process {
            if let Some(link) = shared.link.as_ref().filter(|_| session.records(serial)) {
                link.settle(through_ns);
                session.await_gpu(serial, through_ns);
            }
        }
    }

    pub fn update_tracing(&mut self, sessions: &[Session]) {
        for (&serial, shared) in &mut self.by_process {
            let is_tracing = is_traced(serial, sessions);
            if std::mem::replace(&mut shared.is_tracing, is_tracing) != is_tracing
                && let Some(link) = &shared.link
            {
                link.set_tracing(is_tracing);
            }
        }
    }

    /// The process has gone. Call this before it leaves its sessions.
    pub fn retire(&mut self, serial: Serial, sessions: &mut [Session], time_ns: u64) {
        let Some(shared) = self.by_process.get_mut(&serial) else {
            return;
        };
        let mut recording = sessions
            .iter_mut()
            .filter(|session| session.records(serial))
            .peekable();
        let Some(link) = shared.link.as_ref().filter(|_| recording.peek().is_some()) else {
            self.by_process.remove(&serial);
            return;
        };
        shared.retired_ns = Some(time_ns);
        link.settle(time_ns);
        recording.for_each(|session| session.await_gpu(serial, time_ns));
    }

    pub fn deliver(
        &mut self,
        serial: Serial,
        event: LinkEvent,
        sessions: &mut [Session],
        now_ns: u64,
    ) {
        sessions
            .iter_mut()
            .for_each(|session| session.gpu_event(serial, &event, now_ns));
        let Some(shared) = self.by_process.get_mut(&serial) else {
            return;
        };
        let settled_ns = match event {
            LinkEvent::Settled { through_ns } => through_ns,
            LinkEvent::Closed => {
                shared.link = None;
                u64::MAX
            }
            LinkEvent::Problem { .. } => return shared.problem = Some(event),
            _ => return,
        };
        if shared
            .retired_ns
            .is_some_and(|retired_ns| retired_ns <= settled_ns)
        {
            self.by_process.remove(&serial);
        }
    }
}
