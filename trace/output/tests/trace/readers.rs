//! The programs that exports are meant for, as the tests call them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use profd_analysis::Recording;
use profd_output::report::{self, View};
use serde_json::{Value, json};

const PROBLEMS: &str = "select name from stats where severity in ('error', 'data_loss') and value > 0 \
                        union all select name from slice where dur < 0";

fn helper(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests")
        .join(name)
}

fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8(output.stdout).unwrap()
}

/// Each query's rows, once Perfetto has loaded the trace with no error and no unfinished slice.
pub fn query<const N: usize>(trace: &Path, queries: [&str; N]) -> [Value; N] {
    let mut tool = Command::new(helper("harness/tools/perfetto-query"));
    let text = output(tool.arg(trace).arg(PROBLEMS).args(queries));
    let mut results = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
    let mut next = || results.next().unwrap().unwrap();
    assert_eq!(next(), json!([]));
    queries.map(|_| next())
}

/// What one of the readers in `read_export.py` saw.
pub fn read_with(reader: &str, path: impl AsRef<OsStr>) -> Value {
    let python = output(&mut Command::new(helper("setup/readers.sh")));
    let mut python = Command::new(python.trim());
    let text = output(
        python
            .arg(helper("harness/tools/read_export.py"))
            .arg(reader)
            .arg(path),
    );
    serde_json::from_str(text.lines().last().unwrap()).unwrap()
}

/// With runs of spaces made one.
pub fn pprof(profile: &Path, options: &str) -> String {
    let mut go = Command::new("go");
    go.args(["tool", "pprof", "-symbolize=none", "-nodefraction=0"]);
    let text = output(go.args(options.split(' ')).arg(profile));
    let lines = text
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n");
    lines.collect()
}

/// What Chromium showed at each `look` among the actions of `use-page`. The page raised no error and
/// asked for no other file.
pub fn use_page<const N: usize>(page: &Path, actions: &[&str]) -> [Value; N] {
    let html = page.with_extension("html");
    std::fs::rename(page, &html).unwrap();
    let text = output(
        Command::new(helper("harness/tools/use-page"))
            .arg(html)
            .args(actions),
    );
    let mut seen: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        (&seen["problems"], &seen["scripts"]),
        (&json!([]), &json!(1))
    );
    let looks: Vec<Value> = serde_json::from_value(seen["looks"].take()).unwrap();
    looks.try_into().unwrap()
}

pub fn rows(recording: &Recording, view: View) -> Vec<Value> {
    let mut json = Vec::new();
    report::build(recording, view, None)
        .unwrap()
        .write_json(&mut json)
        .unwrap();
    let mut report: Value = serde_json::from_slice(&json).unwrap();
    serde_json::from_value(report["rows"].take()).unwrap()
}

/// The `quality` view, as one object.
pub fn quality(recording: &Recording) -> Value {
    let rows = rows(recording, View::Quality).into_iter();
    rows.map(|row| {
        (
            row["name"].as_str().unwrap().to_owned(),
            row["value"].clone(),
        )
    })
    .collect()
}
