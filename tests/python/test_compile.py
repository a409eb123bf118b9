"""Audits of torch.compile."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradaudit
import train_gpt
from gradaudit._cli import main
from loops import adam, assert_bitwise, batches, decay_rate_at_step_4, loop, mlp, sgd, where
from models import STOCK, token_batches

# It runs all of the compiler but Inductor, which takes most of the time.
AOT = {"backend": "aot_eager"}


def model_loop(make=mlp, prepare=lambda run, model: run.capture(model), steps=3):
    def train(run):
        model = make().to(run.device)
        optimizer = sgd(model.parameters())
        run.watch(model, optimizer)
        forward = prepare(run, model)
        for x, y in batches(run.device, steps):
            with run.step():
                optimizer.zero_grad()
                F.cross_entropy(forward(x), y).backward()
                optimizer.step()

    return train


def with_dropout():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(), nn.GELU(), mlp())


def test_a_whole_model_keeps_all_its_sites_in_one_graph(device):
    train = model_loop(with_dropout)
    report = gradaudit.audit(train, backend="compile", device=device, compile={"fullgraph": True})
    report.assert_ok()
    eager = gradaudit.audit(train, backend="eager", device=device)
    assert report.coverage["sites"] == eager.coverage["sites"] + 7  # The input gradients.
    assert (report.coverage["compiled_graphs"], report.coverage["graph_breaks"]) == (1, 0)
    assert 0 < report.sensitivity < 1e-4
    assert not torch._inductor.config.fallback_random


def test_a_whole_step_with_its_optimizer():
    report = gradaudit.audit(loop(steps=3), backend="compile", device="cpu", compile=AOT)
    report.assert_ok()
    assert report.coverage["graph_breaks"] > 0
    assert report.notes == []


class Block(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.fc, self.broken = nn.Linear(8, 8), broken

    def forward(self, x):
        hidden = self.fc(x)
        if self.broken:
            torch._dynamo.graph_break()
        return x + hidden.tanh()


@pytest.mark.parametrize("broken", [False, True])
def test_many_blocks_compiled_one_by_one_never_fall_back(broken):
    blocks = []

    class Spy(Block):
        def forward(self, x):
            self.compiled = torch.compiler.is_compiling()
            return super().forward(x)

    def each_block(run, model):
        blocks.extend(model)
        for index, block in enumerate(model):
            model[index] = run.capture(block)
        return model

    train = model_loop(
        lambda: nn.Sequential(*(Spy(broken) for _ in range(12))), each_block, steps=1
    )
    report = gradaudit.audit(train, backend="compile", device="cpu", compile={"backend": "eager"})
    assert_bitwise(report)
    assert [block.compiled for block in blocks] == [False] * 12 + [True] * 24
    assert report.notes == []


def test_shared_modules_checkpoints_and_probes_inside_compiled_code():
    def prepare(run, model):
        def forward(x):
            both = checkpoint(model, x, use_reentrant=False) + model(x.flip(0))
            return run.probe(both, "both")

        return run.capture(forward)

    settings = {"compile": {"fullgraph": True}, "probes": [{"match": ["both", "fc*"]}]}
    report = gradaudit.audit(model_loop(mlp, prepare), backend="compile", device="cpu", **settings)
    report.assert_ok()
    assert {"site": "both", "kind": "grad"} not in report.coverage["one_sided"]


@dataclass
class Extras:
    shift: torch.Tensor
    label: str


class Odd(nn.Module):
    def forward(self, x, *others, extras):
        return {"out": x + extras.shift, "nothing": None, "extras": extras}


def test_no_argument_makes_probes_break_a_graph():
    others = (None, 1, 0.5, "a", ..., slice(1), torch.float32, torch.device("cpu"), torch.sin, abs)
    others += (lambda: 0, SimpleNamespace(), [None], {1: None}, torch.Size([1]), nn.Tanh(), int)

    def prepare(run, model):
        return run.capture(
            lambda x: model[1](model[0](x), *others, extras=Extras(x[0, 0], ""))["out"]
        )

    train = model_loop(lambda: nn.Sequential(mlp(), Odd()), prepare, steps=1)
    settings = {"compile": {"backend": "eager", "fullgraph": True}}
    assert_bitwise(gradaudit.audit(train, backend="compile", device="cpu", **settings))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_stock_models_stay_one_graph(name):
    def train(run):
        model, loss_of = STOCK[name]()
        run.watch(model)
        forward = run.capture(model)
        with run.step():
            loss_of(forward, next(token_batches("cpu"))).backward()

    report = gradaudit.audit(
        train, backend="compile", device="cpu", compile={**AOT, "fullgraph": True}
    )
    report.assert_ok()
    assert report.coverage["sites"] > 150


def own_compile(run, model):
    return model if run.is_reference else torch.compile(model, **AOT)


def test_the_users_own_compile_counts_as_a_capture():
    report = gradaudit.audit(model_loop(prepare=own_compile), device="cpu")
    assert_bitwise(report)
    assert report.coverage["compiled_graphs"] == 1


@pytest.mark.parametrize(
    ("prepare", "backend", "reason"),
    [
        (lambda _, model: model, "compile", "no compiled code ran"),
        (
            lambda run, model: run.capture(lambda x: torch.compiler.disable(model)(x)),
            "compile",
            "no compiled code",
        ),
        (lambda _, model: torch.compile(model, **AOT), "auto", "reference run was compiled too"),
    ],
)
def test_an_audit_that_compares_no_compiled_code_with_eager(prepare, backend, reason):
    report = gradaudit.audit(model_loop(prepare=prepare), backend=backend, device="cpu")
    assert report.verdict == "inconclusive"
    assert reason in str(report)


class WrongWhenTraced(nn.Module):
    def forward(self, x):
        return x.sin() * (2 if torch.compiler.is_compiling() else 1)


def test_a_failure_names_the_stage_the_nodes_and_the_line():
    train = model_loop(lambda: nn.Sequential(mlp(), WrongWhenTraced()))
    report = gradaudit.audit(train, backend="compile", device="cpu", compile=AOT)
    assert where(report) == (0, "1", "value")
    (finding,) = report.findings
    assert finding.evidence["stage"] == "dynamo"
    assert finding.evidence["aten_nodes"] == ["aten.sin.default", "aten.mul.Tensor"]
    assert (
        finding.source == f"test_compile.py:{WrongWhenTraced.forward.__code__.co_firstlineno + 1}"
    )


def sin_to_cos(graph, _inputs):
    for node in graph.graph.find_nodes(op="call_method", target="sin"):
        node.target = "cos"
    graph.recompile()
    return graph.forward


def test_the_fault_of_another_backend_is_not_laid_on_inductor():
    def prepare(run, model):
        def forward(x):
            return model(x).sin()

        return forward if run.is_reference else torch.compile(forward, backend=sin_to_cos)

    report = gradaudit.audit(model_loop(prepare=prepare), device="cpu")
    assert report.findings[0].evidence["stage"] == "backend"
    assert str(report).startswith("FAIL  eager vs compile: ")
    assert "sin_to_cos" in str(report)
    assert "PyTorch" not in report.findings[0].fix


class OnlyTraced(WrongWhenTraced):
    needs_compiler = False

    def forward(self, x):
        if self.needs_compiler and not torch.compiler.is_compiling():
            raise RuntimeError("compile me")
        return super().forward(x)


def test_no_stage_is_blamed_when_the_one_before_it_cannot_run():
    def prepare(run, model):
        model[1].needs_compiler = not run.is_reference
        return run.capture(model)

    train = model_loop(lambda: nn.Sequential(mlp(), OnlyTraced()), prepare)
    report = gradaudit.audit(train, backend="compile", device="cpu", compile=AOT)
    assert where(report) == (0, "1", "value")
    assert "stage" not in report.findings[0].evidence
    assert "unknown: with less compiled, the loop raised RuntimeError: compile me" in str(report)


def test_a_difference_that_is_not_the_compilers():
    def prepare(run, model):
        return run.capture(model if run.is_reference else lambda x: model(x + 1))

    (finding,) = gradaudit.audit(
        model_loop(mlp, prepare), backend="compile", device="cpu", compile=AOT
    ).findings
    assert finding.evidence["stage"] is None


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda x: x.double(), "dtype float64 against dtype float32"),
        (lambda x: x[None], "shape [1, 5, 4] against shape [5, 4]"),
        (lambda x: x.detach(), "requires_grad=False against requires_grad=True"),
        pytest.param(
            lambda x: x.cuda(), "device cuda:0 against device cpu", marks=pytest.mark.cuda
        ),
    ],
)
def test_other_properties_are_reported_as_such(change, text):
    def train(run):
        model = mlp()
        run.watch(model)
        forward = run.capture(
            lambda x: change(model(x)) if torch.compiler.is_compiling() else model(x)
        )
        with run.step():
            forward(torch.ones(5, 8))

    report = gradaudit.audit(train, backend="compile", device="cpu", compile=AOT)
    assert text in report.findings[0].message


def test_bad_compile_settings_are_config_errors():
    with pytest.raises(gradaudit.ConfigError, match='did you mean "fullgraph"'):
        gradaudit.audit(loop(), backend="compile", compile={"full_graph": True})
    with pytest.raises(gradaudit.ConfigError, match="no_such"):
        gradaudit.audit(loop(), backend="compile", compile={"options": {"no_such": 1}})


def test_dump_graphs_writes_the_aten_graphs(tmp_path):
    (tmp_path / "train.py").write_text("from test_compile import model_loop\nf = model_loop()")
    (tmp_path / "a.yaml").write_text("train: train.py:f\ncompile: {backend: eager}\ndevice: cpu")
    folder = tmp_path / "graphs"
    assert main(["run", f"{tmp_path}/a.yaml", "--backend=compile", f"--dump-graphs={folder}"]) == 0
    assert "aten.relu" in (folder / "aten1.forward.py").read_text()
    assert "aten.threshold_backward" in (folder / "aten2.backward.py").read_text()


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["compile", "reduce-overhead"])
def test_the_example_gpt(backend):
    report = gradaudit.audit(train_gpt.train, backend=backend)
    report.assert_ok()
    assert (report.coverage["replays"] > 0) == (backend == "reduce-overhead")
    assert report.notes == []


@pytest.mark.cuda
def test_the_users_own_compile_inside_a_cuda_graph():
    def setup(parts):
        parts.forward = parts.model if parts.run.is_reference else torch.compile(parts.model)

    def train(**options):
        return loop(
            with_dropout,
            lambda parameters: adam(parameters, "cuda"),
            setup,
            lambda parts, x, y: F.cross_entropy(parts.forward(x), y),
            **options,
        )

    report = gradaudit.audit(train())
    report.assert_ok()
    assert (report.coverage["replays"], report.coverage["compiled_graphs"]) == (4, 1)

    def decay(parts):
        parts.optimizer.param_groups[0]["lr"] *= 0.5 if parts.index == 4 else 1

    (finding,) = gradaudit.audit(train(before_step=decay)).findings
    assert (finding.cause, finding.evidence["stage"]) == ("frozen_scalar", "cuda_graphs")


def test_an_error_in_generated_code_points_at_the_users_line():
    def failing_backend(graph, _inputs):
        output = next(node for node in graph.graph.nodes if node.op == "output")
        with graph.graph.inserting_before(output):
            graph.graph.call_function(torch._assert, (False, "a fault of the compiler"))
        graph.recompile()
        return graph.forward

    def train(run):
        model = torch.nn.Linear(2, 2)
        run.watch(model)
        call = model if run.is_reference else torch.compile(model, backend=failing_backend)
        with run.step():
            call(torch.ones(2)).sum().backward()

    [finding] = gradaudit.audit(train, backend="compile", device="cpu").findings
    assert "a fault of the compiler" in finding.message
    assert finding.evidence["source"]["code"] == "call(torch.ones(2)).sum().backward()"
    assert "torch.compiler.disable" in finding.fix


def test_a_long_traceback_is_cut_in_the_text_alone():
    def refusing_backend(_graph, _inputs):
        raise RuntimeError("no\n" * 100 + "the last line")

    def prepare(run, model):
        return model if run.is_reference else torch.compile(model, backend=refusing_backend)

    report = gradaudit.audit(model_loop(prepare=prepare), backend="compile", device="cpu")
    assert report.findings[0].evidence["traceback"].count("no\n") >= 100
    assert "the last line" in str(report)
    assert str(report).count("\n") < 60


class TwoBranches(nn.Module):
    """Nothing but the generator orders the dropouts of one branch before the other's."""

    def __init__(self):
        super().__init__()
        self.net = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)

    def forward(self, x):
        return self.net(x[None], x[None])[0]


