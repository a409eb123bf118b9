"""Compiled code is compiled as the user's would be, and the report says what still differs."""

import subprocess
import sys

import pytest
import torch
import torch._inductor.config as inductor
from torch import nn
from torch.nn import functional as F

import gradaudit
from loops import loop, mlp

DETERMINISTIC = "deterministic algorithms are on"


def settings_at_compilation(prepare=lambda: None, **settings):
    seen = []

    def backend(graph, _inputs):
        seen.append((torch.are_deterministic_algorithms_enabled(), inductor.deterministic))
        return graph

    def setup(parts):
        prepare()
        compiled = torch.compile(lambda x: parts.model(x), backend=backend)
        parts.forward = parts.model if parts.run.is_reference else compiled

    train = loop(setup=setup, loss=lambda parts, x, _: parts.forward(x).sum(), steps=4)
    report = gradaudit.audit(train, device="cpu", **settings)
    report.assert_ok()
    assert not torch.are_deterministic_algorithms_enabled()
    return seen, report.coverage["changed"]


def test_both_candidates_are_compiled_without_the_audits_determinism():
    seen, changed = settings_at_compilation()
    assert seen == [(False, False)] * 2
    assert changed == ["compiled code draws eager's random numbers"]


def test_determinism_that_the_loop_or_the_config_asks_for_stays():
    seen, changed = settings_at_compilation(lambda: torch.use_deterministic_algorithms(True))
    assert (seen, DETERMINISTIC in changed) == ([(True, True)] * 2, False)
    seen, changed = settings_at_compilation(deterministic=True)
    assert (seen, DETERMINISTIC in changed) == ([(True, True)] * 2, True)
    assert not inductor.deterministic


@pytest.mark.parametrize("deterministic", ["auto", True, False])
def test_inductors_own_flag_reaches_every_run_and_outlives_the_audit(deterministic):
    with inductor.patch(deterministic=True):
        seen, _ = settings_at_compilation(deterministic=deterministic)
        assert [flag for _, flag in seen] == [True] * 2
        assert inductor.deterministic


def test_graphs_keep_deterministic_algorithms(device):
    assert gradaudit.audit(loop(), device=device).coverage["changed"] == [DETERMINISTIC]
    assert gradaudit.audit(loop(), device=device, deterministic=False).coverage["changed"] == []


def test_a_lazy_module_with_dropout_may_be_compiled(device):
    def model():
        return nn.Sequential(nn.LazyLinear(16), nn.Dropout(0.5), nn.LazyLinear(4), nn.Dropout(0.5))

    def train(run):
        net = model().to(run.device)
        run.watch(net)
        forward = run.capture(net)
        for x in torch.randn(3, 5, 8, device=run.device):
            with run.step():
                forward(x).square().sum().backward()

    gradaudit.audit(
        train, backend="compile", compile={"backend": "aot_eager"}, device=device
    ).assert_ok()


class Pooled(nn.Module):
    """pytorch/pytorch#178871: idle threads add the shift to a scatter's only element too."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.ones(1))

    def forward(self, x, group):
        return x.new_zeros(1, 1).scatter_reduce(0, group[:, None], x + self.shift, "sum")


@pytest.mark.cuda
def test_a_fault_of_inductors_own_scatter_is_caught():
    x, group = torch.randn(17, 1, device="cuda"), torch.zeros(17, dtype=torch.long, device="cuda")
    model = Pooled().cuda()
    torch.compiler.reset()
    if torch.allclose(torch.compile(model)(x, group), model(x, group), atol=1e-3):
        pytest.skip(f"torch {torch.__version__} does not have this fault")

    def train(run):
        model = Pooled().cuda()
        run.watch(model)
        forward = run.capture(model)
        for _ in range(2):
            with run.step():
                forward(x, group).square().sum().backward()

    [finding] = gradaudit.audit(train, backend="compile").findings
    assert (finding.cause, finding.evidence["stage"]) == ("wrong_forward", "inductor")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{"benchmark_fusion": True}, {"coordinate_descent_tuning": True}], ids=str
)
def test_inductor_may_benchmark(options):
    train = loop(lambda: nn.Sequential(mlp(), nn.LayerNorm(4), nn.GELU()), steps=2)
    gradaudit.audit(train, backend="compile", compile={"options": options}).assert_ok()


@pytest.mark.cuda
def test_compiled_attention_draws_the_references_masks():
    def loss(parts, x, _):
        heads = parts.model(x).bfloat16().view(1, 2, -1, 64)
        return (
            F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
            .float()
            .square()
            .mean()
        )

    train = loop(lambda: nn.Linear(8, 128 * 32), loss=loss, steps=2)
    gradaudit.audit(train, backend="compile", compile={"backend": "aot_eager"}).assert_ok()


@pytest.mark.cuda
def test_an_audit_on_the_cpu_leaves_the_seed_that_cuda_will_start_with():
    code = """if True:
        import torch, gradaudit
        torch.manual_seed(123)
        gradaudit.audit(lambda run: None, device="cpu")
        assert torch.cuda.initial_seed() == 123
    """
    subprocess.run([sys.executable, "-c", code], check=True)
