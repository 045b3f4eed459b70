//! The summary for reading: a label on the left, and beside it sentences or a ranking.

use super::row::field;
use crate::report::table::Value;
use crate::report::terminal::{self, WIDTH};

const LABEL_WIDTH: usize = 16;
const AMOUNTS_WIDTH: usize = 19;
const SCREEN_LINES: usize = 30;
/// Longer text is cut in the middle, so that no name can push the rest off the screen.
const MAX_SENTENCE_WIDTH: usize = 320;

/// Each kind's label, in the order shown. Where a screen is too small, the kinds with a number give
/// way, the highest first.
const KINDS: [(&str, &str, usize); 26] = [
    ("target", "Target", 0),
    ("marker", "Marker", 0),
    ("steps", "Steps", 0),
    ("step_times", "  each", 3),
    ("start_up", "", 0),
    ("anatomy", "Time goes to", 0),
    ("step_line", "  by line", 1),
    ("gpu_anatomy", "On the GPU", 0),
    ("nothing_recorded", "Nothing recorded", 0),
    ("too_little_evidence", "Caution", 0),
    (FINDING, "", 0),
    ("no_findings", "Findings", 0),
    ("busy_machine", "Busy machine", 0),
    ("cpu", "CPU (sampled)", 6),
    ("user_line", "  your lines", 7),
    ("user_function", "  your functions", 11),
    ("native_function", "  native code", 8),
    ("user_wait", "Waiting at", 10),
    ("gpu_busy", "GPU busy", 2),
    ("gpu_kernels", "GPU kernels", 4),
    ("kernel", "  longest", 5),
    ("gpu_copies", "GPU copies", 9),
    ("stacks", "Stacks", 12),
    ("lost", "Lost", 0),
    ("end", "End", 0),
    (NOTE, "Note", 0),
];
const FINDING: &str = "a finding";
const NOTE: &str = "a note";
/// These cover the start of the process too, which would drown what the steps do.
const WITH_START_UP: [&str; 4] = ["user_line", "user_function", "native_function", "user_wait"];

/// Rows that share a label.
pub struct Block {
    kind: usize,
    pub label: String,
    pub parts: Vec<Part>,
}

pub enum Part {
    Sentence(String),
    Headline(String),
    /// A time, a percentage and a name.
    Entry([String; 3]),
}

impl Block {
    pub fn is_finding(&self) -> bool {
        KINDS[self.kind].0 == FINDING
    }
}

pub fn blocks(rows: &[Vec<Value>]) -> Vec<Block> {
    let position = |kind: &str| KINDS.iter().position(|known| known.0 == kind);
    let mut blocks = Vec::<Block>::new();
    for row in rows {
        let cell = |column| terminal::cell(field(row, column));
        let time = Some(cell("step_ns")).filter(|time| !time.is_empty());
        let is_finding = !cell("finding").is_empty();
        let kind = position(&if is_finding {
            FINDING.into()
        } else {
            cell("kind")
        });
        let kind = kind.or(position(NOTE)).unwrap_or_default();
        if is_finding {
            let each = if time.is_some() { "/step" } else { "" };
            let parts = vec![
                Part::Headline(cell("headline")),
                Part::Sentence(cell("evidence")),
                Part::Sentence(format!("Try: {}.", cell("advice"))),
            ];
            let time = time.unwrap_or_else(|| cell("total_ns"));
            let label = format!("{}. {time}{each}\n   {}", cell("finding"), cell("percent"));
            blocks.push(Block { kind, label, parts });
            continue;
        }
        let at = blocks
            .iter()
            .position(|block| block.kind == kind)
            .unwrap_or_else(|| {
                let (label, parts) = (KINDS[kind].1.into(), Vec::new());
                blocks.push(Block { kind, label, parts });
                blocks.len() - 1
            });
        let [time, percent, name] = [
            time.unwrap_or_else(|| cell("total_ns")),
            cell("percent"),
            cell("name"),
        ];
        let parts = &mut blocks[at].parts;
        match parts.last_mut() {
            _ if name.is_empty() => parts.push(Part::Sentence(cell("text"))),
            _ if !KINDS[kind].0.ends_with("anatomy") => {
                parts.push(Part::Entry([time, percent, name]))
            }
            _ if percent == "0.0%" => {}
            // No line breaks inside a part.
            last => {
                let part = format!("{name} {time} ({percent})").replace(' ', "\u{a0}");
                match last {
                    Some(Part::Sentence(parts)) => *parts += &format!(", {part}"),
                    _ => parts.push(Part::Sentence(part)),
                }
            }
        }
    }
    blocks.sort_by_key(|block| block.kind);
    blocks
}

pub fn lines(rows: &[Vec<Value>]) -> Vec<String> {
    let mut blocks = blocks(rows);
    if blocks.iter().any(|block| KINDS[block.kind].0 == "start_up") {
        blocks.retain(|block| !WITH_START_UP.contains(&KINDS[block.kind].0));
    }
    loop {
        let mut lines = Vec::new();
        for (at, block) in blocks.iter().enumerate() {
            let follows_finding = at > 0 && blocks[at - 1].is_finding();
            lines.extend((block.is_finding() != follows_finding).then(String::new));
            lines.extend(block_lines(block));
        }
        let spare = (0..blocks.len()).max_by_key(|&at| KINDS[blocks[at].kind].2);
        match spare.filter(|&at| KINDS[blocks[at].kind].2 > 0) {
            Some(at) if lines.len() > SCREEN_LINES => _ = blocks.remove(at),
            _ => return lines,
        }
    }
}

fn block_lines(block: &Block) -> Vec<String> {
    let width = WIDTH - LABEL_WIDTH - 2;
    let body = block.parts.iter().map(|part| match part {
        Part::Sentence(text) | Part::Headline(text) if block.is_finding() => {
            textwrap::fill(&terminal::shorten(text, MAX_SENTENCE_WIDTH), width)
        }
        Part::Sentence(text) | Part::Headline(text) => {
            textwrap::fill(text, width).replace('\u{a0}', " ")
        }
        Part::Entry([time, percent, name]) => {
            let name = terminal::shorten(name, width - AMOUNTS_WIDTH);
            format!("{time:>9}  {percent:>6}  {name}")
        }
    });
    let mut labels = block.label.lines();
    let body = Vec::from_iter(body).join("\n");
    let lines = body
        .lines()
        .map(|line| format!("{:LABEL_WIDTH$}  {line}", labels.next().unwrap_or_default()));
    lines.collect()
}
