"""A small PyTorch training job. It makes no call to profd.

Each line of its log holds a step's number, and the monotonic clock around the optimizer's step.
"""

import argparse
import contextlib
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

VOCABULARY = 512


class Sentences(Dataset):
    def __len__(self) -> int:
        return 1 << 24

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor([sum(range(index % 50 + word * 8)) % VOCABULARY for word in range(48)])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 96)
        self.layer = nn.TransformerEncoderLayer(96, 4, 768, batch_first=True)
        self.head = nn.Linear(96, VOCABULARY)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.embed(words)))


class Convolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 32)
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 16, 3, padding=1),
        )

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embed(words).unsqueeze(1)).transpose(1, 2).flatten(2)


def print_profiled_steps(profiler: torch.profiler.profile) -> None:
    events = profiler.events()
    names = [event.trace_name for event in events if event.name.startswith("ProfilerStep")]
    print("torch.profiler", *(name.split("#")[1] for name in names), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--convolutions", action="store_true")
    parser.add_argument("--torch-profiler", action="store_true")
    parser.add_argument("--distributed", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)

    model = Convolutions() if options.convolutions else Transformer()
    if options.distributed:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Sentences(), batch_size=16, num_workers=options.workers)
    profiler = None
    if options.torch_profiler:
        schedule = torch.profiler.schedule(wait=2, warmup=3, active=6, repeat=1)
        profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=print_profiled_steps)

    with profiler or contextlib.nullcontext():
        for step, words in zip(range(options.steps), loader):
            optimizer.zero_grad()
            with torch.profiler.record_function("forward pass"):
                loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())
            loss.backward()
            before = time.monotonic_ns()
            optimizer.step()
            print(f"step {step} {before} {time.monotonic_ns()}", flush=True)
            if profiler:
                profiler.step()


if __name__ == "__main__":
    main()
