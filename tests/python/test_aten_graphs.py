"""gradaudit.aten_graphs."""

import pytest
import torch
from torch import nn

import gradaudit
from gpt import GPT, Size, batches

aten = torch.ops.aten
TINY = Size(layers=1, heads=2, width=16, context=8, vocabulary=64, batch=2)


def ops(graph):
    return {getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes}


def layers():
    return nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Dropout(), nn.Softmax(-1))


def test_ops_stay_whole_unless_asked(device):
    model, tokens = layers().to(device), torch.arange(6, device=device)
    whole = gradaudit.aten_graphs(model, (tokens,))
    assert {aten._softmax, aten.native_layer_norm, aten.native_dropout} <= ops(whole.forward)
    assert aten.embedding_dense_backward in ops(whole.backward)

    asked = [aten._softmax, "native_layer_norm", aten.embedding_dense_backward.default]
    split = gradaudit.aten_graphs(model, (tokens,), decompositions=asked)
    assert not {aten._softmax, aten.native_layer_norm} & ops(split.forward)
    assert aten.embedding_dense_backward not in ops(split.backward)


@pytest.mark.parametrize("partition", ["default", "min_cut"])
def test_the_gpts_graphs_reproduce_eagers_gradients(partition, device):
    model = GPT(TINY, dropout=0).to(device)
    tokens, targets = next(batches(TINY, 1, device))
    graphs = gradaudit.aten_graphs(model, (tokens,), {"targets": targets}, partition=partition)
    assert aten.arange in ops(graphs.forward)
    assert all(parameter.grad is None for parameter in model.parameters())

    expected = model(tokens, targets)
    expected.backward()
    with torch.no_grad():
        loss, *saved = graphs.forward(*graphs.forward_inputs)
        assert len(graphs.backward_inputs) == len(saved) + 1
        gradients = graphs.backward(*saved, torch.ones_like(loss))
    torch.testing.assert_close(loss, expected)
    found = {id(i): g for i, g in zip(graphs.forward_inputs, gradients, strict=True)}
    for parameter in model.parameters():
        torch.testing.assert_close(found[id(parameter)], parameter.grad)


def test_min_cut_saves_less():
    x = torch.ones(64, requires_grad=True)
    saved = [
        len(
            gradaudit.aten_graphs(lambda x: x.sin().cos().tanh(), (x,), partition=p).backward_inputs
        )
        for p in ("default", "min_cut")
    ]
    assert saved[1] < saved[0]


def test_it_leaves_buffers_and_generators_alone_however_often_it_is_called():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), torch.randn(4, 3)
    state = torch.get_rng_state()
    for _ in range(10):
        assert gradaudit.aten_graphs(model, (x,)).backward is not None
    assert not model[0].running_mean.any()
    assert model[0].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_no_backward_without_gradients():
    assert gradaudit.aten_graphs(torch.sin, (torch.ones(2),)).backward is None


def test_mistakes_get_clear_errors():
    x = torch.ones(2)
    with pytest.raises(gradaudit.ConfigError, match="graph break"):
        gradaudit.aten_graphs(lambda x: x + 1 if x.sum() > 0 else x, (x,))
    with pytest.raises(gradaudit.ConfigError, match="no decomposition of nonsense"):
        gradaudit.aten_graphs(torch.sin, (x,), decompositions=["nonsense"])
    with pytest.raises(gradaudit.ConfigError, match="partition must be"):
        gradaudit.aten_graphs(torch.sin, (x,), partition="best")
