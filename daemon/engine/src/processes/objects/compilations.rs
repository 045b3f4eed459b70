//! Reads what Dynamo remembers of its latest compilations.

use profd_capture::proto::Compile;
use profd_frameworks::known::pytorch::{COMPILATION_METRICS, GIVING_UP};
use rustc_hash::FxHashMap;

use super::{Cells, Interpreter};

const MOST_AT_ONCE: usize = 256;
const MOST_FUNCTIONS: usize = 10_000;
const LONGEST_REASON: usize = 300;
const LONGEST_NAME: usize = 24;

/// One reader's place in the compilations of one process.
#[derive(Default)]
pub(crate) struct Compilations {
    module: Option<u64>,
    newest: Option<u64>,
    /// By Dynamo's number for a function, its name, file and line. Not every record has those.
    functions: FxHashMap<String, (String, String, u32)>,
}

impl Compilations {
    /// Oldest first, back to the first whose start and length `is_new` refuses.
    pub fn read(
        &mut self,
        (interpreter, cells): (&Interpreter, &mut Cells),
        mut is_new: impl FnMut((u64, u64)) -> bool,
    ) -> Option<Vec<Compile>> {
        let ([module, deque], objects) = (COMPILATION_METRICS, interpreter.objects()?);
        self.module = (self.module).or_else(|| interpreter.get(&interpreter.modules()?, module));
        let items = objects.newest(interpreter.attribute(self.module?, deque)?, MOST_AT_ONCE)?;
        if std::mem::replace(&mut self.newest, items.first().copied()) == self.newest {
            return None;
        }
        let mut new = Vec::new();
        // The first reading goes on past a parent's records, for the names of their functions.
        let (is_first, mut has_met_old) = (self.functions.is_empty(), false);
        for (id, one) in (items.into_iter()).filter_map(|item| describe(interpreter, cells, item)) {
            has_met_old = has_met_old || !is_new((one.realtime_ns, one.duration_ns));
            if has_met_old && !is_first {
                break;
            }
            if !one.function.is_empty() && self.functions.len() < MOST_FUNCTIONS {
                let function = (one.function.clone(), one.file.clone(), one.line);
                self.functions.insert(id.clone(), function);
            }
            new.extend((!has_met_old).then_some((id, one)));
        }
        new.reverse();
        for (id, one) in new.iter_mut().filter(|(_, one)| one.function.is_empty()) {
            (one.function, one.file, one.line) =
                self.functions.get(id).cloned().unwrap_or_default();
        }
        Some(Vec::from_iter(new.into_iter().map(|(_, one)| one)))
    }
}

/// Also gives Dynamo's number for the function. Before PyTorch 2.6, times are in seconds.
fn describe(
    interpreter: &Interpreter,
    cells: &mut Cells,
    metrics: u64,
) -> Option<(String, Compile)> {
    let objects = interpreter.objects()?;
    let fields = objects.attributes(metrics)?;
    let text = |name| objects.text(interpreter.get(&fields, name)?);
    let number = |name| objects.number(interpreter.get(&fields, name)?);
    let ns = |microseconds, seconds| {
        let microseconds = number(microseconds).or_else(|| Some(number(seconds)? * 1e6))?;
        Some((microseconds as u64).saturating_mul(1000))
    };
    // Such as `3/1` for the second compilation of the fourth function.
    let id = text("compile_id").unwrap_or_default();
    let (function_id, earlier) = id.rsplit_once('/').unwrap_or_default();
    let failure = ["fail_type", "fail_reason"].map(|name| text(name).unwrap_or_default());
    let gave_up = (failure.iter()).any(|text| GIVING_UP.iter().any(|part| text.contains(part)));
    let (function, file) = (text("co_name"), text("co_filename").unwrap_or_default());
    let compile = Compile {
        process: 0,
        is_follow_up: function.is_none() && failure[0].is_empty(),
        function: function.as_deref().unwrap_or_default().into(),
        file: (*cells.name(interpreter, &file).unwrap_or(file)).into(),
        line: number("co_firstlineno").unwrap_or(0.0) as u32,
        earlier: earlier.split('_').next()?.parse().unwrap_or(0),
        realtime_ns: ns("start_time_us", "start_time")?,
        duration_ns: ns("duration_us", "entire_frame_compile_time_s").unwrap_or(0),
        reason: text("recompile_reason").map_or(String::new(), |reason| guard_of(&reason)),
        gave_up,
    };
    Some((function_id.into(), compile))
}

