"""The optimizer hooks, with updates that nest and updates that raise."""

from contextlib import suppress

import pytest
import torch

import gradaudit
from gradaudit._torch.updates import UpdateListener, Updates
from loops import batches, mlp
from recordings import record


class Diary(UpdateListener):
    wants_gradients = True

    def __init__(self):
        self.events = []

    def update_begins(self, optimizer, *, is_nested):
        self.events.append(("begins", type(optimizer).__name__, is_nested))

    def gradients_ready(self, optimizer):
        self.events.append(("gradients", type(optimizer).__name__))

    def update_ended(self, optimizer, *, is_nested):
        self.events.append(("ended", type(optimizer).__name__, is_nested))


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


def out_of_memory():
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("compiled", [False, True])
def test_each_update_is_heard_once_whatever_the_last_one_raised(compiled):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    torch.optim.SGD([weight])  # Now SGD.step has hooks of its own.
    inner = Derived([weight])
    outer = Wrapping(inner)
    updates, diary = Updates(), Diary()
    updates.listeners.append(diary)
    with updates.watching():
        with pytest.raises(RuntimeError, match="out of memory"):
            inner.step(out_of_memory)
        (torch.compile(outer.step, backend="eager") if compiled else outer.step)()
    torch.compiler.reset()
    assert diary.events == [
        ("begins", "Derived", False),
        ("begins", "Wrapping", False),
        ("gradients", "Wrapping"),
        ("begins", "Derived", True),
        ("gradients", "Derived"),
        ("ended", "Derived", True),
        ("ended", "Wrapping", False),
    ]
    assert not inner._optimizer_step_pre_hooks


def test_a_script_is_still_audited_after_an_update_has_raised(tmp_path):
    (tmp_path / "train.py").write_text(
        "import contextlib, torch\n"
        "model = torch.nn.Linear(4, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for i, x in enumerate(torch.randn(6, 8, 4)):\n"
        "    model(x).sum().backward()\n"
        "    with contextlib.suppress(ZeroDivisionError):\n"
        "        optimizer.step(lambda: 1 / (i - 2))\n"
    )
    trace = gradaudit.load_trace(record(tmp_path / "trace", script=tmp_path / "train.py"))
    assert (len(trace.steps), trace.error) == (5, None)


def test_a_second_try_in_the_same_step_is_probed_and_noise_runs_keep_their_settings():
    settings = set()

    def train(run):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        run.watch(model, optimizer)
        for x, _ in batches("cpu", 2):
            with run.step():
                optimizer.zero_grad()
                model(x).square().mean().backward()
                with suppress(RuntimeError):
                    optimizer.step(out_of_memory)
                model.fc1.weight.grad *= 1 if run.is_reference else 1.01
                optimizer.step()
                settings.add((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]))

    [finding] = gradaudit.audit(train, backend="eager", device="cpu").findings
    assert (finding.step, finding.site, finding.kind) == (0, "fc1.weight", "final_grad")
    assert settings == {(0.01, (0.9, 0.999))}
