"""check_traces.py PROFCTL FOLDER

Imports the real PyTorch traces that FOLDER/manifest.json lists, and compares what profd and
Perfetto make of them with the manifest's figures, and the GPU's anatomy with HolisticTraceAnalysis.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

QUERY = Path(__file__).with_name("perfetto-query")
READ_EXPORT = Path(__file__).with_name("read_export.py")
READERS = Path(__file__).parents[2] / "setup/readers.sh"
PROBLEMS = """select name from stats where severity in ('error', 'data_loss') and value > 0
              union all select name from slice where dur < 0"""
COUNTS = """select category, count(*) n from slice group by 1"""
CATEGORIES = {
    "kernels": "kernel",
    "memcpys": "gpu_memcpy",
    "memsets": "gpu_memset",
    "runtime_calls": "cuda_runtime",
    "driver_calls": "cuda_driver",
    "sync_records": "cuda_sync",
}


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def report(profctl, trace, view):
    return json.loads(output(profctl, "report", trace, "--view", view, "--format", "json"))["rows"]


def near(found_ns, expected_ns):
    """Sums that went through doubles lose a little with every event."""
    pairs = zip(found_ns, expected_ns)
    return [want if abs(ns - want) < 100 else ns for ns, want in pairs], expected_ns


def anatomies(profctl, trace, scratch):
    """Compute, other work and idle time, by profd and by HolisticTraceAnalysis.

    That tool takes synchronisation for work, and drops some work that is in no step, so both get
    the trace without its steps and its synchronisation records.
    """
    whole = json.loads(gzip.decompress(trace.read_bytes()))
    whole["traceEvents"] = [
        event
        for event in whole["traceEvents"]
        if event.get("cat") != "cuda_sync" and not event["name"].startswith("ProfilerStep#")
    ]
    folder = Path(scratch, "plain")
    folder.mkdir()
    (folder / "trace.json").write_text(json.dumps(whole))
    rows = report(profctl, folder, "summary")
    ours = {row["name"]: row["total_ns"] for row in rows if row["kind"] == "gpu_anatomy"}
    read = output(output(READERS).strip(), "-Wignore", READ_EXPORT, "hta-breakdown", folder)
    idle_ns = ours["idle"] + ours.get("not recorded", 0)
    found = [ours["compute"], ours["copies"] + ours["exposed communication"], idle_ns]
    return near(found, json.loads(read.splitlines()[-1]))


def kernels_in(text):
    events = json.loads(text)["traceEvents"]
    return [event for event in events if event.get("cat") in ("kernel", "Kernel")]


def occupancies(kernels):
    keys = ("grid", "block", "registers per thread", "shared memory", "est. achieved occupancy %")
    return Counter(str([one["name"], *map(one["args"].get, keys)]) for one in kernels)


def stated_facts(trace, chrome, collectives):
    """What Kineto says of each kernel, against what profd has worked out."""
    stated = kernels_in(gzip.decompress(trace.read_bytes()))
    missed = occupancies(stated) - occupancies(kernels_in(Path(chrome).read_text()))
    yield "kernels with another occupancy", missed.total(), 0
    reduced = [one["args"] for one in stated if one["args"].get("Collective name") == "allreduce"]
    if reduced and all(one["dtype"] == "Float" for one in reduced):
        found = sum(row["bytes"] for row in collectives if row["name"] == "allreduce")
        yield "bytes of all-reduces", found, sum(4 * one["In msg nelems"] for one in reduced)
    waits = [row["waited_ns"] for row in collectives]
    yield "waits, from one rank", waits, [None] * len(waits)


def comparisons(profctl, trace, facts, scratch):
    """Yields a name, what was found, and what should have been."""

    def rows(view):
        return report(profctl, trace, view)

    quality = {row["name"]: row["value"] for row in rows("quality")}
    busy_and_span = [quality["gpu_busy_ns"], quality["gpu_span_ns"]]
    expected = [round(1000 * us) for us in facts["computed_from_the_file"]["busy_and_span_us_all"]]
    yield "busy and span", *near(busy_and_span, expected)
    blamed_ns = sum(row["total_ns"] for row in rows("idle"))
    yield "blamed idle time", *near([blamed_ns], [expected[1] - expected[0]])
    yield "compute, other work and idle time", *anatomies(profctl, trace, scratch)
    if "input-bound" in facts["what"]:
        yield "first finding", rows("summary")[0]["kind"], "input_bound"
    whatif = output(profctl, "whatif", trace, "--faster", "kernel:*=1", "--format", "json")
    replay = json.loads(whatif)["rows"][0]
    steps_ns = [row["total_ns"] for row in rows("steps")] or [replay["step_ns"]]
    error = replay["predicted_step_ns"] * len(steps_ns) / sum(steps_ns) - 1
    yield "replay within 2%", abs(error) < 0.02, True
    yield "steps", quality["steps"], facts["steps"]
    kernels = rows("kernels")
    yield "kernels", sum(row["count"] for row in kernels), facts["kernels"]
    nccl = sum(row["count"] for row in kernels if row["name"].startswith("nccl"))
    yield "NCCL kernels", nccl, facts["nccl_kernels"]
    collectives = rows("collectives")
    yield "collectives", sum(row["count"] for row in collectives), facts["nccl_kernels"]
    too_fast = [row["name"] for row in kernels if (row["percent_of_peak"] or 0) > 100]
    yield "kernels above the peak", too_fast, []
    by_step = (facts["upstream_expected"] or {}).get("kernel_us_steps_5_to_10")
    if by_step:
        yield "kernel time by step", [row["kernel_ns"] / 1000 for row in rows("steps")], by_step

    for kind in ("perfetto", "chrome"):
        exported = f"{scratch}/{kind}"
        output(profctl, "export", trace, "--format", kind, "-o", exported)
        problems, counts = map(json.loads, output(QUERY, exported, PROBLEMS, COUNTS).splitlines())
        counts = {row["category"]: row["n"] for row in counts}
        yield f"problems in {kind}", problems, []
        for fact, category in CATEGORIES.items():
            yield f"{fact} in {kind}", counts.get(category, 0), facts[fact]
    yield from stated_facts(trace, f"{scratch}/chrome", collectives)


def main(profctl, folder):
    failed = False
    for facts in json.loads(Path(folder, "manifest.json").read_text()):
        with tempfile.TemporaryDirectory() as scratch:
            compared = list(comparisons(profctl, Path(folder, facts["file"]), facts, scratch))
        wrong = [comparison for comparison in compared if comparison[1] != comparison[2]]
        print(f"{facts['file']}: {len(compared) - len(wrong)} of {len(compared)} agree")
        for name, found, expected in wrong:
            print(f"  {name}: {found}, not {expected}")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
