//! The thread that reads the source's events and hands them to the sessions.
//!
//! Sessions share one source, which is loaded with the first and gone after the last.

mod admission;
mod discovery;
mod dispatch;
mod event_loop;
mod governor;
mod gpu_links;
mod helpers;
mod inbox;
mod pace;
mod probe_quota;
mod probing;
mod readers;
mod sampling;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::oneshot;

use self::event_loop::{EventLoop, has_ended};
pub use self::inbox::Control;
use self::inbox::{Inbox, Mailbox, Message, Reply, Start};
use crate::access::{self, Caller};
use crate::plan::Plan;
use crate::processes::PROC;
use crate::sink::Sink;
use crate::{Error, sources};

/// A handle to the engine's thread.
///
/// Dropping it ends all sessions, and waits until nothing is left in the kernel.
pub struct Engine {
    mailbox: Mailbox,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    pub fn start() -> std::io::Result<Self> {
        profd_symbols::allow_many_files()?;
        let inbox = Inbox::new()?;
        let mailbox = inbox.mailbox();
        let thread = std::thread::Builder::new().name("engine".into());
        let thread = Some(thread.spawn(move || run(&inbox))?);
        Ok(Self { mailbox, thread })
    }

    /// Returns once the session has begun. `id` must differ from those of the running sessions.
    pub async fn record(
        &self,
        id: u64,
        plan: Plan,
        caller: Caller,
        sink: Arc<dyn Sink>,
    ) -> Result<(), Error> {
        let start = Box::new(Start {
            id,
            plan,
            caller,
            sink,
        });
        self.ask(|reply| Message::Start(start, reply)).await
    }

    /// The caller must have checked whose session it is.
    pub async fn control(&self, session: u64, control: Control) -> Result<(), Error> {
        self.ask(|reply| Message::Control(session, control, reply))
            .await
    }

    pub async fn answers_within(&self, limit: Duration) -> bool {
        let answer = tokio::time::timeout(limit, self.ask(Message::Ping)).await;
        matches!(answer, Ok(Ok(())))
    }

    /// Ends all sessions in good order, and refuses new ones.
    pub fn shut_down(&self) {
        self.mailbox.send(Message::ShutDown);
    }

    async fn ask(&self, message: impl FnOnce(Reply) -> Message) -> Result<(), Error> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.send(message(reply));
        answer.await.unwrap_or_else(|_| {
            Err(Error::Unavailable(
                "the engine has stopped; its log says why".into(),
            ))
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(inbox: &Inbox) {
    crate::priority::raise(nix::unistd::gettid());
    loop {
        match inbox.wait() {
            Message::ShutDown => return,
            Message::Ping(reply) => drop(reply.send(Ok(()))),
            Message::Control(session, _, reply) => drop(reply.send(Err(has_ended(session)))),
            Message::Start(start, reply) => {
                // A fault in handling one job must not take the service from the next.
                match catch_unwind(AssertUnwindSafe(|| serve(inbox, *start, reply))) {
                    Ok(Next::ShutDown) => return,
                    Ok(Next::Idle) => {}
                    Err(_) => {
                        tracing::error!("the engine failed, and its sessions have broken off")
                    }
                }
                crate::release_memory();
            }
            // News for sessions that have ended.
            _ => {}
        }
    }
}

enum Next {
    Idle,
    ShutDown,
}

/// Runs from the start of one session until none is left.
fn serve(inbox: &Inbox, start: Start, reply: Reply) -> Next {
    // A wrong pid deserves its own message, even where the programs could not be loaded.
    let loaded = access::targets(PROC, &start.plan.scope, &start.caller)
        .and_then(|_| Ok(EventLoop::new(sources::load(), PROC, inbox.mailbox())?));
    let mut events = match loaded {
        Ok(events) => events,
        Err(error) => {
            let _ = reply.send(Err(error));
            return Next::Idle;
        }
    };
    let _ = reply.send(events.admit(start));
    while !events.sessions.is_empty() {
        events.sleep(inbox);
        events.turn(inbox);
    }
    match events.is_shutting_down {
        true => Next::ShutDown,
        false => Next::Idle,
    }
}
