"""library.py onnx|generate PATH: calls a real model with pauses, and logs each call's length."""

import sys
import time


def onnx(path):
    import numpy
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ids = numpy.arange(1000, 1064)[None]
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return lambda: session.run(None, inputs)


def generate(path):
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    prompt = torch.arange(1, 33)[None]
    return lambda: model.generate(prompt, min_new_tokens=5, max_new_tokens=5, pad_token_id=0)


call = globals()[sys.argv[1]](sys.argv[2])
call()
print("ready", flush=True)
input()
for _ in range(12):
    start = time.monotonic_ns()
    call()
    print(time.monotonic_ns() - start)
    time.sleep(0.2)
