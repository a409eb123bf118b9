"""A cause says no more than the runs show."""

import re
from functools import partial

import pytest
import torch
from torch import nn

import gradaudit
from loops import batches, loop, mlp, sgd

AOT = {"backend": "compile", "compile": {"backend": "aot_eager"}}


@pytest.mark.parametrize("settings", [{"backend": "eager"}, {"backend": "replay"}, AOT], ids=str)
@pytest.mark.parametrize(
    ("key", "value"),
    [("momentum", 0.8), ("weight_decay", 1), ("nesterov", True), ("lr", torch.tensor(0.2))],
)
def test_an_optimizers_setting_is_named_under_every_backend(key, value, settings):
    def train(run):
        model = nn.Linear(8, 4)
        own = {} if run.is_reference else {key: value}
        optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | own)
        run.watch(model, optimizer)
        backward = run.capture(lambda x: model(x).square().mean().backward())
        for x in torch.randn(4, 5, 8):
            with run.step():
                optimizer.zero_grad(set_to_none=False)
                backward(x)
                optimizer.step()

    [finding] = gradaudit.audit(train, device="cpu", **settings).findings
    assert (finding.cause, finding.evidence["argument"]) == ("wrong_update", key)
    assert finding.evidence["source"]["code"] == "optimizer.step()"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda model: model.fc1.requires_grad_(False),
        lambda model: model.fc1.register_forward_hook(lambda *call: call[2] * 2),
        lambda model: model.fc1.register_forward_hook(lambda *call: call[2] + torch.rand(())),
        lambda model: model.fc1.weight.data.mul_(2),
    ],
)
@pytest.mark.parametrize("in_reference", [False, True])
def test_no_fix_speaks_of_a_graph_where_there_is_none(mistake, in_reference):
    def before_step(parts):
        if parts.index == 1 and parts.run.is_reference == in_reference:
            mistake(parts.model)

    [finding] = gradaudit.audit(
        loop(before_step=before_step), backend="eager", device="cpu"
    ).findings
    assert not re.search("graph|captur|replay", finding.fix + finding.message)


def test_reading_another_layers_weights_is_not_randomness():
    def train(run):
        weights = [torch.randn(8, 8) for _ in range(2)]
        model = nn.Linear(8, 8)
        run.watch(model)
        with run.step():
            (model(torch.ones(8)) @ weights[run.is_reference]).sum().backward()

    [finding] = gradaudit.audit(train, backend="eager", device="cpu").findings
    assert finding.cause == "wrong_backward"
    assert "weights[run.is_reference]" in finding.evidence["source"]["code"]


def test_a_hook_that_only_the_run_without_probes_ignores():
    def train(run):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
        run.watch(model)
        forward = run.capture(lambda x: model(x))
        for index, x in enumerate(torch.randn(3, 4, 8)):
            if index == 1:
                model[1].register_forward_hook(lambda *call: call[2] / 2)
            with run.step():
                forward(x).square().mean().backward()

    [finding] = gradaudit.audit(train, device="cpu", **AOT).findings
    # Some releases ignore it with probes too, and the next layer's input then shows it.
    site = ("2", "input") if finding.evidence["with_probes"] else ("1", "value")
    assert (finding.step, finding.site, finding.kind) == (1, *site)
    assert finding.cause == "wrong_forward"


@pytest.mark.parametrize(("parts", "clears"), [(1, False), (2, False), (2, True)])
def test_compiled_autograd_shows_each_contribution(parts, clears):
    def train(run):
        model = nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        backward = run.capture(lambda x: model(x).square().mean().backward())
        for batch in torch.randn(2, 6, 8):
            with run.step():
                for index, x in enumerate(batch.chunk(parts)):
                    if index == 0 or clears:
                        optimizer.zero_grad()
                    backward(x)
                optimizer.step()

    with torch._dynamo.config.patch(compiled_autograd=True):
        report = gradaudit.audit(
            train, check="accumulation" if parts > 1 else "parity", device="cpu", **AOT
        )
    assert [finding.cause for finding in report.findings] == ["micro_batch_lost"] * clears
    assert report.verdict != "inconclusive"
    assert report.coverage["one_sided"] == []


def in_bfloat16(run, groups):
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(groups(model, run.is_reference), lr=1e-4, weight_decay=0.01)
    run.watch(model, optimizer)
    for batch in torch.randn(3, 32, 8):
        with run.step():
            optimizer.zero_grad()
            parts = 1 if run.is_reference else 4
            for x in batch.chunk(parts):
                with torch.autocast("cpu", torch.bfloat16):
                    (model(x).float().square().mean() / parts).backward()
            optimizer.step()


def audit_groups(groups):
    split, whole = (partial(in_bfloat16, groups=groups) for _ in range(2))
    return gradaudit.audit(split, reference=whole, check="accumulation", device="cpu")


@pytest.mark.parametrize(
    ("key", "value"), [("weight_decay", 0.02), ("lr", 1.001e-4), ("betas", (0.9, 0.99))]
)
def test_rounding_hides_no_setting(key, value):
    def groups(model, is_reference):
        return [{"params": model.parameters()} | ({} if is_reference else {key: value})]

    [finding] = audit_groups(groups).findings
    assert (finding.cause, finding.evidence["argument"]) == ("wrong_update", key)


def test_groups_in_another_order_are_no_other_setting():
    def groups(model, is_reference):
        both = [{"params": model[0].parameters(), "lr": 2e-4}, {"params": model[2].parameters()}]
        return both if is_reference else [{"params": [], "lr": 1.0}, *both[::-1]]

    audit_groups(groups).assert_ok()


@pytest.mark.parametrize("side", ["candidate", "reference"])
@pytest.mark.parametrize(
    ("changed", "code"),
    [
        ("weight", "weight.data.mul_(1.1)"),
        ("logits", "logits * 1.01"),
        ("data", "x.clamp_(-1, 1)"),
        ("gradients", "clip_grad_norm_("),
        ("update", "bias.data.zero_()"),
    ],
)
def test_an_op_that_only_one_run_makes_gives_its_line(changed, code, side, device):
    def train(run):
        model = mlp().to(run.device)
        optimizer = sgd(model.parameters())
        run.watch(model, optimizer)
        for step, (x, y) in enumerate(batches(run.device)):
            due = changed if step == 2 and run.is_reference == (side == "reference") else None
            if due == "weight":
                model.fc2.weight.data.mul_(1.1)
            with run.step():
                optimizer.zero_grad()
                if due == "data":
                    x.clamp_(-1, 1)
                logits = model(x)
                if due == "logits":
                    logits = logits * 1.01
                nn.functional.cross_entropy(logits, y).backward()
                if due == "gradients":
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                if due == "update":
                    model.fc1.bias.data.zero_()

    report = gradaudit.audit(train, backend="eager", device=device)
    assert code in re.search(r"^  where .*", str(report), re.MULTILINE)[0]
    assert changed == "data" or f"only the {side} changes a tensor here" in str(report)
