"""Local judging: each module is judged on the candidate's own inputs and gradients."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradaudit
from architectures import ARCHITECTURES, RmsNorm
from gradaudit._interventions.following import backlog, kinds_of_ops
from local_loops import SIZE, UP, audit, fuse, runs_of, training, with_faults
from loops import assert_inconclusive, where
from planting import Fault


@pytest.mark.parametrize("precision", ["autocast", "bf16"])
@pytest.mark.parametrize("architecture", ["Llama", "mixture of experts"])
def test_other_rounding_passes_at_half_a_percent(architecture, precision, device):
    report = audit(training(fuse, architecture, precision), device)
    report.assert_ok()
    assert 0.001 < report.sensitivity <= 0.006, report
    assert report.sensitivity < report.coverage["bare_sensitivity"] < 0.1, report
    assert "% would have shown" in str(report).splitlines()[0]


@pytest.mark.parametrize("precision", ["autocast", "bf16", "fp32"])
@pytest.mark.parametrize(("phase", "kind"), [("forward", "value"), ("backward", "input_grad")])
def test_half_a_percent_is_found_in_its_layer(phase, kind, precision, device):
    report = audit(training(with_faults(Fault(UP, phase, 1.005)), precision=precision), device)
    assert where(report) == (0, UP, kind)
    finding = report.findings[0]
    assert (finding.cause, finding.evidence["pattern"]) == (f"wrong_{phase}", "scale")
    assert finding.evidence["factor"] == pytest.approx(1.005, abs=0.001)
    assert "% too large" in str(report)


@pytest.mark.parametrize(
    ("fault", "pattern", "indices", "words"),
    [
        (Fault(UP, "backward", 0.0, row=110), "rows", [110], "row 110 is zero"),
        (Fault(UP, "forward", -1.0, column=7), "columns", [7], "column 7 is negated"),
        (Fault(UP, "forward", 1.1, column=7), "columns", [7], "column 7 is 10% too large"),
        (Fault(UP, "forward", 40.0, row=2, column=3), "elements", [387], "element 387 is "),
    ],
)
def test_the_wrong_part_is_named(fault, pattern, indices, words, device):
    report = audit(training(with_faults(fault)), device)
    assert where(report)[1] == UP
    evidence = report.findings[0].evidence
    assert (evidence["pattern"], evidence["indices"]) == (pattern, indices)
    assert words in str(report)


def test_an_images_columns_are_its_channels(device):
    fault = Fault("4.conv2", "backward", 0.0, column=5)
    report = audit(training(with_faults(fault), "ResNet"), device)
    assert where(report) == (0, "4.conv2", "input_grad")
    assert "column 5 is zero" in str(report)


def test_an_error_without_a_pattern_shows_at_twice_the_sensitivity():
    sensitivity = audit(training()).sensitivity

    def change(model):
        def shake(_module, _args, y):
            signs = torch.arange(y.numel()).view_as(y).mul(math.pi * 1000).sin().sign()
            return (y * (1 + 2 * sensitivity * signs)).to(y.dtype)

        fuse(model)
        model.get_submodule(UP).register_forward_hook(shake)

    report = audit(training(change))
    assert where(report) == (0, "blocks.0.mlp.down", "input")
    assert report.findings[0].evidence["pattern"] == "spread"


def test_an_allowed_fault_hides_no_other():
    faults = Fault("head", "backward", 1.02), Fault(UP, "backward", 1.02)
    allow = [{"cause": "wrong_backward", "match": "head"}]
    assert where(audit(training(with_faults(*faults)), allow=allow)) == (0, UP, "input_grad")
    audit(training(with_faults(faults[0])), allow=allow).assert_ok()


def test_checkpointing_and_dropout_keep_their_anchors(device):
    def call(model, x):
        return checkpoint(model, x, use_reentrant=False)

    def shift(model):
        model.norm.eps *= 1.01

    assert audit(training(shift, "GPT-2", call=call), device).sensitivity <= 0.006
    fault = Fault("blocks.0.mlp.0", "backward", 1.005)
    report = audit(training(with_faults(fault), "GPT-2", call=call), device)
    assert where(report) == (0, fault.layer, "input_grad")


def test_mixed_precision_is_held_against_float32(device):
    report = audit(training(precision="mixed"), device)
    report.assert_ok()
    assert report.sensitivity < 0.01, report
    fault = Fault(UP, "backward", 1.02)
    report = audit(training(with_faults(fault), precision="mixed"), device)
    assert where(report) == (0, UP, "input_grad")


def test_a_hidden_cast_is_no_rounding():
    def change(model):
        layer = model.get_submodule(UP)
        layer.register_forward_hook(lambda _, __, y: y.to(torch.float8_e4m3fn).to(y.dtype))

    for precision in ("fp32", "autocast"):
        assert audit(training(change, precision=precision)).verdict == "fail"


def test_detect_makes_a_blunt_pass_inconclusive():
    assert_inconclusive(audit(training(), detect=0.001), "so an error of 0.1% could pass")
    audit(training(), detect=0.001, tolerance={"relative": 0.5}).assert_ok()
    with pytest.raises(gradaudit.ConfigError, match="above 0"):
        audit(training(), detect=0)


def test_the_weakest_sites_are_listed():
    def train(run):
        model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), RmsNorm(64), nn.Linear(64, 4))
        if not run.is_reference:
            fuse(model)
        run.watch(model)
        with run.step():
            model(torch.randn(64, 16)).square().mean().backward()

    report = audit(train)
    report.assert_ok()
    weakest = report.coverage["weakest"][0]
    assert weakest["site"] == "0.bias"  # The BatchNorm cancels it.
    assert weakest["limit"] > 10 * report.sensitivity


def test_gradients_behind_a_layer_of_zeros_are_said_to_be_unchecked():
    def train(run):
        model = nn.Sequential(RmsNorm(16), nn.Linear(16, 4, bias=False))
        nn.init.zeros_(model[1].weight)
        if not run.is_reference:
            fuse(model)
        run.watch(model)
        with run.step():
            model(torch.randn(64, 16)).sum().backward()

    gaps = audit(train).coverage["not_checked"]
    assert "gradients that stayed zero, where no wrong factor shows: 0.weight" in gaps


def test_tensors_measure_the_same_together_as_alone(device, monkeypatch):
    def measured():
        passed = audit(training(), device)
        passed.assert_ok()
        failed = audit(training(with_faults(Fault("4.conv2", "forward", 1.02)), "ResNet"), device)
        assert where(failed) == (0, "4.conv2", "value")
        factor = failed.findings[0].evidence["factor"]
        return passed.sensitivity, passed.coverage["bare_sensitivity"], factor

    together = measured()
    monkeypatch.setattr(backlog, "_MOST_OF_ONE", 0)
    assert together == pytest.approx(measured(), rel=1e-4)


def test_rounding_does_not_compound_over_kernels_that_refuse_a_wider_type(monkeypatch):
    monkeypatch.setattr(
        kinds_of_ops, "may_be_widened", lambda call, _: "attention" not in call.name
    )
    monkeypatch.setitem(globals(), "SIZE", SIZE._replace(layers=8))
    report = audit(training(steps=1))
    report.assert_ok()
    assert report.coverage["bare_sensitivity"] < 0.15


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_compiled_model_passes_without_noise_runs(architecture, device):
    train = training(lambda _model: None, architecture)
    report, runs = runs_of(train, backend="compile", device=device)
    report.assert_ok()
    assert report.sensitivity <= 0.006, report
    assert runs.count("candidate") == 1
    assert "eager, from the anchors" in runs


def large_silu(x):
    return F.silu(x) * 1.01


def test_a_small_fault_gets_its_stage():
    def backend(graph, _inputs):
        for node in graph.graph.find_nodes(op="call_function", target=F.silu):
            node.target = large_silu
        graph.recompile()
        return graph

    def call(model, x):
        return (
            torch.compile(model, backend=backend)(x) if hasattr(model, "is_compiled") else model(x)
        )

    def change(model):
        fuse(model)
        model.is_compiled = True

    report = audit(training(change, call=call))
    assert where(report) == (0, "blocks.0.mlp.down", "input")
    assert report.findings[0].evidence["stage"] == "backend"


def test_graph_breaks_are_listed_with_their_lines():
    def call(x):
        y = x.sin()
        print(end="")  # The break.
        return y.cos()

    def train(run):
        model = nn.Linear(4, 4)
        run.watch(model)
        forward = run.capture(lambda x: call(model(x)))
        with run.step():
            forward(torch.ones(4)).sum().backward()

    report = audit(train, backend="compile", compile={"backend": "aot_eager"})
    line = f"{Path(__file__).name}:{call.__code__.co_firstlineno + 2}"
    assert [found["source"] for found in report.coverage["breaks"]] == [line]
    assert line in str(report)


class Recomputed(torch.autograd.Function):
    """A ReLU whose backward computes the signs anew from finer inputs, as Inductor's may."""

    @staticmethod
    def forward(ctx, x, lost_row):
        ctx.save_for_backward(x)
        ctx.lost_row = lost_row
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad * (x > (0.002 if ctx.lost_row is None else 0))
        if ctx.lost_row is not None:
            grad[ctx.lost_row] = 0
        return grad, None


