"""check_derivative and its fixture."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradaudit
import opaque
from loops import assert_inconclusive

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def kernel(name, device, dtype=torch.bfloat16, rows=67, width=96):
    return next(s for s in opaque.kernels(dtype, device, rows, width) if s.name == name)


def check(subject, fault=None):
    return gradaudit.check_derivative(opaque.wrapped(subject, fault), *subject.inputs)


def with_backward(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom.apply


def draw(*shape, device="cpu", dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(device, dtype).requires_grad_()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_right_kernels_pass_sharply(dtype, device):
    for subject in opaque.kernels(dtype, device, 67, 96):
        report = check(subject)
        report.assert_ok()
        assert 0 < report.sensitivity < 0.025, report
        assert len(report.coverage["derivatives"]) == len(subject.inputs)


@pytest.mark.parametrize(
    ("name", "fault", "evidence"),
    [
        ("rms_norm", "2% scale", {"pattern": "scale", "factor": pytest.approx(1.02, abs=0.005)}),
        ("cross_entropy", "2% scale", {"pattern": "scale"}),
        ("layer_norm", "missing term", {"pattern": "spread"}),
        ("softmax", "missing term", {}),
        ("swiglu", "row", {"pattern": "rows", "indices": [33]}),
        ("attention", "column", {"pattern": "columns", "indices": [32]}),
        ("residual", "last block", {"pattern": "elements"}),
        ("swiglu", "swapped", {}),
        ("rms_norm", "strides", {"ignores_strides": True}),
    ],
)
def test_a_planted_fault_is_named(name, fault, evidence, device):
    finding = check(kernel(name, device), fault).findings[0]
    assert (finding.cause, finding.evidence["argument"]) == ("wrong_derivative", 0)
    assert {key: finding.evidence.get(key) for key in evidence} == evidence


def test_a_row_of_zeros_or_of_other_values_is_found(device):
    for factor in (0, 0.5):
        gains = torch.ones(200, 1, device=device)
        gains[77] = factor
        function = with_backward(torch.sin, lambda grad, x, gains=gains: grad * x.cos() * gains)
        report = gradaudit.check_derivative(function, draw(200, 64, device=device))
        assert report.findings[0].evidence["indices"] == [77], report


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens_summed", "verdict"), [(67, "pass"), (64, "fail")])
def test_a_loss_whose_weight_misses_the_last_tokens(tokens_summed, verdict, dtype, device):
    labels = torch.arange(67, device=device)

    def loss(x, weight):
        first, last = x.split([tokens_summed, 67 - tokens_summed])
        logits = torch.cat([first @ weight.T, last @ weight.detach().T])
        return F.cross_entropy(logits.float(), labels)

    x, weight = draw(267, 64, device=device, dtype=dtype).detach().split([67, 200])
    assert gradaudit.check_derivative(loss, x, weight / 2).verdict == verdict


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_loss_that_ignores_its_inputs_scale_or_offset_raises_no_alarm(dtype):
    x, other = draw(2, 64, 256, dtype=dtype).detach()
    labels = torch.arange(64)

    def cosine(x):
        return (F.normalize(x, dim=1).float() * near).sum()

    near = F.normalize(x + other / 4, dim=1)
    assert gradaudit.check_derivative(cosine, x).verdict != "fail"
    loss = gradaudit.check_derivative(lambda x: F.cross_entropy(x.float(), labels), x + 10)
    assert loss.verdict != "fail"


def test_a_bias_before_a_batch_norm_rightly_has_no_gradient():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    gradaudit.check_derivative(model, draw(4, 3, 8, 8)).assert_ok()


def test_a_generator_repeats_itself_if_it_is_an_argument():
    own = torch.Generator().manual_seed(1)

    def drop(x, generator=own):
        return x * (torch.rand(x.shape, generator=generator) > 0.1)

    before = own.get_state()
    gradaudit.check_derivative(drop, draw(64, 64), own).assert_ok()
    assert torch.equal(own.get_state(), before)
    assert_inconclusive(gradaudit.check_derivative(drop, draw(64, 64)), "does not repeat itself")


@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_gradient_that_is_added_to_main_grad_is_checked_there(gain, verdict):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            weight.main_grad.addmm_(grad.T, x, alpha=gain)
            return grad @ weight, None

    weight = nn.Parameter(torch.randn(8, 16))
    weight.main_grad = torch.ones(8, 16)
    assert gradaudit.check_derivative(Fused.apply, draw(32, 16), weight).verdict == verdict
    assert torch.equal(weight.main_grad, torch.ones(8, 16))


def test_a_backward_that_takes_every_incoming_gradient_for_one_fails():
    function = with_backward(lambda x: x.square().sum(), lambda grad, x: 2 * x)
    assert gradaudit.check_derivative(function, draw(8, 8)).verdict == "fail"


def calls_of(function, *inputs):
    calls = []

    def counted(*given):
        calls.append("forward")
        result = function(*given)
        result.register_hook(lambda _: calls.append("backward"))
        return result

    gradaudit.check_derivative(counted, *inputs).assert_ok()
    return calls


def wide_layer_norm(x, weight, bias):
    return F.layer_norm(x.float(), (768,), weight.float(), bias.float()).bfloat16()


@pytest.mark.parametrize(
    ("function", "means_and_spreads"),
    [
        (lambda x, weight: F.rms_norm(x, (768,), weight), [(1, 0)]),
        (wide_layer_norm, [(1, 0), (0, 0)]),
        (wide_layer_norm, [(1, 0.1), (0, 0.02)]),
        (lambda x, bias: F.gelu(x + bias), [(0, 0.02)]),
    ],
    ids=["rms norm", "new layer norm", "trained layer norm", "small bias"],
)
def test_one_function_takes_at_most_30_calls(function, means_and_spreads):
    x = draw(2048, 768, dtype=torch.bfloat16)
    vectors = [
        (mean + spread * draw(768)).bfloat16().detach().requires_grad_()
        for mean, spread in means_and_spreads
    ]
    assert len(calls_of(function, x, *vectors)) <= 30


# Without AVX-512, a CPU takes minutes for attention's products in bf16.
@pytest.mark.parametrize(
    ("name", "device", "forwards"),
    [("layer_norm", "cpu", 22), pytest.param("attention", "cuda", 28, marks=pytest.mark.cuda)],
)
def test_so_does_a_function_with_three_inputs(name, device, forwards):
    subject = kernel(name, device, rows=2048, width=768)
    calls = calls_of(subject.function, *subject.inputs)
    assert len(calls) <= 30
    assert calls.count("forward") <= forwards
    assert calls.count("backward") <= 5


def test_a_tiny_layer_scale_is_tried_only_once():
    gain = torch.full([768], 1e-5, dtype=torch.bfloat16, requires_grad=True)
    calls = calls_of(lambda x, g: x + g * x.tanh(), draw(2048, 768, dtype=torch.bfloat16), gain)
    assert len(calls) <= 30
    assert calls.count("forward") <= 25
    assert calls.count("backward") <= 6


def test_a_small_bias_does_not_drown_results_that_are_small_too():
    x, bias = ((0.02 * draw(*s)).bfloat16().detach().requires_grad_() for s in ([512, 256], [256]))
    gradaudit.check_derivative(torch.add, x, bias).assert_ok()


def test_a_backward_that_forgets_a_small_bias_fails():
    def forgetful(x, bias):
        without = F.gelu(x + (bias - bias.detach()))
        return F.gelu(x + bias).detach() + (without - without.detach())

    bias = (0.02 * draw(256)).bfloat16().detach().requires_grad_()
    x = draw(512, 256, dtype=torch.bfloat16)
    assert gradaudit.check_derivative(forgetful, x, bias).verdict == "fail"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "spoil", [lambda grad: grad * 1.02, lambda grad: grad + 0.3 * grad.roll(1)], ids=["2%", "mixed"]
)
def test_a_fault_shows_in_a_large_input_that_is_linear(spoil, dtype):
    x = draw(256, 512, dtype=dtype).detach()
    scale = with_backward(lambda weight: x * weight, lambda grad, _: spoil((grad * x).sum(0)))
    assert gradaudit.check_derivative(scale, draw(512, dtype=dtype)).verdict == "fail"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "function",
    [
        torch.floor,
        torch.sign,
        lambda x: x.sort().values,
        lambda x: x.amax(0),
        lambda x: x.frac(),
        lambda x: x.abs().sqrt(),
        lambda x: F.max_pool1d(x, 2),
        lambda x: x.bfloat16().to(x.dtype) * 1.1,
    ],
)
def test_kinks_jumps_and_hidden_rounding_raise_no_alarm(function, dtype):
    assert gradaudit.check_derivative(function, draw(32, 32, dtype=dtype)).verdict != "fail"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("forward", [torch.round, torch.sign])
def test_a_straight_through_estimator_is_no_derivative(forward, dtype):
    function = with_backward(forward, lambda g, x: g)
    report = gradaudit.check_derivative(function, draw(32, 32, dtype=dtype))
    assert [finding.cause for finding in report.findings] == ["wrong_derivative"]


def test_every_call_has_the_same_draws_and_the_programs_go_on(device):
    x = draw(64, 64, device=device)
    torch.manual_seed(3)
    expected = torch.rand(2, device=device)
    torch.manual_seed(3)
    gradaudit.check_derivative(F.dropout, x, p=0.3).assert_ok()
    assert torch.equal(torch.rand(2, device=device), expected)
    redrawn = with_backward(F.dropout, lambda grad, x: F.dropout(grad))
    assert gradaudit.check_derivative(redrawn, x).verdict == "fail"


def test_what_rounding_drowns_is_inconclusive():
    report = gradaudit.check_derivative(lambda x: x + 4096, draw(8, dtype=torch.bfloat16))
    assert_inconclusive(report, "drowns every step: input 0")


def test_a_modules_parameters_are_named_and_nothing_of_it_changes(device):
    class Scaled(nn.Linear):
        def forward(self, x):
            bias = with_backward(torch.clone, lambda grad, _: grad * 1.1)(self.bias)
            return F.linear(x, self.weight, bias)

    layers = [nn.BatchNorm1d(8), *(nn.Linear(8, 8) for _ in range(7)), Scaled(8, 4)]
    model = nn.Sequential(*layers).to(device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = gradaudit.check_derivative(model, draw(16, 8, device=device))
    assert [finding.evidence["argument"] for finding in report.findings] == ["8.bias"]
    assert all(torch.equal(model.state_dict()[name], old) for name, old in before.items())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_function_may_work_in_place_and_take_keywords_and_views():
    def function(x, *, parts, scale):
        return x.mul_(scale) + parts["bias"], x.argmax()

    x = draw(6, 8).T[::2]
    kept = x.clone()
    report = gradaudit.check_derivative(function, x, parts={"bias": draw(6).expand(4, 6)}, scale=3)
    report.assert_ok()
    assert [one["argument"] for one in report.coverage["derivatives"]] == ["input 0", "parts[bias]"]
    assert torch.equal(x, kept)


def test_without_requires_grad_all_real_tensors_count():
    labels = torch.arange(8)
    report = gradaudit.check_derivative(F.cross_entropy, torch.randn(8, 8), labels)
    assert [one["argument"] for one in report.coverage["derivatives"]] == ["input 0"]


def test_a_wrong_use_gets_a_clear_answer():
    with pytest.raises(gradaudit.ConfigError, match="a function or a module; got int"):
        gradaudit.check_derivative(3)
    with pytest.raises(ZeroDivisionError):
        gradaudit.check_derivative(lambda x: 1 / 0, draw(2))
    assert_inconclusive(gradaudit.check_derivative(torch.argmax, draw(4)), "returns nothing")
    reentrant = gradaudit.check_derivative(checkpoint, torch.sin, draw(4), use_reentrant=True)
    assert_inconclusive(reentrant, "reentrant checkpointing")
    complex_input = torch.randn(4, dtype=torch.complex64, requires_grad=True)
    assert_inconclusive(gradaudit.check_derivative(torch.sin, complex_input), "complex")


def test_the_fixture_fails_a_wrong_backward(assert_derivative):
    assert assert_derivative(torch.sin, draw(8, 8)).verdict == "pass"
    with pytest.raises(AssertionError, match="10% too large"):
        assert_derivative(with_backward(torch.sin, lambda g, x: 1.1 * g * x.cos()), draw(8, 8))


@pytest.mark.gradaudit(allow=[{"cause": "wrong_derivative"}])
def test_the_marker_allows_one(assert_derivative):
    report = assert_derivative(with_backward(torch.sign, lambda g, x: g), draw(8, 8))
    assert report.notes[0].cause == "wrong_derivative"


@pytest.mark.gradaudit(allow=[{"cause": "wrong_derivative", "match": "Custom"}])
def test_an_allowance_covers_a_function_within_the_call_and_its_doubts(assert_derivative):
    reverse = with_backward(torch.clone, lambda g, x: -g)
    assert assert_derivative(lambda x: reverse(x).sin(), draw(8, 8)).notes[0].site == "Custom"
    quantise = with_backward(lambda x: (x * 32).round() / 32, lambda g, x: g)
    assert assert_derivative(quantise, draw(64, 128)).coverage["derivatives"] == []


class BiasedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, factors):
        ctx.save_for_backward(x + bias, factors)
        return F.gelu(x + bias)

    @staticmethod
    def backward(ctx, grad):
        total, factors = ctx.saved_tensors
        of_x = torch.ops.aten.gelu_backward(grad, total)
        return of_x, of_x.sum(0) * factors, None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("factor", "of_one", "verdict"), [(1, 1, "pass"), (1.03, 1.03, "fail"), (1, -1, "fail")]
)
def test_a_small_bias_is_judged_element_by_element(factor, of_one, verdict, dtype):
    factors = torch.full([256], factor, dtype=dtype)
    factors[5] = of_one
    bias = (0.02 * draw(256, dtype=dtype)).detach().requires_grad_()
    report = gradaudit.check_derivative(BiasedGelu, draw(520, 256, dtype=dtype), bias, factors)
    assert report.verdict == verdict
