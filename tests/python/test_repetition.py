"""A loop that does not repeat itself never passes by its own noise, and is never blamed for it."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import gradaudit
from loops import assert_inconclusive, decay_rate_at_step_4, loop, mlp

UNREPEATED = "the loop does not repeat itself"


class Activation(nn.Module):
    def forward(self, x):
        return x.tanh()


def patching(forward, monkeypatch):
    def setup(parts):
        if not parts.run.is_reference:
            monkeypatch.setattr(Activation, "forward", forward)

    return loop(lambda: nn.Sequential(mlp(), Activation()), setup=setup)


@pytest.mark.parametrize("error", [0.1, 5e-5])
@pytest.mark.parametrize("tolerance", ["auto", {"rtol": 1e-5}], ids=str)
def test_a_wrong_class_that_the_candidate_leaves_behind_excuses_nothing(
    error, tolerance, monkeypatch
):
    train = patching(lambda _, x: x.tanh() + error * (x - x.detach()), monkeypatch)
    assert_inconclusive(
        gradaudit.audit(train, backend="eager", device="cpu", tolerance=tolerance), UNREPEATED
    )


def test_a_right_one_that_only_rounds_otherwise_passes(monkeypatch):
    train = patching(lambda _, x: 2 * (2 * x).sigmoid() - 1, monkeypatch)
    gradaudit.audit(train, backend="eager", device="cpu").assert_ok()


def test_a_model_from_outside_the_loop(device):
    model = mlp()
    report = gradaudit.audit(loop(lambda: model, before_step=decay_rate_at_step_4), device=device)
    assert_inconclusive(report, "fc1.weight (state) differs before step 0")


def flips_now_and_then(run, generator):
    model = nn.Linear(8, 4)
    run.watch(model)
    step = run.capture(lambda x: model(x).square().mean().backward())
    for x in torch.randn(8, 16, 8):
        with run.step():
            step(x.flip(1) if generator.random() < 0.1 else x)


def test_a_generator_of_the_loops_own_is_no_fault_of_the_candidate():
    loops = (partial(flips_now_and_then, generator=np.random.default_rng(s)) for s in range(12))
    reports = [gradaudit.audit(train, device="cpu") for train in loops]
    assert all(report.bitwise or UNREPEATED in str(report) for report in reports)
    assert sum(report.verdict == "inconclusive" for report in reports) > 6


@pytest.mark.cuda
def test_kernels_with_atomics_are_rounding():
    def loss(parts, x, _):
        rows = parts.model(x).repeat(4096, 1) * torch.rand(5 * 4096, 1, device="cuda")
        groups = torch.arange(len(rows), device="cuda") % 3
        return rows.new_zeros(3, 4).index_add(0, groups, rows).div(4096).square().mean()

    report = gradaudit.audit(loop(loss=loss), deterministic=False)
    report.assert_ok()
    assert not report.bitwise


@pytest.mark.cuda
def test_a_draw_on_the_host_that_no_replay_makes_blames_nobody():
    def train(run):
        model = nn.Linear(8, 4).cuda()
        run.watch(model)

        @run.capture
        def step(x):
            if torch.rand(()) >= 0:  # As in a LayerDrop with a rate of 0.
                model(x).square().mean().backward()

        for _ in range(6):
            with run.step():
                step(torch.randn(5, 8).cuda())

    assert_inconclusive(gradaudit.audit(train), "draws from the CPU's generator")