@pytest.mark.parametrize("lost_row", [None, 9])
def test_a_relu_may_tip_a_few_signs_and_lose_no_row(lost_row):
    def train(run):
        model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4)).bfloat16()
        if not run.is_reference:
            model[1].forward = lambda x: Recomputed.apply(x, lost_row)
        run.watch(model)
        with run.step():
            model(torch.randn(64, 16).bfloat16()).float().square().mean().backward()

    report = audit(train)
    if lost_row is None:
        assert (report.verdict, report.bitwise) == ("pass", False), report
    else:
        assert where(report) == (0, "1", "input_grad")
        assert "row 9 is zero" in str(report)


@pytest.mark.parametrize("is_causal", [True, False])
def test_another_attention_may_take_its_mask_in_another_type(is_causal):
    class Attention(nn.Module):
        def forward(self, x, mask):
            if mask.dtype == torch.bool:
                return F.scaled_dot_product_attention(x, x, x, mask)
            return (x @ x.mT / 4 + mask).softmax(-1) @ x

    def train(run):
        layers = nn.ModuleList([nn.Linear(8, 16), Attention()]).bfloat16()
        run.watch(layers)
        mask = torch.ones(32, 32, dtype=torch.bool).tril()
        if not run.is_reference:
            mask = torch.where(mask if is_causal else mask.T, 0, -math.inf).bfloat16()
        with run.step():
            x = layers[0](torch.randn(4, 2, 32, 8).bfloat16())
            layers[1](x, mask).float().square().mean().backward()

    report = audit(train)
    assert report.verdict == ("pass" if is_causal else "fail"), report


