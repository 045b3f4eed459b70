//! A program that is loaded when it is first needed. The verifier takes up to 10 ms for each, and
//! most recordings use only some.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use crate::Error;
use crate::error::during;
use crate::object::{Hook, Object, is_rejection};

pub(crate) struct Program {
    object: Arc<Object>,
    name: &'static str,
    hook: Hook,
    /// Or what the verifier said, which a second try would not change.
    loaded: OnceLock<Result<OwnedFd, String>>,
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
        let loaded = match self.loaded.get() {
            Some(loaded) => loaded,
            None => match self.object.load(self.name, self.hook) {
                Err(error) if !is_rejection(&error) => return Err(error),
                loaded => (self.loaded).get_or_init(|| loaded.map_err(|error| error.to_string())),
            },
        };
        (loaded.as_ref().map(AsFd::as_fd)).map_err(|said| io::Error::other(&**said))
    }

    pub(crate) fn load(&self) -> Result<BorrowedFd<'_>, Error> {
        self.descriptor().map_err(during("load the eBPF programs"))
    }
}
