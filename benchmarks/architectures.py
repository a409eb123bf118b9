"""A Llama, a GPT-2, a ResNet and a mixture of experts, at any size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    batch: int
    length: int
    pixels: int  # Along an image's side.


SIZES = {
    "small": Size(layers=2, width=64, vocabulary=256, batch=4, length=32, pixels=16),
    "medium": Size(layers=4, width=256, vocabulary=2048, batch=4, length=128, pixels=32),
    "large": Size(layers=12, width=768, vocabulary=32_000, batch=4, length=512, pixels=64),
}


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x)


def _rotate(heads: torch.Tensor) -> torch.Tensor:
    length, half = heads.shape[-2], heads.shape[-1] // 2
    speeds = 10_000 ** -(torch.arange(half, device=heads.device) / half)
    angles = torch.arange(length, device=heads.device)[:, None] * speeds
    cos, sin = angles.cos().to(heads), angles.sin().to(heads)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, width: int, *, is_llama: bool) -> None:
        super().__init__()
        self.is_llama = is_llama
        self.qkv = nn.Linear(width, 3 * width, bias=not is_llama)
        self.out = nn.Linear(width, width, bias=not is_llama)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        if self.is_llama:
            q, k = _rotate(q), _rotate(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Each token takes two of four. Every expert sees all tokens, so that shapes are fixed."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.experts = nn.ModuleList(Gated(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.router(x).float().softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            total = total + expert(x) * (weights * (chosen == number)).sum(-1, keepdim=True)
        return total.to(x)


class Block(nn.Module):
    def __init__(self, width: int, mlp: nn.Module, *, is_llama: bool) -> None:
        super().__init__()
        norm = RmsNorm if is_llama else nn.LayerNorm
        self.norm1, self.attention = norm(width), Attention(width, is_llama=is_llama)
        self.norm2, self.mlp = norm(width), mlp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, size: Size, mlp: Callable[[int], nn.Module], *, is_llama: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.places = None if is_llama else nn.Embedding(size.length, size.width)
        self.blocks = nn.Sequential(
            *(Block(size.width, mlp(size.width), is_llama=is_llama) for _ in range(size.layers))
        )
        self.norm = RmsNorm(size.width) if is_llama else nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0.02)
        if not is_llama:
            self.head.weight = self.tokens.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens)
        if self.places is not None:
            x = x + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        y += x
        return self.relu(y)


def resnet(size: Size) -> nn.Module:
    width = max(size.width // 4, 64)
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 1, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *(Residual(width) for _ in range(size.layers)),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(4 * width, size.vocabulary),
    )


def _gelu_mlp(width: int) -> nn.Module:
    layers = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
    return nn.Sequential(*layers, nn.Dropout(0.1))


ARCHITECTURES: dict[str, Callable[[Size], nn.Module]] = {
    "Llama": lambda size: Decoder(size, lambda width: Gated(width, 3 * width), is_llama=True),
    "GPT-2": lambda size: Decoder(size, _gelu_mlp, is_llama=False),
    "ResNet": resnet,
    "mixture of experts": lambda size: Decoder(size, Experts, is_llama=True),
}


def batch_for(architecture: str, size: Size) -> tuple[torch.Tensor, torch.Tensor]:
    if architecture == "ResNet":
        images = torch.randn(2 * size.batch, 3, size.pixels, size.pixels)
        return images, torch.randint(size.vocabulary, (len(images),))
    tokens = torch.randint(size.vocabulary, (size.batch, size.length + 1))
    return tokens[:, :-1], tokens[:, 1:]
