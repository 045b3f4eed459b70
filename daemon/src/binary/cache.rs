//! One [`Module`] for each file, shared by all that map it and closed with the last of them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};

use profd_ebpf::Mapping;

use super::Module;
use super::elf::Elf;
use super::file::{self, Identity, OpenFile, Root, Source};
use crate::process::procfs;

/// Why a mapping has no module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unopened {
    /// Its file system does not answer. It may later.
    Stalled,
    Unreadable,
    /// It is anonymous, or a file that is not ELF, such as a JIT compiler's.
    Generated,
}

#[derive(Default)]
pub(crate) struct Modules {
    by_identity: HashMap<Identity, Weak<Module>>,
    /// By device, inode and path as a mapping gives them, which saves opening the file again.
    by_mapping: HashMap<(u64, u64, PathBuf), Weak<Module>>,
}

/// Every process has the same vDSO, so this one's serves.
static VDSO: LazyLock<Option<Arc<Module>>> = LazyLock::new(|| {
    let mappings = procfs::executable_mappings("/proc/self".as_ref());
    let range = mappings.into_iter().find(is_vdso)?.addresses;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem")
        .ok()?
        .read_exact_at(&mut bytes, range.start)
        .ok()?;
    Some(Arc::new(Module::new(
        Elf::parse(Source::Bytes(bytes))?,
        "[vdso]",
        None,
    )))
});

fn is_vdso(mapping: &Mapping) -> bool {
    mapping.inode == 0 && mapping.path == Path::new("[vdso]")
}

impl Modules {
    /// `tid` is a thread of the process that has the mapping.
    pub fn mapped(
        &mut self,
        tid: u32,
        root: Option<&Arc<Root>>,
        mapping: &Mapping,
    ) -> Result<Arc<Module>, Unopened> {
        if mapping.inode == 0 {
            return is_vdso(mapping)
                .then(|| VDSO.clone())
                .flatten()
                .ok_or(Unopened::Generated);
        }
        let key = (mapping.device, mapping.inode, mapping.path.clone());
        if let Some(known) = self.by_mapping.get(&key).and_then(Weak::upgrade)
            && known.elf.source.file().is_some_and(OpenFile::is_unchanged)
        {
            return Ok(known);
        }
        let file = file::open_mapped(tid, root.cloned(), mapping.clone());
        let module = self.share(file, &mapping.path, root)?;
        self.by_mapping.insert(key, Arc::downgrade(&module));
        Ok(module)
    }

    /// A program that a process with this root is about to run.
    pub fn named(&mut self, root: &Arc<Root>, path: &Path) -> Option<Arc<Module>> {
        self.share(root.open(path.into(), 0), path, Some(root)).ok()
    }

    fn share(
        &mut self,
        file: io::Result<OpenFile>,
        path: &Path,
        root: Option<&Arc<Root>>,
    ) -> Result<Arc<Module>, Unopened> {
        let file = file.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => Unopened::Stalled,
            _ => Unopened::Unreadable,
        })?;
        let identity = file.identity();
        if let Some(known) = self.by_identity.get(&identity).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let elf = Elf::parse(Source::File(file)).ok_or(Unopened::Generated)?;
        let path = path.to_string_lossy();
        let module = Arc::new(Module::new(
            elf,
            path.trim_end_matches(" (deleted)"),
            root.cloned(),
        ));
        self.by_identity.insert(identity, Arc::downgrade(&module));
        Ok(module)
    }

    pub fn forget_closed(&mut self) {
        self.by_identity
            .retain(|_, module| module.strong_count() > 0);
        self.by_mapping
            .retain(|_, module| module.strong_count() > 0);
    }
}
