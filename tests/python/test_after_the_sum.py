"""What accumulating loops do to their gradients besides adding them up."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import gradaudit
from loops import assert_inconclusive, mlp


def train(
    run,
    parts,
    divisor=None,
    model=mlp,
    trained=lambda model: model,
    setup=None,
    between=None,
    finish=None,
    half=None,
    scaled=False,
):
    model = model().to(run.device)
    optimizer = torch.optim.SGD(trained(model).parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(
        run.device.type, 1024.0 if scaled is True else scaled or 1.0, enabled=bool(scaled)
    )
    run.watch(model, optimizer)
    if setup:
        setup(model)

    def accumulate(batch):
        optimizer.zero_grad()
        for index, x in enumerate(batch.chunk(parts)):
            if between:
                between(model, index)
            with torch.autocast(run.device.type, half, enabled=half is not None):
                loss = (model(x).float() - 3).square().mean()
            scaler.scale(loss / (divisor or parts)).backward()

    for batch in torch.randn(3, 32, 8).to(run.device):
        with run.step():
            accumulate(batch)
            if finish:
                finish(
                    model, parts, partial(scaler.unscale_, optimizer), partial(accumulate, batch)
                )
            scaler.step(optimizer)
            scaler.update()


def audit(device="cpu", whole=True, only=None, **options):
    """`only` has options for the micro-batches alone."""
    reference = partial(train, parts=1, **options) if whole else None
    split = partial(train, parts=4, **options | (only or {}))
    return gradaudit.audit(split, reference=reference, check="accumulation", device=device)


def first(report):
    assert report.verdict == "fail", report
    finding = report.findings[0]
    return finding.cause, finding.evidence["source"]["code"]


def clip(model, _parts, unscale, _again):
    unscale()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def clip_by_hand(model, _parts, unscale, _again):
    unscale()
    norm = sum(p.grad.square().sum() for p in model.parameters()).sqrt().item()
    for parameter in model.parameters():
        parameter.grad *= min(1, 0.1 / norm)


def divide_and_clip(model, parts, unscale, again):
    for parameter in model.parameters():
        parameter.grad /= parts
    clip(model, parts, unscale, again)


PRECISIONS = [{}, {"half": torch.bfloat16}, {"half": torch.float16, "scaled": True}]


@pytest.mark.parametrize("precision", PRECISIONS, ids=["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("finish", [clip, clip_by_hand])
def test_clipping_hides_no_missing_division(finish, precision, device):
    report = audit(device, finish=finish, divisor=1, **precision)
    assert first(report) == ("grad_scaled", "scaler.scale(loss / (divisor or parts)).backward()")
    assert report.findings[0].evidence["factor"] == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("precision", PRECISIONS, ids=["fp32", "bf16", "fp16"])
def test_dividing_once_at_the_end_is_right(precision, device):
    audit(device, finish=divide_and_clip, divisor=1, **precision).assert_ok()


@pytest.mark.parametrize("in_reference", [False, True])
def test_clipping_before_unscaling_gets_that_advice(in_reference, device):
    def early(model, *_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    report = audit(device, finish=clip, scaled=in_reference, only={"finish": early, "scaled": True})
    assert first(report) == ("grad_scaled", "nn.utils.clip_grad_norm_(model.parameters(), 0.1)")
    assert "unscale_" in report.findings[0].fix


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("part", ["", "fc1"])
@pytest.mark.parametrize("whole", [False, True])
def test_gradients_that_are_cleared_before_the_update(set_to_none, part, whole):
    def clear(model, *_):
        model.get_submodule(part).zero_grad(set_to_none)

    report = audit(whole=whole, finish=clear)
    assert first(report) == ("micro_batch_lost", "model.get_submodule(part).zero_grad(set_to_none)")


def sharpness_aware(model, _parts, _unscale, again):
    old = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.grad / parameter.grad.norm()
    again()
    model.load_state_dict(old)


def mask_in(register):
    def setup(model):
        weight = model.fc1.weight
        mask = torch.arange(weight.numel()).view_as(weight) % 3 > 0
        register(weight, mask)

    return {"setup": setup}


def mask_sum(weight, mask):
    def hook(parameter):
        parameter.grad.mul_(mask)

    weight.register_post_accumulate_grad_hook(hook)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"trained": lambda model: model.fc2},
        {"finish": sharpness_aware},
        mask_in(lambda weight, mask: weight.register_hook(lambda grad: grad * mask)),
        mask_in(mask_sum),
    ],
    ids=["only the head", "sharpness-aware", "masked contributions", "masked sums"],
)
def test_loops_that_are_right(options, whole):
    audit(whole=whole, **options).assert_ok()


def test_clipping_in_a_hook_is_no_mask():
    def setup(model):
        def hook(parameter):
            parameter.grad.clamp_(-0.01, 0.01)

        model.fc1.weight.register_post_accumulate_grad_hook(hook)

    assert first(audit(whole=False, setup=setup))[0] == "grad_modified"


def test_a_running_mean_needs_no_reference():
    def shrink(model, index):
        for parameter in model.parameters() if index else ():
            parameter.grad *= index / (index + 1)

    report = audit(whole=False, between=shrink)
    report.assert_ok()
    assert "running means" in report.coverage["not_checked"][0]


def test_scalers_that_skip_other_updates(device):
    report = audit(device, half=torch.float16, scaled=65536.0)
    assert_inconclusive(report, "the runs' scalers skipped different updates")


def test_a_layer_that_moves_with_each_micro_batch_mixes_no_samples():
    def drift(model, _index):
        model.fc1.weight.data.mul_(0.9)

    report = audit(between=drift, trained=lambda model: model.fc2)
    assert first(report) == ("wrong_forward", "model.fc1.weight.data.mul_(0.9)")
    assert report.findings[0].site == "fc1"


def test_state_that_no_optimizer_owns_gets_its_own_line():
    def setup(model):
        model.register_buffer("average", torch.zeros_like(model.fc1.bias))

    def follow(model, _index):
        model.average.lerp_(model.fc1.bias.data, 0.1)

    report = audit(setup=setup, between=follow)
    assert first(report) == ("wrong_update", "model.average.lerp_(model.fc1.bias.data, 0.1)")


@pytest.mark.parametrize("clips", [False, True])
def test_of_some_wrong_gradients_the_nearest_the_loss_is_named(clips):
    def train(run, parts):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        with run.step():
            for x in torch.randn(32, 8).chunk(parts):
                hidden = model[:2](x)
                (
                    model[2:](hidden).square().mean() / parts + 0.01 * hidden.square().mean()
                ).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01 if clips else 1e3)
            optimizer.step()

    split, whole = (partial(train, parts=parts) for parts in (4, 1))
    [finding] = gradaudit.audit(split, reference=whole, check="accumulation", device="cpu").findings
    assert (finding.site[0], finding.source is None) == ("1", False)


def two_networks(run, parts, wrong=None, limit=None, in_turns=False, updates=1):
    """`wrong` names the one whose loss is not divided."""
    networks = nn.ModuleDict({"large": mlp(), "small": nn.Linear(8, 4)})
    optimizers = {name: torch.optim.SGD(net.parameters(), lr=0.1) for name, net in networks.items()}
    run.watch(networks, *optimizers.values())

    def update(name):
        if limit:
            nn.utils.clip_grad_norm_(networks[name].parameters(), limit)
        optimizers[name].step()
        optimizers[name].zero_grad()

    def gather(name, batch):
        for x in batch.chunk(parts):
            loss = (networks[name](x) - 3).square().mean() / (1 if name == wrong else parts)
            if name == "large":
                loss.backward()  # large
            else:
                loss.backward()  # small

    for batches in torch.randn(2, updates, 32, 8):
        with run.step():
            for batch in batches:
                for name in networks:
                    gather(name, batch)
                    if in_turns:
                        update(name)
                for name in () if in_turns else networks:
                    update(name)


@pytest.mark.parametrize("wrong", [None, "large", "small"])
@pytest.mark.parametrize(
    "options",
    [{"limit": 0.1}, {"in_turns": True}, {"in_turns": True, "limit": 0.1, "updates": 2}],
    ids=str,
)
def test_each_optimizer_has_a_factor_of_its_own(wrong, options):
    split, whole = (partial(two_networks, parts=n, wrong=wrong, **options) for n in (4, 1))
    report = gradaudit.audit(split, reference=whole, check="accumulation", device="cpu")
    if wrong is None:
        report.assert_ok()
    else:
        assert first(report) == ("grad_scaled", f"loss.backward()  # {wrong}")
        assert report.findings[0].evidence["factor"] == pytest.approx(4, rel=1e-3)


def clip_to(limit):
    return lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), limit)


def test_a_factor_that_clipping_hides_in_part_is_given_whole():
    report = audit(finish=clip_to(8), divisor=1)  # Only the larger gradient reaches the limit.
    assert report.findings[0].evidence["factor"] == pytest.approx(4, rel=1e-3), report


def test_runs_that_clip_differently_are_not_told_to_divide():
    report = audit(finish=clip_to(0.1), only={"finish": clip_to(0.3)})
    cause, line = first(report)
    assert (cause, "clip_grad_norm_" in line) == ("grad_scaled", True)
    assert "divide" not in report.findings[0].fix


def test_a_first_pass_that_stays_in_the_gradient():
    def train(run, parts):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        with run.step():
            for number, batch in enumerate(torch.randn(2, 32, 8)):
                if number == 0 or parts == 1:
                    optimizer.zero_grad()
                for x in batch.chunk(parts):
                    (model(x).square().mean() / parts).backward()
            optimizer.step()

    split, whole = (partial(train, parts=parts) for parts in (2, 1))
    # The whole batch's loop drops its first pass on purpose.
    report = gradaudit.audit(split, reference=whole, check="accumulation", device="cpu")
    assert first(report)[0] == "grad_not_zeroed"
    assert "the first 2 of 4 backwards" in report.findings[0].message


def test_an_update_after_every_micro_batch():
    def train(run, parts):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        with run.step():
            for x in torch.randn(32, 8).chunk(parts):
                (model(x).square().mean() / parts).backward()
                optimizer.step()
                optimizer.zero_grad()

    split, whole = (partial(train, parts=parts) for parts in (4, 1))
    report = gradaudit.audit(split, reference=whole, check="accumulation", device="cpu")
    assert first(report) == ("wrong_update", "optimizer.step()")
    assert "gets 4 updates in this step, and 1 from" in report.findings[0].message


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_moves_with_each_micro_batch(norm):
    def model():
        return nn.Sequential(norm(nn.Linear(8, 16)), nn.Tanh(), nn.Linear(16, 4))

    report = audit(model=model)
    assert first(report)[0] == "wrong_forward"
    assert "changes between micro-batches" in report.findings[0].message
