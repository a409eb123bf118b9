"""Compiled code agrees with eager through context managers, nested and across graph breaks."""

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
    }


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "broken"])
@pytest.mark.parametrize("name", cases("cpu", None))
def test_parity(name, broken, device):
    def train(run):
        model, doubling = mlp().to(device), Doubling()
        outer, inner = cases(device, lambda: doubling)[name]
        run.watch(model)

        def head(x):  # It is compiled even if a graph break makes Dynamo give up on its caller.
            return model.fc1(x)

        @run.capture
        def forward(x):
            before = head(x)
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


@pytest.mark.cuda
@pytest.mark.parametrize("broken", [False, True], ids=["whole", "broken"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_streams_and_events(backend, broken):
    def train(run):
        model, side, done = mlp().cuda(), torch.cuda.Stream(), torch.cuda.Event()
        run.watch(model)

        @run.capture
        def forward(x):
            before = model.fc1(x)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), torch.autocast("cuda", torch.bfloat16):
                hidden = model.act(before)
                if broken:
                    torch._dynamo.graph_break()
                inside = model.fc2(hidden)
                done.record(side)
            torch.cuda.current_stream().wait_event(done)
            return before.mean() + inside.float().square().mean()

        for x, _ in batches("cuda", 2):
            with run.step():
                model.zero_grad()
                forward(x).backward()

    report = gradaudit.audit(train, backend="compile", compile={"backend": backend})
    if backend == "aot_eager" and torch.__version__ < "2.12" and report.verdict == "fail":
        # That AOTAutograd drops both waits, and a busy GPU loses the race in some runs or in all.
        print(report)
        assert report.findings[0].cause != "not_capturable"
        pytest.xfail("the compiled code raced")
    report.assert_ok()
