"""Trains under PyTorch's own profiler, writes its trace to argv[1], and prints its own count."""

import sys

import torch
from torch.profiler import profile, schedule


def forward(model):
    return model(torch.ones(4, 8)).sum()


def finish(profiler):
    profiler.export_chrome_trace(sys.argv[1])
    print("addmm", sum(event.name == "aten::addmm" for event in profiler.events()))


model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
details = {"with_stack": True, "record_shapes": True, "profile_memory": True}
steps = schedule(wait=1, warmup=1, active=3, repeat=1)
with profile(schedule=steps, on_trace_ready=finish, **details) as profiler:
    for _ in range(5):
        forward(model).backward()
        optimizer.step()
        profiler.step()
