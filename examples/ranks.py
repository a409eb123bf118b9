"""Loops for several ranks.

torchrun --nproc-per-node 2 -m gradaudit run examples/ranks.py:ddp
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from gradaudit import Run

STEPS, ROWS = 6, 12


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.gelu(self.up(x)))


def batch(run: Run) -> tuple[torch.Tensor, torch.Tensor]:
    """All ranks have one seed, so each draws the global batch and takes its own part."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    x, y = torch.randn(ranks, ROWS, 8), torch.randint(4, (ranks, ROWS))
    return x[rank].to(run.device), y[rank].to(run.device)


def ddp(run: Run, parts: int = 3, syncs: Callable[[int], bool] = lambda part: part == 2) -> None:
    model = DistributedDataParallel(Network().to(run.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    run.watch(model, optimizer)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        for part, (inputs, labels) in enumerate(zip(x.chunk(parts), y.chunk(parts), strict=True)):
            with nullcontext() if syncs(part) else model.no_sync():
                (cross_entropy(model(inputs), labels) / parts).backward()
        optimizer.step()

    for _ in range(STEPS):
        with run.step():
            step(*batch(run))


def misplaced_no_sync(run: Run) -> None:
    """The first micro-batch is reduced, and the last is not."""
    ddp(run, syncs=lambda part: part == 0)


def fsdp(run: Run, parts: int = 3, divisor: float = 3) -> None:
    model = Network().to(run.device)
    mesh = init_device_mesh(run.device.type, (dist.get_world_size(),))
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    run.watch(model, optimizer)

    @run.capture
    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        for inputs, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
            (cross_entropy(model(inputs), labels) / divisor).backward()

    for _ in range(STEPS):
        with run.step():
            backward(*batch(run))
            optimizer.step()
