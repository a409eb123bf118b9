"""What an audit holds in memory, and that its benchmarks still run."""

import subprocess
import sys

import pytest
import torch

import gradaudit
from costs import cpu
from gradaudit._native import core
from loops import decay_rate_at_step_4, loop

ELEMENTWISE = """
import resource, sys, torch, gradaudit
def train(run):
    for step in range(int(sys.argv[1])):
        with run.step():
            values = torch.rand(1 << 20) + 1
            if not run.is_reference:
                values[7] *= 1.01 if step == 3 else 1 + 1e-6
            run.probe(values, "values")
report = gradaudit.audit(train, backend="eager", device="cpu", tolerance={"rtol": 1e-4})
print(report.findings[0].step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""


def test_the_memory_of_an_elementwise_tolerance_does_not_grow_with_the_steps():
    (step, few), (same_step, many) = (
        map(int, subprocess.check_output([sys.executable, "-c", ELEMENTWISE, steps]).split())
        for steps in ("5", "60")
    )
    assert step == same_step == 3
    assert many - few < 100  # MiB. The values of both runs take 440 more.


@pytest.mark.cuda
@pytest.mark.parametrize(("ops", "most"), [(0, 128 << 20), (9000, 256 << 20)])
def test_explaining_a_fault_takes_little_of_the_device(ops, most):
    held = []

    def loss(parts, x, y):
        for _ in range(ops):
            x = x + 0
        return parts.model(x).square().mean()

    def train(run):
        try:
            loop(loss=loss, before_step=decay_rate_at_step_4)(run)
        finally:
            held.append(core.device_bytes())

    torch.cuda.synchronize()
    finding = gradaudit.audit(train, backend="cuda_graph").findings[0]
    assert (finding.cause, finding.step) == ("frozen_scalar", 4)
    assert "op_diff" in finding.evidence
    assert max(held) <= most


def test_the_checkers_benchmark_runs(monkeypatch):
    monkeypatch.setattr(cpu, "SITES", 10)
    assert cpu.checking_seconds(2, 1e-7) > 0
