"""Copies of the weights are state, in whichever variable they lie."""

import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import gradaudit
from loops import assert_bitwise, batches, loop, mlp, sgd, where


def averaging(hold, is_due, scratch=False):
    def train(run):
        model = mlp().to(run.device)
        optimizer = sgd(model.parameters())
        run.watch(model, optimizer)
        average, tensors = hold({n: p.detach().clone() for n, p in model.named_parameters()})
        others = [torch.full_like(p, time.time() % 1) for p in model.parameters() if scratch]

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if is_due(index):
                for mean, weight in zip(tensors(average), model.parameters(), strict=True):
                    mean.lerp_(weight.detach().to(mean.dtype), 0.1)

        step = run.capture(step)
        for index, (x, y) in enumerate(batches(run.device)):  # noqa: B007
            with run.step():
                step(x, y)
                for other in others:
                    other.add_(time.time() % 1)

    return train


HOLDERS = {
    "average[fc1.weight]": lambda copies: (copies, dict.values),
    "average[0]": lambda copies: ([copy.double() for copy in copies.values()], list),
    "average.shadow[0]": lambda copies: (
        SimpleNamespace(shadow=list(copies.values())),
        lambda average: average.shadow,
    ),
}


@pytest.mark.parametrize("site", HOLDERS)
def test_an_average_that_only_an_uncaptured_branch_updates(site, device):
    report = gradaudit.audit(averaging(HOLDERS[site], lambda index: index == 4), device=device)
    assert where(report) == (4, site, "state")
    assert report.findings[0].cause == "frozen_branch"


def test_it_is_found_before_the_first_compared_step():
    train = averaging(HOLDERS["average[0]"], lambda index: index in (0, 4))
    assert where(gradaudit.audit(train, device="cpu", steps={"from": 3}))[0] == 4


def test_other_tensors_of_a_weights_shape_are_left_alone(device):
    train = averaging(HOLDERS["average[0]"], lambda _: True, scratch=True)
    assert_bitwise(gradaudit.audit(train, device=device))


def test_a_backup_that_one_run_makes_is_no_gap():
    backups = []

    def setup(parts):
        if not parts.run.is_reference:
            parts.saved = [weight.detach().clone() for weight in parts.model.parameters()]
            backups.append(parts.saved)

    report = gradaudit.audit(loop(setup=setup), device="cpu")
    assert backups
    assert not any("saved" in gap for gap in report.coverage["not_checked"])


def test_the_search_keeps_no_tensor_alive_and_leaves_locals_alone():
    seen = []

    def train(run):
        def inner(rate=0.1):
            settings = locals()
            with run.step():
                model(torch.ones(8)).sum().backward()
            return list(settings)

        model = mlp()
        run.watch(model)
        with run.step():
            loss = model(torch.ones(8)).sum()
            loss.backward()
        weak = weakref.ref(loss)
        del loss
        seen.append((weak(), sorted(inner())))

    gradaudit.audit(train, device="cpu", backend="eager")
    assert seen[0] == (None, ["model", "rate", "run"])


SCRIPT = """
import sys, torch
model = torch.nn.Linear(4, 4)
average = {{key: value.clone() for key, value in model.state_dict().items()}}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
fast = torch.compile(model, backend="aot_eager")
for x in torch.randn(4, 8, 4):
    optimizer.zero_grad()
    fast(x).square().mean().backward()
    optimizer.step()
    for key, value in {}.state_dict().items():
        if key in average:
            average[key] = 0.9 * average[key] + 0.1 * value
"""


@pytest.mark.parametrize("source", ["model", "fast"])
def test_a_scripts_average_that_the_wrappers_prefix_keeps_from_moving(source, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(source))
    report = gradaudit.audit({"script": [str(tmp_path / "train.py")]}, backend="compile")
    if source == "model":
        report.assert_ok()
    else:
        assert where(report) == (1, "average[weight]", "state")


LATE = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
average = None
for x in torch.randn(4, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    now = {}
    average = average or [tensor.clone() for tensor in now]
    for mean, tensor in zip(average, now):
        mean.lerp_(tensor, float(sys.argv[1]))
    del now, mean, tensor
"""


@pytest.mark.parametrize(
    "now",
    [
        "[p.detach() for p in model.parameters()]",
        "[torch.nn.utils.parameters_to_vector(model.parameters()).detach()]",
    ],
    ids=["each", "flat"],
)
def test_an_average_that_begins_during_training(now, tmp_path):
    (tmp_path / "train.py").write_text(LATE.format(now))
    train, reference = ({"script": [str(tmp_path / "train.py"), rate]} for rate in ("0.5", "0.1"))
    report = gradaudit.audit(train, reference=reference, backend="eager")
    assert where(report) == (2, "average[0]", "state")


@pytest.mark.parametrize(("rate", "verdict"), [(0.1, "pass"), (0.5, "fail")])
def test_a_copy_of_a_middle_layer_from_just_before_an_update(rate, verdict, device):
    def train(run):
        model = torch.nn.Sequential(*(torch.nn.Linear(n, n + 1) for n in (8, 9, 10))).to(run.device)
        optimizer = sgd(model.parameters())
        run.watch(model, optimizer)
        own_rate = 0.1 if run.is_reference else rate
        for index, (x, y) in enumerate(batches(run.device, 4)):
            with run.step():
                if index == 1:
                    target = model[1].weight.detach().clone()
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                if index > 1:
                    target.lerp_(model[1].weight.detach(), own_rate)

    assert gradaudit.audit(train, backend="eager", device=device).verdict == verdict
