//! `/tmp/perf-PID.map`, in which JIT compilers name the code that they generate.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::binary::Root;
use crate::lock;

const LARGEST_MAP: u64 = 64 << 20;
const BETWEEN_READS: Duration = Duration::from_millis(20);

pub(crate) struct PerfMap {
    root: Option<Arc<Root>>,
    /// As the process sees it.
    pid: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By start: the end and the name. A later line replaces those that it overlaps.
    functions: BTreeMap<u64, (u64, Arc<str>)>,
    bytes_read: u64,
    last_read: Option<Instant>,
}

impl PerfMap {
    pub fn new(root: Option<Arc<Root>>, pid: u32) -> Self {
        let state = Mutex::default();
        Self { root, pid, state }
    }

    pub(super) fn name(&self, address: u64) -> Option<Arc<str>> {
        let mut state = lock(&self.state);
        if state
            .last_read
            .is_none_or(|time| time.elapsed() > BETWEEN_READS)
        {
            self.read_new_lines(&mut state);
            state.last_read = Some(Instant::now());
        }
        let (_, (end, name)) = state.functions.range(..=address).next_back()?;
        (address < *end).then(|| Arc::clone(name))
    }

    fn read_new_lines(&self, state: &mut State) -> Option<()> {
        let path = format!("/tmp/perf-{}.map", self.pid);
        let file = self.root.as_ref()?.open(path.into(), 0).ok()?;
        let unread = file
            .metadata
            .len()
            .min(LARGEST_MAP)
            .checked_sub(state.bytes_read)?;
        let mut bytes = vec![0; unread as usize];
        let length = file.read_at(state.bytes_read, &mut bytes);
        // The last line may be only half written.
        let whole = memchr::memrchr(b'\n', &bytes[..length])? + 1;
        state.bytes_read += whole as u64;
        let text = String::from_utf8_lossy(&bytes[..whole]);
        for (start, (end, name)) in text.lines().filter_map(parse_line) {
            while let Some((&old, _)) = state
                .functions
                .range(..end)
                .next_back()
                .filter(|(_, old)| old.0 > start)
            {
                state.functions.remove(&old);
            }
            state.functions.insert(start, (end, name));
        }
        Some(())
    }
}

fn parse_line(line: &str) -> Option<(u64, (u64, Arc<str>))> {
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim().split_once(char::is_whitespace)?;
    let (size, name) = rest.trim_start().split_once(char::is_whitespace)?;
    let start = hex(start)?;
    Some((
        start,
        (start.checked_add(hex(size)?)?, name.trim_start().into()),
    ))
}
