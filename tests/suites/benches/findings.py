"""Checks predicted gains: records each planted fault and its fixed twin, and compares them.

The speed of a shared machine drifts. So a fault and its twin are recorded in turn several times,
and the round with the median error stands for that fault.
"""

import argparse
import collections
import contextlib
import itertools
import json
import math
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

WORKLOADS = pathlib.Path(__file__).resolve().parents[2] / "fixtures/workloads"
SOURCES = ["faults.py", "reported_faults.py"]
SCHEDULE = ["--wait", "3", "--active", "24"]
# Left to itself, glibc can give one job twice the page faults of its twin.
ENVIRONMENT = os.environ | {
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "1073741824",
}

Comparison = collections.namedtuple("Comparison", "error holds is_named kind times_ns")


@contextlib.contextmanager
def cpus_awake():
    """A virtual CPU that has idled runs slower for seconds, and so would a job that waits much.

    These loops keep each CPU busy, and give way to any other thread at once.
    """
    loop = ["chrt", "--idle", "0", "sh", "-c", "while :; do :; done"]
    cpus = os.sched_getaffinity(0)
    loops = [subprocess.Popen(["taskset", "-c", str(cpu), *loop]) for cpu in cpus]
    try:
        yield
    finally:
        for one in loops:
            one.kill()
            one.wait()


class Recorder:
    def __init__(self, profctl, python):
        self.profctl, self.command, self.server = (
            profctl,
            [python, "-B", WORKLOADS / SOURCES[-1]],
            None,
        )

    def start(self, *arguments, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(
            [*self.command, *arguments], env=ENVIRONMENT | variables, text=True, **pipes
        )

    def tell(self, line):
        if not self.server:
            self.server = self.start()
            self.server.stdout.readline()
        print(line, file=self.server.stdin, flush=True)

    def end(self):
        if self.server:
            self.server.communicate()
        self.server = None

    def record_all(self, jobs, rounds):
        """Records each job and its twin in turn, once into each folder that lacks them."""
        with cpus_awake():
            for name, turn, end in itertools.product(jobs, rounds, ("", ":fixed")):
                if not (turn / f"{name}{end}").exists():
                    self.record(name + end, jobs[name]["ranks"], turn / f"{name}{end}")
        self.end()

    def record(self, name, ranks, out):
        jobs = []
        with tempfile.TemporaryDirectory() as scratch:
            if ranks == 1:
                self.tell(name)
            else:
                self.end()
                meeting = {"MEETING": f"file://{scratch}/meeting", "GLOO_SOCKET_IFNAME": "lo"}
                jobs = [self.start(name, RANK=str(rank), **meeting) for rank in range(ranks)]
            try:
                pids = ",".join(job.stdout.readline().split()[1] for job in jobs or [self.server])
                words = ["record", "--embedded", "--pid", pids, *SCHEDULE, "-o", out]
                subprocess.run([self.profctl, *words], check=True, capture_output=True)
            finally:
                for job in jobs:
                    job.kill()
                    job.wait()


def rows(profctl, capture, view):
    words = [profctl, "report", capture, "--view", view, "--format", "json"]
    return json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["rows"]


def mean_step_ns(profctl, capture):
    return statistics.fmean(
        row["total_ns"] for row in rows(profctl, capture, "steps") if not row["partial"]
    )


def is_blamed(finding, blamed, sources):
    for name in SOURCES:
        for number, text in enumerate((sources / name).read_text().splitlines(), 1):
            if text.endswith(f"  # {blamed}"):
                is_its_line = (
                    os.path.basename(finding.get("file") or ""),
                    finding.get("line"),
                ) == (name, number)
                return is_its_line or f"({name}:{number})" in finding["text"]
    return finding["kind"] == blamed


def compare(profctl, capture, blamed):
    step_ns, twin_ns = (mean_step_ns(profctl, f"{capture}{end}") for end in ("", ":fixed"))
    findings = [row for row in rows(profctl, capture, "summary") if row["finding"]]
    first = findings[0] if findings else {"kind": "none", "text": ""}
    gains_ns = (first.get(f"gain{end}_ns", 0) for end in ("", "_high", "_low"))
    predicted_ns, least_ns, most_ns = (step_ns - ns for ns in gains_ns)
    return Comparison(
        predicted_ns / twin_ns - 1,
        least_ns <= twin_ns <= most_ns,
        is_blamed(first, blamed, capture.parents[1]),
        first["kind"],
        (step_ns, twin_ns, predicted_ns, least_ns, most_ns),
    )


def typical(profctl, rounds, name, blamed):
    """Prints and returns the comparison of the round with the median error."""
    comparisons = sorted(compare(profctl, folder / name, blamed) for folder in rounds)
    one = comparisons[len(comparisons) // 2]
    times = "".join(f"{ns / 1e6:10.2f}" for ns in one.times_ns)
    verdicts = "".join(f"{'yes' if fact else 'NO':>6}" for fact in (one.holds, one.is_named))
    print(f"{name:28}{one.kind:18}{times}{one.error:+8.1%}{verdicts}")
    return abs(one.error), one.holds, one.is_named


def parser_of(description):
    """The arguments of a benchmark that records jobs and their twins."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("profctl")
    parser.add_argument("python")
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--keep", type=pathlib.Path, help="keep the captures here, and use those that are here"
    )
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the size of the batches")
    options = parser.parse_intermixed_args()
    ENVIRONMENT["SCALE"] = str(options.scale)
    recorder = Recorder(options.profctl, options.python)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or pathlib.Path(scratch)
        folder.mkdir(exist_ok=True)
        # Kept captures hold the line numbers of the day on which they were made.
        if not (folder / "faults.json").exists():
            (folder / "faults.json").write_text(recorder.start("--list").communicate()[0])
            for name in SOURCES:
                (folder / name).write_text((WORKLOADS / name).read_text())
        faults = json.loads((folder / "faults.json").read_text())
        faults = {name: faults[name] for name in options.names or faults}
        rounds = [folder / f"round{number}" for number in range(options.rounds)]
        recorder.record_all(faults, rounds)
        titles = "".join(
            f"{title:>10}" for title in ("step ms", "twin", "predicted", "least", "most")
        )
        print(f"{'fault':28}{'first finding':18}{titles}{'error':>8}{'holds':>6}{'line':>6}")
        results = [
            typical(options.profctl, rounds, name, faults[name]["blamed"]) for name in faults
        ]
        repeats = [
            abs(later / earlier - 1)
            for name in faults
            for earlier, later in itertools.pairwise(
                mean_step_ns(options.profctl, turn / f"{name}:fixed") for turn in rounds
            )
        ]
    errors, held, named = zip(*results)
    figures = [
        ("median error of the predicted step", statistics.median(errors), "at most", 0.05),
        (
            "90th percentile of that error",
            sorted(errors)[math.ceil(0.9 * len(errors)) - 1],
            "at most",
            0.15,
        ),
        ("bounds that hold the twin's step", statistics.fmean(held), "at least", 0.8),
        ("planted line in the first finding", statistics.fmean(named), "at least", 0.9),
    ]
    print(f"\nOver {len(results)} faults:")
    misses = 0
    for title, value, side, target in figures:
        is_met = value <= target if side == "at most" else value >= target
        misses += not is_met
        print(f"{title:38}{value:7.1%}   {side} {target:.0%}: {'met' if is_met else 'MISSED'}")
    if repeats:
        print(f"{'a twin against itself, at the median':38}{statistics.median(repeats):7.1%}")
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
