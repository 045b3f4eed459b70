//! Listens for engines and carries out their commands. One of them at a time may trace.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use profd_inject_abi::ring::Writer;
use profd_inject_abi::{
    AUTOSTART_VARIABLE, Command, Markers, Reply, Topic, WAIT_VARIABLE, socket_name,
};

use crate::descriptor::{MAX_PEERS, Socket};
use crate::host;
use crate::peer::{Peer, Received};
use crate::shared::Shared;
use crate::tracer::Tracer;

/// How long `cuInit`, or the first NVTX call, waits for a session that is known to exist.
const SESSION_LIMIT: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// Nothing wakes us when the host closes our sockets, so we look this often.
const LONGEST_SLEEP_MS: u16 = 1000;

pub fn start(shared: &'static Shared, tracer: &'static Mutex<Tracer>) {
    let Some(listener) = listen() else {
        shared.is_instructed.store(true, Release);
        return;
    };
    let mut server = Server {
        shared,
        tracer,
        listener: Some(listener),
        peers: BTreeMap::new(),
        accepted: 0,
        owner: None,
        watcher: None,
        expected: None,
        awaiting_release: Vec::new(),
        leaving: Vec::new(),
    };
    host::spawn(move || {
        if host::catch_panics(|| while server.serve_once() {}).is_none() {
            server
                .peers
                .values()
                .for_each(|peer| peer.reply(Reply::Panicked));
        }
        host::catch_panics(|| server.shut_down());
    });
}

/// In a job that is recorded from its start, waits until the engine has said what it wants.
pub fn await_session(shared: &Shared) {
    if let Some(session) = std::env::var_os(WAIT_VARIABLE) {
        host::wait_until(SESSION_LIMIT, || {
            shared.is_instructed.load(Acquire) || !exists(&session)
        });
    } else if std::env::var(AUTOSTART_VARIABLE)
        .is_ok_and(|value| !["", "0"].contains(&value.trim()))
    {
        // We cannot tell whether a daemon is running, so this wait is shorter.
        host::wait_until(SESSION_LIMIT / 2, || shared.is_instructed.load(Acquire));
    }
    shared.is_instructed.store(true, Release);
}

fn listen() -> Option<Socket> {
    let pid_namespace = std::fs::metadata("/proc/self/ns/pid").ok()?.ino();
    let address =
        UnixAddr::new_abstract(socket_name(pid_namespace, std::process::id()).as_bytes()).ok()?;
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).ok()?;
    socket::setsockopt(&listener, sockopt::PassCred, &true).ok()?;
    socket::bind(listener.as_raw_fd(), &address).ok()?;
    socket::listen(&listener, Backlog::MAXCONN).ok()?;
    Socket::adopt(listener)
}

fn exists(session: &OsStr) -> bool {
    SocketAddr::from_abstract_name(session.as_bytes())
        .and_then(|address| UnixDatagram::unbound()?.connect_addr(&address))
        .is_ok()
}

struct Server {
    shared: &'static Shared,
    tracer: &'static Mutex<Tracer>,
    /// None while the host has closed it and no new one can be made.
    listener: Option<Socket>,
    /// By order of arrival.
    peers: BTreeMap<u64, Peer>,
    accepted: u64,
    /// The peer for which we trace.
    owner: Option<u64>,
    /// The peer to which we report markers.
    watcher: Option<u64>,
    /// The peer that was there before CUDA, and will trace later.
    expected: Option<u64>,
    awaiting_release: Vec<u64>,
    /// Peers that have left. We hang up on them when CUPTI is free, which is how they learn of that.
    leaving: Vec<Peer>,
}

