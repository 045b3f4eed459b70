"""The jobs that the checks record: job.py LIBRARY JOB [ARGUMENT]

LIBRARY is one of gpus.py. WORK is a method of that, or one of the functions in WORKS.

steps WORK   ten steps, each in the NVTX range `step`
ranges WORK  the same, with cudaProfilerStart and cudaProfilerStop around those in KEPT
compare WORK the same as steps, and then under the job's own profiler
graphs       replays a CUDA graph, once a step
serve WORK   keeps working, and answers each command on standard input with a line
late         starts CUDA, and only then imports the library
dump FILE    writes down what CUPTI itself says of some work
"""

import ctypes
import faulthandler
import json
import resource
import select
import signal
import sys
import time

import gpus
import raw_dump

STEPS = 10
KEPT = range(4, 9)
GRAPH_KERNELS = 3
LARGE_GRAPH_KERNELS = 2000
GRAPH_STEPS = 100
PAUSE_S = 0.05
BATCH = 200
ANSWER = "answer: "
PR_SET_PTRACER, PR_SET_PTRACER_ANY = 0x59616D61, -1


def answer(value):
    print(ANSWER + json.dumps(value), flush=True)


def has_command(timeout_s):
    return bool(select.select([sys.stdin], [], [], timeout_s)[0])


def launch_batch(gpu):
    """The time that one launch takes, in nanoseconds."""
    start_ns = time.perf_counter_ns()
    for _ in range(BATCH):
        gpu.launch()
    took_ns = time.perf_counter_ns() - start_ns
    gpu.synchronize()
    return took_ns / BATCH


def add_nodes(gpu, count=GRAPH_KERNELS, pause_s=0):
    for _ in range(count):
        gpu.launch()
        time.sleep(pause_s)


def captured(gpu, *nodes):
    """Returns what replays the graph. The kernel is loaded first, which no capture allows."""
    gpu.launch()
    return gpu.capture(lambda: add_nodes(gpu, *nodes))


# Each gives the function that does the work once.
WORKS = {
    "launch_batch": lambda gpu: lambda: launch_batch(gpu),
    "train_slowly": lambda gpu: lambda: (gpu.train_step(), time.sleep(0.3)),
    "replay": captured,
    "replay_large": lambda gpu: captured(gpu, LARGE_GRAPH_KERNELS),
    "recapture": lambda gpu: lambda: captured(gpu, GRAPH_KERNELS, PAUSE_S)(),
}


def work_named(gpu, name):
    return WORKS[name](gpu) if name in WORKS else getattr(gpu, name)


def run_steps(gpu, work, count):
    for _ in range(count):
        gpu.push("step")
        work()
        gpu.synchronize()
        gpu.pop()
        time.sleep(PAUSE_S)


def steps(gpu, work):
    work = work_named(gpu, work)
    run_steps(gpu, work, 1)
    time.sleep(gpu.START_S)
    run_steps(gpu, work, STEPS - 1)


def ranges(gpu, work):
    work = work_named(gpu, work)
    for step in range(STEPS):
        if step in KEPT:
            gpu.start_range()
        work()
        if step in KEPT:
            gpu.stop_range()
    gpu.synchronize()


def compare(gpu, work):
    """After the steps that profd records, waits for it to go, and profiles them twice itself."""
    steps(gpu, work)
    time.sleep(2)
    work = work_named(gpu, work)
    for _ in range(2):
        run_steps(gpu, work, KEPT.start)
        answer(gpu.profile(lambda: run_steps(gpu, work, len(KEPT))))


def graphs(gpu):
    replay = captured(gpu)
    for _ in range(GRAPH_STEPS):
        replay()
        gpu.synchronize()
        time.sleep(PAUSE_S)


class Commands:
    """What a job that serves can be asked. Each command takes numbers, and returns the answer."""

    def __init__(self, gpu, work):
        self.gpu, self.work, self.longest_s = gpu, work, 0

    def work_once(self):
        start = time.monotonic()
        self.work()
        self.gpu.synchronize()
        self.longest_s = max(self.longest_s, time.monotonic() - start)

    def longest(self):
        """The longest that the work has taken since this was last asked, in seconds."""
        longest_s, self.longest_s = self.longest_s, 0
        return longest_s

    def measure(self, seconds):
        """The tenth percentile, which neither an interruption nor one lucky batch moves."""
        end, batches = time.monotonic() + seconds, []
        while time.monotonic() < end or len(batches) < 10:
            batches.append(launch_batch(self.gpu))
        return sorted(batches)[len(batches) // 10]

    def measure_profiled(self, seconds):
        times = []
        self.gpu.profile(lambda: times.append(self.measure(seconds)), is_read=False)
        return times[0]

    def profile(self):
        return self.gpu.profile(self.work_once)

    def hold_capture(self, launches):
        """Answers inside a capture, which lasts until the next line."""

        def hold():
            self.gpu.launch()
            answer(None)
            while not has_command(PAUSE_S):
                add_nodes(self.gpu, int(launches))
            sys.stdin.readline()

        self.gpu.capture(hold)()

    def compile(self):
        """The seconds that a compilation takes, and the most memory that the job has had."""
        start = time.monotonic()
        self.gpu.compile_anew()
        return time.monotonic() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def used_bytes(self):
        return self.gpu.used_bytes()

    def may_detach(self):
        return self.gpu.cuda_release() >= [12, 6]


def serve(gpu, work):
    # Where Yama is on, only root or an ancestor could attach otherwise.
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_long(PR_SET_PTRACER_ANY), 0, 0, 0)
    commands = Commands(gpu, work_named(gpu, work))
    commands.work_once()
    answer(None)
    while True:
        commands.work_once()
        if has_command(0.01):
            if not (words := sys.stdin.readline().split()):
                return
            answer(getattr(commands, words[0])(*map(float, words[1:])))


def late(gpu):
    launch_batch(gpu)


def dump(gpu, path):
    with open(path, "w", buffering=1) as file:
        answer(raw_dump.write(gpu, file, lambda: captured(gpu)))


if __name__ == "__main__":
    # A crash or a hang in CUPTI then shows where the job was.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _, library, name, *arguments = sys.argv
    if (library, name) == ("torch", "late"):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    jobs = {job.__name__: job for job in (steps, ranges, compare, graphs, serve, late, dump)}
    jobs[name](gpus.LIBRARIES[library](), *arguments)
