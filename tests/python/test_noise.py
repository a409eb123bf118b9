"""`tolerance: auto` tells rounding from faults."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
import ordinary
from false_alarms import Case, audit
from gradaudit._native.shims import shim
from gradaudit._run import anchors
from gradaudit._torch.ops import HandingMode
from loops import adam, loop, mlp, where


def rounded_otherwise(parts, x, y, gain=1.0, size=1.0):
    logits = parts.model(x)
    if parts.run.is_reference:
        return F.cross_entropy(logits, y) * size
    if gain != 1:
        logits.register_hook(lambda grad: grad * gain)
    return (logits.logsumexp(1) - logits.gather(1, y[:, None])[:, 0]).mean() * size


@pytest.mark.parametrize("size", [1.0, 1e-12])
def test_rounding_passes_and_a_small_scale_error_fails_at_any_size(size, device):
    def audit_with(gain):
        train = loop(loss=lambda *batch: rounded_otherwise(*batch, gain, size))
        return gradaudit.audit(train, backend="eager", device=device)

    right = audit_with(1)
    right.assert_ok()
    assert not right.bitwise
    assert 4 * 2**-23 <= right.sensitivity < 2e-5
    assert where(audit_with(1.0001)) == (0, "fc2", "input_grad")


def test_a_gradient_that_is_pure_noise_is_listed_as_not_checked():
    def model():
        return nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))  # It cancels the bias before it.

    report = gradaudit.audit(loop(model, loss=rounded_otherwise), backend="eager", device="cpu")
    report.assert_ok()
    (gap,) = report.coverage["not_checked"]
    assert "noisy" in gap
    assert "0.bias" in gap
    assert "0.weight" not in gap


def test_noise_keeps_probabilities_in_range_and_maxima_equal():
    def loss(parts, x, y):
        logits = parts.model(x) * 30
        chance = logits.amax(1).sigmoid() if parts.run.is_reference else logits.sigmoid().amax(1)
        return F.binary_cross_entropy(chance, torch.ones_like(chance)) + rounded_otherwise(
            parts, x, y
        )

    report = gradaudit.audit(loop(loss=loss, steps=2), backend="eager", device="cpu")
    report.assert_ok()
    assert report.sensitivity < 1e-3


@pytest.mark.cuda
def test_a_capturable_optimizer_on_one_side_is_rounding():
    def model():
        return nn.Sequential(nn.LayerNorm(8), mlp())  # A bias that starts at zero is all update.

    reference = loop(model, torch.optim.AdamW)
    for optimizer in (lambda p: torch.optim.AdamW(p, capturable=True), lambda p: adam(p, "cuda")):
        report = gradaudit.audit(loop(model, optimizer), reference=reference)
        report.assert_ok()
        assert not report.bitwise


@pytest.mark.parametrize(
    "case",
    [
        Case("transformer", "bf16", "cpu", "adam"),
        Case("transformer", "bf16", "cpu", error=0.05),
        Case("mixture of experts", "fp32", "cpu", "adam", seed=1),
        Case("mixture of experts", "fp32", "cpu", seed=1, error=1e-4),
    ],
    ids=str,
)
def test_some_cases_of_the_benchmark(case):
    result = audit(case)
    assert result.at_layer if case.error else result.verdict == "pass", result.text


@pytest.mark.parametrize("seed", range(40, 52))
def test_some_ordinary_loops_of_the_benchmark(seed, device):
    ordinary.audit(seed, device).assert_ok()


def test_a_compiled_norm_may_save_its_statistics_in_16_bits():
    seed = 518
    assert ordinary.draw(seed)[:3] == ("compile", "bf16", "CNN")
    ordinary.audit(seed, "cpu").assert_ok()


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 300), (torch.float16, 3000)], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_half_values_that_are_whole_by_rounding_alone_have_noise(dtype, size, seed):
    def train(run, parts):
        model = nn.Linear(16, 1)
        run.watch(model)
        with run.step():
            for x in torch.randn(64, 16).chunk(parts):
                with torch.autocast("cpu", dtype):
                    (F.mse_loss(model(x), size * (1 + 0.3 * x[:, :1])) / parts).backward()

    split, whole = (partial(train, parts=parts) for parts in (4, 1))
    gradaudit.audit(
        split, reference=whole, check="accumulation", device="cpu", seed=seed
    ).assert_ok()


def test_a_half_gradient_that_underflows_to_zero_has_noise(device):
    """The rows give the weight 0.6 and -0.4 of the least float16. Apart, one rounds to that."""
    zeros = {}

    def train(run, parts):
        model = nn.Linear(8, 8).to(run.device)
        run.watch(model)
        with run.step():
            for x in (torch.tensor([[0.6], [-0.4]]) * 2**-12).expand(2, 8).chunk(parts):
                with torch.autocast(run.device.type, torch.float16):
                    (model(x.to(run.device)).float().sum() * 2**-12).backward()
        zeros.setdefault(parts, not model.weight.grad.any())

    split, whole = (partial(train, parts=parts) for parts in (2, 1))
    report = gradaudit.audit(split, reference=whole, check="accumulation", device=device)
    assert zeros == {1: True, 2: False}
    report.assert_ok()


def test_noise_does_not_build_up_before_a_late_window():
    def late_mistake(parts, x, _y):
        is_wrong = parts.index == 61 and not parts.run.is_reference
        return parts.model(x).square().mean() * (1.0001 if is_wrong else 1)

    train = loop(optimizer=torch.optim.Adam, loss=late_mistake, steps=100)
    report = gradaudit.audit(train, backend="eager", device="cpu", steps={"from": 60, "to": 62})
    assert [finding.step for finding in report.findings] == [61]
    assert report.sensitivity < 1e-5


def test_zeros_without_memory_get_no_jitter(device):
    def loss(parts, x, _):
        slope = torch.func.jvp(parts.model, (x,), (torch.ones_like(x),))[1]
        mean = (slope * parts.model(x).sgn()).square().mean()
        return mean if parts.run.is_reference else mean * (1 + 2**-23)

    report = gradaudit.audit(loop(loss=loss), backend="eager", device=device)
    report.assert_ok()
    assert not report.bitwise


@pytest.mark.parametrize(("scale", "verdict"), [(1 + 2**-23, "inconclusive"), (1.01, "fail")])
def test_a_loop_that_cannot_bear_noise_fails_only_beyond_doubt(scale, verdict, monkeypatch):
    monkeypatch.setattr(anchors, "MOST_BYTES", 0)  # Local judging needs no noise.

    def loss(parts, x, y):
        assert torch.equal(x * 3, x * 3)
        return F.cross_entropy(parts.model(x), y) * (1 if parts.run.is_reference else scale)

    report = gradaudit.audit(loop(loss=loss), backend="eager", device="cpu")
    assert report.verdict == verdict, report
    assert "in a noise run, the loop raised AssertionError" in str(report)


def jittered(op, *tensors, mirrored=False):
    def handle(call):
        result = call.run()
        shim.jitter(call, call.outputs(result), 7, mirrored, 0)
        return result

    with HandingMode(handle):
        return op(*tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_jitter_is_small_mirrored_and_the_same_for_any_layout(dtype, device):
    x = (torch.rand(300, 70, generator=torch.Generator().manual_seed(0)) + 2.1).to(
        device, dtype
    ) / 7
    exact, eps = (x + x).double(), torch.finfo(dtype).eps
    up, down = (jittered(torch.add, x, x, mirrored=m).double() - exact for m in (False, True))
    assert (up.abs() <= (1.5 if x.element_size() == 2 else 4.5) * eps * exact).all()
    assert (up != 0).float().mean() > 0.5
    assert (up + down).abs().max() <= eps / 2
    crosswise = x.T.contiguous().T
    assert torch.equal(jittered(torch.add, crosswise, crosswise).double() - exact, up)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_jitter_leaves_counts_masks_and_infinities(dtype, device):
    mask = torch.finfo(dtype).min
    x = torch.tensor([0, 1, 5, 100, mask, torch.inf] * 50, dtype=dtype, device=device)
    assert torch.equal(jittered(torch.add, x, torch.zeros_like(x)), x)
    if dtype != torch.float32:  # A sum of fractions is no count.
        halves = torch.full((300,), 50.5, dtype=dtype, device=device)
        assert (jittered(torch.add, halves, halves) != 101).any()


def test_jitter_moves_zeros_that_have_underflowed(device):
    tiny = torch.full((300,), 1e-4, dtype=torch.float16, device=device)
    assert jittered(torch.mul, tiny, tiny).any()
    assert not jittered(torch.mul, tiny, torch.zeros_like(tiny)).any()
