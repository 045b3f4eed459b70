"""What a check uses to start jobs, record them and read the results."""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import job

LOSSES = """records_lost records_untimed records_mistimed launches_without_record
    graphs_unconfirmed""".split()


class Failure(Exception):
    pass


class Skipped(Exception):
    pass


def require(condition, figures):
    if not condition:
        raise Failure(figures)
    return figures


def answers_in(output):
    """Libraries print too, so a job's answers have a prefix."""
    lines = (line.partition(job.ANSWER) for line in output.splitlines())
    return [json.loads(answer) for _, prefix, answer in lines if prefix]


class Server:
    """A job that works until it is given a command."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def hear(self):
        for line in self.process.stdout:
            for answer in answers_in(line):
                return answer
        raise Failure(f"the job ended early, with {self.process.wait()}")

    def ask(self, command):
        print(command, file=self.process.stdin, flush=True)
        return self.hear()


class Rig:
    """Serves one check. Each recording has a folder of its own, and all output goes to a log."""

    def __init__(self, options, directory):
        self.options, self.directory = options, directory
        directory.mkdir()
        self.log = directory / "output.log"
        self.recordings, self.messages = 0, ""
        self.processes, self.has_ended = [], False
        # For every process that the check starts.
        self.variables = {}

    def write_down(self, text):
        with open(self.log, "a") as log:
            print(text, file=log)

    def last_words(self):
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        return "\n".join(f"    {line[:300]}" for line in lines[-15:])

    @contextlib.contextmanager
    def started(self, command, variables=(), **streams):
        """Ends the process and all that it started, whatever happens."""
        require(not self.has_ended, "the check is over")
        environment = {**os.environ, **self.variables, **dict(variables)}
        options = {"text": True, "errors": "replace", "start_new_session": True, **streams}
        with subprocess.Popen(command, env=environment, **options) as process:
            self.processes.append(process)
            try:
                yield process
            finally:
                self.processes.remove(process)
                end(process)

    def write_down_stacks(self):
        """Says where the processes are stuck. A job prints its Python stacks on SIGUSR1."""
        sessions = {process.pid for process in self.processes}
        for task in Path("/proc").glob("[0-9]*/task/*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(task.name)) not in sessions:
                    continue
                name, channel = ((task / file).read_text().strip() for file in ("comm", "wchan"))
                self.write_down(f"thread {task.name} of {task.parts[2]}, {name}, is in {channel}")
                arguments = (task / "cmdline").read_text().split("\0")
                if task.name == task.parts[2] and arguments[1:2] == [job.__file__]:
                    os.kill(int(task.name), signal.SIGUSR1)
        time.sleep(0.3)

    def end_processes(self):
        self.has_ended = True
        for process in list(self.processes):
            end(process)

    def output_of(self, command, variables=(), limit_s=None):
        """The standard output of a command that must succeed."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.started(command, variables, **pipes) as process:
            output, errors = process.communicate(timeout=limit_s)
        failure = f"{shlex.join(command)} gave {process.returncode}:\n{errors[-2000:]}"
        require(process.returncode == 0, failure)
        return output

    def needs(self, module):
        if not self.options.standin and not importlib.util.find_spec(module):
            raise Skipped(f"{module} is not installed")

    def job(self, words, library="torch"):
        return [sys.executable, job.__file__, self.options.standin or library, *words.split()]

    def profctl(self, *words):
        return self.output_of([self.options.profctl, *words])

    def prepared(self):
        """The variables that put the injection library into a job."""
        exports = self.profctl("env").splitlines()
        return dict(shlex.split(line)[1].split("=", 1) for line in exports)

    @property
    def out(self):
        return f"{self.directory}/{self.recordings}"

    def command(self, verb, *options):
        self.recordings += 1
        gpu_only = ["--gpu-only"] if self.options.gpu_only else []
        return [self.options.profctl, verb, "--embedded", "-o", self.out, *gpu_only, *options]

    @contextlib.contextmanager
    def recorder(self, *words, may_be_empty=False):
        """Waits for profctl to end as the block does, and keeps what it said."""
        command = self.command(*words)
        self.write_down(f"$ {shlex.join(command)}")
        since = self.log.stat().st_size
        with open(self.log, "a") as log, self.started(command, stdout=log, stderr=log) as recorder:
            yield recorder
            recorder.wait()
        self.messages = self.log.read_bytes()[since:].decode(errors="replace")
        require(may_be_empty or recorder.returncode == 0, f"profctl gave {recorder.returncode}")

    def run(self, options, words, library="torch"):
        with self.recorder("run", *options.split(), "--", *self.job(words, library)):
            pass

    def run_steps(self, work, options=""):
        """Keeps the steps in `job.KEPT`, each of which does this work once."""
        schedule = f"--warmup {job.KEPT.start} --active {len(job.KEPT)} --step-timeout 100s"
        self.run(f"--step-on nvtx:step {schedule} {options}", f"steps {work}")
        steps = [row["step"] for row in self.rows("steps")]
        require(steps == list(job.KEPT), f"the steps are {steps}")
        self.require_no_loss()

    def record(self, server, options, **expectations):
        with self.recorder("record", f"--pid={server.pid}", *options.split(), **expectations):
            pass

    @contextlib.contextmanager
    def window(self, server, *options, ends_by_itself=False):
        """Enters once kernels are being recorded."""
        with self.recorder("record", f"--pid={server.pid}", *options) as recorder:
            while recorder.poll() is None:
                time.sleep(0.3)
                with contextlib.suppress(Failure):
                    if self.rows("kernels"):
                        break
            yield
            with contextlib.suppress(subprocess.TimeoutExpired):
                recorder.wait(5 if ends_by_itself else 0)
            recorder.send_signal(signal.SIGINT)
        require(self.rows("kernels"), "no kernel was recorded")

    @contextlib.contextmanager
    def server(self, work="launch_batch", library="torch", is_prepared=True, **variables):
        variables.update(self.prepared() if is_prepared else {})
        command = self.job(f"serve {work}", library)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with open(self.log, "a") as log:
            with self.started(command, variables, stderr=log, **pipes) as process:
                server = Server(process)
                server.hear()
                yield server
                process.stdin.close()
                require(process.wait() == 0, f"the job ended with {process.returncode}")

    def rows(self, view):
        report = self.profctl("report", self.out, "--view", view, "--format", "json")
        return json.loads(report)["rows"]

    def export(self, *options):
        path = Path(self.out, "exported")
        self.profctl("export", self.out, "-o", str(path), *options)
        text = path.read_text()
        path.unlink()
        return text

    def events(self, *categories):
        events = json.loads(self.export("--format", "chrome"))["traceEvents"]
        return [event for event in events if not categories or event.get("cat") in categories]

    def require_no_loss(self):
        """Returns the counts of the `quality` view that are about the GPU."""
        rows = self.rows("quality")
        counts = {
            r["name"]: r["value"] for r in rows if r["name"].startswith("gpu_") and r["value"]
        }
        self.write_down(f"quality: {counts}")
        require(not any(counts.get(f"gpu_{name}") for name in LOSSES), f"losses: {counts}")
        return counts

    def share_under(self, *frames):
        """How much of the GPU's time was launched with all of these in its stack."""
        lines = self.export("--format", "folded", "--metric", "gpu").splitlines()
        times = [
            (all(one in line for one in frames), int(line.rsplit(" ", 1)[1])) for line in lines
        ]
        return sum(ns for is_under, ns in times if is_under) / max(sum(ns for _, ns in times), 1)


def end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