def test_independent_dropouts_draw_in_eagers_order(device):
    train = model_loop(TwoBranches, steps=1)
    gradaudit.audit(train, backend="compile", device=device).assert_ok()


def test_rrelu_draws_eagers_slopes(device):
    train = model_loop(lambda: nn.Sequential(mlp(), nn.RReLU(), nn.Dropout()), steps=2)
    gradaudit.audit(train, backend="compile", device=device).assert_ok()


def test_random_ops_keep_their_order_without_gradients():
    def train(run):
        def forward(x):
            early, late = torch.rand_like(x), torch.rand_like(x)
            return (x @ late.T) @ early

        forward = run.capture(forward)
        with run.step():
            run.probe(forward(torch.ones(4, 4)), "out")

    gradaudit.audit(train, backend="compile", device="cpu").assert_ok()


def test_modules_under_vmap_are_compiled_and_listed_as_not_checked():
    train = model_loop(prepare=lambda run, model: run.capture(torch.vmap(model)))
    report = gradaudit.audit(train, backend="compile", device="cpu", compile=AOT)
    report.assert_ok()
    assert any("vmap" in gap for gap in report.coverage["not_checked"])


def test_numpy_draws_stay_numpys():
    def loss(parts, x, _):
        return parts.model(x + torch.from_numpy(np.random.randn(8)).float()).square().mean()

    train = loop(loss=loss, steps=2)
    gradaudit.audit(train, backend="compile", device="cpu", compile=AOT).assert_ok()