impl Server {
    fn tracer(&self) -> MutexGuard<'static, Tracer> {
        host::lock(self.tracer)
    }

    /// Waits for something to do, and does it. Returns false once the process is exiting.
    fn serve_once(&mut self) -> bool {
        let has_connection = self.wait();
        self.tracer().notice_loss_of_cupti();
        if host::is_exiting() {
            return false;
        }
        if has_connection {
            self.accept();
        }
        for id in Vec::from_iter(self.peers.keys().copied()) {
            self.receive(id);
        }
        // Listen again only after handling the peers, so that an engine that reconnects knows that
        // its old ring is complete.
        self.listener.take_if(|listener| listener.get().is_none());
        self.listener = self.listener.take().or_else(listen);
        self.tracer().tick();
        self.pass_on_refusals();
        let tracer = self.tracer();
        if !tracer.is_finalizing() {
            self.leaving.clear();
            for id in std::mem::take(&mut self.awaiting_release) {
                let is_still_attached = tracer.has_missed_finalize();
                self.reply(
                    Some(id),
                    Topic::Tracing,
                    Reply::Released { is_still_attached },
                );
            }
        }
        true
    }

    fn pass_on_refusals(&mut self) {
        for (topic, refusal) in self.tracer().take_refusals() {
            let requester = match topic {
                Topic::Tracing => self.owner.take(),
                Topic::Markers => self.watcher,
            };
            self.reply(requester, topic, refusal);
        }
    }

    /// Sleeps until there is something to do. Returns whether a new connection is waiting.
    fn wait(&self) -> bool {
        let timeout_ms = self.tracer().next_tick_ms().unwrap_or(LONGEST_SLEEP_MS);
        let peers = self.peers.values().map(|peer| &peer.socket);
        let watch = |socket| Some(PollFd::new(Socket::get(socket)?, PollFlags::POLLIN));
        let watched: Option<Vec<_>> = self.listener.iter().chain(peers).map(watch).collect();
        watched.is_some_and(|mut watched| {
            poll(&mut watched, timeout_ms).is_ok()
                && self.listener.is_some()
                && watched[0].any() == Some(true)
        })
    }

    fn reply(&self, id: Option<u64>, topic: Topic, reply: Reply) {
        if let Some(peer) = id.and_then(|id| self.peers.get(&id)) {
            peer.reply_about(topic, reply);
        }
    }

    fn accept(&mut self) {
        // Anyone can connect. Dropping the oldest untrusted peer keeps them from locking an engine out.
        if self.peers.len() + 1 >= MAX_PEERS
            && let Some((&untrusted, _)) = self.peers.iter().find(|(_, peer)| !peer.is_trusted)
        {
            self.peers.remove(&untrusted);
        }
        match self.listener.as_ref().and_then(Peer::accept) {
            Some(peer) => {
                self.accepted += 1;
                self.peers.insert(self.accepted, peer);
            }
            // If the host is out of descriptors the connection stays pending, so do not spin on it.
            None => std::thread::sleep(ACCEPT_PAUSE),
        }
    }

    fn receive(&mut self, id: u64) {
        match self
            .peers
            .get_mut(&id)
            .map_or(Received::Nothing, Peer::receive)
        {
            Received::Command(command, ring) => self.execute(id, command, ring),
            Received::End => {
                let peer = self.peers.remove(&id);
                let was_owner = self.owner.take_if(|owner| *owner == id).is_some();
                let was_watcher = self.watcher.take_if(|watcher| *watcher == id).is_some();
                if was_owner {
                    self.tracer().stop();
                }
                if was_watcher {
                    self.tracer().unwatch();
                }
                let was_expected = self.stop_expecting(id);
                self.leaving
                    .extend(peer.filter(|_| was_owner || was_watcher || was_expected));
            }
            Received::Nothing => {}
        }
    }

    fn execute(&mut self, id: u64, command: Command, ring: Option<OwnedFd>) {
        // The job's threads may have ended the window, and a `Stop` must not hide why.
        self.pass_on_refusals();
        let is_owner = self.owner == Some(id);
        match command {
            Command::Start => {
                if let Err(refusal) = self.start_tracing(id, ring) {
                    self.reply(Some(id), Topic::Tracing, refusal);
                }
            }
            Command::Stop if is_owner => {
                self.owner = None;
                self.tracer().stop();
                self.reply(Some(id), Topic::Tracing, Reply::Stopped);
            }
            Command::Stop if self.tracer().expect_window() => self.expected = Some(id),
            Command::Flush | Command::ForceFlush if is_owner => {
                self.tracer().flush(command == Command::ForceFlush);
            }
            Command::Allocations(on) if is_owner || self.owner.is_none() => {
                self.tracer().record_allocations(on);
            }
            Command::Watch(markers) => {
                if let Err(refusal) = self.watch(id, markers, ring) {
                    self.reply(Some(id), Topic::Markers, refusal);
                }
            }
            Command::Proceed if self.watcher == Some(id) => {
                self.shared.proceeds.fetch_add(1, Release);
            }
            Command::Release if !self.awaiting_release.contains(&id) => {
                self.awaiting_release.push(id)
            }
            _ => {}
        }
        if matches!(command, Command::Start | Command::Release) {
            self.stop_expecting(id);
        }
        if matches!(command, Command::Start | Command::Stop) {
            self.shared.is_instructed.store(true, Release);
        }
    }

    /// Returns whether this was the expected peer.
    fn stop_expecting(&mut self, id: u64) -> bool {
        let was_expected = self.expected.take_if(|expected| *expected == id).is_some();
        if was_expected {
            self.tracer().stop_expecting_window();
        }
        was_expected
    }

    fn start_tracing(&mut self, id: u64, ring: Option<OwnedFd>) -> Result<(), Reply> {
        if self.owner.is_some() {
            return Err(Reply::OtherEngine);
        }
        self.tracer().start(map(ring)?)?;
        self.owner = Some(id);
        Ok(())
    }

    fn watch(&mut self, id: u64, markers: Markers, ring: Option<OwnedFd>) -> Result<(), Reply> {
        if self.watcher.is_some_and(|watcher| watcher != id) {
            return Err(Reply::OtherEngine);
        }
        if !markers.any() {
            self.watcher = None;
            self.tracer().unwatch();
            return Ok(());
        }
        let ring = (ring.is_some() || self.watcher.is_none())
            .then(|| map(ring))
            .transpose()?;
        self.watcher = Some(id);
        self.tracer().watch(markers, ring)
    }

    fn shut_down(&mut self) {
        // A short job can exit before our first turn after `cuInit`.
        self.pass_on_refusals();
        self.tracer().shut_down();
        let owner = self.owner.take();
        self.reply(owner, Topic::Tracing, Reply::Stopped);
    }
}

impl Drop for Server {
    /// No thread of the job may wait for a server that has ended, or could not be started.
    fn drop(&mut self) {
        self.shared.is_instructed.store(true, Release);
    }
}

fn map(ring: Option<OwnedFd>) -> Result<Writer, Reply> {
    let failed = |errno: i32| Reply::RingFailed {
        errno: errno as u32,
    };
    Writer::map(ring.ok_or(failed(libc::EBADF))?.as_fd())
        .map_err(|error| failed(error.raw_os_error().unwrap_or(0)))
}
