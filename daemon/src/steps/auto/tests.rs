use super::*;

/// `A` to `C` are optimizers, `a` to `c` lines that run a backward pass, `j` and `k` jitted
/// functions, `x` and `y` loaders, and digits operators. At `.` the job idles.
fn firing(letter: char, time_ns: u64) -> Firing {
    let rank = match letter {
        'A'..='C' => Rank::Update,
        'a'..='c' => Rank::Backward,
        'j' | 'k' => Rank::ModelCall,
        'x' | 'y' => Rank::Batch,
        _ => Rank::Operator,
    };
    let identity = letter.into();
    Firing {
        source: Source { rank, identity },
        time_ns,
        name: letter.to_string().into(),
    }
}

fn boundaries(best: Rank, script: &str) -> String {
    let mut chooser = Chooser::default();
    for (time_ns, letter) in (0..).zip(script.replace(' ', "").chars()) {
        match letter {
            '.' => chooser.decide(best),
            _ => chooser.fire(firing(letter, time_ns), best),
        }
    }
    chooser.finish(best);
    assert!(
        chooser
            .boundaries
            .is_sorted_by(|a, b| a.time_ns < b.time_ns)
    );
    chooser.boundaries.iter().map(|one| &*one.name).collect()
}

#[test]
fn each_iteration_of_a_pytorch_loop_gives_one_boundary() {
    for (what, script, expected) in [
        ("plain", "xaA xaA xaA", "AAA"),
        ("accumulation", "xaxaxaA xaxaxaA", "AA"),
        ("no_sync", "aaabA aaabA aaabA aaabA", "AAAA"),
        ("prefetch", "xxxxaaaaA xxxxaaaaA", "AA"),
        ("two optimizers", "aAbB aAbB aAbB", "AAA"),
        ("a skipped update", "aA aA a a a aA", "AAA"),
        ("by hand", "xa xa xa", "aaa"),
        ("by hand, with a penalty", "xab xab xab", "aaa"),
        ("evaluation", "xxxx", "xxxx"),
        ("two loaders", "xy xy xy", "xxx"),
        ("one batch", "x", "x"),
        ("validation", "xaA xaA yyyy xaA xaA", "AAAA"),
    ] {
        assert_eq!(boundaries(Rank::Update, script), expected, "{what}");
    }
}

#[test]
fn another_marker_takes_over_from_its_first_firing() {
    for (script, expected) in [
        ("aA aA aA bB bB bB", "AAABBB"),
        ("aAbB aAbB aAbB bB bB bB", "AAABBB"),
        ("bB aA aA aA bB aA aA aA", "BAAAAAA"),
        ("xaA xaA yyy", "AA"),
        ("aA aA bbb ccc", "AAbbbccc"),
        ("aA aA bbb cccc", "AAbbbcccc"),
        ("aA aA bbb xcA xcA", "AAbbbAA"),
        ("aA aA bbb aA aA", "AAbbbAA"),
        ("aA aA bbb . ccccA ccccA", "AAbbbAA"),
        ("yyy . xaxaA xaxaA", "yyyAA"),
    ] {
        assert_eq!(boundaries(Rank::Update, script), expected, "{script}");
    }
}

#[test]
fn what_runs_once_or_many_times_a_call_is_passed_over() {
    assert_eq!(boundaries(Rank::ModelCall, "k xj xj xj k xj"), "jjjj");
    assert_eq!(boundaries(Rank::Operator, "1223 1223 1223"), "111");
    assert_eq!(boundaries(Rank::Operator, "223 1223 1223 1223"), "3333");
}

#[test]
fn a_steady_loop_leaves_nothing_pending() {
    let mut chooser = Chooser::default();
    for (time_ns, letter) in (0..).zip("xaxaAbB".repeat(4).chars()) {
        chooser.fire(firing(letter, time_ns), Rank::Update);
        assert!(time_ns < 14 || chooser.pending().is_empty());
    }
}

#[test]
fn patience_is_longer_in_time_and_shorter_in_count_for_slow_steps() {
    let passes_awaited = |step_ns: u64| {
        let mut chooser = Chooser::default();
        (1..).find(|count| {
            chooser.fire(firing('a', count * step_ns), Rank::Update);
            chooser.is_out_of_patience(Rank::Update)
        })
    };
    let steps_ns = [SECOND / 100, SECOND / 10, SECOND];
    assert_eq!(steps_ns.map(passes_awaited), [448, 142, 46].map(Some));
}
