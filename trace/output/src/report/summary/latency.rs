//! The items that say how long a server's requests take.

use std::cmp::Reverse;

use profd_analysis::requests::Latency;
use profd_analysis::{Selection, units};

use super::item::{Item, Percentiles};
use super::topic::Topic;

const MAX_SHOWN: usize = 3;
const MAX_NAMES: usize = 100;

/// All requests together and then, if they have several names, each name by the time that it takes.
pub fn items(selection: Selection<'_>) -> Vec<Item> {
    let Some(all) = Latency::of(selection.whole_requests()) else {
        return Vec::new();
    };
    let mut names = Vec::from_iter(Latency::by_name(selection.whole_requests()));
    if let [(name, _)] = names[..] {
        return vec![item(Topic::Latency, Some(name), &all)];
    }
    names.sort_by_key(|(_, latency)| Reverse(latency.total_ns()));
    let each = names.iter().take(MAX_NAMES).enumerate();
    let each = each.map(|(at, (name, latency))| {
        item(Topic::NameLatency, Some(name), latency)
            .named(name)
            .shown_if(at < MAX_SHOWN)
    });
    [item(Topic::Latency, None, &all)]
        .into_iter()
        .chain(each)
        .collect()
}

fn item(topic: Topic, name: Option<&str>, latency: &Latency) -> Item {
    let lengths_ns = [0.5, 0.9, 0.99, 1.0].map(|share| latency.quantile_ns(share));
    let [p50, p90, p99, max] = lengths_ns.map(units::duration);
    let (count, name) = (
        latency.count() as u64,
        name.map(|name| units::shorten(name, 40)),
    );
    let text = match (topic, name) {
        (Topic::NameLatency, Some(name)) => format!("{count} to {name}: median {p50}, p99 {p99}"),
        (_, Some(name)) => {
            format!("{count} to {name}: median {p50}, p90 {p90}, p99 {p99}, longest {max}")
        }
        (_, None) => format!("{count}: median {p50}, p90 {p90}, p99 {p99}, longest {max}"),
    };
    Item {
        percentiles: Some(Percentiles { count, lengths_ns }),
        ..Item::new(topic, text).timed(latency.total_ns(), latency.is_sampled)
    }
}
