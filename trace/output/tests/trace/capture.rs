use std::sync::Arc;

use fastrand::Rng;
use profd_capture::model::*;
use profd_capture::proto::record::Kind;
use profd_capture::{Encoder, Error, Reader, proto};

use crate::fixtures::*;

fn decode(bytes: &[u8]) -> Result<Vec<Event>, Error> {
    Reader::new(bytes)?.collect()
}

fn random_event(rng: &mut Rng, names: &[String]) -> Event {
    let mut number = || rng.u64(..) >> rng.u32(1..64);
    let (start_ns, length_ns, big, small) = (number() / 2, number() / 2, number(), number() as u32);
    let step = rng.bool().then_some(StepId {
        process: small,
        number: big,
    });
    let place = StepPosition {
        cycle: rng.u32(..),
        step,
    };
    let name = &names[rng.usize(..names.len())];
    let inlined = Frame {
        inlined: true,
        offset: big,
        ..native(name)
    };
    let frames = &[
        python("f", name, small),
        inlined,
        frame(FrameKind::Kernel, name),
    ][..rng.usize(..=3)];
    let end_ns = start_ns + length_ns;
    match rng.u8(..8) {
        0 => Event::Sample(Sample {
            outcome: Outcome::Recovered,
            autograd: Default::default(),
            ..sample(small, u64::MAX - big, frames, place)
        }),
        1 => Event::Wait(Wait {
            thread: small,
            start_ns,
            end_ns,
            state: WaitState::Gil,
            stack: frames.into(),
            outcome: Outcome::Truncated,
            autograd: Default::default(),
            waker: rng.bool().then_some(small),
            place,
        }),
        2 => range(start_ns, end_ns, name, place),
        3 => call(start_ns, name, big, place),
        4 => gpu(start_ns, length_ns, kernel(name), big, place),
        5 => gpu(start_ns, length_ns, upload(big), big, place),
        6 => gpu(
            start_ns,
            length_ns,
            GpuWork::Memset { bytes: big },
            0,
            place,
        ),
        _ => window(small, start_ns, end_ns),
    }
}

/// Each chunk's events and bytes.
fn random_chunks(seed: u64, chunks: usize) -> Vec<(Vec<Event>, Vec<u8>)> {
    let (mut rng, mut encoder, names) = (Rng::with_seed(seed), Encoder::new(), hostile_names());
    let chunk = |_| {
        let events: Vec<_> = (0..8)
            .map(|_| random_event(&mut rng, &names[..9]))
            .collect();
        events.iter().for_each(|event| encoder.push(event));
        (events, encoder.flush())
    };
    (0..chunks).map(chunk).collect()
}

fn joined(chunks: &[(Vec<Event>, Vec<u8>)]) -> (Vec<Event>, Vec<u8>) {
    let (events, bytes): (Vec<_>, Vec<_>) = chunks.iter().cloned().unzip();
    (events.concat(), bytes.concat())
}

fn is_damage_note(event: &Event) -> bool {
    matches!(event, Event::Record(Kind::Note(note)) if note.kind == "damaged_chunk")
}

#[test]
fn events_come_back_in_order_across_dictionary_restarts() {
    let (events, bytes) = joined(&random_chunks(1, 400));
    assert_eq!(decode(&bytes).unwrap(), events);
}

#[test]
fn only_the_first_flush_gives_bytes_with_nothing_pushed() {
    let mut encoder = Encoder::new();
    assert!(encoder.flush().starts_with(FILE_HEADER));
    assert!(encoder.flush().is_empty());
}

#[test]
fn a_file_cut_at_any_byte_gives_its_whole_chunks() {
    let chunks = random_chunks(2, 3);
    let (_, bytes) = joined(&chunks);
    for cut in 0..=bytes.len() {
        let prefixes = (0..=chunks.len()).map(|count| joined(&chunks[..count]));
        let (expected, _) = prefixes
            .take_while(|(_, bytes)| bytes.len() <= cut)
            .last()
            .unwrap();
        assert_eq!(decode(&bytes[..cut]).unwrap(), expected, "cut at {cut}");
    }
}

#[test]
fn damage_at_any_byte_of_a_chunk_is_reported_and_costs_only_that_chunk() {
    let chunks = random_chunks(3, 3);
    let (_, sound) = joined(&chunks);
    for at in (0..chunks[1].1.len()).map(|at| at + chunks[0].1.len()) {
        let mut bytes = sound.clone();
        bytes[at] ^= 0x10;
        let events = decode(&bytes).unwrap();
        assert_eq!(events[..8], chunks[0].0, "byte {at}");
        assert!(is_damage_note(&events[8]), "byte {at}");
        assert_eq!(events.len(), 8 + 2 + 8, "byte {at}");
    }
}

