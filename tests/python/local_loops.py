"""Loops whose candidate rounds otherwise than the reference, for tests of local judging."""

import torch
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, RmsNorm, Size, batch_for
from gradaudit._audit.audit import run_audit
from planting import plant

SIZE = Size(layers=1, width=64, vocabulary=128, batch=4, length=32, pixels=8)
UP = "blocks.0.mlp.up"


class FusedNorm(RmsNorm):
    """It rounds once, where the stock one rounds twice."""

    def forward(self, x):
        gain = self.weight.float() * (1 + 1e-6)
        return F.rms_norm(x.float(), x.shape[-1:], gain, 1e-6).to(x.dtype)


def fuse(model):
    for module in model.modules():
        if type(module) is RmsNorm:
            module.__class__ = FusedNorm


def training(
    change=fuse,
    architecture="Llama",
    precision="autocast",
    steps=2,
    optimizer=lambda run, parameters: torch.optim.AdamW(parameters, lr=1e-3),
    call=lambda model, x: model(x),
):
    """`change` makes the candidate's model out of the reference's."""

    def train(run):
        model = ARCHITECTURES[architecture](SIZE).to(run.device)
        if precision == "bf16":
            model.bfloat16()
        if not run.is_reference:
            change(model)
        update = optimizer(run, model.parameters())
        run.watch(model, update)
        forward = run.capture(model)
        is_cast = precision == "autocast" or (precision == "mixed" and not run.is_reference)
        for _ in range(steps):
            x, y = (part.to(run.device) for part in batch_for(architecture, SIZE))
            with run.step():
                with torch.autocast(run.device.type, torch.bfloat16, enabled=is_cast):
                    logits = call(forward, x)
                F.cross_entropy(logits.float().flatten(0, -2), y.flatten()).backward()
                update.step()
                update.zero_grad()

    return train


def with_faults(*faults):
    def change(model):
        fuse(model)
        for fault in faults:
            plant(model, [fault.layer], fault)

    return change


def audit(train, device="cpu", **settings):
    return gradaudit.audit(train, device=device, **{"backend": "eager", **settings})


def runs_of(train, **settings):
    starts = []
    settings = {"train": train, "device": "cpu", **settings}
    report = run_audit(None, settings, lambda purpose, step: starts.append((purpose, step)))
    return report, [purpose for purpose, step in starts if step is None]