def test_dispatch_keys_that_a_failed_run_leaves_are_taken_off():
    def prepare(run, model):
        if not run.is_reference:  # As torch 2.11 does when it fails on an inference_mode block.
            key = torch._C.DispatchKey.PythonDispatcher
            torch._C._dispatch_tls_set_dispatch_key_included(key, True)
        return model

    report = gradaudit.audit(model_loop(prepare=prepare), backend="compile", device="cpu")
    assert report.findings[0].cause == "not_capturable"
    assert torch.ones(2).sum() == 2


@pytest.mark.parametrize("mistake", [None, decay_rate_at_step_4])
def test_a_function_that_every_run_compiles_whole_can_be_taped(mistake):
    squash = torch.compile(lambda x: x.tanh().square().mean(), backend="eager", fullgraph=True)
    train = loop(loss=lambda parts, x, _: squash(parts.model(x)), before_step=mistake)
    report = gradaudit.audit(train, device="cpu")
    assert report.verdict == ("fail" if mistake else "pass"), report
    assert [finding.cause for finding in report.findings] == ["frozen_scalar"] * bool(mistake)


def test_a_backend_that_raises_has_its_own_error_in_the_finding():
    def backend(_graph, _inputs):
        raise ValueError("no such kernel")

    def loss(parts, x, _):
        call = (
            parts.model
            if parts.run.is_reference
            else torch.compile(lambda x: parts.model(x), backend=backend)
        )
        return call(x).sum()

    (finding,) = gradaudit.audit(loop(loss=loss), device="cpu").findings
    assert finding.message == "the compiler raised ValueError: no such kernel"


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="only older ones get a tag")
def test_an_audit_finds_the_block_sizes_that_the_compilers_workers_stored():
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    seen = set()

    def look(graph):
        seen.add((AutotuneCache._prepare_key("kernel.py"), torch.compiler.config.cache_key_tag))

    def train(run):
        model = torch.nn.Linear(4, 4)
        run.watch(model)
        forward = run.capture(model)
        with run.step():
            forward(torch.ones(2, 4)).sum().backward()

    with torch._inductor.config.patch(pre_grad_custom_pass=look, force_disable_caches=True):
        gradaudit.audit(train, backend="compile", device="cpu")
    assert seen == {(AutotuneCache._prepare_key("kernel.py"), "gradaudit")}
