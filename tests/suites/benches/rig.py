"""Starts the programs under test, and reads what they cost."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

BENCHES = Path(__file__).resolve().parent
FIXTURES = BENCHES.parents[1] / "fixtures"
WORKLOADS = FIXTURES / "workloads"
Command = Sequence[object]


def words(command: Command) -> list[str]:
    return [str(word) for word in command]


def run(command: Command, **options: Any) -> str:
    options.setdefault("stdout", subprocess.PIPE)
    ended = subprocess.run(words(command), stderr=subprocess.PIPE, text=True, **options)
    if ended.returncode != 0:
        raise RuntimeError(f"{' '.join(ended.args)} gave {ended.returncode}:\n{ended.stderr}")
    return ended.stdout


@contextlib.contextmanager
def started(command: Command, **options: Any) -> Iterator[subprocess.Popen]:
    """A process with pipes to it. Its whole group is killed at the end."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options}
    with subprocess.Popen(
        words(command), text=True, bufsize=1, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def answer(process: subprocess.Popen, question: str | None = None) -> str:
    if question is not None:
        print(question, file=process.stdin)
    line = process.stdout.readline()
    if not line:
        raise RuntimeError(f"{' '.join(process.args)} ended early")
    return line


@contextlib.contextmanager
def recording(command: Command) -> Iterator[subprocess.Popen]:
    """A profiler that runs until the end of the block, and has then written its results."""
    with started(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as profiler:
        yield profiler
        profiler.send_signal(signal.SIGINT)
        messages = profiler.communicate()[1]
        # perf ends by the signal that stopped it.
        if profiler.returncode not in (0, -signal.SIGINT):
            raise RuntimeError(f"{command[0]} gave {profiler.returncode}:\n{messages}")


@dataclass
class Usage:
    cpu_s: float
    peak_mb: float


def measured(command: Command, **options: Any) -> Usage:
    # GNU time gives the peak, since a child of this process would start with this one's.
    with tempfile.NamedTemporaryFile("r") as peak:
        before = children_cpu_s()
        run(["time", "--format=%M", f"--output={peak.name}", *command], **options)
        return Usage(children_cpu_s() - before, int(peak.read()) * 1024 / 1e6)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Daemon:
    def __init__(self, pid: int, socket: Path) -> None:
        self.pid, self.socket = pid, socket
        self.proc = Path(f"/proc/{pid}")

    def cpu_s(self) -> float:
        """Of all its threads, with those that have ended."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)) != 0:
            raise RuntimeError("the daemon has ended")
        return time.clock_gettime(clock.value)

    def megabytes(self, name: str) -> float:
        return int((self.proc / "status").read_text().split(f"{name}:")[1].split()[0]) * 1024 / 1e6

    def bpf_objects(self) -> int:
        """The maps, programs and links that it holds."""
        targets = (os.readlink(descriptor) for descriptor in (self.proc / "fd").iterdir())
        return sum(target.startswith("anon_inode:bpf") for target in targets)

    def forget_peak(self) -> None:
        (self.proc / "clear_refs").write_text("5")


@dataclass(frozen=True)
class Rig:
    programs: Path
    py_spy: Path
    python: Path
    nvidia: Path
    job: str
    effort: float
    scratch: Path

    @property
    def profctl(self) -> Path:
        return self.programs / "profctl"

    @property
    def out(self) -> Path:
        """Where the latest recording is."""
        return self.scratch / "out"

    def rounds(self, count: int) -> range:
        return range(max(1, round(count * self.effort)))

    def client(self, verb: str, options: str, daemon: Daemon | None = None) -> list[object]:
        engine = ["--socket", daemon.socket] if daemon else ["--embedded"]
        return [self.profctl, verb, *engine, "--force", "-o", self.out, *options.split()]

    def record(self, pid: int, options: str = "", daemon: Daemon | None = None) -> list[object]:
        return self.client("record", f"--pid {pid} {options}", daemon)

    def quality(self) -> dict[str, int]:
        text = run([self.profctl, "report", self.out, "--view", "quality", "--format", "json"])
        return {row["name"]: row["value"] for row in json.loads(text)["rows"]}

    def capture_bytes(self) -> int:
        return (self.out / "capture.profd").stat().st_size

    def compile(self, source: Path, name: str, flags: str = "") -> Path:
        built = self.scratch / name
        run(["cc", "-O2", "-Wall", "-Werror", "-pthread", "-o", built, source, *flags.split()])
        return built

    @functools.cached_property
    def standin(self) -> Path:
        built = self.scratch / "standin"
        built.mkdir()
        make = ["make", "-C", FIXTURES / "standin", f"NVIDIA={self.nvidia}", "VERSION=13.0"]
        targets = [built / "scenes", built / "libplain_client.so"]
        run([*make, f"OUT={built}", *targets], env={**os.environ, "MAKEFLAGS": ""})
        return built

    @contextlib.contextmanager
    def daemon(self, config: str = "", wrapper: Command = ()) -> Iterator[Daemon]:
        """A profd of the benchmark's own. Always on, it sees only a PID namespace of its own."""
        home = Path(tempfile.mkdtemp(dir=self.scratch))
        (home / "profd.toml").write_text(config)
        is_enclosed = "always_on" in config
        command = ["unshare", "--pid", "--fork", "--mount-proc"] if is_enclosed else [*wrapper]
        command += [self.programs / "profd", "--config", home / "profd.toml"]
        command += ["--state-dir", home / "state", "--socket", home / "socket"]
        log = home / "log"
        with log.open("w") as messages, started(command, stderr=messages) as process:
            while "listening" not in log.read_text():
                if process.poll() is not None:
                    raise RuntimeError(f"profd did not start:\n{log.read_text()}")
                time.sleep(0.05)
            pid = process.pid
            if is_enclosed:
                pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
            yield Daemon(pid, home / "socket")


def events(quality: dict[str, int]) -> int:
    kinds = ["samples", "waits", "ranges", "api_calls", "calls", "synchronizations", "gpu_records"]
    return sum(quality[kind] for kind in kinds)


def losses(quality: dict[str, int]) -> int:
    """All that a recording gave up, of any kind. It names the kinds on standard error."""
    also = ("samples_thinned", "stacks_truncated", "gpu_records_without_stack")
    kinds = (name for name in quality if name.endswith("_lost") or name in also)
    lost = {name: quality[name] for name in kinds if quality[name]}
    if lost:
        print(f"    a recording of {events(quality):,} events had {lost}", file=sys.stderr)
    return sum(lost.values())
