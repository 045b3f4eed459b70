"""Checks opportunities: records each wasteful job and its fixed twin, and compares them.

The job must have its row, the change must gain in each round and by 3% at the median, the gain
must stay within the row's bound, and the twin must not have the row. The two are recorded in turn
several times, and medians are compared.
Times are those of `profctl diff`, which leaves out the waits for CPUs that other programs hold.
"""

import json
import pathlib
import statistics
import subprocess
import sys
import tempfile

from findings import WORKLOADS, Recorder, mean_step_ns, parser_of, rows


def bound_ns(profctl: str, capture: pathlib.Path, cause: str) -> int:
    """0 if the summary has no such opportunity."""
    found = (row for row in rows(profctl, capture, "summary") if row["kind"] == "opportunity")
    return next((row["gain_high_ns"] for row in found if row["cause"] == cause), 0)


def steps_ns(profctl: str, job: pathlib.Path, twin: pathlib.Path) -> tuple[int, int]:
    words = [profctl, "diff", job, twin, "--format", "json"]
    step = json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["rows"][0]
    return step["before_ns"], step["after_ns"]


def check(profctl: str, rounds: list[pathlib.Path], name: str, cause: str) -> bool:
    jobs, twins = ([folder / f"{name}{end}" for folder in rounds] for end in ("", ":fixed"))
    pairs = [steps_ns(profctl, job, twin) for job, twin in zip(jobs, twins)]
    step_ns, twin_ns = map(statistics.median, zip(*pairs))
    bounds_ns = [
        bound_ns(profctl, job, cause) * own_ns / mean_step_ns(profctl, job)
        for job, (own_ns, _) in zip(jobs, pairs)
    ]
    gain_ns = statistics.median(before_ns - after_ns for before_ns, after_ns in pairs)
    most_ns = statistics.median(bounds_ns)
    is_gone = not any(bound_ns(profctl, twin, cause) for twin in twins)
    gains = all(after_ns < before_ns for before_ns, after_ns in pairs) and gain_ns > 0.03 * step_ns
    facts = [all(bounds_ns), gains, gain_ns <= most_ns, is_gone]
    times = "".join(f"{ns / 1e6:9.2f}" for ns in (step_ns, twin_ns, gain_ns, most_ns))
    print(f"{name:15}{cause:20}{times}" + "".join(f"{'yes' if f else 'NO':>7}" for f in facts))
    return all(facts)


def main() -> None:
    options = parser_of(__doc__).parse_intermixed_args()
    recorder = Recorder(options.profctl, options.python)
    recorder.command[-1] = WORKLOADS / "wasteful.py"
    jobs = json.loads(recorder.start("--list").communicate()[0])
    jobs = {name: jobs[name] for name in options.names or jobs}
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or pathlib.Path(scratch)
        rounds = [folder / f"round{number}" for number in range(options.rounds)]
        recorder.record_all(jobs, rounds)
        times = "".join(f"{title:>9}" for title in ("step ms", "twin", "gain", "at most"))
        facts = "".join(f"{title:>7}" for title in ("shown", "gains", "holds", "gone"))
        print(f"{'job':15}{'cause':20}{times}{facts}")
        results = [check(options.profctl, rounds, name, jobs[name]["blamed"]) for name in jobs]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
