"""`check: gradients`. The gallery has a loop for each of its causes."""

import copy
import ctypes
import gc
import inspect
import textwrap
from weakref import ref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradaudit
from gallery import Layer
from gradaudit._cli import main
from gradaudit._torch import patching
from loops import batches, loop, mlp, sgd


def around(*layers, **options):
    return loop(
        lambda: nn.Sequential(nn.Linear(8, 16), *map(copy.deepcopy, layers), nn.Linear(16, 4)),
        steps=3,
        **options,
    )


def audit(train, device="cpu", **settings):
    return gradaudit.audit(train, device=device, **{"check": "gradients", **settings})


def causes(report):
    return [(finding.cause, finding.site) for finding in report.findings]


def confirmed(report):
    report.assert_ok()
    return {one["function"] for one in report.coverage["derivatives"]}


def sine(gain):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return gain * grad * ctx.saved_tensors[0].cos()

    return Sine.apply


def test_a_plain_loop_takes_one_run_and_leaves_no_patch(device):
    starts = []
    report = audit(loop(setup=starts.append), device)
    assert str(report).startswith("PASS  gradients: no fault in 6 steps")
    assert (len(starts), report.bitwise, report.coverage["not_checked"]) == (1, False, [])
    assert not patching.in_force


def test_a_runs_model_is_freed_without_a_collection():
    models = []
    train = around(Layer(InPlaceDouble.apply), setup=lambda parts: models.append(ref(parts.model)))
    audit(train)  # What it imports may make cycles.
    models.clear()
    gc.disable()
    try:
        audit(train)
        assert [model() for model in models] == [None, None]
    finally:
        gc.enable()


def test_a_function_is_tried_under_the_loops_autocast(device):
    def loss(parts, x, y):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(parts.model(x.repeat(20, 1)), y.repeat(20))

    assert confirmed(audit(around(Layer(sine(1)), loss=loss), device)) == {"Sine"}
    wrong = audit(around(Layer(sine(1.03)), loss=loss), device)
    assert causes(wrong) == [("wrong_derivative", "1")]


@pytest.mark.parametrize("match", ["1", "Sine"])
def test_an_allowance_names_the_module_or_the_function(match):
    layer = Layer(sine(2))
    allow = [{"cause": "wrong_derivative", "match": match}]
    audit(around(layer), allow=allow).assert_ok()
    assert causes(audit(around(layer, layer), allow=allow)) == [("wrong_derivative", "2")] * (
        match == "1"
    )


def test_beside_parity_it_finds_what_both_runs_share(device):
    train = loop(lambda: nn.Sequential(mlp(), Layer(sine(2))))
    gradaudit.audit(train, device=device).assert_ok()
    assert causes(audit(train, device, check=["parity", "gradients"])) == [
        ("wrong_derivative", "1")
    ]


@torch.library.custom_op("gradaudit_tests::cubes", mutates_args=())
def cubes(parts: list[torch.Tensor], gain: float) -> torch.Tensor:
    return sum(part**3 for part in parts)


@torch.library.custom_op("gradaudit_tests::cube", mutates_args=())
def cube(x: torch.Tensor, gain: float) -> torch.Tensor:
    return x**3


def keep_inputs(ctx, inputs, output):
    ctx.x, ctx.gain = inputs


cube.register_autograd(lambda ctx, g: (ctx.gain * g * ctx.x**2, None), setup_context=keep_inputs)
cubes.register_autograd(
    lambda ctx, g: ([ctx.gain * g * x**2 for x in ctx.x], None), setup_context=keep_inputs
)


@pytest.mark.parametrize("name", ["cube", "cubes"])
def test_a_custom_op_is_tried(name, device):
    def layer(gain):
        return Layer(lambda x: cube(x, gain) if name == "cube" else cubes([x, x / 2], gain))

    assert confirmed(audit(around(layer(3.0)), device)) == {f"gradaudit_tests.{name}"}
    finding = audit(around(layer(2.0)), device).findings[0]
    assert finding.evidence["factor"] == pytest.approx(2 / 3, abs=0.01)
    assert finding.source.startswith("test_gradients.py:")


def test_a_function_that_cannot_be_called_again_is_named():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, ticket):
            return x * ticket.numbers.pop()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2, None

    class Ticket:
        def __init__(self):
            self.numbers = [2]

    report = audit(around(Layer(lambda x: Once.apply(x, Ticket()))))
    assert confirmed(report) == set()
    assert (
        "the backward of Once, since called again, it raised" in report.coverage["not_checked"][0]
    )


