"""How much a profiler slows a step. One job runs on, and profilers come and go.

A period is only ever compared with its neighbours, as the machine's speed drifts by more than the
effect.
"""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from typing import Callable, ContextManager, Iterable, Iterator

from recording import seconds_after_last_step
from rig import Rig, losses, recording, run
from table import Figure, Row, interval, single, spread
from training import Training, training

PERIOD_S = 0.7
Profiler = Callable[[], ContextManager]


def period(seconds: float) -> tuple[float, float]:
    start = time.time()
    time.sleep(seconds)
    return start, time.time()


class Trials:
    """Each profiler's rounds, as percentages by which steps were slower."""

    def __init__(self, job: Training) -> None:
        self.job = job
        self.first_second: dict[str, list[float]] = defaultdict(list)
        self.steady: dict[str, list[float]] = defaultdict(list)
        self.ended: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, profiler: Profiler) -> None:
        before = period(PERIOD_S)
        start = time.time()
        with profiler():
            time.sleep(1)
            during = period(PERIOD_S)
            # The step that is under way must not count what stopping takes.
            self.job.step_ends(past=during[1])
        self.job.step_ends(past=time.time())
        periods = [before, (start, start + 1), during, period(PERIOD_S)]
        before_s, first_s, during_s, after_s = (self.job.mean_step_s(*each) for each in periods)
        self.first_second[name].append(100 * (first_s / before_s - 1))
        self.steady[name].append(100 * (2 * during_s / (before_s + after_s) - 1))
        self.ended[name].append(100 * (after_s / before_s - 1))


def alternated(job: Training, profiler: Profiler, rounds: Iterable[int]) -> Figure:
    """The profiler comes and goes every few steps, faster than the machine's speed drifts."""
    without, within = [job.next_steps_s(2)], []
    for _ in rounds:
        with profiler():
            within.append(job.next_steps_s(2))
        without.append(job.next_steps_s(2))
    triples = zip(without, within, without[1:])
    return interval((100 * (2 * on / (early + late) - 1) for early, on, late in triples), "%")


def switched(rig: Rig, job: Training, options: str = "") -> Figure:
    """Of one session that is paused and resumed."""
    with rig.daemon() as daemon:
        profctl = [rig.profctl, "--socket", daemon.socket]
        session = run([*profctl, "record", "--pid", job.pid, "--detach", *options.split()]).strip()
        time.sleep(1)
        run([*profctl, "pause", session])

        @contextlib.contextmanager
        def resumed() -> Iterator[None]:
            run([*profctl, "resume", session])
            yield
            run([*profctl, "pause", session])

        return alternated(job, resumed, rig.rounds(300))


def slowdown(rig: Rig) -> Iterator[Row]:
    lost = 0
    with training(rig) as job:
        yield Row("slowdown of a step, default settings", switched(rig, job), at_most=1.5)
        trials = Trials(job)
        for index in rig.rounds(42):
            trials.add("profd", lambda: recording(rig.record(job.pid)))
            lost += losses(rig.quality())
            if index % 2 == 0:
                trials.add("no profiler", contextlib.nullcontext)
            if index % 7 == 0:
                trials.add("perf", lambda: recording(job.perf(499)))
                trials.add("py-spy at 100 Hz", lambda: recording(job.py_spy(100)))
                trials.add("torch.profiler", lambda: job.torch_profiler("with_stack"))

    def row(what: str, rounds: dict[str, list[float]], **target: float) -> Row:
        figures = {name: interval(values, "%") for name, values in rounds.items()}
        return Row(what, figures.pop("profd"), figures, **target)

    yield row("  in whole sessions, beside the peers", trials.steady)
    yield row("  in a session's first second", trials.first_second)
    yield row("  once it has ended", trials.ended, is_none=True)
    yield Row("  lost or truncated", single(lost), at_most=0)


def operators(rig: Rig) -> Iterator[Row]:
    """The operator table, beside torch.profiler's with the same features."""
    modes = {"": "with_stack", "--record-shapes": "with_stack record_shapes"}
    tables: dict[str, list[float]] = defaultdict(list)
    report = [rig.profctl, "report", "--view", "ops", rig.out]
    lost = 0
    with training(rig) as job:
        steady = {"": switched(rig, job)}
        trials = Trials(job)
        for _ in rig.rounds(24):
            trials.add("shapes", lambda: recording(rig.record(job.pid, "--record-shapes")))
            lost += losses(rig.quality())
        steady["--record-shapes"] = interval(trials.steady["shapes"], "%")
        for features in (*modes.values(), "record_shapes"):
            steady[features] = alternated(job, lambda: job.torch_profiler(features), rig.rounds(40))
        for _ in rig.rounds(3):
            for options, features in modes.items():
                record = rig.record(job.pid, f"--warmup 3 --active 20 {options}")
                tables[options].append(seconds_after_last_step(rig, record, report))
                tables[features].append(job.torch_table_s(20, features))

    for options, features in modes.items():
        peer = f"torch.profiler {features}"
        beside = {peer: steady[features]}
        if options:
            beside["record_shapes alone"] = steady["record_shapes"]
        what = f"slowdown of a step, {options or 'default settings'}"
        most = steady[features].value / 3 if options else 1.5
        yield Row(what, steady[options], beside, at_most=most)
        ours, theirs = spread(tables[options], "s"), spread(tables[features], "s")
        yield Row("  last of 20 steps to the table", ours, {peer: theirs}, theirs.value / 10)
    yield Row("lost or truncated", single(lost), at_most=0)
