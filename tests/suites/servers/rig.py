"""Starts real servers on loopback, and records them."""

import contextlib
import http.client
import json
import pathlib
import signal
import socket
import subprocess
import sys
import tempfile
import time

import gguf
import numpy

HERE = pathlib.Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples/slow_server.py"


@contextlib.contextmanager
def running(*command, **options):
    process = subprocess.Popen([str(word) for word in command], **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def ask(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    response = connection.getresponse()
    text = response.read()
    if response.status != 200:
        raise OSError(f"{path}: {response.status} {text}")
    return text


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port)


@contextlib.contextmanager
def listening(path, *command):
    """Gives the process and its port, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with running(*command, "--port", port) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                ask(connect(port), path)
                break
            time.sleep(0.1)
        assert process.poll() is None, f"{command} has ended"
        yield process, port


def fastapi(*options):
    return listening("/features", sys.executable, EXAMPLE, "serve", *options)


def write_model(path, width=256, hidden=768, layers=4, heads=4, words=512):
    """A small llama with random weights."""
    model = gguf.GGUFWriter(path, "llama")
    model.add_context_length(2048)
    model.add_embedding_length(width)
    model.add_feed_forward_length(hidden)
    model.add_block_count(layers)
    model.add_head_count(heads)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_tokenizer_model("llama")
    special = [b"<unk>", b"<s>", b"</s>"] + [b"<0x%02X>" % byte for byte in range(256)]
    model.add_token_list(special + [b"w%d" % word for word in range(len(special), words)])
    model.add_token_scores([0.0] * words)
    model.add_token_types([2, 3, 3] + [6] * 256 + [1] * (words - len(special)))
    matrices = {"token_embd": (words, width), "output": (words, width)}
    norms = ["output_norm"]
    for block in (f"blk.{layer}." for layer in range(layers)):
        matrices.update(
            {block + f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
        )
        matrices.update({block + name: (hidden, width) for name in ("ffn_gate", "ffn_up")})
        matrices[block + "ffn_down"] = width, hidden
        norms += [block + "attn_norm", block + "ffn_norm"]
    random = numpy.random.default_rng(1)
    for name, shape in matrices.items():
        model.add_tensor(name + ".weight", random.normal(0, 0.02, shape).astype("f2"))
    for name in norms:
        model.add_tensor(name + ".weight", numpy.ones(width, "f4"))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


@contextlib.contextmanager
def llama(home):
    with tempfile.TemporaryDirectory() as folder:
        write_model(f"{folder}/model.gguf")
        options = "--host 127.0.0.1 -t 1 -np 2 -c 2048 --offline --log-disable".split()
        program = home / "llama/bin/llama-server"
        with listening("/health", program, "-m", f"{folder}/model.gguf", *options) as server:
            yield server


def complete(connection, prompt, tokens):
    # Bytes are ruled out, so that the random model's output is valid text.
    body = {
        "prompt": [300 + at % 200 for at in range(prompt)],
        "n_predict": tokens,
        "ignore_eos": True,
        "cache_prompt": False,
        "logit_bias": [[token, False] for token in range(259)],
    }
    ask(connection, "/completion", body)


class Recording:
    """Records a process for the length of a `with` block, with no marker."""

    def __init__(self, profctl, pid, *options):
        self.profctl, self.folder = profctl, tempfile.TemporaryDirectory()
        self.command = [
            profctl,
            "record",
            "--embedded",
            f"--pid={pid}",
            "-o",
            self.folder.name,
            *options,
        ]

    def __enter__(self):
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        self.messages = self.process.stderr.readline()
        return self

    def wait(self):
        self.summary, rest = self.process.communicate()
        self.messages += rest

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            self.wait()

    def rows(self, view):
        options = ["--view", view, "--format", "json"]
        return json.loads(
            subprocess.check_output([self.profctl, "report", self.folder.name, *options])
        )["rows"]

    def row(self, kind):
        found = [row for row in self.rows("summary") if row["kind"] == kind]
        assert found, f"no {kind} in:\n{self.summary}"
        return found[0]
