"""gradaudit.guard. On a CPU, a step that keeps what it first saw stands in for a graph."""

import itertools
import random
import warnings
from argparse import Namespace
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F

import gradaudit
from gradaudit._native import core
from gradaudit._run.snapshot import memory
from gradaudit._torch import patching
from loops import adam, batches, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error::gradaudit.GuardWarning")


def training(device="cpu", model=mlp, optimizer=sgd):
    torch.manual_seed(0)
    parts = SimpleNamespace(model=model().to(device), device=device)
    parts.optimizer = optimizer(parts.model.parameters())

    def eager(x, y):
        parts.optimizer.zero_grad()
        loss = F.cross_entropy(parts.model(x), y)
        loss.backward()
        parts.optimizer.step()
        return loss.detach()

    parts.eager = eager
    return parts


def graphed(step, device):
    """Two eager calls, and then replays."""
    calls = []
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    held = [tensor.clone() for tensor in next(batches(device))]

    def fast(*given):
        for buffer, tensor in zip(held, given, strict=True):
            buffer.copy_(tensor)
        if len(calls) < 2:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                calls.append(step(*held))
            torch.cuda.current_stream().wait_stream(side)
            return calls[-1]
        if len(calls) == 2:
            with torch.cuda.graph(graph):
                calls.append(step(*held))
        graph.replay()
        return calls[-1]

    return fast


def frozen(parts):
    if parts.device == "cuda":
        return graphed(parts.eager, "cuda")
    model, group = parts.model, parts.optimizer.param_groups[0]
    rate = group["lr"]

    def fast(x, y):
        present = group["lr"], model.training
        group["lr"] = rate
        model.train()
        loss = parts.eager(x, y)
        group["lr"] = present[0]
        model.train(present[1])
        return loss

    return fast


def guarded(parts, fast=None, reference=None, **settings):
    return gradaudit.guard(
        fast or frozen(parts),
        reference=reference or parts.eager,
        watch=[parts.model, parts.optimizer],
        **{"every": 4, **settings},
    )


def drive(step, parts, count=9, before=lambda number: None):
    for number, (x, y) in enumerate(batches(parts.device, count)):
        before(number)
        step(x, y)
    return [parameter.detach().clone() for parameter in parts.model.parameters()]


def assert_equal(ones, others):
    assert all(torch.equal(one, other) for one, other in zip(ones, others, strict=True))


def with_dropout():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4))


def test_a_guarded_run_equals_an_unguarded_one_for_1000_steps(device):
    def run(every):
        rate = torch.tensor(1e-2, device=device)
        parts = training(device, with_dropout, lambda weights: adam(weights, device, lr=rate))
        scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=150)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(parts.optimizer, 1000)

        def work(x, y):
            parts.optimizer.zero_grad()
            with torch.autocast(device, torch.float16, cache_enabled=False):
                loss = F.cross_entropy(parts.model(x), y)
            scaler.scale(loss).backward()
            scaler.step(parts.optimizer)
            scaler.update()
            return loss.detach()

        def scheduled(step):
            return lambda x, y: (step(x, y), schedule.step())[0]

        step = scheduled(graphed(work, device) if device == "cuda" else work)
        if every:
            step = guarded(parts, step, scheduled(work), every=every)
        losses = [step(x, y).clone() for x, y in batches(device, 1000)]
        state = [*parts.model.state_dict().values(), rate, torch.tensor(scaler.get_scale())]
        return step, [*losses, *state, torch.rand(3, device=device)]

    step, tensors = run(every=90)
    assert_equal(tensors, run(every=None)[1])
    assert [report.bitwise for report in step.reports] == [True] * 11
    assert not patching.in_force


def test_a_rate_that_moves_late_is_named_at_the_next_check(device):
    parts = training(device)
    failures = []
    step = guarded(parts, every=20, on_failure=failures.append)

    def decay(number):
        parts.optimizer.param_groups[0]["lr"] = 0.1 if number < 45 else 0.01

    drive(step, parts, 61, decay)
    assert [report.verdict for report in step.reports] == ["pass", "pass", "fail"]
    (finding,) = failures[0].findings
    assert (finding.cause, finding.step, finding.site) == ("frozen_scalar", 60, "fc1.weight")
    assert finding.message == "the live step still has lr=0.1; it is now 0.01"


def test_a_mode_that_changes_late_is_a_frozen_branch(device):
    parts = training(device, with_dropout)
    step = guarded(parts, every=12, on_failure="raise")
    with pytest.raises(AssertionError, match="frozen_branch: the live step still has training"):
        drive(step, parts, 13, lambda number: parts.model.train(number < 10))


@pytest.mark.cuda
def test_an_optimizer_that_is_loaded_late_leaves_the_graph_behind():
    parts = training("cuda")
    kept = []

    def reload(number):
        for state in parts.optimizer.state.values() if number == 10 else ():
            kept.append(state["momentum_buffer"])
            state["momentum_buffer"] = kept[-1].clone()

    step = guarded(parts, every=12)
    with pytest.warns(gradaudit.GuardWarning, match="rebound_tensor: fc1.weight:momentum_buffer"):
        drive(step, parts, 13, reload)


