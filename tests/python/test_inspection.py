"""gradaudit.inspect_graph and --dump-graphs."""

import json

import pytest
import torch

import gradaudit
from gradaudit._cli import main
from loops import ROOT

pytestmark = pytest.mark.cuda


def test_nodes_and_edges_of_a_forked_graph(tmp_path):
    x, y = torch.ones(4096, device="cuda"), torch.ones(4096, device="cuda")
    graph, side = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream()
    with gradaudit.Probe(keep="fingerprint") as probe:
        with torch.cuda.graph(graph):
            x.sin_()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y.copy_(x)
            probe(x, "x")
            torch.cuda.current_stream().wait_stream(side)
            y.cos_()
        seen = gradaudit.inspect_graph(graph)
    assert [node.type for node in seen.nodes] == ["kernel", "memcpy", "kernel", "kernel"]
    assert sorted(seen.edges) == [(0, 1), (0, 2), (1, 3), (2, 3)]
    assert "at::native::sin_kernel" in seen.nodes[0].name
    assert seen.nodes[0].block == (128, 1, 1)
    assert seen.nodes[1].bytes == 4 * 4096
    assert (seen.nodes[2].site, seen.nodes[2].kind) == ("x", "value")
    seen.write(tmp_path / "graph.json")
    assert len(json.loads((tmp_path / "graph.json").read_text())["nodes"]) == 4
    with pytest.raises(gradaudit.ConfigError, match="must end in"):
        seen.write(tmp_path / "graph.png")


def test_a_graph_that_was_not_kept():
    with pytest.raises(gradaudit.ConfigError, match="keep_graph=True"):
        gradaudit.inspect_graph(torch.cuda.CUDAGraph())


def test_dumps_have_modules_phases_and_the_first_divergence(tmp_path):
    target = f"{ROOT}/examples/bugs/frozen_scalar.py:loss_scale"
    assert main(["run", target, "--dump-graphs", str(tmp_path)]) == 1
    dump = json.loads((tmp_path / "graph1.json").read_text())
    marked = dump["nodes"][dump["first_divergence"]]
    assert marked["kind"] == "grad"
    tanh = [(n["module"], n["phase"]) for n in dump["nodes"] if "tanh" in (n["name"] or "")]
    assert tanh == [("middle", "forward"), ("middle", "backward")]
    assert "FIRST DIVERGENCE" in (tmp_path / "graph1.dot").read_text()
    assert "KERNEL" in (tmp_path / "graph1.cuda.dot").read_text()
