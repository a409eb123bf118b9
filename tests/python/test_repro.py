"""A repro shows the fault in a process of its own, until the fault is mended."""

import os
import subprocess
import sys

import pytest
import torch

import gradaudit
from gradaudit._cli import main
from gradaudit._torch.repro_script import faults

LOOP = """
import torch
from torch import nn

import gradaudit

FACTOR = 1.01


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTOR


class Fused(nn.Linear):
    def forward(self, x):
        return super().forward(Scaled.apply(x))


def swap_sines(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.tanh.default


class Wave(nn.Module):
    def forward(self, x):
        return x.sin()


def fit(run, middle):
    model = nn.Sequential(nn.Linear(32, 64), middle, nn.Linear(64, 4))
    run.watch(model)
    forward = run.capture(model)
    with run.step(), torch.autocast("cpu", torch.bfloat16):
        forward(torch.randn(64, 32)).float().square().mean().backward()


def fused(run: gradaudit.Run):
    fit(run, (nn.Linear if run.is_reference else Fused)(64, 64))


def miscompiled(run: gradaudit.Run):
    with torch._inductor.config.patch(post_grad_custom_post_pass=swap_sines):
        fit(run, Wave())


def unpicklable(run):
    class Local(Fused):
        pass

    fit(run, (nn.Linear if run.is_reference else Local)(64, 64))
"""


@pytest.fixture
def loop(tmp_path):
    path = tmp_path / "faulty_loop.py"
    path.write_text(LOOP)
    return path


def run_without_gradaudit(script):
    blocker = script.parent / "blocker"
    blocker.mkdir(exist_ok=True)
    (blocker / "gradaudit.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(blocker)}
    command = [sys.executable, script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_repro_fails_until_the_module_is_mended(loop, tmp_path):
    report = gradaudit.audit(f"{loop}:fused", backend="eager", device="cpu")
    script = report.write_repro(tmp_path / "out")
    assert {file.name for file in script.parent.iterdir()} == {
        "repro.py",
        "reference.pt",
        "candidate.pt",
    }
    assert "gradaudit" not in script.read_text().split("def definitions_of")[1]
    done = run_without_gradaudit(script)
    assert (done.returncode, "gradient of input 0 is off by 1.0e-02" in done.stdout) == (1, True), (
        done
    )
    loop.write_text(LOOP.replace("1.01", "1"))
    assert run_without_gradaudit(script).returncode == 0


@pytest.mark.parametrize(("factor", "found"), [(1, []), (1.005, ["in its scale"])])
def test_a_repro_sees_a_scale_that_is_smaller_than_the_rounding(factor, found):
    truth, *errors = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    eager, got = (truth + 0.005 * error for error in errors)
    said = faults({"y": got * factor}, {"y": eager}, {"y": truth}, 2**-7)
    assert [text.partition("e-03 ")[2].partition(";")[0] for text in said] == found


def test_inductors_fault_is_narrowed_to_its_pass(loop, tmp_path, capsys):
    arguments = ["--backend", "compile", "--device", "cpu", "--repro", str(tmp_path / "out")]
    assert main(["run", f"{loop}:miscompiled", *arguments]) == 1
    advice = "torch.compile(options={'disabled_passes': 'POST_GRAD_CUSTOM_POST_PASS'})"
    assert advice in capsys.readouterr().err
    assert (tmp_path / "out/repro.py").read_text().startswith("# Inductor's post_grad_passes")


def test_where_there_can_be_no_repro_the_reason_is_given(loop, tmp_path):
    report = gradaudit.audit(f"{loop}:unpicklable", backend="eager", device="cpu")
    with pytest.raises(gradaudit.ConfigError, match="1 cannot be pickled"):
        report.write_repro(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    report = gradaudit.audit(
        f"{loop}:fused", backend="eager", device="cpu", tolerance={"relative": 0.5}
    )
    with pytest.raises(gradaudit.ConfigError, match="has no finding"):
        report.write_repro(tmp_path / "out")