def test_a_call_that_only_the_reference_makes_takes_no_anchor():
    def call(model, x):
        if type(model.norm) is RmsNorm:
            with torch.no_grad():
                model(x.flip(1))
        return model(x)

    audit(training(call=call)).assert_ok()
    fault = Fault(UP, "forward", 1.01)
    assert where(audit(training(with_faults(fault), call=call))) == (0, UP, "value")


def test_half_a_percent_is_found_in_the_backward_after_the_loss(device):
    """The labels' gradients are all equal, so they all round the same way."""
    report = audit(training(with_faults(Fault("head", "backward", 1.005))), device)
    assert where(report) == (0, "head", "input_grad")
    assert report.findings[0].evidence["pattern"] == "scale"


class FusedShift(torch.autograd.Function):
    """(x + bias) * gain in float16, whose bias takes its gradient before that is rounded."""

    @staticmethod
    def forward(ctx, x, bias, gain):
        ctx.gain = gain
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, ctx.gain.expand(grad.shape).sum(0), None


def test_a_sum_may_take_subnormal_numbers_before_they_are_rounded(device):
    class Shift(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.bias, self.gain = nn.Parameter(torch.zeros(8)), gain

        def forward(self, x):
            return (
                x + self.bias.half()
                if self.gain is None
                else FusedShift.apply(x, self.bias, self.gain)
            )

    def train(run):
        gain = 1e-6 * (1 + torch.rand(8, device=run.device))  # Some 25 of float16's smallest steps.
        model = Shift(None if run.is_reference else gain).to(run.device)
        run.watch(model)
        with run.step():
            (model(torch.randn(256, 8).to(run.device).half()).float() * gain).sum().backward()

    assert audit(train, device, detect=0.5).verdict == "pass"
