"""Updates of 16-bit state, which are often smaller than its rounding."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
from gradaudit._interventions.following import parts
from local_loops import audit
from loops import where


def lerp(average, weight, rate):
    average.lerp_(weight, rate)


def assign(average, weight, rate):
    average.copy_(average * (1 - rate) + weight * rate)


def in_bf16(rate=1e-3, update=1, follow=lerp, ema_rate=0.1, ema_factor=1, fused=False):
    """Weights and their average. The rates are shared; the rest is the candidate's alone."""

    def train(run):
        layers = nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False)
        model = nn.Sequential(*layers).to(run.device, torch.bfloat16)
        weight, is_own = model[2].weight.detach(), not run.is_reference
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=fused and is_own)
        average = weight.clone()
        run.watch(model, optimizer, average=average)

        @run.capture
        def step(x):
            F.mse_loss(model(x).float(), x.float()).backward()
            if is_own:
                follow(average, weight, ema_rate * ema_factor)
            else:
                lerp(average, weight, ema_rate)

        for x in torch.randn(6, 32, 64).to(run.device, torch.bfloat16):
            with run.step():
                optimizer.zero_grad(set_to_none=False)
                step(x)
                old = weight.float()
                optimizer.step()
                if is_own and update != 1:
                    weight.copy_(old.lerp(weight.float(), update))

    return train


@pytest.mark.parametrize(("rate", "update"), [(1e-3, 1.2), (2e-4, 0), (2e-5, 0)])
def test_a_wrong_update_shows_although_it_is_below_the_rounding_of_bf16(rate, update, device):
    report = audit(in_bf16(rate, update), device)
    assert where(report) == (0, "2.weight", "state")
    assert report.findings[0].evidence["factor"] == pytest.approx(update, abs=0.05)
    assert "weight.copy_(old.lerp(" in str(report)


@pytest.mark.parametrize("factor", [0, 1.5])
def test_so_does_a_wrong_rate_of_an_average_in_bf16(factor, device):
    assert where(audit(in_bf16(ema_factor=factor), device)) == (1, "average", "state")


@pytest.mark.parametrize("width", [256, 1024])
def test_one_large_weight_in_bf16_still_counts_for_its_size(width, device):
    def train(run):
        model = nn.Linear(width, width).to(run.device, torch.bfloat16)
        weight = model.weight.detach()
        weight[3, 5] = 3
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        run.watch(model, optimizer)
        with run.step():
            model(torch.randn(8, width).to(weight)).square().mean().backward()
            optimizer.step()
            weight.clamp_(max=3 if run.is_reference else 2.9)

    assert where(audit(train, device)) == (0, "weight", "state")


def gains_near_one(rate, update):
    """Sign descent, so that every element moves by `rate`. An ulp below 1 is 0.0039."""

    def train(run):
        model = nn.Sequential(nn.Linear(8, 128), nn.LayerNorm(128)).to(run.device, torch.bfloat16)
        gain, factor = model[1].weight, 1 if run.is_reference else update
        signs = torch.randn(128).sign().to(gain)
        run.watch(model)

        @run.capture
        def step(x):
            model(x).float().square().mean().backward()
            gain.detach().sub_(signs, alpha=rate * factor)

        for x in torch.randn(5, 4, 8).to(gain):
            with run.step():
                model.zero_grad(set_to_none=False)
                step(x)

    return train


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize(
    ("rate", "update"), [(1e-3, 3), (2e-3, 0), (2.5e-3, -1), (2.5e-3, 2), (5e-3, 0), (5e-3, 0.5)]
)
def test_a_wrong_update_of_about_one_ulp_shows_in_elements_of_one_size(
    rate, update, backend, device
):
    report = audit(gains_near_one(rate, update), device, backend=backend)
    assert where(report) == (0, "1.weight", "state")
    assert ("its update is zero" in str(report)) == (update == 0)


def with_decay(rate, fused, is_frozen=False):
    """`fused` holds for the reference and for the candidate."""

    def train(run):
        model = nn.LayerNorm(128).to(run.device, torch.bfloat16)
        is_own = not run.is_reference
        optimizer = torch.optim.AdamW(
            model.parameters(), rate, weight_decay=0.1, fused=fused[is_own]
        )
        run.watch(model, optimizer)
        with run.step():
            x, factors = torch.randn(2, 4, 128).to(model.weight)
            (model(x) * factors).sum().backward()
            optimizer.step()
            if is_own and is_frozen:
                nn.init.ones_(model.weight)

    return train


@pytest.mark.parametrize("fused", [(False, True), (True, False)])
@pytest.mark.parametrize("rate", [1.8e-3, 4e-3])
def test_a_decay_that_one_side_rounds_away_may_tip_all_gains(rate, fused, device):
    audit(with_decay(rate, fused), device).assert_ok()


@pytest.mark.parametrize("part", [1, 1 << 20])
def test_a_lost_update_shows_after_a_fused_optimizer_too(part, device, monkeypatch):
    monkeypatch.setattr(parts, "_BYTES_OF_A_PART", part)
    report = audit(with_decay(2.5e-3, (True, True), is_frozen=True), device)
    assert [(found.site, found.kind) for found in report.findings] == [("weight", "state")]


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("rate", [0.003, 0.01, 0.1])
def test_equal_elements_may_all_round_otherwise(rate, swapped, backend, device):
    def train(run):
        model = nn.Linear(8, 1, device=run.device)
        values = torch.tensor([0.51, 0.74, 0.95, 1.3, 1.9]).to(run.device, torch.bfloat16)
        targets = [value.repeat(200) for value in values]
        averages = [torch.ones_like(target) for target in targets]
        follow = lerp if run.is_reference != swapped else assign
        run.watch(model, averages=averages)

        @run.capture
        def step(x):
            model(x).sum().backward()
            for average, target in zip(averages, targets, strict=True):
                follow(average, target, rate)

        for x in torch.randn(6, 4, 8, device=run.device):
            with run.step():
                step(x)

    audit(train, device, backend=backend).assert_ok()


@pytest.mark.parametrize("backend", ["eager", "replay"])
@pytest.mark.parametrize(("rate", "ema_rate"), [(1e-5, 1e-3), (1e-3, 1e-3), (1e-3, 0.1)])
def test_bf16_state_may_round_otherwise(rate, ema_rate, backend):
    audit(in_bf16(rate, follow=assign, ema_rate=ema_rate, fused=True), backend=backend).assert_ok()


def test_rows_that_do_not_change_may_round_otherwise_too(device):
    def train(run):
        model = nn.Embedding(300, 64).to(run.device, torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        average = model.weight.detach().clone()
        run.watch(model, optimizer, average=average)
        with run.step():
            model(torch.arange(24, device=run.device)).square().mean().backward()
            optimizer.step()
            (lerp if run.is_reference else assign)(average, model.weight.detach(), 0.1)

    audit(train, device).assert_ok()


def test_an_update_that_only_eager_rounds_away_overwrites_no_buffer(device):
    def train(run):
        model = nn.Linear(8, 1, device=run.device)
        average, target = (torch.ones(200).to(run.device, torch.bfloat16) for _ in range(2))
        run.watch(model, average=average)

        @run.capture
        def step(x):
            model(x).sum().backward()
            (lerp if run.is_reference else assign)(average, target, 0.01)

        for index, x in enumerate(torch.randn(5, 4, 8, device=run.device)):
            with run.step():
                target[0] = 1 if index < 2 else 0.96
                step(x)

    report = gradaudit.audit(train, device=device)
    report.assert_ok()
    assert not report.bitwise
