"""A job's own log of its rank, steps and phases, in nanoseconds of CLOCK_MONOTONIC.

    rank PID RANK
    step PID NUMBER HOOK END   the framework's own step has ended with its update, which ran its
                               last hook and then returned
    PHASE PID START END CPU    forward, backward, optimizer, evaluation or checkpoint, and the
                               time for which its thread ran
    ready PID                  start-up is over
"""

import contextlib
import os
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS = int(os.environ.get("STEPS", 200))
STEPS_TO_WARM_UP = 2
_starts, _hooks = {}, []
register_optimizer_step_post_hook(lambda *_: _hooks.append(time.monotonic_ns()))


def _write(word, *numbers):
    # One write for each line, as the ranks share the pipe.
    os.write(1, " ".join(map(str, (word, os.getpid(), *numbers))).encode() + b"\n")


def rank(number):
    _write("rank", number)


def step(number, end_ns=None):
    _write("step", number, _hooks[-1], end_ns or time.monotonic_ns())
    if number == STEPS_TO_WARM_UP:
        _write("ready")


def begin(name):
    _starts[name] = time.monotonic_ns(), time.thread_time_ns()


def end(name):
    start_ns, cpu_ns = _starts.pop(name)
    _write(name, start_ns, time.monotonic_ns(), time.thread_time_ns() - cpu_ns)


@contextlib.contextmanager
def phase(name):
    begin(name)
    yield
    end(name)
