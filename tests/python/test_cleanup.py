"""However an audit ends, it leaves nothing behind."""

import copy
import gc
import itertools
import random
import sys
import threading
import time
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

import gradaudit
from gradaudit._native import core
from gradaudit._torch import patching
from loops import assert_bitwise, decay_rate_at_step_4, loop, mlp


def process_state():
    patchable = [
        torch.cuda.CUDAGraph,
        torch.cuda.graphs,
        torch.nn.functional,
        torch.nn.Module,
        torch.nn.parallel.DistributedDataParallel,
        torch.Tensor,
        torch.UntypedStorage,
        torch.random,
        torch._higher_order_ops.utils,
        torch._TorchCompileInductorWrapper,
        torch._dynamo.output_graph.OutputGraph,
    ]
    return {
        "attributes": [{name: id(x) for name, x in vars(owner).items()} for owner in patchable],
        "patches": list(patching.in_force),
        "rng functions": (torch.get_rng_state, torch.cuda.get_rng_state),
        "hooks": [
            len(hooks)
            for owner in (module_hooks, optimizer_hooks)
            for name, hooks in vars(owner).items()
            if name.startswith("_global") and isinstance(hooks, dict)
        ],
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "dispatch": str(torch._C._dispatch_tls_local_exclude_set()),
        "grad": torch.is_grad_enabled(),
        "determinism": (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        ),
        "compiler": (
            torch._inductor.config.fallback_random,
            torch._dynamo.config.recompile_limit,
            repr(torch._dynamo.eval_frame._stance),
        ),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "stream": torch.cuda.is_initialized() and torch.cuda.current_stream(),
        "python": (list(sys.path), list(warnings.filters)),
        # Inductor starts and ends this one in its own time, after a compilation in an earlier test.
        "threads": [t.name for t in threading.enumerate() if t.name != "subproc_worker_timer"],
    }


def failing_loop(error, run_number, place, call, kept):
    """A faulty loop, whose audit has noise runs and tapes, that raises in one of its runs."""
    runs, calls = itertools.count(), itertools.count()

    def setup(parts):
        parts.is_doomed = next(runs) == run_number
        kept.append(parts)
        if place == "update":
            parts.optimizer.register_step_pre_hook(lambda *_: strike(parts))

    def strike(parts):
        if parts.is_doomed and next(calls) == call:
            raise error("struck")

    def loss(parts, x, _y):
        output = parts.model(x)
        if place == "forward":
            strike(parts)
        elif place == "backward":
            output.register_hook(lambda _grad: strike(parts))
        return output.square().mean() * (1 if parts.run.is_reference else 1.01)

    return loop(setup=setup, loss=loss, steps=4)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError, ValueError])
@pytest.mark.parametrize(("place", "call"), [("forward", 2), ("backward", 2), ("update", 0)])
def test_an_exception_in_any_run(error, place, call, device):
    kept = []
    gradaudit.audit(failing_loop(error, -1, place, call, kept), device=device)
    before, runs, raised = process_state(), len(kept), 0
    assert runs > 10
    assert before["patches"] == []
    for number in range(runs):
        kept = []
        try:
            report = gradaudit.audit(failing_loop(error, number, place, call, kept), device=device)
            assert report.verdict == "fail"
        except error:
            raised += 1
        assert process_state() == before, number
        for parts in kept:
            assert not any("forward" in vars(module) for module in parts.model.modules())
            assert len(parts.optimizer._optimizer_step_pre_hooks) == (place == "update")
    assert raised > 0
    assert_bitwise(gradaudit.audit(loop(), device=device))


def test_a_model_that_outlives_its_audit_reports_to_no_later_one():
    kept = []
    gradaudit.audit(loop(setup=lambda parts: kept.append(parts.model)), device="cpu")
    plain = gradaudit.audit(loop(), device="cpu")

    def use_old_model(parts):
        with torch.random.fork_rng([]):
            kept[parts.run.is_reference](torch.ones(8) * parts.run.is_reference).sum().backward()

    again = gradaudit.audit(loop(before_step=use_old_model), device="cpu")
    assert again.to_dict()["coverage"] == plain.coverage
    assert copy.deepcopy(kept[0]).state_dict().keys() == mlp().state_dict().keys()


@pytest.mark.parametrize("mistake", [None, decay_rate_at_step_4])
def test_no_model_is_kept_alive(mistake, device):
    models = []
    train = loop(setup=lambda parts: models.append(weakref.ref(parts.model)), before_step=mistake)
    report = gradaudit.audit(train, device=device)
    gc.collect()
    core.free_retired()
    assert report.verdict == ("fail" if mistake else "pass")
    assert [model() for model in models] == [None] * len(models)


def test_a_model_dies_with_its_run_and_needs_no_collection(device):
    """On a GPU, one would follow each run, and take longer than the run."""
    models = []

    def setup(parts):
        assert [model() for model in models] == [None] * len(models)
        models.append(weakref.ref(parts.model))

    train = loop(setup=setup, before_step=decay_rate_at_step_4)
    gradaudit.audit(loop(before_step=decay_rate_at_step_4), device=device)  # Imports make cycles.
    gc.disable()
    try:
        report = gradaudit.audit(train, device=device)
    finally:
        gc.enable()
    assert (report.findings[0].cause, len(models)) == ("frozen_scalar", 5)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.slow
def test_200_audits_do_not_grow_memory(device):
    def audit(count):
        for number in range(count):
            mistake = decay_rate_at_step_4 if number % 2 else None
            gradaudit.audit(loop(before_step=mistake), device=device)
        return resident_bytes()

    gc.collect()
    on_device = core.device_bytes()
    before, after = audit(20), audit(200)
    print(f"200 audits: {after - before} bytes more")
    assert after - before < 4 << 20
    for _ in range(100):  # CUDA lets go of a graph on a thread of its own.
        if core.device_bytes() > on_device:
            time.sleep(0.05)
            core.free_retired()
    assert core.device_bytes() <= on_device


@pytest.mark.slow
def test_10000_steps_grow_memory_by_their_records_alone(device):
    sizes = []

    def measure(parts):
        if parts.index in (100, 9999):
            sizes.append(resident_bytes())

    report = gradaudit.audit(loop(before_step=measure, steps=10_000), device=device)
    assert_bitwise(report)
    # A record is a 2 KiB sketch and its label. The log sees the four leftover gradients too.
    records = report.coverage["tensors"] + 4 * 10_000
    growths = [late - early for early, late in zip(sizes[::2], sizes[1::2], strict=True)]
    print(f"10,000 steps: {[growth // records for growth in growths]} bytes a record")
    assert max(growths) < records * 2560
