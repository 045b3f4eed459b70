//! Listens for engines and carries out their commands. One of them at a time may trace.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use profd_inject_abi::ring::Writer;
use profd_inject_abi::{Command, Reply, WAIT_VARIABLE, socket_name};

use crate::descriptor::{MAX_PEERS, Socket};
use crate::host;
use crate::peer::{Heard, Peer};
use crate::tracer::Tracer;

/// How long `cuInit` waits for a session that is known to exist.
const SESSION_LIMIT: Duration = Duration::from_secs(2);
const SESSION_CHECK_MS: u16 = 20;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub fn start() {
    host::install_hooks();
    let Some(listener) = listen() else {
        return;
    };
    let mut server = Server {
        listener,
        peers: BTreeMap::new(),
        accepted: 0,
        owner: None,
        leaving: None,
        tracer: Tracer::new(),
        is_inside_init: true,
    };
    // This runs on the driver's thread. On another, CUPTI's start-up could wait for a lock that
    // `cuInit` holds while it waits for us.
    if let Some(session) = std::env::var_os(WAIT_VARIABLE) {
        let start = Instant::now();
        while !server.peers.values().any(|peer| peer.is_trusted)
            && start.elapsed() < SESSION_LIMIT
            && exists(&session)
            && server.turn(Some(SESSION_CHECK_MS))
        {}
    }
    server.is_inside_init = false;
    host::spawn(move || {
        if host::shielded(|| while server.turn(server.tracer.patience_ms()) {}).is_none() {
            server
                .peers
                .values()
                .for_each(|peer| peer.tell(Reply::Panicked));
        }
        host::shielded(|| server.shut_down());
    });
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
    listener: Socket,
    /// By order of arrival.
    peers: BTreeMap<u64, Peer>,
    accepted: u64,
    /// The peer for which we trace.
    owner: Option<u64>,
    /// An owner that has left. We hang up on it when CUPTI is free, which is how it learns of that.
    leaving: Option<Peer>,
    tracer: Tracer,
    is_inside_init: bool,
}

impl Server {
    /// Waits for something to do, and does it. Returns false when the server's time is over.
    fn turn(&mut self, timeout_ms: Option<u16>) -> bool {
        let sockets = [&self.listener]
            .into_iter()
            .chain(self.peers.values().map(|peer| &peer.socket));
        let watched: Option<Vec<_>> = sockets
            .map(|socket| Some(PollFd::new(socket.get()?, PollFlags::POLLIN)))
            .collect();
        let mut has_caller = false;
        if let Some(mut watched) = watched
            && poll(&mut watched, timeout_ms).is_ok()
        {
            has_caller = watched[0].any() == Some(true);
        }
        if host::is_exiting() || self.listener.get().is_none() {
            return false;
        }
        if has_caller {
            self.accept();
        }
        for id in Vec::from_iter(self.peers.keys().copied()) {
            self.hear(id);
        }
        self.tracer.tick();
        if !self.tracer.is_letting_go() {
            self.leaving = None;
        }
        true
    }

    fn accept(&mut self) {
        // Anyone can connect, so strangers make room for each other and cannot lock an engine out.
        if self.peers.len() + 1 >= MAX_PEERS
            && let Some((&stranger, _)) = self.peers.iter().find(|(_, peer)| !peer.is_trusted)
        {
            self.peers.remove(&stranger);
        }
        match Peer::accept(&self.listener) {
            Some(peer) => {
                self.accepted += 1;
                self.peers.insert(self.accepted, peer);
            }
            // The host may be out of descriptors, and then the caller is still there.
            None => std::thread::sleep(ACCEPT_PAUSE),
        }
    }

    fn hear(&mut self, id: u64) {
        let is_owner = self.owner == Some(id);
        let reply = match self.peers.get_mut(&id).map_or(Heard::Nothing, Peer::hear) {
            Heard::Command(Command::Start, ring) => self.start_tracing(id, ring).err(),
            Heard::Command(Command::Stop, _) if is_owner => {
                self.stop_tracing();
                Some(Reply::Stopped)
            }
            Heard::Command(command, _) if is_owner => {
                self.tracer.flush(command == Command::ForceFlush);
                None
            }
            Heard::End => {
                let peer = self.peers.remove(&id);
                if is_owner {
                    self.stop_tracing();
                    self.leaving = peer;
                }
                None
            }
            Heard::Command(..) | Heard::Nothing => None,
        };
        if let (Some(reply), Some(peer)) = (reply, self.peers.get(&id)) {
            peer.tell(reply);
        }
    }

    fn start_tracing(&mut self, id: u64, ring: Option<OwnedFd>) -> Result<(), Reply> {
        if self.owner.is_some() {
            return Err(Reply::OtherEngine);
        }
        let failed = |errno: i32| Reply::RingFailed {
            errno: errno as u32,
        };
        let ring = Writer::map(ring.ok_or(failed(libc::EBADF))?.as_fd())
            .map_err(|error| failed(error.raw_os_error().unwrap_or(0)))?;
        self.tracer.start(ring, self.is_inside_init)?;
        self.owner = Some(id);
        Ok(())
    }

    fn stop_tracing(&mut self) {
        self.owner = None;
        self.tracer.stop();
    }

    fn shut_down(&mut self) {
        self.tracer.shut_down();
        if let Some(owner) = self.owner.take().and_then(|id| self.peers.get(&id)) {
            owner.tell(Reply::Stopped);
        }
    }
}

impl Drop for Server {
    /// Covers the case that no thread could be started after tracing had begun inside `cuInit`.
    fn drop(&mut self) {
        host::shielded(|| self.tracer.shut_down());
    }
}
