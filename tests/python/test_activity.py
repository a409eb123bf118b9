"""A pass needs replays that could have shown a fault."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
from loops import assert_inconclusive, loop, mlp


def test_gradients_that_are_nan_from_the_capture_on(device):
    def poison(parts):
        if parts.index == 1:
            parts.model.fc1.weight.data[0, 0] = torch.nan

    train = loop(
        lambda: nn.ModuleDict({"fc1": nn.Linear(8, 4)}),
        before_step=poison,
        loss=lambda parts, x, y: F.cross_entropy(parts.model.fc1(x), y),
    )
    assert_inconclusive(gradaudit.audit(train, device=device), "all NaN or all zeros")


def test_gradients_that_are_zero_since_every_label_is_ignored(device):
    train = loop(loss=lambda parts, x, y: F.cross_entropy(parts.model(x), y * 0 - 100))
    assert_inconclusive(gradaudit.audit(train, device=device), "all NaN or all zeros")


@pytest.mark.parametrize(("scale", "is_skipped"), [(2.0**24, True), (2.0**8, False)])
def test_updates_that_a_scaler_skips(scale, is_skipped, device):
    def train(run):
        model, scaler = mlp().to(run.device), torch.amp.GradScaler(device, scale)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)

        @run.capture
        def backward(x):
            optimizer.zero_grad(set_to_none=False)
            with torch.autocast(device, torch.float16):
                scaler.scale(model(x).float().square().mean()).backward()

        for x in torch.randn(4, 5, 8).to(run.device):
            with run.step():
                backward(x)
                scaler.step(optimizer)
                scaler.update()

    report = gradaudit.audit(train, device=device)
    assert report.verdict == ("inconclusive" if is_skipped else "pass")
    assert ("every update was skipped" in str(report)) == is_skipped


def with_stale_copy(watches_model):
    def train(run):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        run.watch(schedule, *[model] * watches_model, stale=copy.deepcopy(model))
        forward = run.capture(lambda x: model(x).detach())
        for x in torch.randn(5, 3, 8):
            with run.step():
                forward(x)
                optimizer.step()
                schedule.step()

    return gradaudit.audit(train, device="cpu")


def test_a_schedulers_count_is_no_work_of_a_model():
    assert_inconclusive(with_stale_copy(watches_model=False), "nothing that is watched ran")
    report = with_stale_copy(watches_model=True)
    report.assert_ok()
    assert "watched, but never seen to run or change: stale" in report.coverage["not_checked"]


def test_a_last_step_that_never_ends():
    def train(run):
        loop()(run)
        run.begin_step()

    assert_inconclusive(gradaudit.audit(train, device="cpu"), "step 6 never ended")
    gradaudit.audit(train, device="cpu", steps={"to": 6}).assert_ok()


def test_a_compile_setting_that_nothing_uses():
    config = {"compile": {"fullgraph": True}, "device": "cpu"}
    assert_inconclusive(gradaudit.audit(loop(), config=config), "nothing used the compile setting")
    gradaudit.audit(loop(), config={**config, "backend": "compile"}, backend="replay").assert_ok()


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.RMSprop])
def test_an_optimizer_that_a_cpu_cannot_replay_is_no_fault(make):
    assert_inconclusive(gradaudit.audit(loop(optimizer=make), device="cpu"), "reads its step count")


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["replay", "cuda_graph"])
def test_on_a_gpu_it_must_be_capturable(backend):
    [finding] = gradaudit.audit(loop(optimizer=torch.optim.Adam), backend=backend).findings
    assert finding.cause == "not_capturable"
    assert "capturable" in finding.message
