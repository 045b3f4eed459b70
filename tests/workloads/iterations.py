"""What the loops of the step tests share: a cue to start on, and a log of their iterations."""

import itertools
import sys
import time

numbers = itertools.count()


def await_cue():
    """Returns at a line of standard input, or at its end."""
    print("ready", flush=True)
    sys.stdin.readline()


def mark():
    """Logs the time between two iterations. Call it before each, and after the last."""
    sys.stdout.write(f"step {next(numbers)} {time.monotonic_ns()}\n")
    sys.stdout.flush()


def marked(items):
    mark()
    for item in items:
        yield item
        mark()