def test_a_failure_leaves_training_as_the_fast_step_made_it(device):
    def run(is_guarded):
        parts = training(device)
        step = guarded(parts, on_failure=lambda _: None) if is_guarded else frozen(parts)
        group = parts.optimizer.param_groups[0]
        return step, drive(step, parts, 13, lambda number: group.update(lr=0.1 / (1 + number // 6)))

    step, weights = run(is_guarded=True)
    assert [report.verdict for report in step.reports] == ["pass", "fail", "fail"]
    assert_equal(weights, run(is_guarded=False)[1])


def test_what_else_the_reference_changes_is_put_back():
    parts = training()
    average, losses, own = torch.zeros(4), [], torch.Generator().manual_seed(1)
    count = 0

    def step(x, y):
        nonlocal count
        count += 1
        losses.append(parts.eager(x, y))
        average.lerp_(parts.model.fc2.bias.detach() + torch.rand(4, generator=own), random.random())
        parts.total = getattr(parts, "total", 0) + 1

    guard = guarded(parts, step, step, every=2)
    random.seed(0)
    drive(guard, parts)
    seen = average.clone()
    assert (count, len(losses), parts.total, len(guard.reports)) == (9, 9, 9, 4)
    vars(parts).update(vars(training()))
    average.zero_(), own.manual_seed(1), random.seed(0)
    drive(step, parts)
    assert torch.equal(average, seen)


@dataclass(slots=True)
class Slotted:
    count: int = 0


def changes():
    """Each counts its calls in another kind of state, and returns the count."""
    slotted, options, rows = Slotted(), Namespace(count=0), [{"count": 0} for _ in range(30_000)]
    tensors, array = torch.zeros(4, 1).unbind(), np.zeros((1000, 1000))
    rebound, grown, hooked = torch.zeros(1), torch.zeros(0), torch.zeros(1, requires_grad=True)

    class Counter:
        count = 0

        def add(self):
            Counter.count += 1
            return Counter.count

    def set_on(thing):
        thing.count = getattr(thing, "count", 0) + 1
        return thing.count

    def rebind():
        rebound.data = rebound + 1
        return rebound

    def in_inference():
        with torch.inference_mode():
            return tensors[0].add_(1)

    def hook():
        hooked.register_hook(lambda grad: grad + 1)
        return torch.autograd.grad(hooked * 0, hooked)[0]

    return {
        "slot": lambda: set_on(slotted),
        "namespace": lambda: set_on(options),
        "function": lambda: set_on(set_on),
        "class": Counter().add,
        "long list": lambda: rows[-1].update(count=rows[-1]["count"] + 1) or rows[-1]["count"],
        "array": lambda: np.add(array, 1, out=array)[0, 0],
        "through numpy": lambda: np.add(tensors[1].numpy(), 1, out=tensors[1].numpy())[0],
        "data": rebind,
        "resize": lambda: len(grown.resize_(len(grown) + 1)),
        "inference": in_inference,
        "hook": hook,
    }


@pytest.mark.parametrize("kind", changes())
def test_each_kind_of_state_is_put_back(kind):
    parts, change, counts = training(), changes()[kind], []

    def step(x, y):
        counts.append(int(change()))
        return parts.eager(x, y)

    drive(guarded(parts, step, step, every=2), parts, 5)
    assert counts == [1, 2, 3, 4, 5]


def test_a_graph_from_an_earlier_call_is_spared():
    parts, pending = training(), []

    def step(x, y):
        pending.append(F.cross_entropy(parts.model(x), y))
        if len(pending) == 2:
            (pending.pop() + pending.pop()).backward()

    with pytest.warns(gradaudit.GuardWarning, match="call 3 .* graph from before the call"):
        drive(guarded(parts, step, step, every=3), parts, 4)
    assert parts.model.fc1.weight.grad is not None


def test_it_stops_checking_once_something_was_not_put_back():
    parts, numbers = training(), itertools.count(1)

    def step(x, y):
        return parts.eager(x * next(numbers), y)

    guard = guarded(parts, step, step, every=2)
    with pytest.warns(gradaudit.GuardWarning) as said:
        drive(guard, parts)
    assert "may have altered the run; no more checks follow" in str(said[0].message)
    assert [report.verdict for report in guard.reports] == ["inconclusive"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_check_that_raises_warns_and_training_goes_on(error, device):
    parts = training(device)

    def broken(x, y):
        parts.eager(x, y)
        raise error("halfway")

    with pytest.warns(gradaudit.GuardWarning, match=f"call [48] could not .*{error.__name__}"):
        weights = drive(guarded(parts, reference=broken), parts)
    plain = training(device)
    assert_equal(weights, drive(frozen(plain), plain))


def test_the_snapshot_goes_to_the_host_where_the_device_has_no_room(device, monkeypatch):
    save = memory.Memory.save

    def save_on_host_only(self, tensors):
        if not self._on_host:
            raise torch.OutOfMemoryError
        save(self, tensors)

    monkeypatch.setattr(memory.Memory, "save", save_on_host_only)
    parts = training(device)
    drive(step := guarded(parts), parts)
    assert [report.bitwise for report in step.reports] == [True, True]


def test_the_fast_steps_own_error_is_passed_on_and_it_runs_once():
    parts = training()
    calls = []

    def fast(x, y):
        calls.append(x)
        return parts.eager(x, y) if len(calls) < 5 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        drive(guarded(parts, fast), parts)
    assert len(calls) == 5


def test_check_next_adds_one_check():
    parts = training()
    step = guarded(parts, every=12)
    drive(step, parts, 14, lambda number: number in (0, 10) and step.check_next())
    titles = [str(report).split(":")[0] for report in step.reports]
    assert titles == [f"PASS  eager vs live call {number}" for number in (0, 10, 12)]


def test_a_step_without_an_update_is_judged_by_its_gradients():
    parts = training()

    def backward(x, y, gain=1):
        (gain * F.cross_entropy(parts.model(x), y)).backward()

    step = guarded(parts, lambda x, y: backward(x, y, 1.01), backward, on_failure=lambda _: None)
    drive(step, parts, 5)
    assert step.reports[0].findings[0].kind == "final_grad"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_code_passes_within_rounding_and_is_not_compiled_again(dtype, device):
    def model():
        return nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))

    parts = training(device, model, torch.optim.AdamW)
    parts.model = torch.compile(parts.model)

    def step(x, y):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            return parts.eager(x, y)

    guard = guarded(parts, step, step)
    drive(guard, parts, 2)
    with torch._dynamo.config.patch(error_on_recompile=True):
        drive(guard, parts, 11)
    assert [(r.verdict, r.bitwise) for r in guard.reports] == [("pass", False)] * 3


def test_other_random_numbers_are_inconclusive_and_said_once():
    parts = training(model=with_dropout)
    step = guarded(parts, lambda x, y: (torch.rand(1), parts.eager(x, y))[1])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        drive(step, parts)
    assert [report.verdict for report in step.reports] == ["inconclusive"] * 2
    assert [(one.filename, "fallback_random" in str(one.message)) for one in said] == [
        (__file__, True)
    ]


@pytest.mark.parametrize(("rtol", "verdict"), [(1e-1, "pass"), (1e-7, "fail")])
def test_a_tolerance_for_each_element(rtol, verdict):
    parts = training()
    tolerance = {"rtol": rtol, "atol": 0}
    step = guarded(
        parts, lambda x, y: parts.eager(x, y) * 1.001, tolerance=tolerance, on_failure=id
    )
    drive(step, parts, 5)
    assert step.reports[0].verdict == verdict


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"every": 0}, "every must be"),
        ({"on_failure": "ignore"}, "on_failure must be"),
        ({"backend": "compile"}, "no setting 'backend'"),
        ({"tolerance": "exakt"}, "exact"),
        ({"watch": []}, "watch is empty"),
        ({"watch": [3]}, "got int"),
        ({"reference": None}, "a function as reference"),
    ],
)
def test_a_wrong_use_is_refused_at_once(wrong, words):
    with pytest.raises(gradaudit.ConfigError, match=words):
        gradaudit.guard(print, **{"reference": print, "watch": mlp(), **wrong})


