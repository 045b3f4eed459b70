//! Memory that grows in a job whose samples of page faults miss the growth.

use profd_capture::model::*;
use profd_capture::proto::record::Kind;
use profd_capture::proto::{Retained, retained};
use serde_json::{Value, json};

use crate::findings::of_kind;
use crate::fixtures::*;

const MB: u64 = 1 << 20;
const SIDES: [Allocator; 2] = [Allocator::HeapPages, Allocator::Pages];

/// The findings of 80 steps that each keep `kept` bytes, and in which no block of `malloc` stays.
/// Each step has a sample in the heap and one elsewhere, which stand for the bytes in `weights`. All
/// are freed, but for one stray of 70 kB on the side that is given.
fn growth_with(stray: Option<Allocator>, kept: u64, weights: [u64; 2]) -> Value {
    let mut events = opening("node1", 0);
    events.push(Event::Record(Kind::Retained(Retained {
        process: 1,
        allocator: retained::Allocator::Malloc.into(),
        start_ns: 2000 * MS,
        end_ns: 2100 * MS,
        steps: 1,
        ..Default::default()
    })));
    let stack = [python("scratch", "/job/train.py", 3)];
    for number in 0..80 {
        let (start_ns, place) = (100 * MS * number, in_step(number));
        events.push(Event::Sample(sample(1, start_ns, &stack, place)));
        let page = |allocator, address, bytes, is_release| {
            Event::Allocation(Allocation {
                process: 1,
                time_ns: start_ns + if is_release { 50 * MS } else { 10 * MS },
                is_release,
                device: 0,
                memory: MemoryKind::Pageable,
                address,
                bytes,
                stack: stack.clone().into(),
                details: AllocationDetails {
                    allocator,
                    ..Default::default()
                },
                place,
            })
        };
        for (side, bytes) in SIDES.into_iter().zip(weights).filter(|one| one.1 > 0) {
            events.extend([false, true].map(|is_release| page(side, MB, bytes, is_release)));
        }
        events.extend(
            stray
                .filter(|_| number == 9)
                .map(|side| page(side, 2 * MB, 70_000, false)),
        );
        events.push(Event::Reading(Reading {
            process: 1,
            time_ns: start_ns + 90 * MS,
            metric: Metric::Memory(Level::Anonymous),
            value: 300 * MB + kept * number,
            place,
        }));
        events.push(step(number, 1, start_ns, start_ns + 100 * MS));
    }
    events.push(Event::Record(Kind::End(Default::default())));
    let columns = ["cause", "bytes_per_step", "confidence", "line"];
    of_kind(&Results::of(&[events]).open(), "memory_growth", &columns)
}

/// A stray changes nothing.
#[track_caller]
fn growth(kept: u64, weights: [u64; 2]) -> Value {
    let plain = growth_with(None, kept, weights);
    for (side, _) in SIDES.into_iter().zip(weights).filter(|one| one.1 == MB) {
        assert_eq!(growth_with(Some(side), kept, weights), plain, "{side:?}");
    }
    plain
}

#[test]
fn growth_that_the_heaps_samples_would_have_shown_is_not_fragmentation() {
    for weights in [[MB, 2000 * MB], [MB, MB], [MB, 0], [0, MB]] {
        for kept in [MB, 20 * MB] {
            let expected = json!([["pages", kept, "low", null]]);
            assert_eq!(growth(kept, weights), expected, "{weights:?}");
        }
        // So little may be a job that warms up.
        assert_eq!(growth(MB / 4, weights), json!([]), "{weights:?}");
    }
}

#[test]
fn growth_that_may_be_a_heap_that_settles_is_reported_only_when_large() {
    for weights in [[2000 * MB, MB], [2000 * MB, 2000 * MB], [0, 0]] {
        assert_eq!(growth(MB, weights), json!([]), "{weights:?}");
        let expected = json!([["fragmentation", 20 * MB, "low", null]]);
        assert_eq!(growth(20 * MB, weights), expected, "{weights:?}");
    }
}
