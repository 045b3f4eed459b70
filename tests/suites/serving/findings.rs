//! What the summary and `diff` say of servers with known faults.

use profd_tests::{Job, Scratch, profctl};

use crate::{Summary, line, number, serve};

#[test]
fn an_idle_event_loop_is_no_finding_but_a_call_that_blocks_it_is() {
    let scratch = Scratch::default();
    serve(&scratch, "blocking", "");
    let summary = Summary::of(&scratch);
    assert_eq!(summary.first("event_loop_blocked")["line"], line("blocks"));
    for row in summary.0.iter().filter(|row| row["cause"] == "pipe") {
        assert_eq!(row["line"], line("starts"), "{row}");
    }
    assert!(number(summary.row("no_work"), "total_ns") >= 11 * 55_000_000);
}

#[test]
fn a_loop_that_waits_for_its_input_keeps_its_finding() {
    for (job, cause) in [("fed_by_queue", "queue"), ("fed_by_event_loop", "pipe")] {
        let scratch = Scratch::default();
        serve(&scratch, job, "");
        let summary = Summary::of(&scratch);
        assert_ne!(summary.row(cause)["line"], line("starts"), "{job}");
        assert!(summary.find("no_work").is_none(), "{job}");
    }
}

#[test]
fn a_spin_is_a_wait_for_its_producer() {
    let scratch = Scratch::default();
    let log = serve(&scratch, "spin", "");
    let summary = Summary::of(&scratch);
    let headline = summary.row("busy_wait")["headline"].to_string();
    assert!(headline.contains("next_message"), "{headline}");
    // On a busy machine the producer may not stand out, but no other may be named in its place.
    let producer = format!("for process {} ", log.logged("producer ")[0][0]);
    assert!(
        headline.contains(&producer) || headline.contains("while it waits."),
        "{headline}"
    );
}

#[test]
fn the_one_slow_request_in_fifty_names_what_only_it_called() {
    let scratch = Scratch::default();
    // A marker that is a coroutine is a request too.
    serve(&scratch, "tail", "--step-on py:serving.py:serve");
    let summary = Summary::of(&scratch);
    let finding = summary.first("slow_requests");
    assert!(
        finding["name"].as_str().unwrap().starts_with("rare_path "),
        "{finding}"
    );
    assert!(
        (100_000_000..200_000_000).contains(&number(finding, "gain_ns")),
        "{finding}"
    );
    assert_eq!(summary.row("latency")["count"], 50);
    assert!(!summary.causes().contains(&"pipe"));
    let report = Job::run(profctl("report out").current_dir(scratch.path(""))).succeeded();
    assert!(!report.stdout.contains("the median of steps"), "{report:?}");
    // A loop that loses its CPU can find that its timer is due, and not sleep at all.
    let steps = scratch.results().rows("steps");
    let whole = steps.iter().filter(|step| step["partial"] == false);
    let idle =
        whole.filter(|step| number(step, "total_ns") - number(step, "busy_ns") >= 10_000_000);
    assert!(idle.count() > steps.len() / 2, "{steps:?}");
    let mut export = profctl("export --format html -o page.html out");
    Job::run(export.current_dir(scratch.path(""))).succeeded();
    let page = std::fs::read_to_string(scratch.path("page.html")).unwrap();
    assert!(page.contains(r##"href="#request-0""##) && page.contains("&gt; rare_path"));
}

#[test]
fn requests_that_queue_for_a_lock_blame_its_line_and_not_the_main_thread() {
    let scratch = Scratch::default();
    serve(&scratch, "contended", "--request-on py:serving.py:handle");
    let summary = Summary::of(&scratch);
    let finding = summary
        .0
        .iter()
        .find(|row| row["per"] == "request")
        .unwrap();
    assert_eq!(
        (&finding["line"], &finding["kind"]),
        (&line("lock").into(), &"lock".into())
    );
}

#[test]
fn a_suspended_requests_time_goes_to_the_line_that_awaits() {
    let scratch = Scratch::default();
    serve(&scratch, "awaiting", "--request-on py:respond");
    assert_eq!(Summary::of(&scratch).first("await")["line"], line("fetch"));
}

#[test]
fn diff_sees_a_slower_handler_at_the_same_rate() {
    let [light, heavy] = ["light", "heavy"].map(|job| {
        let scratch = Scratch::default();
        serve(&scratch, job, "--request-on py:serving.py:serve");
        scratch
    });
    let diff = |before: &Scratch, after: &Scratch| {
        Job::run(profctl("diff --fail-above 5").args([before.path("out"), after.path("out")]))
    };
    let slower = diff(&light, &heavy).exited(1).said("regression");
    assert!(
        slower.stdout.contains("The request is") && slower.stdout.contains("p50"),
        "{}",
        slower.stdout
    );
    diff(&heavy, &light).succeeded();
}