/// The guard alone. What it compares may be a prompt, its tokens or a key, so it keeps no list, and
/// only the strings that name a variable.
fn guard_of(reason: &str) -> String {
    let line = reason.lines().next().unwrap_or_default();
    let is_id = |id: &str| id.chars().all(|c| c.is_ascii_digit() || "/_!".contains(c));
    let line = line
        .split_once(": ")
        .filter(|(id, _)| is_id(id))
        .map_or(line, |(_, rest)| rest);
    // A tensor's name is in quotes, and may have quotes of its own.
    let tensor = (line.strip_prefix("tensor '")).and_then(|rest| rest.split_once("' "));
    let guard = match tensor.map(|parts| <[_; 2]>::from(parts).map(without_strings)) {
        Some([name, rest]) => format!("tensor '{name}' {rest}"),
        None => without_strings(line),
    };
    let lists = ["== [", "== (", "== {", " in [", " in (", " in {"];
    let guard = match lists.iter().filter_map(|list| guard.find(list)).min() {
        Some(at) => format!("{} ...", guard[..at + 3].trim_end()),
        None => guard,
    };
    guard.trim().chars().take(LONGEST_REASON).collect()
}

fn without_strings(line: &str) -> String {
    let (mut guard, mut rest) = (String::new(), line);
    while let Some(start) = rest.find(['\'', '"', '#']) {
        let (before, quote, after) = (&rest[..start], &rest[start..=start], &rest[start + 1..]);
        guard += before;
        rest = "";
        // A comment follows, with the line of code.
        if quote == "#" {
            break;
        }
        let mut is_escaped = false;
        let end = after.find(|c| {
            let ends = !is_escaped && quote.starts_with(c);
            is_escaped = c == '\\' && !is_escaped;
            ends
        });
        let is_subscript = (before.strip_suffix('['))
            .is_some_and(|of| of.ends_with(|c: char| c.is_alphanumeric() || "_])".contains(c)));
        let is_name = |text: &&str| {
            let is_word = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            is_subscript && is_word && text.len() <= LONGEST_NAME
        };
        let text = end
            .map(|end| &after[..end])
            .filter(is_name)
            .unwrap_or("...");
        guard += &format!("{quote}{text}{quote}");
        rest = end.map_or("", |end| &after[end + 1..]);
    }
    guard + rest
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_guard_keeps_the_names_of_variables_and_no_other_string() {
        for (reason, guard) in [
            (
                "0/7: tensor 'v' size mismatch at index 0",
                "tensor 'v' size mismatch at index 0",
            ),
            (
                "1/0: L['mode'] == 'se\\'cret'  # if mode == 'x':\nmore",
                "L['mode'] == '...'",
            ),
            (
                "2/1: list(d.keys()) == ['a', \"b#\"]",
                "list(d.keys()) == ...",
            ),
            (
                "0/1: tensor 'batch['input_ids']' size mismatch at index 1",
                "tensor 'batch['input_ids']' size mismatch at index 1",
            ),
            ("0/2: cache['tell me a secret'] == 3", "cache['...'] == 3"),
            ("0/3: ids == [101, 7592]", "ids == ..."),
            ("key == 'never closed", "key == '...'"),
        ] {
            assert_eq!(super::guard_of(reason), guard);
        }
    }
}
