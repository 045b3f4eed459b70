//! Short ways to write PyTorch traces. Times are in milliseconds.

use profd_analysis::Recording;
use profd_capture::model::{Call, Event};
use profd_capture::proto::record::Kind;
use profd_output::report::View;
use serde_json::{Value, json};

use crate::fixtures::encode;
use crate::kineto::Folder;
use crate::readers::rows;

#[derive(Clone)]
pub struct Trace {
    pub head: Value,
    pub pid: u32,
    pub events: Vec<Value>,
}

impl Default for Trace {
    fn default() -> Self {
        Self {
            head: json!({"schemaVersion": 1}),
            pid: 10,
            events: Vec::new(),
        }
    }
}

impl Trace {
    pub fn of_rank(rank: u32) -> Self {
        Self {
            head: json!({"distributedInfo": {"rank": rank}}),
            ..Self::default()
        }
    }

    /// Returns its arguments.
    pub fn span(&mut self, category: &str, name: &str, at: f64, length: f64) -> &mut Value {
        self.events.push(json!({
            "ph": "X", "cat": category, "name": name, "pid": self.pid, "tid": self.pid,
            "ts": 1e6 + 1000.0 * at, "dur": 1000.0 * length, "args": {},
        }));
        &mut self.events.last_mut().unwrap()["args"]
    }

    pub fn step(&mut self, number: u64, at: f64, length: f64) {
        let name = format!("ProfilerStep#{number}");
        self.span("user_annotation", &name, at, length);
    }

    /// A call, and the work that it launched. Each is a name, a start and a length.
    pub fn launch(&mut self, call: (&str, f64, f64), work: (&str, f64, f64)) -> &mut Value {
        let correlation = self.events.len() + 1;
        self.span("cuda_runtime", call.0, call.1, call.2)["correlation"] = correlation.into();
        let is_copy = work.0.starts_with("Memcpy") || work.0.starts_with("Copy");
        let category = if is_copy { "gpu_memcpy" } else { "kernel" };
        let arguments = self.span(category, work.0, work.1, work.2);
        *arguments = json!({"correlation": correlation, "device": 0, "stream": 7});
        arguments
    }

    pub fn kernel(&mut self, name: &str, launched: f64, at: f64, length: f64) -> &mut Value {
        self.launch(("cudaLaunchKernel", launched, 0.01), (name, at, length))
    }

    pub fn text(&self) -> String {
        let mut whole = self.head.clone();
        whole["traceEvents"] = self.events.clone().into();
        whole.to_string()
    }

    /// The trace, and the capture that profd would have made of the same job. That has neither the
    /// types nor the values of arguments.
    pub fn imported_and_live(&self, folder: &Folder) -> [Recording; 2] {
        let imported = self.open();
        let capture = &imported.captures[0];
        let records = [Kind::Header(capture.header.clone())]
            .into_iter()
            .chain(
                capture
                    .processes
                    .values()
                    .map(|one| Kind::Process(one.clone().into())),
            )
            .chain(capture.threads.values().cloned().map(Kind::Thread))
            .chain(capture.devices.values().cloned().map(Kind::Device));
        let events = capture
            .steps_and_events(None)
            .unwrap()
            .map(|event| match event.unwrap() {
                Event::Call(call) => Event::Call(Call {
                    types: "".into(),
                    values: "".into(),
                    ..call
                }),
                event => event,
            });
        let end = capture.end.clone().map(|end| Event::Record(Kind::End(end)));
        let events = Vec::from_iter(records.map(Event::Record).chain(events).chain(end));
        let path = folder.write("capture.profd", encode(&events));
        [imported, Recording::open(&[path]).unwrap()]
    }

    pub fn open(&self) -> Recording {
        Folder::default().import(self.text()).unwrap()
    }
}

pub fn open_all<'a>(traces: impl IntoIterator<Item = &'a Trace>) -> Recording {
    let folder = Folder::default();
    for (index, trace) in traces.into_iter().enumerate() {
        folder.write(&format!("{index}.json"), trace.text());
    }
    Recording::open(&[folder.path("")]).unwrap()
}

pub fn columns(recording: &Recording, view: View, names: &[&str]) -> Value {
    let row = |row: &Value| Value::from_iter(names.iter().map(|&name| row[name].clone()));
    rows(recording, view).iter().map(row).collect()
}

/// Each finding's kind, and its cost in a step in whole milliseconds.
pub fn findings(recording: &Recording) -> Vec<(String, u64)> {
    let rows = rows(recording, View::Summary).into_iter();
    let finding = |row: Value| {
        let ms = row["step_ns"].as_f64().unwrap() / 1e6;
        (row["kind"].as_str().unwrap().into(), ms.round() as u64)
    };
    Vec::from_iter(rows.filter(|row| !row["finding"].is_null()).map(finding))
}
