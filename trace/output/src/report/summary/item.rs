//! One thing that the summary says: a sentence, an entry of a ranking, or a finding.

use profd_analysis::findings::{Cost, Finding};
use profd_analysis::replay::Gain;

use super::topic::Topic;
use crate::report::table::{Table, Value};

pub struct Item {
    pub topic: Topic,
    pub kind: String,
    pub text: String,
    pub time: Option<Time>,
    /// What the time is of, for an entry of a ranking.
    pub name: Option<String>,
    pub share: Option<f64>,
    pub cause: Option<&'static str>,
    /// With its number, which counts from 1.
    pub finding: Option<(u64, Finding)>,
}

#[derive(Clone, Copy)]
pub struct Time {
    pub total_ns: u64,
    pub step_ns: Option<u64>,
    pub is_sampled: bool,
}

impl Item {
    pub fn new(topic: Topic, text: String) -> Self {
        let kind = topic.kind().into();
        Self {
            topic,
            kind,
            text,
            time: None,
            name: None,
            share: None,
            cause: None,
            finding: None,
        }
    }

    pub fn note(kind: &str, text: String) -> Self {
        let kind = kind.into();
        Self {
            kind,
            ..Self::new(Topic::Note, text)
        }
    }

    pub fn of_finding(number: u64, finding: &Finding) -> Self {
        Self {
            kind: finding.kind.into(),
            name: Some(finding.name.clone()),
            cause: Some(finding.cause.wording().name),
            finding: Some((number, finding.clone())),
            ..Self::new(Topic::Finding, finding.text()).costing(finding.cost())
        }
    }

    pub fn measured(self, total_ns: u64) -> Self {
        self.timed(total_ns, false)
    }

    pub fn timed(mut self, total_ns: u64, is_sampled: bool) -> Self {
        self.time = Some(Time {
            total_ns,
            step_ns: None,
            is_sampled,
        });
        self
    }

    pub fn costing(mut self, cost: Cost) -> Self {
        self.time = Some(Time {
            total_ns: cost.total_ns().round() as u64,
            step_ns: cost.steps.map(|_| cost.step_ns.round() as u64),
            is_sampled: cost.is_sampled,
        });
        self.share = Some(cost.share);
        self
    }

    pub fn named(mut self, name: &str) -> Self {
        self.name = Some(name.into());
        self
    }

    fn finding(&self) -> Option<&Finding> {
        self.finding.as_ref().map(|(_, finding)| finding)
    }
}

/// The summary as JSON and CSV give it.
pub fn table(items: &[Item]) -> Table {
    let line = |item: &Item| item.finding()?.line.clone().filter(|line| line.number > 0);
    let words =
        |of: fn(&Finding) -> String| move |item: &&Item| Value::some_text(item.finding().map(of));
    let confidence = |one: &Finding| if one.is_tentative { "low" } else { "high" }.into();
    let gain = |of: fn(Gain) -> f64| {
        move |item: &&Item| {
            item.finding()
                .map_or(Value::Null, |one| Value::nanos(of(one.gain)))
        }
    };
    Table::of("summary", items)
        .data_only("kind", |item| Value::text(&item.kind))
        .data_only("text", |item| Value::text(&item.text))
        .data_only("total_ns", |item| {
            Value::Nanos(item.time.map_or(0, |time| time.total_ns))
        })
        .data_only("name", |item| Value::some_text(item.name.as_ref()))
        .data_only("percent", |item| {
            item.share.map_or(Value::Null, Value::share)
        })
        .data_only("source", |item| {
            item.time
                .map_or(Value::Null, |time| Value::source(time.is_sampled))
        })
        .data_only("step_ns", |item| {
            (item.time.and_then(|time| time.step_ns)).map_or(Value::Null, Value::Nanos)
        })
        .data_only("finding", |item| {
            Value::some_id(item.finding.as_ref().map(|one| one.0))
        })
        .data_only("cause", |item| Value::some_text(item.cause))
        .data_only("file", |item| {
            Value::some_text(line(item).map(|line| line.file.to_string()))
        })
        .data_only("line", |item| {
            Value::some_id(line(item).map(|line| line.number))
        })
        .data_only("confidence", words(confidence))
        .data_only("headline", words(Finding::headline))
        .data_only("evidence", words(Finding::evidence))
        .data_only("advice", words(|one| one.advice.into()))
        .data_only("gain_ns", gain(|gain| gain.ns))
        .data_only("gain_low_ns", gain(|gain| gain.low_ns))
        .data_only("gain_high_ns", gain(|gain| gain.high_ns))
        .data_only("rank", |item| {
            Value::some_id(item.finding().and_then(|one| one.rank))
        })
        .data_only("group", |item| {
            Value::some_text(item.finding().and_then(|one| one.group.clone()))
        })
        .data_only("ranks", |item| {
            let ranks = item
                .finding()
                .map(|one| &one.ranks)
                .filter(|ranks| !ranks.is_empty());
            Value::some_text(ranks.map(|ranks| format!("{ranks:?}")))
        })
        .finish("")
}
