"""What may be blamed, and what excused, when micro-batches differ from the whole batch."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
import ordinary


def train(run, parts, middle=nn.Identity, feed=lambda x: x, head=None, wrong=False, factor=1):
    """If `wrong`, the schedule steps after each micro-batch."""
    body = nn.Sequential(nn.Linear(8, 8), middle(), nn.Linear(8, 8), middle(), nn.Linear(8, 4))
    model = nn.ModuleDict({"body": body, "head": nn.BatchNorm1d(6)}).to(run.device)
    optimizer = torch.optim.SGD(body.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 if wrong else 1)
    run.watch(model, optimizer)
    optimizer.step()  # The schedule would warn.
    for _ in range(2):
        with run.step():
            optimizer.zero_grad()
            for x in torch.randn(12, 6, 8, device=run.device).chunk(parts):
                (body(feed(x)).square().mean() / parts * factor ** (parts > 1)).backward()
                if head:
                    head(model["head"], x)
                schedule.step()
            optimizer.step()


def audit(device="cpu", allow=(), probes=(), **options):
    split, whole = (partial(train, parts=parts, **options) for parts in (3, 1))
    settings = {"device": device, "allow": allow, "probes": probes}
    return gradaudit.audit(split, reference=whole, check="accumulation", **settings)


def causes(report):
    return [(finding.cause, finding.site) for finding in report.findings]


def in_eval_mode(norm, x):
    norm.eval()(x)
    norm.train()


@pytest.mark.parametrize("head", [None, in_eval_mode, lambda norm, x: norm(x)])
@pytest.mark.parametrize("allow", [[], {"cause": "batch_statistics"}])
def test_a_batch_norm_that_moves_no_gradient_takes_no_blame(head, allow):
    report = audit(head=head, allow=allow, wrong=True)
    assert causes(report) == [("wrong_update", "body.0.weight")]


def test_one_that_runs_is_named_even_where_no_probe_sees_it():
    assert causes(audit(head=lambda norm, x: norm(x))) == [("batch_statistics", "head")]
    outcomes = {"match": "*", "kinds": ["final_grad", "state"]}
    report = audit(middle=partial(nn.BatchNorm1d, 6), probes=outcomes)
    assert causes(report) == [("batch_statistics", "body.1")]


@pytest.mark.parametrize("factor", [0.1, 1, 3, 300])
def test_an_allowed_batch_norm_hides_no_wrong_scale(factor):
    norm = partial(nn.BatchNorm1d, 6)
    report = audit(middle=norm, allow={"cause": "batch_statistics"}, factor=factor)
    assert [f.cause for f in report.findings] == ["grad_scaled"] * (factor != 1), report


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def with_own_generator():
    generator = torch.Generator().manual_seed(torch.randint(99, ()).item())
    return Lambda(
        lambda x: x * torch.rand(len(x) + 1, generator=generator)[1:, None, None].to(x.device)
    )


RANDOM_LAYERS = {
    "channels": nn.Dropout1d,
    "alpha": nn.AlphaDropout,
    "rrelu": nn.RReLU,
    "lstm": lambda: Recurrent(8, 8, num_layers=2, dropout=0.5, batch_first=True),
    "attention": lambda: Lambda(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
    "by hand": lambda: Lambda(lambda x: x * (torch.rand(len(x), 1, 1, device=x.device) < 0.5)),
    "own generator": with_own_generator,
    "python": lambda: Lambda(lambda x: x * random.random()),
    "numpy": lambda: Lambda(lambda x: x * np.random.rand()),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_any_draw_in_the_model_makes_the_whole_batch_incomparable(name, device):
    report = audit(device, middle=RANDOM_LAYERS[name])
    assert report.verdict == "inconclusive", report
    assert "other random numbers" in str(report)


@pytest.mark.parametrize(
    "feed",
    [
        lambda x: x + torch.randn_like(x) * torch.rand_like(x),
        lambda x: x * (1 + random.random()),
        lambda x: x + np.random.rand(),
    ],
    ids=["torch", "python", "numpy"],
)
def test_so_does_noise_that_is_added_to_each_micro_batch(feed, device):
    report = audit(device, feed=feed)
    assert report.verdict == "inconclusive", report
    assert "other random numbers" in str(report)


def test_draws_that_both_runs_share_and_attention_without_dropout_excuse_nothing(device):
    def attend_and_center(x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0] - x.mean(0)

    report = audit(device, middle=partial(Lambda, attend_and_center))
    assert causes(report) == [("batch_statistics", "body.1")]


def two_models(run, clips, forgets_from, parts=3):
    """`a` is clipped between micro-batches, and `b` is no longer zeroed from some step on."""
    a, b = nn.Linear(8, 4), nn.Linear(8, 4)
    optimizer = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1)
    run.watch(optimizer, a=a, b=b)
    for step, batch in enumerate(torch.randn(5, 12, 8)):
        with run.step():
            a.zero_grad()
            if step < forgets_from:
                b.zero_grad()
            for x in batch.chunk(parts):
                ((a(x).square().mean() + b(x).square().mean()) / parts).backward()
                for model in {"a": [a], "ab": [a, b], "": []}[clips]:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()


@pytest.mark.parametrize(
    "reference", [None, partial(two_models, clips="", forgets_from=9, parts=1)]
)
@pytest.mark.parametrize(
    ("clips", "forgets_from", "expected"),
    [
        ("a", 9, []),
        ("a", 3, [("grad_not_zeroed", 3, "b")]),
        ("a", 0, [("grad_not_zeroed", 1, "b")]),
        ("ab", 9, [("grad_modified", 0, "b")]),
    ],
)
def test_an_allowed_break_hides_no_other_parameters(reference, clips, forgets_from, expected):
    report = gradaudit.audit(
        partial(two_models, clips=clips, forgets_from=forgets_from),
        reference=reference,
        check="accumulation",
        device="cpu",
        allow={"cause": "grad_modified", "match": "a.*"},
    )
    assert report.verdict == ("fail" if expected else "pass"), report
    assert [(f.cause, f.step, f.site[0]) for f in report.findings] == expected
    if clips == "a":
        assert [(note.cause, note.site[0]) for note in report.notes] == [("grad_modified", "a")]


@pytest.mark.parametrize(("weight", "causes"), [(1 / 4, []), (1, ["grad_scaled"])])
def test_one_loop_that_takes_the_batch_whole_as_the_reference(weight, causes):
    def train(run):
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run.watch(model, optimizer)
        parts, factor = (1, 1) if run.is_reference else (4, weight)
        for x in torch.randn(3, 16, 8):
            with run.step():
                optimizer.zero_grad()
                for part in x.chunk(parts):
                    (model(part).square().mean() * factor).backward()
                optimizer.step()

    report = gradaudit.audit(train, check="accumulation", backend="eager", device="cpu")
    assert report.verdict == ("fail" if causes else "pass"), report
    assert [finding.cause for finding in report.findings] == causes


@pytest.mark.parametrize("seed", [228, 789])
def test_a_common_factor_shows_where_micro_batches_have_nearly_the_same_gradient(seed, monkeypatch):
    report = ordinary.audit(seed, "cpu")
    report.assert_ok()
    assert report.sensitivity < 0.025
    whole_loss = F.mse_loss
    monkeypatch.setattr(
        F, "mse_loss", lambda x, y: whole_loss(x, y) * (1 if len(x) == 32 else 1.04)
    )
    (finding,) = ordinary.audit(seed, "cpu").findings
    assert finding.cause == "grad_scaled"
    assert finding.evidence["factor"] == pytest.approx(1.04, abs=0.01)
