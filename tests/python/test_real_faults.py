"""Faults of PyTorch itself. Each test first sees, without gradaudit, that it still has them."""

import pytest
import torch
from torch import nn

import gradaudit


class ReadsThenUpdates(nn.Module):
    """pytorch/pytorch#197039: the backward recomputes from the buffer, which has moved on."""

    stage = "inductor"

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))
        self.register_buffer("scale", torch.ones(16))

    def forward(self, x, _step):
        out = (x * self.weight * (self.scale + 1)).sin()
        self.scale.mul_(2)
        return out


class Scheduled(nn.Module):
    """pytorch/pytorch#197889: a Python float goes stale from its third value."""

    stage = "inductor"

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))

    def forward(self, x, limit):
        return (x * self.weight).clamp(min=-limit, max=limit)


class Float32Region(nn.Module):
    """pytorch/pytorch#153044: the backward of a float32 region runs under the outer autocast."""

    stage = "aot_autograd"
    autocast = True

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x, _step):
        with torch.autocast(x.device.type, enabled=False):
            return self.fc(x.float())


class MaximumOfRecomputed(nn.Module):
    """pytorch/pytorch#186799: no recomputed element equals the rounded maximum, giving 0 / 0."""

    stage = "inductor"

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16, dtype=torch.bfloat16)
        self.act = nn.ReLU()

    def forward(self, x, _step):
        x = x.bfloat16()
        return self.act(x + self.fc(x)).amax(1)


def steps(model, forward, step=torch.enable_grad):
    data = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0))
    gradients = []
    for index, x in enumerate(data):
        with step():
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=hasattr(model, "autocast")):
                out = forward(x, 0.25 * (index + 1))
            out.float().square().sum().backward()
            gradients += [parameter.grad.float().flatten() for parameter in model.parameters()]
    return torch.cat(gradients)


def error_without_gradaudit(make):
    results = []
    for prepare in (lambda model: model, torch.compile):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = make()
        results.append(steps(model, prepare(model)))
    return ((results[1] - results[0]).norm() / results[0].norm()).nan_to_num(1).item()


@pytest.mark.parametrize("make", [ReadsThenUpdates, Scheduled, Float32Region, MaximumOfRecomputed])
def test_the_fault_is_caught(make):
    rounding = 0.1 if make is MaximumOfRecomputed else 1e-4
    if error_without_gradaudit(make) < rounding:
        pytest.skip(f"torch {torch.__version__} does not have this fault")

    def train(run):
        model = make()
        run.watch(model)
        steps(model, run.capture(model), run.step)

    report = gradaudit.audit(train, backend="compile", device="cpu")
    assert report.verdict == "fail", report
    assert report.findings[0].evidence["stage"] == make.stage, report
    if make is MaximumOfRecomputed:
        assert report.findings[0].cause == "nonfinite"
        assert "only the run without probes" in str(report)


def test_a_layer_that_is_unfrozen_after_compilation_gets_no_gradient():
    def unfreeze(model, forward, step=torch.enable_grad):
        for index in range(3):
            model[0].requires_grad_(index == 2)
            with step():
                forward(torch.ones(4)).sum().backward()

    def make():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))

    torch.compiler.reset()
    model = make()
    unfreeze(model, torch.compile(model, backend="aot_eager"))
    if model[0].weight.grad is not None:
        pytest.skip(f"torch {torch.__version__} does not have this fault")

    def train(run):
        model = make()
        run.watch(model)
        unfreeze(model, run.capture(model), run.step)

    settings = {"backend": "compile", "compile": {"backend": "aot_eager"}, "device": "cpu"}
    first = gradaudit.audit(train, **settings).findings[0]
    assert (first.cause, first.step) == ("grad_missing", 2)
    assert "requires_grad" in first.fix