def test_a_call_with_padding_is_tried_though_the_first_had_none(device):
    class Pick(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels):
            return x * (labels >= 0)[:, None]

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    def loss(parts, x, y):
        return Pick.apply(parts.model(x), y - 2 * (parts.index > 1)).square().mean()

    (finding,) = audit(loop(loss=loss), device).findings
    assert (finding.cause, finding.step) == ("wrong_derivative", 2)


def raw_write(target, values):
    """As a kernel's: no ATen call, and no new version."""
    if target.is_cuda:
        target.data.copy_(values)
    else:
        ctypes.memmove(target.data_ptr(), values.contiguous().data_ptr(), values.nbytes)


class InPlaceDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x * 2
        raw_write(x, result)  # The writer.
        return result

    @staticmethod
    def backward(ctx, grad):
        result = grad * 2
        raw_write(grad, result)
        return result


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"test_gradients.py:{first + next(n for n, s in enumerate(lines) if words in s)}"


def test_overwriting_what_nothing_needs_is_no_fault(device):
    assert confirmed(audit(around(Layer(InPlaceDouble.apply), nn.BatchNorm1d(16)), device))


def test_the_guilty_one_of_many_writes_is_found_by_any_check(device):
    def double(x):
        return x * 2

    def model(function):
        return around(Layer(function), nn.LayerNorm(16), nn.Tanh(), Layer(function))

    wrong = model(InPlaceDouble.apply)
    alone = audit(wrong, device)
    assert causes(alone) == [("saved_tensor_changed", "4")]
    parity = audit(wrong, device, check="parity", backend="eager", reference=model(double))
    for report in (alone, parity):
        assert report.findings[0].cause == "saved_tensor_changed"
        assert report.findings[0].source == line_of(InPlaceDouble, "# The writer.")


@pytest.mark.cuda
def test_a_triton_kernels_write_gets_its_line():
    import triton
    from triton import language

    @triton.jit
    def double(values, count):
        places = language.arange(0, 1024)
        inside = places < count
        language.store(values + places, 2 * language.load(values + places, inside), inside)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            double[(1,)](x, x.numel())  # The writer.
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    assert confirmed(audit(around(Layer(Double.apply)), "cuda")) == {"Double"}
    (finding,) = audit(around(nn.Tanh(), Layer(Double.apply)), "cuda").findings
    assert finding.cause == "saved_tensor_changed"
    assert finding.source == line_of(test_a_triton_kernels_write_gets_its_line, "# The writer.")


def test_a_write_outside_any_function_gets_its_line(device):
    def loss(parts, x, y):
        value = F.cross_entropy(parts.model(x), y)
        parts.model.fc2.weight.data.clamp_(-0.1, 0.1)
        return value

    report = audit(loop(loss=loss), device)
    assert causes(report) == [("saved_tensor_changed", "fc2")]
    assert report.findings[0].source == line_of(loss, "clamp_")


