"""deepspeed_zero.py STAGE, for torchrun. ZeRO calls the optimizer once for each parameter group."""

import sys
import time

import deepspeed
import journal
import network
import torch

# DeepSpeed would spend a minute compiling collectives over shared memory. Gloo does without them.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
journal.rank(torch.distributed.get_rank())
model = network.model()
bucket = network.WIDTH**2 * 2
zero = {"stage": int(sys.argv[1]), "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
optimizer, updates = torch.optim.AdamW(network.groups(model)), []


def timed_update(update=optimizer.step):
    """The wait for the other rank's parameters comes after the last update, and varies."""
    update()
    updates.append(time.monotonic_ns())


optimizer.step = timed_update
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=optimizer,
    config={"train_micro_batch_size_per_gpu": network.BATCH, "zero_optimization": zero},
)
for inputs, target in network.loader():
    with journal.phase("forward"):
        loss = network.loss(engine(inputs), target)
    with journal.phase("backward"):
        engine.backward(loss)
    with journal.phase("optimizer"):
        engine.step()
    journal.step(engine.global_steps, updates[-1])
