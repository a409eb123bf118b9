"""Which sites an audit has, what they are called, and what they hold."""

from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import gradaudit
from gradaudit._native import core
from gradaudit._runners.choice import Runners
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import prepare
from loops import adam, assert_bitwise, batches, loop, mlp, sgd, where


def reference_records(train, device="cpu", step=0):
    with ExitStack() as stack:
        setup, loops = prepare(None, {"train": train, "device": device}, stack)
        trace = Runners(loops, Servers(stack)).answer(setup, core.RunPlan(core.Role.REFERENCE))
    return trace.steps[step].records


def norms(records, name, kind):
    return [r.fingerprint.norm for r in records if (r.name, r.kind) == (name, kind)]


@dataclass
class Outputs:
    logits: torch.Tensor
    pair: tuple


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2, bias=False)
        self.tied = nn.Linear(2, 2, bias=False)
        self.tied.weight = self.fc.weight
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x, *, shift):
        return Outputs(self.tied(self.fc(x)) + shift, (None, x * self.scale))


def test_names_and_kinds():
    def train(run):
        model, other = Net(), nn.Linear(1, 1, bias=False)
        loose = nn.Parameter(torch.ones(1))
        optimizer = sgd([*model.parameters(), loose])
        run.watch(optimizer, model, teacher=other, total=torch.zeros(1))
        run.watch(scaler=torch.amp.GradScaler("cpu"))
        with run.step():
            outputs = model(torch.ones(2), shift=loose)
            run.probe(outputs.logits.sum(), "loss").backward()
            optimizer.step()

    sites = {}
    for record in reference_records(train):
        sites.setdefault(record.kind, set()).add(record.name)
    assert sites["input"] == {"model[0]", "model[shift]", "fc", "tied"}
    assert sites["value"] == {"fc", "tied", "model[logits]", "model[pair][1]", "loss"}
    assert sites["grad"] == {"fc", "tied", "model[logits]", "loss"}
    for kind in ("param_grad", "accumulated_grad", "final_grad"):
        assert sites[kind] == {"fc.weight", "optimizer[1]"}
    assert {name for name in sites["state"] if not name.startswith("scaler.")} == {
        "fc.weight",
        "fc.weight:momentum_buffer",
        "optimizer[1]",
        "optimizer[1]:momentum_buffer",
        "scale",
        "teacher.weight",
        "total",
    }
    assert "scaler.scale" in sites["state"]


def scalar_loop(update, optimizer_type=torch.optim.SGD, **options):
    def train(run):
        weight = nn.Parameter(torch.ones((), device=run.device))
        optimizer = optimizer_type([weight], lr=0.1, **options)
        run.watch(optimizer, weight=weight)
        with run.step():
            update(weight, optimizer)
            optimizer.zero_grad()

    return train


def test_the_three_gradients_of_a_parameter(device):
    def update(weight, optimizer):
        (weight * 2).backward()
        (weight * 3).backward()
        weight.grad *= 2
        optimizer.step()

    records = reference_records(scalar_loop(update), device)
    assert norms(records, "weight", "param_grad") == [2, 3]
    assert norms(records, "weight", "accumulated_grad") == [2, 5]
    assert norms(records, "weight", "final_grad") == [10]


def test_final_grad_is_read_once_after_a_closure_even_through_super():
    class Derived(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    sgd([nn.Parameter(torch.ones(()))])  # The base class's step gets its hooks on first use.
    train = scalar_loop(lambda w, optimizer: optimizer.step(lambda: (w * 7).backward()), Derived)
    assert norms(reference_records(train), "weight", "final_grad") == [7]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("slope", "expected"), [(3.0, [3]), (float("inf"), [])])
def test_final_grad_is_unscaled_and_absent_from_a_skipped_update(fused, slope, expected, device):
    def update(weight, optimizer):
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        scaler.scale(weight * slope).backward()
        scaler.step(optimizer)

    train = scalar_loop(update, torch.optim.Adam, fused=fused)
    assert norms(reference_records(train, device), "weight", "final_grad") == expected


def test_without_an_optimizer_final_grad_is_what_the_step_leaves(device):
    def train(run):
        model = mlp().to(run.device)
        run.watch(model)
        backward = run.capture(lambda x: model(x).sum().backward())
        for index, (x, _) in enumerate(batches(run.device)):
            with run.step():
                if index <= 2 or run.is_reference:
                    model.zero_grad()
                backward(x)
                if index == 4 and not run.is_reference:
                    model.fc2.bias.grad = None

    report = gradaudit.audit(train, device=device)
    assert where(report) == (4, "fc2.bias", "final_grad")


def test_optimizer_state_that_is_absent_or_zero_is_no_fault(device):
    def warm_up_and_reset(parts):
        if parts.run.is_reference:
            return
        saved = {name: value.clone() for name, value in parts.model.state_dict().items()}
        parts.model(torch.ones(1, 8, device=device)).sum().backward()
        parts.optimizer.step()
        parts.model.load_state_dict(saved)
        for state in parts.optimizer.state.values():
            for value in state.values():
                value.zero_()

    train = loop(optimizer=lambda p: adam(p, device), setup=warm_up_and_reset)
    assert_bitwise(gradaudit.audit(train, device=device))


def test_a_site_of_one_run_and_an_unused_parameter_are_no_faults():
    def model():
        net = mlp()
        net.fc1.unused = nn.Parameter(torch.ones(2))
        return net

    def loss(parts, x, _):
        if parts.run.is_reference:
            parts.run.probe(x, "extra")
        return parts.model(x).sum()

    report = gradaudit.audit(loop(model=model, loss=loss), device="cpu")
    assert_bitwise(report)
    assert report.coverage["one_sided"] == [{"site": "extra", "kind": "value"}]


def test_lazy_and_scripted_modules():
    script = getattr(torch.jit, "script", lambda module: module)  # Newer releases have none.

    def lazy():
        return nn.Sequential(nn.LazyLinear(6), script(nn.Tanh()), nn.LazyLinear(4))

    assert_bitwise(gradaudit.audit(loop(model=lazy), device="cpu"))
