"""Learns to steer points home, with tensordict's CUDA graphs. It knows nothing of gradaudit."""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from tensordict.nn import CudaGraphModule
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--graphs", action="store_true")
parser.add_argument("--rebind-rate", action="store_true", help="a mistake, with --graphs")
options = parser.parse_args()

EPISODES, MOVES, POINTS, RATE = 100, 8, 16, 1e-2
device = "cuda" if torch.cuda.is_available() else "cpu"
world = np.random.default_rng()
policy = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.Adam(
    policy.parameters(), torch.tensor(RATE, device=device), capturable=device == "cuda"
)


def graphed(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return CudaGraphModule(function) if options.graphs else function


@graphed
def act(places: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return policy(places) + torch.randn_like(places)


@graphed
def learn(places: torch.Tensor, moves: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    surprise = (moves - policy(places)).square().sum(-1) / 2
    loss = (surprise * (returns - returns.mean(1, keepdim=True))).mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


for episode in range(EPISODES):
    rate = RATE * (1 - episode / EPISODES)
    if options.rebind_rate:
        optimizer.param_groups[0]["lr"] = torch.tensor(rate, device=device)
    else:
        optimizer.param_groups[0]["lr"].fill_(rate)
    places = [torch.tensor(world.normal(size=(POINTS, 2)), dtype=torch.float32, device=device)]
    moves = []
    for _ in range(MOVES):
        moves.append(act(places[-1]))
        places.append(places[-1] + 0.1 * moves[-1])
    rewards = -torch.stack(places[1:]).norm(dim=-1)
    learn(torch.stack(places[:-1]), torch.stack(moves), rewards.flip(0).cumsum(0).flip(0))
    print(episode, rewards.mean().item())
