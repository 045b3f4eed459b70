//! Finds a process's code objects by searching its memory for the address of their type.
//!
//! That needs no sample to catch a function, and no knowledge of how CPython keeps its objects.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use profd_symbols::page_size;
use profd_unwind::Memory;
use profd_unwind::python::{self, Chain, Coroutines, Layout, Objects};
use rustc_hash::FxHashMap;

use super::Function;
use crate::processes::{MemoryFile, PROC, Process, procfs};

/// Most searches read no more than this of any one region.
pub(super) const QUICK_SEARCH_BYTES: u64 = 256 << 20;
const PAGES_AT_ONCE: usize = 256;
const MOST_OBJECTS: usize = 2_000_000;

pub(super) struct Heap {
    pub pid: u32,
    pub layout: Layout,
    runtime: u64,
    code_type: u64,
    function_type: u64,
    memory: MemoryFile,
}

impl Memory for Heap {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.memory.read(address, buffer)
    }
}

impl Heap {
    /// Opens a process's memory. None if it runs no CPython that profd knows.
    pub fn of(process: &Process) -> Option<io::Result<Self>> {
        let (python, runtime) = process.python()?;
        let (layout, pid) = (python.layout?, process.info.pid);
        let bias = runtime.start.wrapping_sub(python.runtime.start);
        let [code_type, function_type] = python.types?.map(|address| address.wrapping_add(bias));
        let memory = MemoryFile::open(PROC, PROC.live_thread(pid)?.0);
        Some(memory.map(|memory| Self {
            pid,
            layout,
            runtime: runtime.start,
            code_type,
            function_type,
            memory,
        }))
    }

    /// The frames of each thread, by the address of its state. They may change as they are read.
    pub fn stacks(&self) -> Vec<(u64, Chain)> {
        python::walk_all(self, &self.layout, self.runtime)
    }

    /// Whether `function` is still where it was found.
    pub fn holds(&self, function: &Function) -> bool {
        let found = self.function_at(function.code);
        found.is_some_and(|found| found.plain_name() == function.plain_name())
    }

    pub fn is_of_importlib(&self, code: u64) -> bool {
        let function = self.function_at(code);
        function.is_some_and(|function| function.file.starts_with("<frozen importlib"))
    }

    /// Searches up to `limit` bytes of each region. Tensors fill the large ones.
    pub fn functions(&self, limit: u64, is_cancelled: &AtomicBool) -> Vec<Function> {
        // Before 3.11, only a function object knows its qualified name.
        let wants_functions = self.layout.minor <= 10;
        let (mut codes, mut functions) = (Vec::new(), Vec::new());
        let searched = self.each_block(limit, |start, words| {
            for (index, &word) in words.iter().enumerate() {
                let object = || (start + 8 * index as u64).wrapping_sub(self.layout.object_type());
                if word == self.code_type {
                    codes.push(object());
                } else if word == self.function_type && wants_functions {
                    functions.push(object());
                }
            }
            !is_cancelled.load(Ordering::Relaxed) && codes.len() + functions.len() < MOST_OBJECTS
        });
        if let Err(error) = searched {
            tracing::debug!(pid = self.pid, %error, "cannot search for Python functions");
        }
        let objects = self.objects();
        let functions = functions.into_iter().filter_map(|at| objects.function(at));
        let names: FxHashMap<_, _> = functions.map(|one| (one.code, one.name)).collect();
        let named = |mut function: Function| {
            // `functools.wraps` gives a wrapper the name of what it wraps.
            let is_its =
                |name: &&std::sync::Arc<str>| name.rsplit('.').next() == Some(&function.name);
            if let Some(name) = names.get(&function.code).filter(is_its) {
                function.name = name.clone();
            }
            function
        };
        let found = codes.into_iter().filter_map(|code| self.function_at(code));
        found.map(named).collect()
    }

