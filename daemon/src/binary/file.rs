//! Opens and reads a target's files without trusting them, or their file system, to behave.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{self, FsType};

use super::stall::unless_stalled;

/// Each file that a target maps takes a descriptor.
pub(crate) fn allow_many_files() -> io::Result<()> {
    let (_, highest) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, highest, highest)?)
}

/// A process's root directory. It outlives the process, so a short one's files can be found.
pub(crate) struct Root {
    directory: OwnedFd,
    /// The user whose files may be read on the process's behalf.
    uid: u32,
}

impl Root {
    /// `task` is a live thread's directory in /proc.
    pub fn of(task: &Path, uid: u32) -> Option<Arc<Self>> {
        let directory = open_path(&task.join("root")).ok()?;
        Some(Arc::new(Self { directory, uid }))
    }

    fn resolve(&self, path: &Path) -> io::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        Ok(openat2(&self.directory, path, how)?)
    }

    /// Opens a file that the process has not mapped, if its user could read it too.
    /// `device` is a guess at the file's, to remember a stall by.
    pub fn open(self: &Arc<Self>, path: PathBuf, device: u64) -> io::Result<OpenFile> {
        let root = Arc::clone(self);
        unless_stalled(device, move || {
            let file = OpenFile::reopen(root.resolve(&path)?, device)?;
            let is_public = file.metadata.mode() & 0o004 != 0;
            (is_public || root.uid == 0 || root.uid == file.metadata.uid())
                .then_some(file)
                .ok_or(io::ErrorKind::PermissionDenied.into())
        })
    }
}

fn open_path(path: &Path) -> io::Result<OwnedFd> {
    let mut options = OpenOptions::new();
    Ok(options
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)?
        .into())
}

/// Opens the very file that `mapping` maps, even if it has been deleted or replaced.
pub(super) fn open_mapped(
    tid: u32,
    root: Option<Arc<Root>>,
    mapping: profd_ebpf::Mapping,
) -> io::Result<OpenFile> {
    unless_stalled(mapping.device, move || {
        let checked = |path: io::Result<OwnedFd>| {
            let file = OpenFile::reopen(path?, mapping.device)?;
            // Overlays and Btrfs give `stat` another device than they give the list of mappings.
            let same_device = file.metadata.dev() == mapping.device
                || [statfs::OVERLAYFS_SUPER_MAGIC, statfs::BTRFS_SUPER_MAGIC].contains(&file.kind);
            (same_device && file.metadata.ino() == mapping.inode)
                .then_some(file)
                .ok_or(io::Error::other("another file has taken its place"))
        };
        let range = &mapping.addresses;
        let link = format!("/proc/{tid}/map_files/{:x}-{:x}", range.start, range.end);
        checked(open_path(link.as_ref())).or_else(|error| match &root {
            Some(root) => checked(root.resolve(&mapping.path)),
            None => Err(error),
        })
    })
}

pub(crate) struct OpenFile {
    /// None only while it is being dropped.
    file: Option<Arc<File>>,
    pub metadata: Metadata,
    kind: FsType,
    device: u64,
}

impl OpenFile {
    /// Opening a device or a pipe has effects, so look at the path's type first.
    fn reopen(path: OwnedFd, device: u64) -> io::Result<Self> {
        let path = File::from(path);
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let file = File::open(format!("/proc/self/fd/{}", path.as_raw_fd()))?;
        Ok(Self {
            kind: statfs::fstatfs(&file)?.filesystem_type(),
            file: Some(Arc::new(file)),
            metadata,
            device,
        })
    }

    fn is_local(&self) -> bool {
        const XFS: FsType = FsType(0x5846_5342);
        let local = [
            statfs::EXT4_SUPER_MAGIC,
            XFS,
            statfs::BTRFS_SUPER_MAGIC,
            statfs::TMPFS_MAGIC,
            statfs::OVERLAYFS_SUPER_MAGIC,
        ];
        local.contains(&self.kind)
    }

    /// What tells this file's contents from any other's.
    pub(super) fn identity(&self) -> Identity {
        identity(&self.metadata)
    }

    /// Whether it is known not to have been written since it was opened.
    pub(super) fn is_unchanged(&self) -> bool {
        let now = self.file.as_ref().filter(|_| self.is_local());
        now.and_then(|file| file.metadata().ok())
            .is_some_and(|now| identity(&now) == self.identity())
    }

    /// Returns how many bytes it could read.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let Some(file) = &self.file else { return 0 };
        if self.is_local() {
            return file.read_at(buffer, offset).unwrap_or(0);
        }
        let (file, mut bytes) = (Arc::clone(file), vec![0; buffer.len()]);
        let bytes = unless_stalled(self.device, move || {
            let length = file.read_at(&mut bytes, offset)?;
            bytes.truncate(length);
            Ok(bytes)
        });
        let bytes = bytes.unwrap_or_default();
        buffer[..bytes.len()].copy_from_slice(&bytes);
        bytes.len()
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        // Closing asks a FUSE server to flush.
        if !self.is_local() {
            let file = self.file.take();
            let _ = std::thread::Builder::new().spawn(move || drop(file));
        }
    }
}

/// Device, inode, size and the time of the last write.
pub(super) type Identity = (u64, u64, u64, i64, i64);

fn identity(file: &Metadata) -> Identity {
    let (seconds, nanoseconds) = (file.mtime(), file.mtime_nsec());
    (file.dev(), file.ino(), file.size(), seconds, nanoseconds)
}

/// The bytes of an ELF file.
pub(super) enum Source {
    File(OpenFile),
    Bytes(Vec<u8>),
}

impl Source {
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file()?.file.as_deref().map(File::as_fd)
    }

    pub fn file(&self) -> Option<&OpenFile> {
        match self {
            Self::File(file) => Some(file),
            Self::Bytes(_) => None,
        }
    }

    /// How many bytes there are from `offset` on. A header can claim far more.
    pub fn size_from(&self, offset: u64) -> u64 {
        let size = match self {
            Self::File(file) => file.metadata.size(),
            Self::Bytes(bytes) => bytes.len() as u64,
        };
        size.saturating_sub(offset)
    }

    pub fn device(&self) -> u64 {
        self.file().map_or(0, |file| file.device)
    }
}

/// Addresses are offsets into the file.
impl profd_unwind::Memory for Source {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        match self {
            Self::File(file) => file.read_at(offset, buffer),
            Self::Bytes(bytes) => {
                let mut rest = bytes.get(offset as usize..).unwrap_or_default();
                io::Read::read(&mut rest, buffer).unwrap_or(0)
            }
        }
    }
}
