//! A program that is loaded when it is first needed. The verifier takes up to 10 ms for each, and
//! most recordings use only some.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use crate::Error;
use crate::error::during;
use crate::object::{Hook, Object};

pub(crate) struct Program {
    object: Arc<Object>,
    name: &'static str,
    hook: Hook,
    loaded: OnceLock<OwnedFd>,
}

impl Program {
    pub(crate) fn new(object: &Arc<Object>, name: &'static str, hook: Hook) -> Self {
        Self {
            object: Arc::clone(object),
            name,
            hook,
            loaded: OnceLock::new(),
        }
    }

    pub(crate) fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some(loaded) = self.loaded.get() {
            return Ok(loaded.as_fd());
        }
        let loaded = self.object.load(self.name, self.hook)?;
        Ok(self.loaded.get_or_init(|| loaded).as_fd())
    }

    pub(crate) fn load(&self) -> Result<BorrowedFd<'_>, Error> {
        self.descriptor().map_err(during("load the eBPF programs"))
    }
}
