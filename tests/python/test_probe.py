"""gradaudit.Probe."""

import gc
import runpy
import time

import pytest
import torch

import gradaudit
from loops import ROOT, assert_bitwise, loop


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def test_returns_the_same_object_and_ignores_a_warm_up(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with gradaudit.Probe() as probe:
        assert probe(x, "x") is x
        assert probe.grad(x, "x.grad") is x
        x.sum().backward()
        assert probe.read() == []


def test_four_ways_in_eager(device):
    weight = torch.nn.Parameter(torch.tensor([1.0, 2.0], device=device))
    with gradaudit.Probe(when="always") as probe:
        for _ in range(2):
            probe.grad(weight, "weight")  # Asking again adds no second hook.
            probe.accumulated_grad(weight, "sum")
            hidden = probe(probe.branch(weight, "one use") * 3, "hidden")
            probe.grad(hidden, "hidden")
            (hidden * 2 + weight).sum().backward()
        seen = probe.read()
    assert [(s.name, s.kind, s.invocation, s.tensor().tolist()) for s in seen[5:]] == [
        ("hidden", "value", 2, [3, 6]),
        ("hidden", "grad", 3, [2, 2]),
        ("one use", "grad", 1, [6, 6]),
        ("weight", "param_grad", 1, [7, 7]),
        ("sum", "accumulated_grad", 1, [14, 14]),
    ]
    assert [(s.order, s.replay, s.graph) for s in seen] == [(i, 0, 0) for i in range(10)]


def test_users_hooks_before_and_after_ours_all_run_and_outlive_ours(device):
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    calls = []

    def add_hooks(label):
        weight.register_hook(lambda _: calls.append(f"grad {label}"))
        weight.register_post_accumulate_grad_hook(lambda _: calls.append(f"sum {label}"))

    probes = [gradaudit.Probe(when="always") for _ in range(2)]
    for label, probe in enumerate(probes):
        probe.grad(weight, "grad")
        probe.accumulated_grad(weight, "sum")
        add_hooks(label)
    for closed in range(3):
        weight.sum().backward()
        assert [len(probe.read()) for probe in probes[closed:]] == [2] * (2 - closed)
        for probe in probes[closed : closed + 1]:
            probe.close()
    assert calls == ["grad 0", "grad 1", "sum 0", "sum 1"] * 3


def test_autograd_still_takes_over_a_probed_gradient(device):
    addresses = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, grad):
            grad = grad * 2
            addresses.append(grad.data_ptr())
            return grad

    weight = torch.nn.Parameter(torch.ones(4, device=device))
    with gradaudit.Probe(when="always") as probe:
        probe.grad(weight, "grad")
        probe.accumulated_grad(weight, "sum")
        Spy.apply(weight).sum().backward()
    assert [weight.grad.data_ptr()] == addresses


def test_works_inside_an_audits_graph(device):
    replays = []

    def train(run):
        with gradaudit.Probe() as probe:
            loop(loss=lambda parts, x, _: probe(parts.model(x), "out").sum())(run)
            replays.append([seen.replay for seen in probe.read()])

    assert_bitwise(gradaudit.audit(train, device=device))
    assert replays == [[], [1, 2, 3, 4], [1, 2, 3, 4]]


def test_mistakes_get_clear_errors():
    x = torch.ones(2)
    with pytest.raises(gradaudit.ConfigError, match="keep must be"):
        gradaudit.Probe(keep="all")
    with gradaudit.Probe(keep="fingerprint", when="always") as probe:
        with pytest.raises(gradaudit.ConfigError, match="needs a tensor; got list"):
            probe([1], "x")
        with pytest.raises(gradaudit.ConfigError, match="does not require a gradient"):
            probe.grad(x, "x")
        with pytest.raises(gradaudit.ConfigError, match="not a leaf"):
            probe.accumulated_grad(x.clone().requires_grad_() * 2, "x")
        with pytest.raises(ValueError, match="oneDNN"):
            probe(x.to_mkldnn(), "x")
        probe(x, "x")
        with pytest.raises(RuntimeError, match="no values were kept"):
            probe.read()[0].tensor()
    with pytest.raises(gradaudit.ConfigError, match="closed"):
        probe(x, "x")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["probe_intermediates", "probe_gradients"])
def test_examples(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert "replay 3" in capsys.readouterr().out


@pytest.mark.cuda
def test_keeps_every_replay_of_several_graphs_in_order():
    x = torch.zeros((), device="cuda")
    with gradaudit.Probe() as probe:
        graphs = [captured(lambda: probe(x.add_(1), "x")) for _ in range(2)]
        for i in range(1000):
            graphs[i % 2].replay()
        assert [(s.graph, s.replay, s.tensor().item()) for s in probe.read()] == [
            (i % 2 + 1, i // 2 + 1, i + 1) for i in range(1000)
        ]


@pytest.mark.cuda
def test_read_waits_for_its_own_stream_only():
    x = torch.ones(4, device="cuda")
    ours, busy = torch.cuda.Stream(), torch.cuda.Stream()
    with gradaudit.Probe() as probe:
        graph = captured(lambda: probe(x, "x"))
        with torch.cuda.stream(ours):
            graph.replay()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(3 * 10**9)
        assert len(probe.read(ours)) == 1
        assert not busy.query()


@pytest.mark.cuda
def test_a_full_probe_says_so_and_keeps_the_rest():
    x = torch.ones(4, device="cuda")
    with gradaudit.Probe(capacity=4) as probe:
        graph = captured(lambda: probe(x, "x"))
        for _ in range(6):
            graph.replay()
        with pytest.raises(RuntimeError, match="2 observations"):
            probe.read()
        assert [seen.replay for seen in probe.read()] == [1, 2, 3, 4]


@pytest.mark.cuda
def test_closing_under_a_replaying_graph_is_safe_and_frees_with_the_graph():
    x = torch.zeros(1 << 20, device="cuda")
    probe = gradaudit.Probe()
    graph = captured(lambda: probe(x.add_(1), "x"))
    for i in range(100):
        graph.replay()
        if i == 50:
            probe.close()
    assert x[0].item() == 100

    assert gradaudit._native.core.device_bytes() > 0
    del graph
    gc.collect()
    for _ in range(100):  # CUDA releases a graph's objects on a thread of its own.
        torch.cuda.synchronize()
        probe.close()
        if gradaudit._native.core.device_bytes() == 0:
            break
        time.sleep(0.02)
    assert gradaudit._native.core.device_bytes() == 0