#[test]
fn a_missing_chunk_shifts_no_names() {
    let mut encoder = Encoder::new();
    let named = |name| range(0, 1, name, in_step(0));
    let [first, _, third] = [["a", "a"], ["b", "b"], ["b", "c"]].map(|names| {
        names
            .into_iter()
            .for_each(|name| encoder.push(&named(name)));
        encoder.flush()
    });
    let events = decode(&[first, third].concat()).unwrap();
    assert!(is_damage_note(&events[2]));
    assert_eq!(events[4..], [named("[damaged]"), named("c")]);
}

#[test]
fn unknown_kinds_of_events_and_records_are_skipped() {
    let order = [0x42, 3, 99, 0, 0];
    let record_of_field_100 = [0x4a, 3, 0xa2, 0x06, 0];
    let empty_end_record = [0x4a, 2, 0x5a, 0];
    let payload = [&order[..], &record_of_field_100, &empty_end_record].concat();
    let end = Event::Record(Kind::End(proto::End::default()));
    assert_eq!(decode(&file_with(&payload)).unwrap(), [end]);
}

#[test]
fn other_files_are_refused_by_name() {
    let refusal = |bytes: &[u8]| decode(bytes).unwrap_err().to_string();
    assert!(refusal(b"\x89PROFD\r\n\x02\0\0\0").contains("version 2, newer"));
    assert!(refusal(b"{\"traceEvents\": []}").contains("a JSON file"));
    assert!(refusal(b"\x1f\x8b\x08").contains("a gzip file"));
    assert!(refusal(&file_with(&vec![0; 32 << 20])).contains("decompression bomb"));
}

#[test]
fn oversized_events_still_make_a_readable_file() {
    let wide: Vec<_> = (0..120)
        .map(|n| native(&format!("{n}{}", "T".repeat(100_000))))
        .collect();
    let mut deep = vec![native("recurse"); 10_000];
    (deep[0], deep[9_999]) = (native("root"), native("leaf"));
    let command = vec!["x".repeat(100_000); 100];
    let mut events = [wide, deep]
        .map(|frames| Event::Sample(sample(1, 0, &frames, in_step(0))))
        .to_vec();
    events.push(Event::Record(Kind::Process(Box::new(proto::Process {
        command,
        ..Default::default()
    }))));
    let read = decode(&encode(&events)).unwrap();
    let [
        wide,
        Event::Sample(deep),
        Event::Record(Kind::Process(process)),
    ] = &read[..]
    else {
        panic!("{} events of other kinds", read.len());
    };
    assert!(*wide == events[0]);
    let names = [0, 2047, 4094].map(|index| &*deep.stack[index].function);
    assert_eq!(names, ["root", "[frames omitted]", "leaf"]);
    assert_eq!(process.command[1], "[arguments omitted]");
}

#[test]
fn a_long_noisy_recording_takes_under_8_bytes_an_event_in_small_chunks() {
    const ROUNDS: u64 = 50_000;
    let (mut rng, mut encoder, mut flushes) = (Rng::with_seed(5), Encoder::new(), Vec::new());
    let stack = |n: u32| {
        (0..60)
            .map(|depth| native(&format!("f{}", n >> (60 - depth).min(31))))
            .collect()
    };
    let stacks: Vec<Stack> = (0..2000).map(stack).collect();
    for round in 0..ROUNDS {
        let (time_ns, place) = (round * 2 * MS + rng.u64(..20_000), in_step(round / 500));
        let stack = Arc::clone(&stacks[rng.usize(..stacks.len())]);
        encoder.push(&Event::Sample(Sample {
            stack,
            ..sample(rng.u32(..4), time_ns, &[], place)
        }));
        encoder.push(&call(
            time_ns + rng.u64(..20_000),
            "cudaLaunchKernel",
            round,
            place,
        ));
        let work = kernel(&format!("kernel{}", round % 300));
        encoder.push(&gpu(
            time_ns + rng.u64(..20_000),
            rng.u64(..200_000),
            work,
            round,
            place,
        ));
        if encoder.is_full() {
            flushes.push(encoder.flush());
        }
    }
    flushes.push(encoder.flush());
    assert!(flushes.len() > 2 && flushes.iter().all(|bytes| bytes.len() < 1 << 20));
    let bytes_per_event = flushes.concat().len() as f64 / (3 * ROUNDS) as f64;
    println!("{bytes_per_event:.1} bytes an event");
    assert!(bytes_per_event < 8.0);
}