    /// The object whose count of references a call of the code lowers as it ends. None in a
    /// free-threaded build, which does not count those. `function` is the code's, if that is known.
    pub fn released_at_return(&self, code: u64, function: Option<u64>) -> Option<u64> {
        const USUAL_HEADER: u32 = 16;
        if self.layout.bytes_length != USUAL_HEADER {
            return None;
        }
        // A coroutine holds its code too, so that count changes twice as often, and from 3.12 only
        // falls when the coroutine is freed. Before 3.11 a frame does not hold its function.
        if self.layout.minor <= 10 || !self.coroutines().can_suspend(code) {
            return Some(code);
        }
        // A nested function is made anew each time.
        if self.layout.minor == 11 && self.function_at(code)?.name.contains("<locals>") {
            return Some(code);
        }
        let only = || {
            Some(self.functions_of(code))
                .filter(|all| all.len() == 1)?
                .pop()
        };
        function.or_else(only).or(Some(code))
    }

    /// The function objects that run the code. A nested function has one for each time it was defined.
    fn functions_of(&self, code: u64) -> Vec<u64> {
        let mut found = Vec::new();
        let searched = self.each_block(QUICK_SEARCH_BYTES, |start, words| {
            let types = (0..)
                .zip(words)
                .filter(|(_, word)| **word == self.function_type);
            found.extend(
                types.map(|(index, _)| (start + 8 * index).wrapping_sub(self.layout.object_type())),
            );
            found.len() < MOST_OBJECTS
        });
        if let Err(error) = searched {
            tracing::debug!(pid = self.pid, %error, "cannot search for a code's functions");
        }
        let objects = self.objects();
        found.retain(|&at| objects.code_of_function(at) == Some(code) && objects.is_alive(at));
        found
    }

    /// The address of `sys.modules`, once the interpreter has started.
    pub fn modules(&self) -> Option<u64> {
        self.objects().modules(self.runtime)
    }

    pub fn coroutines(&self) -> Coroutines<'_, Self> {
        Coroutines {
            memory: self,
            layout: &self.layout,
        }
    }

    pub fn objects(&self) -> Objects<'_, Self> {
        Objects {
            memory: self,
            layout: &self.layout,
        }
    }

    pub fn function_at(&self, code: u64) -> Option<Function> {
        let (objects, layout) = (self.objects(), &self.layout);
        let class = self.word(code.wrapping_add(layout.object_type()))?;
        if class != self.code_type || !objects.is_alive(code) {
            return None;
        }
        let name = objects.string(code, layout.code_qualified_name)?;
        let file = objects.string(code, layout.code_file)?;
        (!name.is_empty()).then_some(Function { code, name, file })
    }

    /// Visits the private memory that is resident, until `visit` returns false. A read of any
    /// other page would make the kernel fetch or map it.
    fn each_block(&self, limit: u64, mut visit: impl FnMut(u64, &[u64]) -> bool) -> io::Result<()> {
        const PRESENT: u64 = 1 << 63;
        let (tid, _) = PROC.live_thread(self.pid).ok_or(io::ErrorKind::NotFound)?;
        let task = PROC.directory(tid);
        let pages = File::open(task.join("pagemap"))?;
        let mut words = vec![0_u64; PAGES_AT_ONCE * page_size() as usize / 8];
        let mut entries = vec![0_u64; 64 * PAGES_AT_ONCE];
        for Range { mut start, end } in procfs::private_regions(&task) {
            let mut left = limit;
            while start < end && left > 0 {
                let count = entries.len().min(((end - start) / page_size()) as usize);
                let entries = &mut entries[..count];
                let bytes = bytemuck::cast_slice_mut(entries);
                pages.read_exact_at(bytes, start / page_size() * 8)?;
                if !visit(start, &[]) {
                    return Ok(());
                }
                let runs = entries.chunk_by(|a, b| (a ^ b) & PRESENT == 0);
                for run in runs.flat_map(|run| run.chunks(PAGES_AT_ONCE)) {
                    let size = run.len() as u64 * page_size();
                    if run[0] & PRESENT != 0 && left > 0 {
                        let block = &mut words[..size as usize / 8];
                        let read = self.read(start, bytemuck::cast_slice_mut(block));
                        if !visit(start, &block[..read / 8]) {
                            return Ok(());
                        }
                        left = left.saturating_sub(size);
                    }
                    start += size;
                }
            }
        }
        Ok(())
    }
}
