"""check.py PROFCTL HOME TRAINING_PYTHON [CHECK...]: real servers, recorded with no marker."""

import collections
import concurrent.futures
import pathlib
import subprocess
import sys
import time

import rig

PROFCTL, HOME, TRAINING = sys.argv[1], pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[3])


def assert_lengths(requests, lengths):
    """A busy machine can delay a caller before or after any one call, but not at most of them."""
    assert len(requests) == len(lengths), requests
    apart = sorted(abs(row["total_ns"] - ns) for row, ns in zip(requests, lengths))
    print(f"the caller's clock differs by {apart[len(apart) // 2] / 1e6:.2f} ms in the median")
    assert apart[len(apart) // 2] < 3e6, apart


def fastapi(loop):
    with rig.fastapi("--loop", loop) as (server, port), rig.Recording(
        PROFCTL, server.pid
    ) as recording:
        connection, lengths = rig.connect(port), []
        for number in range(80, 120):
            for path in "/features", f"/predict/{number}":
                start = time.monotonic_ns()
                rig.ask(connection, path)
                lengths.append(time.monotonic_ns() - start)
                time.sleep(0.02)
    requests = recording.rows("requests")
    names = ["/features (features)", "/predict/{number} (predict)"] * 40
    assert [row["name"] for row in requests] == names, requests
    assert all(row["source"] == "exact" for row in requests), requests
    # A client also waits for the parser and the socket.
    assert_lengths(requests, lengths)
    finding = recording.row("slow_requests")
    assert finding["finding"] == 1 and "load_vocabulary" in finding["text"], recording.summary
    assert recording.row("no_work")["total_ns"] > 1e9
    return recording


def loaded():
    """Under a full load each request is seen, and the endpoint's own work leads."""

    def client(port):
        connection = rig.connect(port)
        for _ in range(200):
            rig.ask(connection, "/predict/1")

    with rig.fastapi("--fixed") as (server, port), concurrent.futures.ThreadPoolExecutor() as pool:
        with rig.Recording(PROFCTL, server.pid) as recording:
            list(pool.map(client, [port] * 4))
    assert recording.row("latency")["count"] == 800
    usual = [row for row in recording.rows("summary") if row.get("per") == "request"]
    assert usual[0]["name"].startswith("score") and usual[0]["percent"] > 30, recording.summary
    return recording


def asgi(app, name):
    options = *app.split(), "--app-dir", rig.HERE, "--log-level", "warning"
    with rig.listening("/a", sys.executable, "-m", "uvicorn", *options) as (server, port):
        with rig.Recording(PROFCTL, server.pid) as recording:
            connection = rig.connect(port)
            for _ in range(20):
                rig.ask(connection, "/a")
    assert [row["name"] for row in recording.rows("requests")] == [name] * 20, recording.summary
    assert recording.row("await")["name"].startswith("fetch "), recording.summary
    return recording


def llama():
    with rig.llama(HOME) as (server, port), concurrent.futures.ThreadPoolExecutor() as clients:
        with rig.Recording(PROFCTL, server.pid, "--active", "100000") as recording:
            for _ in range(2):
                decoding = clients.submit(rig.complete, rig.connect(port), 16, 400)
                time.sleep(0.1)
                rig.complete(rig.connect(port), 600, 4)
                decoding.result()
                time.sleep(1)
            recording.wait()
    assert recording.process.returncode == 0 and "made no step" in recording.messages, (
        recording.messages
    )
    steps = recording.rows("steps")
    large = [(step["phase"], step["tokens"]) for step in steps if step["tokens"] > 2]
    assert large == [("prefill", 16), ("mixed", 601)] * 2, large
    assert recording.row("long_prefill")["finding"] == 1, recording.summary
    assert recording.row("no_work")["total_ns"] > 0.9e9
    return recording


def library(python, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with rig.running(python, rig.HERE / "library.py", *arguments, **pipes) as job:
        job.stdout.readline()
        with rig.Recording(PROFCTL, job.pid) as recording:
            lengths = [int(line) for line in job.communicate("\n")[0].split()]
            recording.wait()
    requests = recording.rows("requests")
    assert_lengths(requests, lengths)
    assert "sleep" not in [row["cause"] for row in recording.rows("summary")], recording.summary
    return recording


def onnx():
    recording = library(sys.executable, "onnx", HOME / "minilm/onnx/model.onnx")
    assert recording.row("busy_wait")["cause"] == "thread_pool"
    return recording


def generate():
    recording = library(TRAINING, "generate", TRAINING.parents[1] / "distilgpt2")
    steps = collections.Counter((step["phase"], step["tokens"]) for step in recording.rows("steps"))
    assert steps == {("prefill", 32): 12, ("decode", 1): 48}, steps
    return recording


CHECKS = {
    "asyncio": lambda: fastapi("asyncio"),
    "uvloop": lambda: fastapi("uvloop"),
    "loaded": loaded,
    "starlette": lambda: asgi("--factory apps:starlette", "/{key} (look_up)"),
    "asgi": lambda: asgi("apps:bare", "RequestResponseCycle.run_asgi"),
    "llama": llama,
    "onnx": onnx,
    "generate": generate,
}
for name in sys.argv[4:] or CHECKS:
    print(f"{name}:\n{CHECKS[name]().summary}", flush=True)
