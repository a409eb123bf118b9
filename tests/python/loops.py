"""Small loops and helpers that the tests share."""

from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

ROOT = Path(__file__).parents[2]
STEPS = 6


def mlp():
    return nn.Sequential(OrderedDict(fc1=nn.Linear(8, 16), act=nn.ReLU(), fc2=nn.Linear(16, 4)))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def adam(parameters, device, **options):
    on_gpu = torch.device(device).type == "cuda"
    return torch.optim.AdamW(parameters, fused=True, capturable=on_gpu, **options)


def batches(device, count=STEPS, rows=5):
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        x = torch.randn(rows, 8, generator=generator)
        yield x.to(device), torch.randint(4, (rows,), generator=generator).to(device)


def loop(model=mlp, optimizer=sgd, setup=None, loss=None, before_step=None, steps=STEPS):
    """A plain captured loop. The callbacks get a namespace with run, model and optimizer."""

    def train(run):
        parts = SimpleNamespace(run=run, model=model().to(run.device), index=None)
        parts.optimizer = optimizer(parts.model.parameters())
        run.watch(parts.model, parts.optimizer)
        if setup:
            setup(parts)

        def step(x, y):
            parts.optimizer.zero_grad()
            value = loss(parts, x, y) if loss else F.cross_entropy(parts.model(x), y)
            value.backward()
            parts.optimizer.step()
            return value

        step = run.capture(step)
        for parts.index, (x, y) in enumerate(batches(run.device, steps)):
            with run.step():
                if before_step:
                    before_step(parts)
                step(x, y)

    return train


def decay_rate_at_step_4(parts):
    if parts.index == 4:
        parts.optimizer.param_groups[0]["lr"] /= 10


def where(report):
    assert report.verdict == "fail", report
    first = report.findings[0]
    return first.step, first.site, first.kind


def assert_bitwise(report):
    report.assert_ok()
    assert report.bitwise, report
    assert report.sensitivity == 0


def assert_inconclusive(report, reason):
    assert report.verdict == "inconclusive", report
    assert reason in str(report), report
