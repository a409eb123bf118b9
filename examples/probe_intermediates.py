"""Reads two intermediates out of one CUDA graph, for every replay. Needs a GPU."""

import torch

import gradaudit


def main() -> None:
    probe = gradaudit.Probe()
    x = torch.zeros(4, device="cuda")

    def compute() -> torch.Tensor:
        scaled = probe(x * 2, name="after_scale")
        return probe(torch.relu(scaled - 3), name="after_relu").sum()

    compute()  # A warm-up: the probe ignores it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compute()

    inputs = [torch.arange(4.0, device="cuda") + shift for shift in range(3)]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for values in inputs:
            x.copy_(values)
            graph.replay()

    observations = probe.read(stream)  # Waits for this stream, not for the device.
    assert [(seen.replay, seen.order, seen.name, seen.invocation) for seen in observations] == [
        (replay, order, name, 0)
        for replay in (1, 2, 3)
        for order, name in enumerate(("after_scale", "after_relu"))
    ]
    for seen in observations:
        scaled = inputs[seen.replay - 1] * 2
        eager = scaled if seen.name == "after_scale" else torch.relu(scaled - 3)
        assert torch.equal(seen.tensor(), eager.cpu())
        print(
            f"replay {seen.replay}  order {seen.order}  invocation {seen.invocation}  "
            f"{seen.name:<12}{seen.tensor().tolist()}"
        )
    probe.close()


if __name__ == "__main__":
    main()
