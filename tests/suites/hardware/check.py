"""Checks profd on a real GPU. It needs PyTorch with CUDA and a built profctl, and no network.

Each check prints PASS, FAIL or SKIP with its figures. eBPF and root are used if they work.
The log and an archive of every capture are left in the folder given by --out.
"""

import argparse
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import traceback
from pathlib import Path

from checks import CHECKS
from rig import Failure, Rig, Skipped

# With the time to write the archive, this stays under eight minutes.
TOTAL_LIMIT_S = 440
ARCHIVE_BYTES = 15 << 20
GPU_PROBE = """
import importlib.metadata, torch
print(torch.cuda.get_device_name(), "PyTorch", torch.__version__, "CUDA", torch.version.cuda)
for package in importlib.metadata.distributions():
    if any(word in package.name for word in ("cupti", "nccl", "nvtx", "triton", "jax", "cupy")):
        print(package.name, package.version)
"""


class Run:
    """One check, on a thread of its own. No error or hang of it keeps the others from running."""

    def __init__(self, check, rig, limit_s):
        self.check, self.rig, self.limit_s = check, rig, limit_s
        self.start, self.result = time.monotonic(), None
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        try:
            self.result = "PASS", self.check.function(self.rig)
        except Skipped as reason:
            self.result = "SKIP", reason
        except Exception as error:
            cause = error if isinstance(error, Failure) else traceback.format_exc()
            self.result = "FAIL", f"{cause}\n{self.rig.last_words()}"

    def poll(self):
        """The verdict and its figures, once there are any."""
        took_s, result = time.monotonic() - self.start, self.result
        if not result and took_s > self.limit_s:
            self.rig.write_down_stacks()
            result = "FAIL", f"it took over {self.limit_s:.0f} s\n{self.rig.last_words()}"
        if result:
            self.rig.end_processes()
            return result[0], f"({took_s:.0f} s) {result[1]}"


def run_checks(options, directory, deadline):
    """Yields each check's name, verdict and figures as it ends."""
    waiting, running = [CHECKS[name] for name in options.only or CHECKS], []
    try:
        while waiting or running:
            left_s = deadline - time.monotonic()
            together = waiting[:1] + [run.check for run in running]
            has_room = len(running) < options.jobs and not any(one.is_alone for one in together)
            if waiting and left_s <= 0:
                yield waiting.pop(0).name, "FAIL", "no time was left for it"
            elif waiting and (has_room or not running):
                check = waiting.pop(0)
                rig = Rig(options, directory / check.name)
                running.append(Run(check, rig, min(options.limit or check.limit_s, left_s)))
            for run in list(running):
                if result := run.poll():
                    running.remove(run)
                    yield run.check.name, *result
            time.sleep(0.05)
    finally:
        for run in running:
            run.rig.end_processes()


def describe_machine(options, rig):
    if options.standin:
        return "the CUDA stand-in, which is no GPU"
    try:
        gpu = rig.output_of([sys.executable, "-c", GPU_PROBE], limit_s=120)
    except (Failure, subprocess.TimeoutExpired) as failure:
        cause = str(failure).strip().splitlines()[-1]
        sys.exit(f"no GPU that {sys.executable} can use through PyTorch ({cause})")
    driver = Path("/proc/driver/nvidia/version")
    driver = driver.read_text().splitlines()[0] if driver.exists() else "an unknown driver"
    return f"{gpu}{driver}\n{platform.platform()}, {os.cpu_count()} CPUs, user {os.getuid()}"


def why_no_cpu_side(rig):
    """A fault of the CPU side must not fail every check of the GPU side."""
    spin = [sys.executable, "-c", "sum(range(10**7))"]
    try:
        rig.output_of(rig.command("run", "--strict", "--", *spin), limit_s=20)
    except (Failure, subprocess.TimeoutExpired) as failure:
        return str(failure).strip().splitlines()[-1]


def write_archive(directory, path):
    """If all is too large, keeps only the start of the largest files, which is still valid."""
    files = {file: file.relative_to(directory) for file in directory.glob("*/*") if file.is_file()}
    for capture in directory.glob("*/*/capture.profd"):
        files[capture] = capture.parent.relative_to(directory).with_suffix(".profd")
    sizes = {file: file.stat().st_size for file in files}
    most_bytes = min(max(sizes.values(), default=0), 4 * ARCHIVE_BYTES)
    while True:
        with tarfile.open(path, "w:gz", compresslevel=3) as archive:
            for file, name in sorted(files.items()):
                member = archive.gettarinfo(file, name)
                member.size = min(sizes[file], most_bytes)
                with open(file, "rb") as content:
                    archive.addfile(member, content)
        if path.stat().st_size <= ARCHIVE_BYTES:
            return [str(name) for file, name in files.items() if sizes[file] > most_bytes]
        most_bytes //= 2


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profctl", type=os.path.abspath)
    parser.add_argument(
        "--standin",
        nargs="?",
        const="standin",
        choices=["standin", "cpu-torch"],
        help="rehearse on the CUDA stand-in, alone or under PyTorch's CPU operators",
    )
    parser.add_argument("--only", action="append", choices=CHECKS, metavar="CHECK")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="the time for each check")
    jobs = max(1, min(4, len(os.sched_getaffinity(0)) // 3))
    parser.add_argument("--jobs", type=int, default=jobs, help="how many checks run at once")
    parser.add_argument("--slowdown-limit", type=float, default=1, metavar="PERCENT")
    parser.add_argument("--gpu-only", action="store_true", help="record without eBPF")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "profd-hardware"))
    options = parser.parse_args()
    if not os.access(options.profctl, os.X_OK):
        parser.error(f"{options.profctl} is not a program that can be run")
    return options


def main():
    options, deadline = parse_options(), time.monotonic() + TOTAL_LIMIT_S
    options.out.mkdir(parents=True, exist_ok=True)
    verdicts = []
    with open(options.out / "hardware.log", "w") as log, tempfile.TemporaryDirectory() as directory:

        def say(line):
            for stream in (sys.stdout, log):
                print(line, file=stream, flush=True)

        rig = Rig(options, Path(directory, "machine"))
        say(describe_machine(options, rig))
        if not options.gpu_only and (why := why_no_cpu_side(rig)):
            options.gpu_only = True
            say(f"recording with --gpu-only, after this: {why}")
        try:
            for name, verdict, figures in run_checks(options, Path(directory), deadline):
                say(f"{verdict} {name}: {figures}")
                verdicts.append(verdict)
        finally:
            if cut := write_archive(Path(directory), options.out / "captures.tar.gz"):
                say(f"the archive has only the start of {', '.join(cut)}")
        passed, failed, skipped = map(verdicts.count, ("PASS", "FAIL", "SKIP"))
        say(f"{passed} passed, {failed} failed and {skipped} were skipped")
    sys.exit(int(failed > 0))


if __name__ == "__main__":
    main()
