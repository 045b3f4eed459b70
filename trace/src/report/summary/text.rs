//! The summary as text: a label on the left, and beside it a sentence or a ranking.

use crate::report::table::Value;
use crate::report::terminal::{self, WIDTH};

const LABEL_WIDTH: usize = 16;
const AMOUNTS_WIDTH: usize = 19;

pub fn label(kind: &str) -> &'static str {
    match kind {
        "target" => "Target",
        "marker" => "Marker",
        "steps" => "Steps",
        "step_times" => "  each",
        "cpu" => "CPU (sampled)",
        "user_line" => "  your lines",
        "user_function" => "  your functions",
        "native_function" => "  native code",
        "user_wait" => "Waiting at",
        "gpu_busy" => "GPU busy",
        "gpu_kernels" => "GPU kernels",
        "kernel" => "  longest",
        "gpu_copies" => "GPU copies",
        "stacks" => "Stacks",
        "lost" => "Lost",
        "end" => "End",
        _ => "Note",
    }
}

pub fn lines(rows: &[Vec<Value>]) -> Vec<String> {
    let width = WIDTH - LABEL_WIDTH - 2;
    let mut lines = Vec::new();
    let mut last_kind = None;
    for row in rows {
        let [kind, text, total, name, percent] = [0, 1, 2, 3, 4].map(|i| terminal::cell(&row[i]));
        let body = if percent.is_empty() {
            textwrap::fill(&text, width)
        } else {
            let name = terminal::shorten(&name, width - AMOUNTS_WIDTH);
            format!("{total:>9}  {percent:>6}  {name}")
        };
        let mut label = if last_kind.as_ref() == Some(&kind) {
            ""
        } else {
            label(&kind)
        };
        for line in body.lines() {
            lines.push(format!(
                "{:LABEL_WIDTH$}  {line}",
                std::mem::take(&mut label)
            ));
        }
        last_kind = Some(kind);
    }
    lines
}
