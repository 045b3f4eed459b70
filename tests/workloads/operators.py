"""Steps of a small model, each inside the label `iteration`.

With `--torch-profiler`, it prints that profiler's counts by name and shapes for steps 2 to 4.
"""

import json
import sys

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
head = nn.Linear(64, 5)
optimizer = torch.optim.AdamW(nn.ModuleList([features, layer, head]).parameters())
images, classes = torch.randn(6, 3, 10, 10), torch.randint(5, (6,))
kept = []


def hoard():
    kept.append(torch.empty(1 << 20, dtype=torch.float32).fill_(1))


def churn():
    for _ in range(3):
        torch.empty(3 << 20, dtype=torch.uint8)


def iteration():
    with torch.profiler.record_function("iteration"):
        optimizer.zero_grad()
        scores = head(layer(features(images).flatten(2)).flatten(1))
        nn.functional.cross_entropy(scores, classes).backward()
        optimizer.step()
        torch.ones(2, 1, 2, 1, 2, 3).sum(1)
        hoard()
        churn()


for _ in range(2):
    iteration()
if "--torch-profiler" in sys.argv:
    with torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(3):
            iteration()
    rows = profiler.key_averages(group_by_input_shape=True)
    print(json.dumps([[row.key, row.input_shapes, row.count] for row in rows]))
else:
    for _ in range(5):
        iteration()
