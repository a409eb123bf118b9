"""One model in each parallel layout. Each loop also runs on one rank, which is its reference.

gradaudit run examples/parallel.py:fsdp --ranks 4 --reference-ranks 1
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from gradaudit import Run

STEPS, BATCH, LENGTH, WIDTH, WORDS, LAYERS = 3, 8, 8, 32, 50, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """A pipeline's stage keeps some of these parts, under the same names."""

    def __init__(self) -> None:
        super().__init__()
        self.words: nn.Module | None = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({str(number): Block() for number in range(LAYERS)})
        self.head: nn.Module | None = nn.Linear(WIDTH, WORDS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.words(x) if self.words else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def train(
    run: Run,
    model: nn.Module,
    data: DeviceMesh | None = None,
    backward: Callable[[Tensor, Tensor], object] | None = None,
) -> None:
    """All ranks have one seed, so each draws the whole batch and takes its part along `data`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    run.watch(model, optimizer)
    parts, part = (data.size(), data.get_local_rank()) if data else (1, 0)
    for _ in range(STEPS):
        batch = torch.randint(WORDS, (2, BATCH, LENGTH)).chunk(parts, dim=1)[part]
        tokens, labels = batch.to(run.device)
        with run.step():
            optimizer.zero_grad()
            if backward:
                backward(tokens, labels)
            else:
                loss_of(model(tokens), labels).backward()
            optimizer.step()


def mesh_of(run: Run) -> DeviceMesh:
    return init_device_mesh(run.device.type, (run.world_size,))


def grid_of(run: Run, most: int = 2) -> DeviceMesh:
    """Up to `most` ranks split the model, and the rest the data."""
    size = min(run.world_size, most)
    shape, names = (run.world_size // size, size), ("data", "model")
    return init_device_mesh(run.device.type, shape, mesh_dim_names=names)


def ddp(run: Run, dtype: torch.dtype = torch.float32) -> None:
    train(run, DistributedDataParallel(Model().to(run.device, dtype)), mesh_of(run))


def shard_fully(model: Model, mesh: DeviceMesh) -> None:
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)


def fsdp(run: Run, dtype: torch.dtype = torch.float32) -> None:
    model, mesh = Model().to(run.device, dtype), mesh_of(run)
    shard_fully(model, mesh)
    train(run, model, mesh)


def hybrid_fsdp(run: Run, dtype: torch.dtype = torch.float32) -> None:
    model = Model().to(run.device, dtype)
    shard_fully(model, grid_of(run))
    train(run, model, mesh_of(run))


def split_tensors(model: Model, mesh: DeviceMesh) -> None:
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def tensor_parallel(run: Run, dtype: torch.dtype = torch.float32) -> None:
    model = Model().to(run.device, dtype)
    split_tensors(model, mesh_of(run))
    train(run, model)


def sequence_parallel(run: Run, dtype: torch.dtype = torch.float32) -> None:
    model = Model().to(run.device, dtype)
    plan = {
        "words": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    train(run, parallelize_module(model, mesh_of(run), plan))


def fsdp_and_tensor_parallel(run: Run, dtype: torch.dtype = torch.float32) -> None:
    model, grid = Model().to(run.device, dtype), grid_of(run)
    split_tensors(model, grid["model"])
    shard_fully(model, grid["data"])
    train(run, model, grid["data"])


def average_gradients(model: nn.Module, data: DeviceMesh) -> None:
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=data.get_group())
        parameter.grad /= data.size()


def pipeline(run: Run, dtype: torch.dtype = torch.float32) -> None:
    model, grid = Model().to(run.device, dtype), grid_of(run, LAYERS)
    if run.world_size == 1:
        train(run, model)
        return
    number = grid["model"].get_local_rank()
    model.blocks = nn.ModuleDict({str(number): model.blocks[str(number)]})
    model.words = model.words if number == 0 else None
    model.head = model.head if number == LAYERS - 1 else None
    stage = PipelineStage(model, number, LAYERS, run.device, group=grid["model"].get_group())
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=loss_of)

    def backward(tokens: Tensor, labels: Tensor) -> None:
        if number == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=labels)
        average_gradients(model, grid["data"])

    train(run, model, grid["data"], backward)


class SumOverRanks(torch.autograd.Function):
    """In the forward, or else in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, in_forward: bool) -> Tensor:
        ctx.group = None if in_forward else group
        total = x.clone()
        if in_forward:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        if ctx.group is not None:
            dist.all_reduce(total, group=ctx.group)
        return total, None, None


def megatron(run: Run, dtype: torch.dtype = torch.float32) -> None:
    """Plain tensors, which do not say how they are split."""
    model, grid = Model().to(run.device, dtype), grid_of(run)
    mesh = grid["model"]

    def own(whole: Tensor, dim: int) -> nn.Parameter:
        return nn.Parameter(whole.detach().chunk(mesh.size(), dim)[mesh.get_local_rank()].clone())

    for block in model.blocks.values():
        up, down, group = block.up, block.down, mesh.get_group()
        up.weight, up.bias, down.weight = own(up.weight, 0), own(up.bias, 0), own(down.weight, 1)
        up.register_forward_pre_hook(lambda _, x, g=group: SumOverRanks.apply(x[0], g, False))
        down.register_forward_hook(lambda _, __, y, g=group: SumOverRanks.apply(y, g, True))

    def backward(tokens: Tensor, labels: Tensor) -> None:
        loss_of(model(tokens), labels).backward()
        average_gradients(model, grid["data"])

    train(run, model, grid["data"], backward)
