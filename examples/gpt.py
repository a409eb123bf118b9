"""A GPT in nanoGPT's shape, and batches of real text for it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    batch: int


SMALL = Size(layers=2, heads=4, width=128, context=64, vocabulary=2048, batch=8)
GPT2_124M = Size(layers=12, heads=12, width=768, context=1024, vocabulary=50304, batch=8)


class Attention(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        self.heads = size.heads
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.out = nn.Linear(size.width, size.width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(x).chunk(3, dim=-1)
        )
        dropout = self.drop.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.drop(self.out(mixed.transpose(1, 2).flatten(2)))


class Mlp(nn.Sequential):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        self.up = nn.Linear(size.width, 4 * size.width)
        self.gelu = nn.GELU()
        self.down = nn.Linear(4 * size.width, size.width)
        self.drop = nn.Dropout(dropout)


class Block(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(size.width)
        self.attn = Attention(size, dropout)
        self.norm2 = nn.LayerNorm(size.width)
        self.mlp = Mlp(size, dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, size: Size, dropout: float = 0.1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(size, dropout) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.drop(self.tokens(tokens) + self.positions(places))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@cache
def _text_as_tokens(vocabulary: int) -> torch.Tensor:
    """The Python language reference, which every Python ships, a word or sign a token."""
    words = re.findall(r"\w+|\S", " ".join(topics.values()))
    common = Counter(words).most_common(vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    return torch.tensor([numbers.get(word, 0) for word in words])


def batches(
    size: Size, count: int, device: torch.device
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    windows = _text_as_tokens(size.vocabulary).unfold(0, size.context + 1, 1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        rows = windows[torch.randint(len(windows), (size.batch,), generator=generator)]
        yield rows[:, :-1].contiguous().to(device), rows[:, 1:].contiguous().to(device)
