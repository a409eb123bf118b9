"""An ordinary training script, which knows nothing of gradaudit."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--decay", type=float, default=0.5, help="of the learning rate, from step 4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--compile", metavar="BACKEND", nargs="?", const="inductor")
parser.add_argument("--graphs", action="store_true", help="has a mistake unless --decay is 1")
options = parser.parse_args()

torch.manual_seed(options.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
forward = torch.compile(model, backend=options.compile) if options.compile else model
x, y = torch.empty(16, 8, device=device), torch.empty(16, dtype=torch.long, device=device)


def step() -> None:
    count = options.micro_batches
    optimizer.zero_grad()
    for inputs, labels in zip(x.chunk(count), y.chunk(count), strict=True):
        (nn.functional.cross_entropy(forward(inputs), labels) / count).backward()
    optimizer.step()


graph = None
if options.graphs:
    torch.cuda.set_stream(torch.cuda.Stream())
for index in range(options.steps):
    x.copy_(torch.randn(16, 8))
    y.copy_(torch.randint(4, (16,)))
    if index == 4:
        optimizer.param_groups[0]["lr"] *= options.decay
    if options.graphs and index == 2:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
    if graph is None:
        step()
    else:
        graph.replay()
print("trained")
