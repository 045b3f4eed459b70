"""Checks profd on a real GPU. It needs PyTorch with CUDA and a built profctl, and no network.

Each check prints PASS or FAIL with its figures. eBPF and root are used if they are there.
"""

import argparse
import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import job

PATIENCE_S = 300
TIME_TOLERANCE = 0.02


class Failure(Exception):
    pass


def require(condition, figures):
    if not condition:
        raise Failure(figures)
    return figures


def finished(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    require(done.returncode == 0, f"{shlex.join(command)} gave {done.returncode}:\n{done.stderr}")
    return done


def output_of(command):
    return finished(command).stdout


class Checks:
    ALL = ["against_torch_profiler", "nvtx", "graphs", "slowdown", "afterwards", "attach"]

    def __init__(self, options, directory):
        self.options = options
        self.out = f"{directory}/out"
        self.recording = ["--embedded", "--force", "-o", self.out]
        self.messages = ""

    def job(self, name):
        return [sys.executable, job.__file__, self.options.standin or "torch", name]

    def profctl(self, *words):
        return output_of([self.options.profctl, *words])

    def run(self, options, name):
        command = [self.options.profctl, "run", *self.recording, *options.split()]
        self.messages = finished([*command, "--", *self.job(name)]).stderr

    def rows(self, view):
        report = self.profctl("report", self.out, "--view", view, "--format", "json")
        return json.loads(report)["rows"]

    def export(self, *options):
        self.profctl("export", self.out, "-o", f"{self.out}/exported", *options)
        return Path(self.out, "exported").read_text()

    def events(self):
        return json.loads(self.export("--format", "chrome"))["traceEvents"]

    def share_under(self, function):
        """How much of the GPU's time was launched from this Python function."""
        lines = self.export("--format", "folded", "--metric", "gpu").splitlines()
        times = [(f"{function} (job.py:" in line, int(line.rsplit(" ", 1)[1])) for line in lines]
        return sum(ns for is_under, ns in times if is_under) / max(sum(ns for _, ns in times), 1)

    def run_training(self):
        schedule = f"--warmup {job.KEPT.start} --active {len(job.KEPT)}"
        self.run(f"--step-on nvtx:step {schedule}", "train")

    @contextlib.contextmanager
    def server(self, is_prepared):
        """Yields the job's pid, and a function that gives it a command."""
        exports = self.profctl("env").splitlines() if is_prepared else []
        variables = dict(shlex.split(line)[1].split("=", 1) for line in exports)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {**os.environ, **variables}
        with subprocess.Popen(self.job("serve"), env=environment, **pipes) as server:

            def ask(command):
                print(command, file=server.stdin, flush=True)
                return float(require_line(server))

            try:
                require_line(server)
                yield server.pid, ask
                server.stdin.close()
                require(server.wait(PATIENCE_S) == 0, f"the job ended with {server.returncode}")
            finally:
                server.kill()

    @contextlib.contextmanager
    def window(self, pid, *options):
        """Enters once kernels are being recorded."""
        Path(self.out, "capture.profd").unlink(missing_ok=True)
        command = [self.options.profctl, "record", *self.recording, "--pid", str(pid), *options]
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(command, stdout=log, stderr=log) as recorder:
                try:
                    deadline = time.monotonic() + 60
                    while recorder.poll() is None and time.monotonic() < deadline:
                        time.sleep(0.3)
                        with contextlib.suppress(Failure):
                            if self.rows("kernels"):
                                break
                    yield
                finally:
                    recorder.send_signal(signal.SIGINT)
            log.seek(0)
            self.messages = log.read()
            require(recorder.returncode == 0 and self.rows("kernels"), "nothing was recorded")

    def against_torch_profiler(self):
        theirs = json.loads(output_of(self.job("reference")).splitlines()[-1])
        self.run_training()
        rows = self.rows("kernels")
        count, total_ns = (sum(row[column] for row in rows) for column in ("count", "total_ns"))
        figures = f"{count} kernels in {total_ns} ns, against {len(theirs)} in {sum(theirs)} ns"
        is_close = abs(total_ns - sum(theirs)) <= TIME_TOLERANCE * sum(theirs)
        return require(count == len(theirs) > 0 and is_close, figures)

    def nvtx(self):
        self.run_training()
        steps = [row["step"] for row in self.rows("steps")]
        ranges = sum(event["name"] == "step" for event in self.events())
        # The backward pass is launched by a thread that runs no Python.
        share = self.share_under("train_step")
        figures = f"steps {steps}, {ranges} ranges, {share:.0%} of GPU time under train_step"
        return require(steps == list(job.KEPT) and ranges == len(steps) and share > 0.2, figures)

    def graphs(self):
        self.run("--step-on graph --wait 20 --warmup 10 --active 2 --repeat 3", "graphs")
        rows = self.rows("steps")
        steps = [row["step"] for row in rows if row["kernel_ns"] > 0]
        kernels = [event for event in self.events() if event.get("cat") == "kernel"]
        nodes = sum(bool(event["args"].get("graph id")) for event in kernels)
        share = self.share_under("graphs")
        figures = f"steps {steps}, {nodes} of {len(kernels)} kernels in graphs, {share:.0%} placed"
        # PyTorch may launch kernels of its own before a replay.
        is_whole = nodes == 6 * job.GRAPH_KERNELS and share == 1
        return require(steps == [30, 31, 62, 63, 94, 95] and is_whole, figures)

    def slowdown(self):
        measure = f"measure {0.3 if self.options.standin else 2}"
        with self.server(is_prepared=True) as (pid, ask):
            before = min(ask(measure) for _ in range(3))
            with self.window(pid):
                during = ask(measure)
            after = min(ask(measure) for _ in range(3))
        during_percent, after_percent = (100 * (ns / before - 1) for ns in (during, after))
        figures = f"{before:.0f} ns a launch, {during_percent:+.1f}% during a window, "
        figures += f"{after_percent:+.1f}% after it"
        return require(after_percent <= self.options.slowdown_limit, figures)

    def afterwards(self):
        with self.server(is_prepared=True) as (pid, ask):
            with self.window(pid):
                pass
            seen = ask("profile")
        return require(seen == job.BATCH, f"torch.profiler saw {seen:.0f} of {job.BATCH} kernels")

    def attach(self):
        shares = []
        with self.server(is_prepared=False) as (pid, _):
            for _ in range(3):
                with self.window(pid, "--attach"):
                    pass
                shares.append(self.share_under("launch_batch"))
        figures = "GPU time under launch_batch: " + ", ".join(f"{share:.1%}" for share in shares)
        return require(min(shares) > 0.99, figures)


def require_line(process):
    require(select.select([process.stdout], [], [], PATIENCE_S)[0], "the job hangs")
    line = process.stdout.readline()
    require(line, "the job ended early")
    return line


def describe_gpu():
    probe = "import torch; print(torch.cuda.get_device_name(), 'CUDA', torch.version.cuda)"
    try:
        return output_of([sys.executable, "-c", probe]).strip()
    except Failure as failure:
        cause = str(failure).strip().splitlines()[-1]
        sys.exit(f"no GPU that {sys.executable} can use through PyTorch ({cause})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profctl")
    parser.add_argument(
        "--standin",
        nargs="?",
        const="standin",
        choices=["standin", "cpu-torch"],
        help="rehearse on the CUDA stand-in, alone or under PyTorch's CPU operators",
    )
    parser.add_argument("--only", action="append", choices=Checks.ALL)
    parser.add_argument("--slowdown-limit", type=float, default=1, metavar="PERCENT")
    options = parser.parse_args()
    print("the CUDA stand-in, which is no GPU" if options.standin else describe_gpu(), flush=True)
    failures = 0
    for name in options.only or Checks.ALL:
        with tempfile.TemporaryDirectory() as directory:
            checks = Checks(options, directory)
            try:
                print(f"PASS {name}: {getattr(checks, name)()}", flush=True)
            except Exception as error:
                # Time on a GPU is dear, so no error keeps the other checks from running.
                failures += 1
                cause = error if isinstance(error, Failure) else traceback.format_exc()
                print(f"FAIL {name}: {cause}\n{checks.messages}", flush=True)
    sys.exit(1 if failures else 0)


main()
