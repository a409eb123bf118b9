"""A report of each sort, for the tests of formats."""

import functools
import runpy
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import frozen_scalar
import gradaudit
import micro_batch_weights
from gallery import Bug
from loops import loop
from zoo import FAMILIES, Linear

HOSTILE = "</script><script>document_title='x'</script><img src=x>\"']]>&amp;[red]\x1b[2J\u202e"
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


def _compiled(run, error):
    model = FAMILIES["transformer"]()
    layer = [module for module in model.modules() if isinstance(module, Linear)][2]
    # As a miscompilation would, it leaves eager alone.
    layer.register_forward_pre_hook(
        lambda _, args: (
            args[0] + error * torch.compiler.is_compiling() * (args[0] - args[0].detach())
        )
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    run.watch(model, optimizer)
    forward = run.capture(model)
    for tokens in torch.randint(8, (4, 4, 16)):
        with run.step():
            optimizer.zero_grad()
            forward(tokens).square().mean().backward()
            optimizer.step()


def _hostile():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "<b>&\x1b[31m[blue].py"
        path.write_text(
            f"def loss(parts, x, y):  # {HOSTILE}\n"
            f"    return (parts.model(x) * (1 + parts.index)).mean()  # {HOSTILE}\n"
        )
        loss = runpy.run_path(str(path))["loss"]

        def probed(parts, x, y):
            return parts.run.probe(loss(parts, x, y), HOSTILE)

        train = loop(
            lambda: nn.Sequential(OrderedDict({f"fc{HOSTILE}": nn.Linear(8, 4)})), loss=probed
        )
        return gradaudit.audit(train, device="cpu")


def _nonfinite(parts, x, _y):
    scale = torch.tensor([1, 1, 1, 1] if parts.run.is_reference else [1, torch.nan, torch.inf, 1])
    return parts.run.probe(parts.model(x) * scale, "scaled").mean()


def _audit(train, **settings):
    settings = {**train.settings, **settings} if isinstance(train, Bug) else settings
    return functools.partial(gradaudit.audit, train, device="cpu", **settings)


_AOT = {"backend": "compile", "compile": {"backend": "aot_eager"}}
MAKERS = {
    "pass": _audit(functools.partial(_compiled, error=0), **_AOT),
    "capture": _audit(frozen_scalar.scheduled_rate),
    "compile": _audit(functools.partial(_compiled, error=0.01), **_AOT),
    "accumulation": _audit(micro_batch_weights.mean_of_means),
    "nonfinite": _audit(loop(loss=_nonfinite), backend="eager"),
    "raises": _audit(loop(loss=lambda parts, x, y: parts.model(x).sum() * x.sum().item())),
    "empty": _audit(lambda run: None),
    "hostile": _hostile,
}


@functools.cache
def report(sort):
    return MAKERS[sort]()
