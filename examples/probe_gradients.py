"""Probes an MLP in a CUDA graph four ways, and holds each against eager. Needs a GPU."""

import torch
from torch import nn

import gradaudit


def main() -> None:
    torch.manual_seed(0)
    first, second = nn.Linear(16, 32, device="cuda"), nn.Linear(32, 1, device="cuda")
    x = torch.randn(8, 16, device="cuda")

    probe = gradaudit.Probe()
    probe.grad(first.weight, name="weight.contribution")  # As autograd produces it.
    probe.accumulated_grad(first.weight, name="weight.grad")  # Once it is added to .grad.

    def accumulate() -> None:
        hidden = probe(torch.tanh(first(x)), name="hidden")
        probe.grad(hidden, name="hidden.grad")
        second(hidden).square().mean().backward()

    # The warm-up also creates .grad, so that the graph adds to it and does not replace it.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        accumulate()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        accumulate()

    first.zero_grad(set_to_none=False)
    total = torch.zeros_like(first.weight)
    for _ in range(3):
        x.normal_()
        graph.replay()

        hidden = torch.tanh(first(x))
        loss = second(hidden).square().mean()
        hidden_grad, contribution = torch.autograd.grad(loss, [hidden, first.weight])
        total += contribution
        eager = {
            "hidden": hidden,
            "hidden.grad": hidden_grad,
            "weight.contribution": contribution,
            "weight.grad": total,
        }
        observations = probe.read()
        assert [seen.name for seen in observations] == list(eager)
        for seen in observations:
            assert torch.equal(seen.tensor(), eager[seen.name].cpu())
            print(f"replay {seen.replay}  {seen.name:<20}{seen.kind:<17}norm {seen.norm:.6f}")
    assert torch.equal(first.weight.grad, total)
    probe.close()


if __name__ == "__main__":
    main()
