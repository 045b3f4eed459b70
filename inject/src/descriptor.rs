//! Our sockets, in a descriptor table that belongs to the host.
//!
//! A host may close descriptors that it does not know, and reuse their numbers. So each socket is
//! known by its inode too, and its number is used only while that still matches.

use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};

pub const MAX_PEERS: usize = 16;
const FREE: RawFd = -1;

/// Plain atomics, so that the handler for `fork` can read them. The listener comes first.
static SLOTS: [Slot; 1 + MAX_PEERS] = [const {
    Slot {
        number: AtomicI32::new(FREE),
        inode: AtomicU64::new(0),
    }
}; _];

struct Slot {
    number: AtomicI32,
    inode: AtomicU64,
}

impl Slot {
    fn number(&self) -> Option<RawFd> {
        let number = self.number.load(SeqCst);
        (number != FREE && socket_inode(number) == Some(self.inode.load(SeqCst))).then_some(number)
    }

    fn close(&self) {
        let number = self.number();
        self.number.store(FREE, SeqCst);
        if let Some(number) = number {
            // SAFETY: the descriptor is still our socket, and the slot no longer names it.
            unsafe { libc::close(number) };
        }
    }
}

fn socket_inode(number: RawFd) -> Option<u64> {
    // SAFETY: all zeroes is a valid `stat`.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a whole `stat`.
    let is_open = unsafe { libc::fstat(number, &mut status) } == 0;
    (is_open && status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}

pub struct Socket(&'static Slot);

impl Socket {
    /// Only one thread at a time makes sockets. Returns `None` if there are too many.
    pub fn adopt(socket: OwnedFd) -> Option<Self> {
        // A host that has closed a standard stream must not come to write into our socket. A
        // duplicate never gets one of their numbers.
        let socket = if socket.as_raw_fd() <= libc::STDERR_FILENO {
            socket.try_clone().ok()?
        } else {
            socket
        };
        let slot = SLOTS.iter().find(|slot| slot.number.load(SeqCst) == FREE)?;
        slot.inode.store(socket_inode(socket.as_raw_fd())?, SeqCst);
        slot.number.store(socket.into_raw_fd(), SeqCst);
        Some(Self(slot))
    }

    /// Returns `None` if the host has closed the socket.
    pub fn get(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it was open just now, and we close it only on drop.
        self.0
            .number()
            .map(|number| unsafe { BorrowedFd::borrow_raw(number) })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// For a forked child, whose copies would hide the parent's end from the engine.
pub fn close_all() {
    SLOTS.iter().for_each(Slot::close);
}

/// Wakes the thread that waits on the listener, which accepts no connection afterwards.
pub fn interrupt_listener() {
    if let Some(number) = SLOTS[0].number() {
        // SAFETY: this call takes no pointer.
        unsafe { libc::shutdown(number, libc::SHUT_RDWR) };
    }
}
