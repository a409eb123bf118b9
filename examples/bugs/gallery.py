"""What the gallery's loops share.

Each file beside this one is named for a cause. Each loop in it has a mistake, and `.fixed` is its
twin without: `gradaudit run examples/bugs/frozen_scalar.py:scheduled_rate.fixed`. The line that the
report names is marked `# reported`.
"""

import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradaudit import Run

Loop = Callable[[Run, bool], None]


@dataclass(frozen=True)
class Bug:
    loop: Loop
    needs_gpu: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # What its audit needs.

    def __call__(self, run: Run) -> None:
        self.loop(run, False)

    def fixed(self, run: Run) -> None:
        self.loop(run, True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Ranks in other processes find it by its name."""
        return pkgutil.resolve_name, (f"{self.loop.__module__}:{self.loop.__name__}",)


bug = Bug
gpu_bug = partial(Bug, needs_gpu=True)
accumulation_bug = partial(Bug, settings={"check": "accumulation"})
gradients_bug = partial(Bug, settings={"check": "gradients"})
ranks_bug = partial(Bug, settings={"ranks": 2, "reference_ranks": 1})


def against(reference: Callable[..., None]) -> Callable[[Loop], Bug]:
    """For a mistake that shows only against a loop that takes each batch whole."""
    return partial(Bug, settings={"check": "accumulation", "reference": reference})


def micro_batches(run: Run, *sizes: list[int]) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
    """For each step, micro-batches of these sizes; by default three steps of four times 6."""
    generator = torch.Generator().manual_seed(0)
    steps = []
    for rows in sizes or [[6] * 4] * 3:
        x = torch.randn(sum(rows), 8, generator=generator).to(run.device)
        y = torch.randint(4, (sum(rows),), generator=generator).to(run.device)
        steps.append(list(zip(x.split(rows), y.split(rows), strict=True)))
    return steps


def whole_batches(run: Run, *sizes: list[int], middle: Callable[[], nn.Module] = nn.Tanh) -> None:
    model, optimizer = classifier(run, middle())
    for parts in micro_batches(run, *sizes):
        x, y = map(torch.cat, zip(*parts, strict=True))
        with run.step():
            update(optimizer, nn.functional.cross_entropy(model(x), y))


def classifier(run: Run, middle: nn.Module | None = None) -> tuple[nn.Module, torch.optim.SGD]:
    """A small watched model, and its optimizer."""
    layers = OrderedDict(fc1=nn.Linear(8, 16), middle=middle or nn.Tanh(), fc2=nn.Linear(16, 4))
    model = nn.Sequential(layers).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.watch(model, optimizer)
    return model, optimizer


def update(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(run: Run, middle: nn.Module) -> None:
    """Trains a classifier around that layer."""
    model, optimizer = classifier(run, middle)
    for x, y in batches(run, 3):
        with run.step():
            update(optimizer, nn.functional.cross_entropy(model(x), y))


class Layer(nn.Module):
    """It calls a function of its input and its parts."""

    def __init__(
        self, function: Callable[..., torch.Tensor], *parts: nn.Module | nn.Parameter
    ) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *[self.parts[i] for i in range(len(self.parts))])


def batches(run: Run, count: int = 6) -> list[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 6, 8, generator=generator)
    labels = torch.randint(4, (count, 6), generator=generator)
    return [(x.to(run.device), y.to(run.device)) for x, y in zip(inputs, labels, strict=True)]


def own_part(run: Run, whole: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return whole.detach().chunk(run.world_size, dim)[run.rank].clone()


def split_classifier(run: Run, middle: nn.Module | None = None) -> nn.Module:
    """Each rank has some of the hidden units, and its outputs are one term of the logits."""
    up, down = nn.Linear(8, 16, bias=False), nn.Linear(16, 4, bias=False)
    up.weight = nn.Parameter(own_part(run, up.weight))
    down.weight = nn.Parameter(own_part(run, down.weight, 1))
    return nn.Sequential(OrderedDict(up=up, middle=middle or nn.Tanh(), down=down)).to(run.device)


def summed(term: torch.Tensor) -> torch.Tensor:
    """Over the ranks. Each gets the same gradient for it, and passes that on to its own term."""
    total = term.detach().clone()
    dist.all_reduce(total)
    return total + (term - term.detach())


def watched_sgd(run: Run, model: nn.Module) -> torch.optim.SGD:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.watch(model, optimizer)
    return optimizer


@contextmanager
def side_stream() -> Iterator[None]:
    """Where CUDA wants a warm-up to run."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def slow_kernel() -> None:
    """Stands for real work that keeps the current stream busy, for about 50 ms."""
    torch.cuda._sleep(10**8)