@pytest.mark.parametrize(("backwards", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_backward_may_write_to_what_it_saved_unless_it_runs_again(backwards, verdict, device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x.square()

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].data.mul_(grad).clone()

    def loss(parts, x, y):
        value = Square.apply(parts.model(x)).mean()
        for _ in range(backwards - 1):
            value.backward(retain_graph=True)
        return value

    assert audit(loop(loss=loss), device).verdict == verdict


def test_autograds_own_error_is_passed_on():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        audit(around(nn.Tanh(), nn.ReLU(inplace=True)))


def test_hooks_on_saved_tensors_change_nothing_for_the_loop():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x + weight

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].main_grad += grad.sum(0)
            return grad, None

    def setup(parts):
        parts.model[1].parts[0].main_grad = torch.zeros(16)

    def loss(parts, x, y):
        slope = torch.func.grad(lambda v: v.sin().sum())(x)
        with torch.autograd.graph.save_on_cpu():
            slope = slope * parts.model[0].bias[:8]
        return F.cross_entropy(parts.model(slope), y)

    layer = Layer(Fused.apply, nn.Parameter(torch.zeros(16)))
    audit(around(layer, setup=setup, loss=loss)).assert_ok()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recompute_must_repeat_its_forward(is_reentrant, device):
    def train(**options):
        inner = nn.Sequential(Layer(sine(1)), nn.Dropout(0.5), nn.Linear(16, 16))
        return around(
            Layer(lambda x, m: checkpoint(m, x, use_reentrant=is_reentrant, **options), inner)
        )

    assert confirmed(audit(train(), device)) == {"Sine"}
    site = "1" if is_reentrant else "1.parts.0.1"
    assert causes(audit(train(preserve_rng_state=False), device)) == [("wrong_recompute", site)]


def test_a_compiled_region_counts_as_one_and_hides_no_function(device):
    def train(*layers):
        def setup(parts):
            parts.compiled = torch.compile(parts.model)

        def loss(parts, x, y):
            return F.cross_entropy(parts.compiled(x), y)

        return around(*layers, setup=setup, loss=loss)

    report = audit(train(nn.Dropout(0.2), Layer(sine(1))), device)
    assert confirmed(report) >= {"compiled graph 1", "Sine"}
    assert "random numbers" not in " ".join(report.coverage["changed"])
    assert causes(audit(train(Layer(sine(2))), device)) == [("wrong_derivative", "1")]
    stopped = audit(train(Layer(lambda x: x * x.detach())), device)
    assert confirmed(stopped) == set()
    assert "stops or bends a gradient" in stopped.coverage["not_checked"][0]


@pytest.mark.cuda
def test_a_region_is_tried_without_inductors_graphs():
    report = audit(around(nn.Dropout(0.2)), "cuda", backend="reduce-overhead")
    assert confirmed(report) == {"compiled graph 1"}


def test_a_fault_of_the_compilers_own_is_found(monkeypatch):
    from torch._inductor import decomposition

    op = torch.ops.aten.softplus_backward.default
    monkeypatch.setitem(decomposition.decompositions, op, lambda grad, x, *_: grad * x.tanh())
    decomposition.fast_random_decomps.cache_clear()
    try:
        with torch.compiler.config.patch(force_disable_caches=True):
            (finding, *_) = audit(around(nn.Softplus(), setup=compile_model)).findings
    finally:
        decomposition.fast_random_decomps.cache_clear()
    assert (finding.cause, finding.evidence["stage"]) == ("wrong_derivative", "inductor")


def compile_model(parts):
    parts.model.forward = torch.compile(lambda x: nn.Sequential.forward(parts.model, x))


def test_a_missing_zero_grad_is_found_in_the_same_run():
    def train(run):
        model = mlp()
        optimizer = sgd(model.parameters())
        run.watch(model, optimizer)
        for x, y in batches("cpu"):
            with run.step():
                F.cross_entropy(model(x), y).backward()
                optimizer.step()

    assert audit(train).findings[0].cause == "grad_not_zeroed"


def test_an_optimizer_of_a_models_original_moves_nothing():
    def setup(parts):
        parts.model = copy.deepcopy(parts.model)
        parts.run.watch(used=parts.model)

    assert causes(audit(loop(setup=setup))) == [("not_optimized", "used.fc1.weight")]


def test_a_parameter_without_an_optimizer_or_a_gradient_is_a_note():
    def model():
        made = mlp()
        made.fc1.unused = nn.Parameter(torch.zeros(3))
        return made

    report = audit(loop(model, optimizer=lambda p: sgd(list(p)[1:])))
    report.assert_ok()
    assert [note.evidence["parameters"] for note in report.notes] == [
        ["fc1.weight"],
        ["fc1.unused"],
    ]


@pytest.mark.parametrize(
    ("rate", "growth", "verdict"), [(1e-2, 1, "pass"), (1e-5, 1, "fail"), (1e-6, 1.5, "pass")]
)
def test_a_lost_update_fails_unless_the_rate_is_warming_up(rate, growth, verdict, device):
    def before_step(parts):
        parts.optimizer.param_groups[0]["lr"] *= growth

    train = loop(
        lambda: mlp().bfloat16(),
        lambda parameters: torch.optim.Adam(parameters, rate, fused=True),
        loss=lambda parts, x, y: F.cross_entropy(parts.model(x.bfloat16()), y),
        before_step=before_step,
    )
    report = audit(train, device)
    assert report.verdict == verdict
    assert ("still rising" in str(report)) == (growth > 1)


def test_a_nan_in_the_data_is_said_to_be_there(device):
    def loss(parts, x, y):
        spoiled = torch.tensor([[torch.nan if parts.index == 2 else 0] * 8]).to(device)
        return F.cross_entropy(parts.model(x + spoiled), y)

    (finding,) = audit(loop(loss=loss), device).findings
    assert (finding.cause, finding.step) == ("nonfinite", 2)
    assert finding.source == line_of(loss, "torch.nan")


SCRIPT = """
    import sys, torch
    class Half(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x / 2
        @staticmethod
        def backward(ctx, grad):
            return grad / float(sys.argv[1])
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        optimizer.zero_grad()
        Half.apply(model(torch.randn(8, 4))).square().mean().backward()
        optimizer.step()
"""


def test_a_script_is_checked(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    monkeypatch.chdir(tmp_path)
    command = ["run", "--device", "cpu"]
    assert main([*command, "--check", "gradients", "train.py", "2"]) == 0
    assert main([*command, "--reference", "3.0", "train.py", "3"]) == 1
    assert "the backward of Half is wrong" in capsys.readouterr().out
    assert main([*command, "--check", "parity", "--reference", "3.0", "train.py", "3"]) == 0
