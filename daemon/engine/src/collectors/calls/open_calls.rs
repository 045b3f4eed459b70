//! Pairs one thread's entries and exits, by the stack pointer.
//!
//! A call is over once the stack pointer has passed its *place*, the word under its caller's frame. So an exit that was never
//! seen, as after an exception, cannot be taken for that of another call.

use std::ops::Range;
use std::sync::Arc;

use profd_capture::model::MOST_COUNTERS;

use crate::arch::RETURN_ADDRESS_BYTES;
use crate::probes::calls::Function;

/// Functions that call each other in their tails need no stack, and so could go on for ever.
const DEEPEST: usize = 1 << 16;
const WORD: u64 = size_of::<u64>() as u64;

/// The place of a call, given the stack pointer as it begins or returns.
pub(super) fn place(sp: u64) -> u64 {
    sp.saturating_add(RETURN_ADDRESS_BYTES).saturating_sub(WORD)
}

/// The stack pointer of the caller of a function that has just begun.
pub(super) fn callers_sp(sp: u64) -> u64 {
    sp.saturating_add(RETURN_ADDRESS_BYTES)
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Timestamp {
    pub time_ns: u64,
    /// The thread's totals so far.
    pub counts: [u64; MOST_COUNTERS],
}

struct Open<T> {
    function: Arc<Function>,
    sp: u64,
    return_address: u64,
    start: Timestamp,
    details: T,
}

/// How a call came to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallEnd {
    Returned,
    /// By an exception or a long jump.
    Left,
    /// It is over, but no one saw when. Its end is the last moment at which it was known to run.
    Unseen,
    /// By the end of the thread or the recording.
    Cut,
}

pub(crate) struct Ended<T> {
    pub function: Arc<Function>,
    pub start: Timestamp,
    pub end: Timestamp,
    pub how: CallEnd,
    pub details: T,
}

/// Each method adds the calls that it ends to `ended`, the innermost first.
pub(crate) struct OpenCalls<T> {
    open: Vec<Open<T>>,
    /// The last moment at which all of them were known to be running.
    last: Timestamp,
}

impl<T> Default for OpenCalls<T> {
    fn default() -> Self {
        Self {
            open: Vec::new(),
            last: Timestamp::default(),
        }
    }
}

impl<T> OpenCalls<T> {
    /// Whether a call is under way above this stack pointer.
    pub fn encloses(&self, sp: u64) -> bool {
        self.open.first().is_some_and(|outermost| outermost.sp > sp)
    }

    /// Moves the start of the calls that began in this span to its end.
    pub fn postpone(&mut self, span: &Range<u64>) {
        let innermost_first = self.open.iter_mut().rev();
        for call in innermost_first.take_while(|call| span.contains(&call.start.time_ns)) {
            call.start.time_ns = span.end;
            self.last.time_ns = span.end;
        }
    }

    pub fn enter(
        &mut self,
        function: &Arc<Function>,
        (sp, return_address): (u64, u64),
        now: Timestamp,
        details: T,
        ended: &mut Vec<Ended<T>>,
    ) {
        self.end_under(sp, self.last, CallEnd::Unseen, ended);
        let same_frame = self
            .open
            .last()
            .filter(|top| (top.sp, top.return_address) == (sp, return_address));
        match same_frame.map(|top| (Arc::ptr_eq(&top.function, function), &top.function)) {
            Some((true, _)) if function.loops_to_entry => return,
            // A tail call.
            Some((false, caller)) if caller.has_other_exits && self.open.len() < DEEPEST => {}
            _ => self.end_under(sp.saturating_add(1), self.last, CallEnd::Unseen, ended),
        }
        self.last = now;
        self.open.push(Open {
            function: Arc::clone(function),
            sp,
            return_address,
            start: now,
            details,
        });
    }

    /// `function` is about to return. `sp` may still be that of its body.
    pub fn exit(
        &mut self,
        function: &Arc<Function>,
        sp: u64,
        now: Timestamp,
        ended: &mut Vec<Ended<T>>,
    ) {
        self.end_under(sp, self.last, CallEnd::Unseen, ended);
        // Otherwise it was entered before the recording.
        if let Some(top) = self
            .open
            .last()
            .filter(|top| Arc::ptr_eq(&top.function, function))
        {
            self.end_under(top.sp.saturating_add(1), now, CallEnd::Returned, ended);
        }
        self.last = now;
    }

    /// The thread is at a return address.
    pub fn resume(&mut self, sp: u64, now: Timestamp, ended: &mut Vec<Ended<T>>) {
        self.end_under(sp.saturating_sub(WORD), self.last, CallEnd::Unseen, ended);
        self.end_under(sp, now, CallEnd::Returned, ended);
        self.last = now;
    }

    /// The thread goes on with this stack pointer, after an exception or a long jump, or ends.
    pub fn unwind(&mut self, sp: u64, now: Timestamp, ended: &mut Vec<Ended<T>>) {
        self.end_under(sp, now, CallEnd::Left, ended);
        self.last = now;
    }

    fn end_under(&mut self, sp: u64, end: Timestamp, how: CallEnd, ended: &mut Vec<Ended<T>>) {
        while let Some(call) = self.open.pop_if(|top| top.sp < sp) {
            ended.push(Ended {
                function: call.function,
                start: call.start,
                end,
                how,
                details: call.details,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::probes::calls::Purpose;

    use profd_ebpf::Reads;

    use super::*;

    /// Each word is an action at the next nanosecond: `+` enters and `-` exits a function, `=`
    /// resumes and `^` unwinds, at a stack pointer. `t` has a tail call, and `l` a loop.
    fn calls(script: &str) -> String {
        let functions = ["a", "b", "t", "l"].map(|name| {
            let mut function = Function::new(name, Purpose::Traced, Reads::Nothing);
            (function.has_other_exits, function.loops_to_entry) = (name == "t", name == "l");
            Arc::new(function)
        });
        let (mut open, mut ended) = (OpenCalls::default(), Vec::new());
        for (time_ns, word) in (0..).zip(script.split(' ')) {
            let now = Timestamp {
                time_ns,
                ..Timestamp::default()
            };
            let function = functions.iter().find(|one| *one.name == word[1..2]);
            let sp = word[2..].parse().unwrap();
            match &word[..1] {
                "+" => open.enter(function.unwrap(), (sp, 1), now, (), &mut ended),
                "-" => open.exit(function.unwrap(), sp, now, &mut ended),
                "=" => open.resume(sp, now, &mut ended),
                _ => open.unwind(sp, now, &mut ended),
            }
        }
        let ended = ended.iter().map(|call| {
            let mark = ["", "!", "?"][call.how as usize];
            format!(
                "{}{}{}{mark}",
                call.function.name, call.start.time_ns, call.end.time_ns
            )
        });
        Vec::from_iter(ended).join(" ")
    }

    #[test]
    fn each_call_gets_its_own_end() {
        for (script, expected) in [
            ("+a96 +a64 -a48 -a96", "a12 a03"),
            ("-a96 +b96 -b96", "b12"),
            ("+t96 +b96 -b80 =_104", "b12 t02"),
            ("+t96 =_104", "t01"),
            ("+l96 +l96 -l96", "l02"),
            // An exception that was seen to land, and one that was not.
            ("+a96 +b64 ^_72 -a96", "b12! a03"),
            ("+a96 +b64 +a96 -a96", "b11? a01? a23"),
        ] {
            assert_eq!(calls(script), expected, "{script}");
        }
    }
}