def test_every_check_goes_to_tensorboard(tmp_path):
    parts = training()
    step = gradaudit.guard(
        parts.eager, reference=parts.eager, watch=parts.model, every=2, tensorboard=tmp_path
    )
    for batch in itertools.islice(batches("cpu", 5), 5):
        step(*batch)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(one.step, one.value) for one in events.Scalars("sites/differing")] == [(2, 0), (4, 0)]
    assert [one.step for one in events.Tensors("report/text_summary")] == [2, 4]


def rounding_otherwise(parts, factor):
    def fast(x, y):
        parts.optimizer.zero_grad()
        loss = F.cross_entropy(parts.model(x * (1 + 1e-7)), y)
        (loss * factor()).backward()
        parts.optimizer.step()
        return loss.detach()

    return fast


def test_later_checks_take_their_limits_from_an_earlier_one_until_something_exceeds_them():
    parts, runs = training(), itertools.count()
    parts.factor = 1

    def reference(x, y):
        next(runs)
        return parts.eager(x, y)

    fast = rounding_otherwise(parts, lambda: parts.factor)
    watch = [parts.model, parts.optimizer]
    step = gradaudit.guard(fast, reference=reference, watch=watch, every=1, on_failure=id)
    batch = next(batches("cpu", rows=64))
    for _ in range(2):
        step(*batch)
    before = next(runs)
    for _ in range(3):
        step(*batch)
    assert next(runs) - before == 1 + 3
    assert all(r.verdict == "pass" and r.sensitivity > 0 for r in step.reports)
    parts.factor = 1 + 3 * step.reports[-1].sensitivity
    step(*batch)
    assert step.reports[-1].verdict == "fail"


@pytest.mark.cuda
def test_checks_leave_no_memory_on_the_device():
    parts = training("cuda")
    step = gradaudit.guard(parts.eager, reference=parts.eager, watch=parts.model, every=1)
    held = []
    for batch in batches("cuda"):
        step(*batch)
        held.append(core.device_bytes())
    assert max(held) <= held[0]
