"""Small models of four families, in each of whose layers a wrong backward can be planted."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

CLASSES = 32


class Linear(nn.Linear):
    """Its backward is too large by `error`, a tensor, so all errors share one compiled graph."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.error = torch.zeros(())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        return y + self.error * (y - y.detach())


class Block(nn.Module):
    def __init__(self, width: int, mlp: nn.Module) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = Linear(width, 3 * width), Linear(width, width)
        self.mlp, self.drop = mlp, nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.drop(self.mlp(self.norm2(x)))


class Router(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.score = Linear(width, experts)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, chosen = self.score(x).topk(2, dim=-1)
        return scores.softmax(-1), chosen


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = Router(width, 4)
        self.experts = nn.ModuleList(Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.router(x)
        shares = [(weights * (chosen == i)).sum(-1, keepdim=True) for i in range(4)]
        return sum(F.relu(e(x)) * share for e, share in zip(self.experts, shares, strict=True))


class Lstm(nn.Module):
    """Made of cells, since Dynamo leaves `nn.LSTM` uncompiled."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for chunk in x.unflatten(1, (-1, 4)).flatten(0, 1).unbind(1):
            state = self.cell(chunk, state)
            outputs.append(state[0])
        return torch.stack(outputs, dim=1).view_as(x)


class Convolutions(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.mT.unflatten(-1, (4, 4))).flatten(2).mT


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width))


def _around(width: int, *body: nn.Module) -> nn.Module:
    """Takes tokens of shape [batch, 16], and gives logits for each."""
    return nn.Sequential(
        nn.Embedding(CLASSES, width), Linear(width, width), *body, Linear(width, CLASSES)
    )


FAMILIES: dict[str, Callable[[], nn.Module]] = {
    "transformer": lambda: _around(64, Block(64, _mlp(64)), Block(64, _mlp(64))),
    "batch-norm CNN": lambda: _around(16, Convolutions(16)),
    "LSTM": lambda: _around(32, Lstm(32)),
    "mixture of experts": lambda: _around(32, Block(32, Experts(32))),
}
