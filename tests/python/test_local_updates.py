"""Local judging of updates, and of gradients that outlive a step."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, RmsNorm, batch_for
from gradaudit._interventions.following import parts
from local_loops import SIZE, audit, fuse, runs_of, training
from loops import where

KERNELS = {True: "foreach", False: "fused"}  # Of the reference's update, and of the candidate's.


def test_a_wrong_update_is_found_under_bf16_rounding(device):
    def optimizer(run, parameters):
        made = torch.optim.SGD(parameters, lr=0.5)
        if not run.is_reference:
            last = made.param_groups[0]["params"][-1]

            def more(*_):
                last.data.sub_(last.grad, alpha=0.0025)

            made.register_step_post_hook(more)
        return made

    report = audit(training(optimizer=optimizer), device)
    assert where(report) == (0, "head.weight", "state")
    assert "its update is 0.5% too large" in str(report)


@pytest.mark.parametrize(("kernel", "reruns"), [("foreach", 0), ("fused", 2)])
def test_only_an_update_that_is_not_eagers_own_is_measured(kernel, reruns, device):
    def adam(run, parameters):
        return torch.optim.AdamW(parameters, **{"foreach" if run.is_reference else kernel: True})

    report, runs = runs_of(training(optimizer=adam), backend="eager", device=device)
    report.assert_ok()
    assert sum("with its updates" in purpose for purpose in runs) == reruns, runs


def test_an_update_that_goes_wrong_only_in_a_later_step_is_found(device):
    def adam(run, parameters):
        optimizer = torch.optim.AdamW(parameters)
        weight = optimizer.param_groups[0]["params"][-1]

        def forget(*_):
            state = optimizer.state[weight]
            state["exp_avg"].mul_(0.995 if state["step"] == 3 else 1)

        if not run.is_reference:
            optimizer.register_step_post_hook(forget)
        return optimizer

    report = audit(training(optimizer=adam, steps=3), device)
    assert where(report) == (2, "head.weight:exp_avg", "state")


def test_an_update_of_many_tensors_is_widened_in_parts(device, monkeypatch):
    def foreach_adam(run, parameters):
        return torch.optim.Adam(parameters, lr=1e-3, **{KERNELS[run.is_reference]: True})

    def sensitivities():
        report = gradaudit.audit(training(optimizer=foreach_adam), backend="eager", device=device)
        report.assert_ok()
        return report.sensitivity, report.coverage["bare_sensitivity"]

    whole = sensitivities()
    monkeypatch.setattr(parts, "_BYTES_OF_A_PART", 20_000)
    assert sensitivities() == whole


def test_an_optimizers_first_update_is_judged_as_sharply_as_later_ones(device):
    def adam(run, parameters):
        optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0.1)
        weight = optimizer.param_groups[0]["params"][-1]
        if not run.is_reference:  # It takes the decay of one weight back.
            optimizer.register_step_post_hook(lambda *_: weight.detach().mul_(1 + 1e-4))
        return optimizer

    report = gradaudit.audit(training(optimizer=adam, steps=1), backend="eager", device=device)
    assert where(report) == (0, "head.weight", "state")


def accumulating(clears_early, factor):
    """Over two steps. The loop with that role clears `.grad` before them, and the other after."""

    def train(run):
        model = ARCHITECTURES["Llama"](SIZE).to(run.device)
        if not run.is_reference:
            fuse(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        is_early = run.is_reference == (clears_early == "reference")
        for step in range(4):
            x, y = (part.to(run.device) for part in batch_for("Llama", SIZE))
            with run.step():
                if is_early and step % 2 == 0:
                    optimizer.zero_grad(set_to_none=False)
                with torch.autocast(run.device.type, torch.bfloat16):
                    logits = model(x)
                F.cross_entropy(logits.float().flatten(0, -2), y.flatten()).backward()
                if step == 2 and not run.is_reference:
                    model.head.weight.grad.mul_(factor)
                if step % 2:
                    optimizer.step()
                if not is_early and step % 2:
                    optimizer.zero_grad(set_to_none=False)

    return train


@pytest.mark.parametrize("clears_early", ["reference", "candidate"])
def test_loops_may_clear_their_gradients_at_different_times(clears_early, device):
    audit(accumulating(clears_early, 1), device).assert_ok()


@pytest.mark.parametrize("factor", [0, 1.01])
def test_a_gradient_that_is_spoilt_while_it_is_kept_shows_in_the_next_sum(factor, device):
    report = audit(accumulating("reference", factor), device)
    assert where(report) == (3, "head.weight", "accumulated_grad")
    assert "grad.mul_(factor)" in str(report)


def updating_by(update):
    class ByHand(torch.optim.Optimizer):
        def __init__(self, run, parameters):
            super().__init__(parameters, {})
            self.is_reference = run.is_reference

        @torch.no_grad()
        def step(self):
            *others, last = self.param_groups[0]["params"]
            for weight in others:
                weight.sub_(weight.grad, alpha=0.1)
            update(last, self.is_reference)

    return training(optimizer=ByHand)


def test_a_local_faults_line_is_not_that_of_earlier_rounding():
    def update(weight, is_reference):
        change = weight.grad * (0.1 if is_reference else 0.102)
        weight.sub_(change)

    report = audit(updating_by(update))
    assert where(report) == (0, "head.weight", "state")
    assert "change = weight.grad *" in str(report)


def test_an_update_that_rounding_leaves_open_is_among_the_weakest():
    def update(weight, is_reference):
        large = weight.grad.abs().max() * (32 if is_reference else 33)
        weight.sub_((weight.grad + large).bfloat16().float() - large)

    report = audit(updating_by(update))
    report.assert_ok()
    weakest = {(one["site"], one["kind"]): one["limit"] for one in report.coverage["weakest"]}
    assert weakest["head.weight", "state"] > 0.05


def test_clearing_gradients_in_place_costs_no_sensitivity(device):
    def sensitivity(set_to_none):
        def train(run):
            layers = nn.Linear(64, 64), RmsNorm(64), nn.Linear(64, 64)
            model = nn.Sequential(*layers).to(run.device)
            if not run.is_reference:
                fuse(model)
            # Its kernel writes to the gradients too.
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
            run.watch(model, optimizer)
            for x in torch.randn(6, 32, 64, device=run.device):
                with run.step():
                    optimizer.zero_grad(set_to_none)
                    model(x).square().mean().backward()
                    optimizer.step()

        report = audit(train, device)
        report.assert_ok()
        return report.sensitivity

    assert sensitivity(False) == pytest.approx(sensitivity(True), rel=1e-3)


def test_an_averages_line_is_not_that_of_a_rounded_gradient(device):
    def train(run):
        model = ARCHITECTURES["Llama"](SIZE).to(run.device)
        if not run.is_reference:
            fuse(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        average = model.blocks[0].mlp.up.weight.detach().clone()
        run.watch(model, optimizer, average=average)
        x, y = (part.to(run.device) for part in batch_for("Llama", SIZE))
        with run.step():
            with torch.autocast(run.device.type, torch.bfloat16):
                logits = model(x)
            F.cross_entropy(logits.float().flatten(0, -2), y.flatten()).backward()
            optimizer.step()
            average.lerp_(model.blocks[0].mlp.up.weight.detach(), 0.1 if run.is_reference else 0.13)

    report = audit(train, device)
    assert where(report) == (0, "average", "state")
    assert "average.lerp_(" in str(report)
