"""Compiled code agrees with eager through context managers, nested and across graph breaks."""

from contextlib import contextmanager

import pytest
import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

import gradaudit
from loops import batches, mlp


class Doubling:
    factor = 1

    def __enter__(self):
        self.factor = 2

    def __exit__(self, *_):
        self.factor = 1


@contextmanager
def side_stream():
    stream, done = torch.cuda.Stream(), torch.cuda.Event()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
        done.record()
    done.wait()


def cases(device, doubling):
    def autocast():
        return torch.autocast(device, torch.bfloat16)

    return {
        "no_grad": (torch.no_grad, doubling),
        "enable_grad": (torch.no_grad, torch.enable_grad),
        "set_grad_enabled": (
            lambda: torch.set_grad_enabled(False),
            lambda: torch.set_grad_enabled(True),
        ),
        "autocast": (autocast, torch.enable_grad),
        "autocast and no_grad": (autocast, torch.no_grad),
        "profiler": (lambda: torch.profiler.record_function("outer"), autocast),
        "saved tensors": (lambda: saved_tensors_hooks(lambda t: t.detach(), lambda t: t), doubling),
        "no saved-tensor hooks": (lambda: disable_saved_tensors_hooks("off"), torch.enable_grad),
        "streams": (side_stream if device == "cuda" else torch.enable_grad, autocast),
    }


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "broken"])
@pytest.mark.parametrize("name", cases("cpu", None))
def test_parity(name, broken, device):
    def train(run):
        model, doubling = mlp().to(device), Doubling()
        outer, inner = cases(device, lambda: doubling)[name]
        run.watch(model)

        @run.capture
        def forward(x):
            before = model.fc1(x)
            with outer():
                hidden = model.act(before)
                with inner():
                    if broken:
                        torch._dynamo.graph_break()
                    inside = model.fc2(hidden) * doubling.factor
            return inside, before.mean() + inside.float().square().mean() * doubling.factor

        for x, _ in batches(device, 2):
            with run.step():
                model.zero_grad()
                forward(x)[1].backward()

    settings = {"compile": {"backend": "aot_eager"}}
    gradaudit.audit(train, backend="compile", device=device, **settings).assert_ok()
