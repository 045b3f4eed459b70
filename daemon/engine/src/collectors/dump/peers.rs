//! Finds the processes at the other end of pipes and sockets, and those that hold the lock of a file.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use profd_capture::proto::Awaited;
use profd_capture::proto::awaited::Kind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::processes::Procfs;
use crate::processes::procfs::read_text;

/// How long may be spent on the descriptors of processes outside the session.
const PATIENCE: Duration = Duration::from_millis(100);
const MOST_PEERS: usize = 256;
const LISTENING: u8 = 10;

/// One end of a pipe or of a connection, by its inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum End {
    Pipe { inode: u64, writes: bool },
    Socket(u64),
}

impl End {
    /// From the link of a descriptor, such as `pipe:[42]`.
    pub fn named(link: &str, writes: bool) -> Option<Self> {
        let (kind, inode) = link.strip_suffix(']')?.split_once(":[")?;
        let inode = inode.parse().ok()?;
        match kind {
            "pipe" => Some(Self::Pipe { inode, writes }),
            "socket" => Some(Self::Socket(inode)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
struct Connection {
    local: SocketAddr,
    remote: SocketAddr,
    is_listening: bool,
}

#[derive(Default)]
pub(super) struct Peers {
    /// The network namespaces whose connections have been read.
    namespaces: FxHashSet<u64>,
    connections: FxHashMap<u64, (u64, Connection)>,
    /// By network namespace, local address and remote address.
    inodes: FxHashMap<(u64, SocketAddr, SocketAddr), u64>,
    opposites: FxHashMap<End, Option<End>>,
    holders: FxHashMap<End, BTreeSet<u32>>,
}

impl Peers {
    /// Takes note that a thread of the process waits on `end`.
    pub fn want(&mut self, procfs: Procfs, pid: u32, end: End) {
        if self.opposites.contains_key(&end) {
            return;
        }
        let opposite = match end {
            End::Pipe { inode, writes } => Some(End::Pipe {
                inode,
                writes: !writes,
            }),
            End::Socket(inode) => (unix_peer(inode)
                .or_else(|| self.tcp_peer(&procfs.directory(pid), inode)))
            .map(End::Socket),
        };
        self.opposites.insert(end, opposite);
        self.holders
            .extend(opposite.map(|end| (end, BTreeSet::new())));
    }

    /// Looks for the other ends in all of `members`, and then in as many other processes as there is time for.
    pub fn search(&mut self, procfs: Procfs, members: &FxHashSet<u32>) {
        if self.holders.is_empty() {
            return;
        }
        members
            .iter()
            .for_each(|&pid| self.search_in(procfs, pid, None));
        let deadline = Instant::now() + PATIENCE;
        // Relatives are the likeliest to share a pipe, and tend to have pids close by.
        let mut others = Vec::from_iter(procfs.pids().filter(|pid| !members.contains(pid)));
        let first = members.iter().copied().min().unwrap_or(0);
        others.sort_by_key(|pid| pid.abs_diff(first));
        for pid in others.into_iter().take_while(|_| Instant::now() < deadline) {
            self.search_in(procfs, pid, Some(deadline));
        }
    }

    fn search_in(&mut self, procfs: Procfs, pid: u32, deadline: Option<Instant>) {
        let entries = fs::read_dir(procfs.directory(pid).join("fd"))
            .into_iter()
            .flatten()
            .flatten();
        for entry in entries.take_while(|_| deadline.is_none_or(|at| Instant::now() < at)) {
            let link = fs::read_link(entry.path()).unwrap_or_default();
            for (writes, access) in [(false, libc::S_IRUSR), (true, libc::S_IWUSR)] {
                let end = End::named(&link.to_string_lossy(), writes);
                // The link's own permissions say how the descriptor was opened.
                if let Some(holders) = end.and_then(|end| self.holders.get_mut(&end))
                    && entry.metadata().is_ok_and(|link| link.mode() & access != 0)
                {
                    holders.insert(pid);
                }
            }
        }
    }

    /// Says who is at the other end. A process that `may_name` refuses only counts as another peer.
    pub fn describe(&self, ends: &[End], awaited: &mut Awaited, may_name: impl Fn(u32) -> bool) {
        let mut pids = BTreeSet::new();
        for end in ends {
            let opposite = self.opposites.get(end).copied().flatten();
            let holders = opposite.and_then(|end| self.holders.get(&end));
            awaited.has_other_peers |= holders.is_none_or(BTreeSet::is_empty);
            pids.extend(holders.into_iter().flatten().copied());
        }
        awaited.pids = pids
            .iter()
            .copied()
            .filter(|&pid| may_name(pid))
            .take(MOST_PEERS)
            .collect();
        awaited.has_other_peers |= awaited.pids.len() < pids.len();
        if let [End::Socket(inode)] = ends
            && let Some((_, connection)) = self.connections.get(inode)
        {
            awaited.name = connection.remote.to_string();
            if connection.is_listening {
                awaited.name = connection.local.to_string();
                awaited.set_kind(Kind::Accept);
            }
        }
    }

    /// The inode of the other socket, if that is in the same network namespace.
    fn tcp_peer(&mut self, process: &Path, inode: u64) -> Option<u64> {
        let namespace = fs::metadata(process.join("ns/net")).ok()?.ino();
        if self.namespaces.insert(namespace) {
            for table in ["net/tcp", "net/tcp6"] {
                for (inode, one) in read_text(process, table, 32 << 20)
                    .lines()
                    .filter_map(connection)
                {
                    self.inodes
                        .insert((namespace, one.local, one.remote), inode);
                    self.connections.insert(inode, (namespace, one));
                }
            }
        }
        let &(namespace, own) = self.connections.get(&inode)?;
        self.inodes
            .get(&(namespace, own.remote, own.local))
            .copied()
    }
}

/// A line of /proc/net/tcp, with the socket's inode.
fn connection(line: &str) -> Option<(u64, Connection)> {
    let address = |text: &str| {
        let (host, port) = text.split_once(':')?;
        let word = |at| {
            Some(
                u32::from_str_radix(host.get(at..at + 8)?, 16)
                    .ok()?
                    .to_ne_bytes(),
            )
        };
        let bytes = Option::<Vec<_>>::from_iter((0..host.len()).step_by(8).map(word))?.concat();
        let host = match <[u8; 16]>::try_from(&bytes[..]) {
            Ok(long) => IpAddr::from(long).to_canonical(),
            Err(_) => IpAddr::from(*bytes.first_chunk::<4>()?),
        };
        Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
    };
    let fields = Vec::from_iter(line.split_whitespace());
    let connection = Connection {
        local: address(fields.get(1)?)?,
        remote: address(fields.get(2)?)?,
        is_listening: u8::from_str_radix(fields.get(3)?, 16) == Ok(LISTENING),
    };
    Some((fields.get(9)?.parse().ok()?, connection))
}

/// Asks the kernel as `ss -x` does. It answers only for the engine's own network namespace.
fn unix_peer(inode: u64) -> Option<u64> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const UDIAG_SHOW_PEER: u32 = 4;
    const UNIX_DIAG_PEER: u16 = 2;
    let pair = |first: u16, second: u16| bytemuck::cast::<_, u32>([first, second]);
    let header = [
        40,
        pair(SOCK_DIAG_BY_FAMILY, libc::NLM_F_REQUEST as u16),
        0,
        0,
    ];
    let (family, any) = (u32::from_ne_bytes([libc::AF_UNIX as u8, 0, 0, 0]), u32::MAX);
    let request = [
        &header[..],
        &[
            family,
            any,
            u32::try_from(inode).ok()?,
            UDIAG_SHOW_PEER,
            any,
            any,
        ],
    ]
    .concat();

    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let kernel = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        flags,
        SockProtocol::NetlinkSockDiag,
    )
    .ok()?;
    send(
        kernel.as_raw_fd(),
        bytemuck::cast_slice(&request),
        MsgFlags::empty(),
    )
    .ok()?;
    let mut reply = [0_u32; 32];
    recv(
        kernel.as_raw_fd(),
        bytemuck::cast_slice_mut(&mut reply),
        MsgFlags::empty(),
    )
    .ok()?;
    // Four words of header and four of the socket come before the attribute's length and type.
    let is_answer = reply[1] == pair(SOCK_DIAG_BY_FAMILY, 0) && reply[8] == pair(8, UNIX_DIAG_PEER);
    is_answer.then_some(reply[9].into())
}

/// For each process that waits for a file lock, the one that holds it. /proc/locks lists each lock, and
/// then its waiters with an arrow.
pub(super) fn file_lock_holders(procfs: Procfs) -> FxHashMap<u32, u32> {
    let (mut holders, mut holder) = (FxHashMap::default(), None);
    for line in read_text(procfs.0.as_ref(), "locks", 4 << 20).lines() {
        let pid: Option<u32> = (line.split_whitespace().filter(|&word| word != "->").nth(4))
            .and_then(|pid| pid.parse().ok());
        match line.contains("->") {
            false => holder = pid,
            true => holders.extend(pid.zip(holder)),
        }
    }
    holders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_a_connection_are_paired() {
        let inode = |socket: &dyn AsRawFd| {
            fs::metadata(format!("/proc/self/fd/{}", socket.as_raw_fd()))
                .unwrap()
                .ino()
        };
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        let mut peers = Peers::default();
        assert_eq!(
            peers.tcp_peer("/proc/self".as_ref(), inode(&client)),
            Some(inode(&server))
        );
        assert_eq!(
            peers.connections[&inode(&client)].1.remote,
            listener.local_addr().unwrap()
        );
        assert!(peers.connections[&inode(&listener)].1.is_listening);
        assert_eq!(unix_peer(inode(&client)), None);
    }
}
