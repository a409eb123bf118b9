"""Ops that take functions: flex_attention and control flow."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import gradaudit
from loops import assert_bitwise, decay_rate_at_step_4, loop, mlp, where

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def attending(parts, x, _):
    heads = x.view(1, 1, 5, 8)
    target = flex_attention(heads, heads * 2, heads + 1, lambda score, *_: score.tanh())
    return F.mse_loss(parts.model(x), target[0, 0, :, :4])


def test_flex_attention_is_replayed_whole_and_is_not_compiled_code():
    report = gradaudit.audit(loop(loss=attending), device="cpu")
    assert_bitwise(report)
    assert report.coverage["compiled_graphs"] == 0


def test_a_cause_is_found_beside_flex_attention():
    train = loop(loss=attending, before_step=decay_rate_at_step_4)
    [finding] = gradaudit.audit(train, device="cpu").findings
    assert finding.cause == "frozen_scalar"


class Branching(nn.Module):
    """`scale` gets its gradient only if the branches are traced."""

    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.scale = nn.Parameter(torch.rand(4))

    def forward(self, x):
        h = self.net(x)
        return torch.cond(
            x.sum() > 0, lambda h: h.sin() * self.scale, lambda h: h * self.scale, [h]
        )


class LearnedBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 48)
        self.bias = nn.Parameter(torch.rand(5, 5))

    def forward(self, x):
        def biased(score, _batch, _head, row, column):
            return score + self.bias[row, column]

        return flex_attention(*self.fc(x)[None, None].chunk(3, -1), biased)[0, 0, :, :4]


def test_rounding_is_measured_through_a_cond(device):
    report = gradaudit.audit(loop(Branching, steps=3), backend="compile", device=device)
    report.assert_ok()
    assert 0 < report.sensitivity < 1e-4


def looping(parts, x, y):
    start = torch.zeros((), device=x.device), x
    _, halved = torch.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x / 2), start)
    return F.cross_entropy(parts.model(halved), y)


@pytest.mark.parametrize("train", [loop(Branching), loop(loss=looping)], ids=["cond", "while_loop"])
def test_control_flow_on_a_tensor_is_a_host_sync(train, device):
    [finding] = gradaudit.audit(train, device=device).findings
    assert finding.cause == "not_capturable"
    assert "torch.where for a branch" in finding.fix


@pytest.fixture
def _flex_backward(monkeypatch):
    """torch refuses it on a CPU, where only the compiled kernel lacks it."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


@pytest.mark.usefixtures("_flex_backward")
def test_a_learned_bias_keeps_its_gradient_in_every_run():
    assert_bitwise(gradaudit.audit(loop(LearnedBias), device="cpu"))
    frozen = loop(LearnedBias, before_step=decay_rate_at_step_4)
    [finding] = gradaudit.audit(frozen, device="cpu").findings
    assert finding.cause == "frozen_scalar"


@pytest.mark.usefixtures("_flex_backward")
def test_a_rebound_bias_is_seen_through_flex_attention():
    def rebind(parts):
        if parts.index == 4:
            parts.kept = parts.model.bias.data
            parts.model.bias.data = parts.kept * 2

    [finding] = gradaudit.audit(loop(LearnedBias, before_step=rebind), device="cpu").findings
    assert finding.cause == "rebound_tensor"


@pytest.mark.cuda
def test_compiled_flex_attention_is_within_rounding():
    report = gradaudit.audit(loop(LearnedBias, steps=3), backend="compile", device="cuda")
    report.assert_ok()
    assert 0 < report.sensitivity < 1e-3


def wide_mlp():
    return nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 4))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "options"),
    [(LearnedBias, {}), (wide_mlp, {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"})],
    ids=["flex_attention", "autotuned"],
)
@pytest.mark.usefixtures("_precision_restored")
def test_tritons_tf32_is_within_rounding(model, options):
    torch.set_float32_matmul_precision("high")
    train = loop(model, steps=3)
    report = gradaudit.audit(train, backend="compile", compile={"options": options}, device="cuda")
    report.assert_ok()
    assert 1e-4 < report.sensitivity < 0.005


@pytest.mark.cuda
def test_flex_attention_can_be_captured_only_when_compiled():
    [finding] = gradaudit.audit(loop(LearnedBias), device="cuda").findings
    assert finding.cause == "not_capturable"
    assert "copy from the host" in finding.fix

    def setup(parts):
        parts.forward = parts.model if parts.run.is_reference else torch.compile(parts.model)

    def loss(parts, x, y):
        return F.cross_entropy(parts.forward(x), y)

    gradaudit.audit(loop(LearnedBias, setup=setup, loss=loss), device="cuda").assert_ok()

    frozen = loop(LearnedBias, setup=setup, loss=loss, before_step=decay_rate_at_step_4)
    report = gradaudit.audit(frozen, device="cuda")
    step, _, kind = where(report)
    assert (step, kind) == (4, "state")
    assert "stage" not in report.findings[0].evidence
