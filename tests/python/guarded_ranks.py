"""The guarded runs of test_distributed, under torchrun."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradaudit
from loops import mlp


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.fc1, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap, is_guarded):
    torch.manual_seed(0)
    model = wrap(mlp())
    optimizer = torch.optim.Adam(model.parameters())

    def eager(x, _number):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def fast(x, number):
        eager(x * 2 if number > 6 and dist.get_rank() == 1 else x, number)

    step = fast
    if is_guarded:
        watch = [model, optimizer]
        step = gradaudit.guard(fast, reference=eager, watch=watch, every=3, on_failure=id)
    for number, x in enumerate(torch.randn(11, 2, 5, 8)):
        step(x[dist.get_rank()], number)
    return step, model(torch.ones(8))


warnings.simplefilter("error", gradaudit.GuardWarning)
dist.init_process_group("gloo")
for wrapper in (DistributedDataParallel, sharded):
    guard, result = train(wrapper, is_guarded=True)
    assert [report.verdict for report in guard.reports] == ["pass", "pass", "fail"], guard.reports
    assert torch.equal(result, train(wrapper, is_guarded=False)[1])
# A thread of gloo aborts the process if it still holds a tensor when Python ends.
dist.barrier()
dist.destroy_process_group()
