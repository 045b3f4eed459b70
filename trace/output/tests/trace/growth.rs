//! Memory that grows in a job whose sampled pages are all freed again.

use profd_capture::model::*;
use profd_capture::proto::record::Kind;
use profd_capture::proto::{Retained, retained};
use serde_json::{Value, json};

use crate::findings::of_kind;
use crate::fixtures::*;

const MB: u64 = 1 << 20;

/// The findings of 80 steps that each keep `kept` bytes, and in which no block of `malloc` stays.
/// Each step has a sample in the heap and one elsewhere, which stand for the bytes in `weights`.
fn growth(kept: u64, weights: [u64; 2]) -> Value {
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
        let allocators = [Allocator::HeapPages, Allocator::Pages];
        for (address, (allocator, bytes)) in (1..).zip(allocators.into_iter().zip(weights)) {
            events.extend([(10, false), (50, true)].map(|(ms, is_release)| {
                Event::Allocation(Allocation {
                    process: 1,
                    time_ns: start_ns + ms * MS,
                    is_release,
                    device: 0,
                    memory: MemoryKind::Pageable,
                    address: address * MB,
                    bytes,
                    stack: stack.clone().into(),
                    details: AllocationDetails {
                        allocator,
                        ..Default::default()
                    },
                    place,
                })
            }));
        }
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

#[test]
fn growth_that_the_heaps_samples_would_have_shown_is_not_fragmentation() {
    for kept in [MB, 20 * MB] {
        let expected = json!([["pages", kept, "low", null]]);
        assert_eq!(growth(kept, [MB, 2000 * MB]), expected);
    }
}

#[test]
fn growth_that_may_be_a_heap_that_settles_is_reported_only_when_large() {
    let weights = [2000 * MB, MB];
    assert_eq!(growth(MB, weights), json!([]));
    let expected = json!([["fragmentation", 20 * MB, "low", null]]);
    assert_eq!(growth(20 * MB, weights), expected);
    // The heap's samples could have missed so little too.
    assert_eq!(growth(MB, [100 * MB, 2000 * MB]), json!([]));
}
