"""Something overwrote a buffer that was still needed.

The evidence is a storage that held eager's values, and had lost them to a later replay or to the
host by the time it was read; or a `.grad` that is twice its last contribution.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, gpu_bug, micro_batches, slow_kernel, update
from gradaudit import Run


@bug
def kept_output(run: Run, fixed: bool) -> None:
    """The losses of two replays are kept for a mean, but both are the graph's one buffer."""
    model, optimizer = classifier(run)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = cross_entropy(model(x), y)
        update(optimizer, loss)
        return loss.detach()

    losses = []
    for x, y in batches(run):
        with run.step():
            losses.append(step(x, y).clone() if fixed else step(x, y))
            run.probe(torch.stack(losses[-2:]).mean(), "smoothed")  # reported


@bug
def two_views(run: Run, fixed: bool) -> None:
    """A graphed teacher embeds two views of a batch, and the second replaces the first."""
    model, optimizer = classifier(run)
    teacher = run.capture(nn.Linear(8, 4, device=run.device).requires_grad_(False))

    for x, _ in batches(run):
        with run.step():
            first = teacher(x).clone() if fixed else teacher(x)
            target = first + teacher(x.flip(1))  # reported
            update(optimizer, (model(x) - target).square().mean())


@gpu_bug
def two_forwards_before_backward(run: Run, fixed: bool) -> None:
    """A graphed module runs twice, so its first backward finds the second's activations."""
    model, optimizer = classifier(run)
    if not run.is_reference:
        torch.cuda.make_graphed_callables(model, (torch.zeros(12 if fixed else 6, 8).cuda(),))

    for x, y in batches(run):
        with run.step():
            if fixed:
                logits = model(torch.cat([x, -x])).view(2, 6, 4).sum(0)
            else:
                logits = model(x).clone() + model(-x)
            update(optimizer, cross_entropy(logits, y))


@gpu_bug
def shared_pool_out_of_order(run: Run, fixed: bool) -> None:
    """Two graphs share a pool, where one's result lies in what was the other's scratch."""
    x = torch.zeros(256, device=run.device)
    functions = [lambda: (x + 1).sin().sum(), lambda: x * 2]
    if not run.is_reference:
        pool = None if fixed else torch.cuda.graph_pool_handle()
        for index, function in enumerate(functions):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                result = function()
            functions[index] = lambda graph=graph, result=result: graph.replay() or result

    for _ in range(4):
        with run.step():
            x.normal_()
            doubled = functions[1]()
            total = functions[0]()
            run.probe(doubled + total, "combined")  # reported


@gpu_bug
def pinned_buffer(run: Run, fixed: bool) -> None:
    """The host stages the next micro-batch while the graph has yet to copy this one."""
    model, optimizer = classifier(run)
    staging = torch.zeros(6, 8).pin_memory()

    @run.capture
    def step() -> None:
        if torch.cuda.is_current_stream_capturing():
            slow_kernel()  # Replays let the host run ahead, as eager's slow launches did not.
        x = staging.to(run.device, non_blocking=torch.cuda.is_current_stream_capturing())
        update(optimizer, model(x).square().mean())

    for _ in range(4):
        with run.step():
            for micro_batch in torch.randn(2, 6, 8):
                if fixed:
                    torch.cuda.current_stream().synchronize()
                staging.copy_(micro_batch)  # reported
                step()


@gpu_bug
def graphed_callable_with_accumulation(run: Run, fixed: bool) -> None:
    """`.grad` takes over a graph's buffer, which the next replay rewrites (pytorch#181723)."""
    model, optimizer = classifier(run)
    if not run.is_reference:
        torch.cuda.make_graphed_callables(model, (torch.zeros(6, 8).cuda(),))
    if fixed:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)

    for parts in micro_batches(run, *[[6, 6, 6]] * 2):
        with run.step():
            optimizer.zero_grad(set_to_none=not fixed)
            for x, y in parts:
                cross_entropy(model(x), y).backward()
            optimizer.step()
