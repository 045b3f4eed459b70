//! The names in the script's data, each given once.

use profd_analysis::IndexSet;
use profd_capture::model::{Frame, FrameKind};
use profd_capture::names;
use profd_frameworks::code::UserCode;
use profd_frameworks::known::pytorch::MODULE_LABEL;
use profd_frameworks::operators;
use serde_json::{Value, json};

use crate::report::html;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Label {
    /// The class that gives it its colour.
    pub kind: &'static str,
    pub whole: String,
    /// What people call it, such as `aten::add_` for `at::_ops::add__Tensor::call`.
    pub short: Option<String>,
}

impl Label {
    pub fn new(kind: &'static str, name: &str) -> Self {
        Self {
            kind,
            whole: html::plain(name),
            short: html::short_name(name),
        }
    }

    pub fn of_frame(frame: &Frame, user_code: &UserCode) -> Self {
        let layer = frame.function.strip_prefix(MODULE_LABEL);
        let operator = operators::operator(frame);
        let kind = match frame.kind {
            _ if layer.is_some() => "layer",
            _ if operator.is_some() => "operator",
            FrameKind::Python if user_code.holds(frame) => "user",
            FrameKind::Python => "library",
            FrameKind::Kernel => "linux",
            _ => "native",
        };
        let label = Self::new(kind, &names::frame(frame));
        let known_as = layer.or(operator.as_ref().map(|one| &*one.name));
        let known_as = known_as
            .map(html::plain)
            .filter(|name| *name != label.whole);
        Self {
            short: known_as.or(label.short),
            ..label
        }
    }

    /// About what it adds to the page.
    pub fn bytes(&self) -> usize {
        16 + self.whole.len() + self.short.as_ref().map_or(0, String::len)
    }
}

#[derive(Default)]
pub struct Labels(IndexSet<Label>);

impl Labels {
    pub fn id(&mut self, label: Label) -> usize {
        self.0.insert_full(label).0
    }

    pub fn get(&self, id: usize) -> &Label {
        &self.0[id]
    }

    pub fn to_json(&self) -> Value {
        let row = |label: &Label| match &label.short {
            Some(short) => json!([label.kind, label.whole, short]),
            None => json!([label.kind, label.whole]),
        };
        self.0.iter().map(row).collect()
    }
}
