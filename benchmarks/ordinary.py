"""Correct loops of every size of tensor, each drawn from a seed, for false_alarms.py."""

import random
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import gradaudit

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
KINDS = ("accumulation", "accumulation", "accumulation in a graph", "graph", "compile")

# The powers of ten of inputs and targets. Outside its range, a float16 loop does not train: its
# outputs underflow, or a default GradScaler skips every update.
_EXPONENTS = {"fp32": (-6, 5), "bf16": (-6, 5), "fp16": (-4, 0)}
_WIDTH, _ROWS, _STEPS = 16, 32, 6


def _convolutions() -> list[nn.Module]:
    layers = nn.Conv1d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()
    return [nn.Unflatten(1, (2, 8)), *layers, nn.Flatten()]


def _attention() -> list[nn.Module]:
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, norm_first=True)
    return [nn.Linear(_WIDTH, 64), nn.Unflatten(1, (4, 16)), block, nn.Flatten()]


_BODIES = {
    "MLP": lambda: [nn.Linear(_WIDTH, 64), nn.GELU()],
    "CNN": _convolutions,
    "attention": _attention,
}


class Loop(NamedTuple):
    kind: str
    precision: str
    body: str
    outputs: int
    magnitude: float
    has_scaler: bool
    clips: bool
    uses_adam: bool
    parts: int
    divides_at_end: bool


def draw(seed: int) -> Loop:
    source = random.Random(seed)
    precision = source.choice(list(_EXPONENTS))
    kind = source.choice(KINDS)
    return Loop(
        kind=kind,
        precision=precision,
        body=source.choice(list(_BODIES)),
        outputs=4 if kind == "compile" else source.choice([1, 4]),
        magnitude=10 ** source.uniform(*_EXPONENTS[precision]),
        has_scaler=precision == "fp16" or source.random() < 0.25,
        clips=source.random() < 0.5,
        uses_adam=source.random() < 0.5,
        parts=source.choice([2, 4, 8]) if kind.startswith("accumulation") else 1,
        divides_at_end=precision != "fp16" and source.random() < 0.25,
    )


def train(run: gradaudit.Run, loop: Loop) -> None:
    with run.device:
        model = nn.Sequential(*_BODIES[loop.body](), nn.Linear(64, loop.outputs))
    # A model's outputs start at the size of its targets.
    for parameter in model[-1].parameters():
        parameter.data *= min(loop.magnitude, 1)
    if loop.uses_adam:
        rate = 1e-3 * min(loop.magnitude, 1)
        optimizer = torch.optim.AdamW(
            model.parameters(), rate, fused=True, capturable=run.device.type == "cuda"
        )
    else:
        rate = 0.01 / max(loop.magnitude, 1) ** (0 if loop.clips else 2)
        optimizer = torch.optim.SGD(
            model.parameters(), rate, momentum=0.9, fused=not loop.has_scaler
        )
    scaler = torch.amp.GradScaler(run.device.type, enabled=loop.has_scaler)
    run.watch(model, optimizer)
    half = HALF_TYPES.get(loop.precision)
    forward = run.capture(model) if loop.kind == "compile" else model

    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        with torch.autocast(run.device.type, half, enabled=half is not None):
            loss = nn.functional.mse_loss(forward(x).float(), y)
        scaler.scale(loss if loop.divides_at_end else loss / loop.parts).backward()

    backward = run.capture(backward) if "graph" in loop.kind else backward
    for x in torch.randn(_STEPS, _ROWS, _WIDTH).to(run.device):
        y = loop.magnitude * (1 + 0.3 * x[:, : loop.outputs])
        with run.step():
            optimizer.zero_grad(set_to_none=False)
            for part in zip(
                (loop.magnitude * x).chunk(loop.parts), y.chunk(loop.parts), strict=True
            ):
                backward(*part)
            scaler.unscale_(optimizer)
            for parameter in model.parameters() if loop.divides_at_end else ():
                parameter.grad /= loop.parts
            if loop.clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()


def audit(seed: int, device: str) -> gradaudit.Report:
    loop = draw(seed)
    settings: dict[str, Any] = {"backend": "compile"} if loop.kind == "compile" else {}
    if loop.parts > 1:
        settings = {
            "check": "accumulation",
            "reference": partial(train, loop=loop._replace(parts=1)),
        }
    return gradaudit.audit(partial(train, loop=loop), device=device, seed=seed, **settings)
