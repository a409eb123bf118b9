"""The docs' examples are true."""

import re
import shutil

import pytest
import torch

import gradaudit
from gradaudit._native import core
from loops import ROOT, loop
from quickstart import train


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / path).read_text(), re.DOTALL)


def test_the_readme_shows_the_quickstart_and_its_report(monkeypatch):
    assert blocks("README.md", "python")[0] in (ROOT / "examples/quickstart.py").read_text()
    monkeypatch.chdir(ROOT)
    report = str(gradaudit.audit(train, device="cpu")).splitlines()
    shown = blocks("README.md", "text")[0].splitlines()[1:]
    stable = ("FAIL", "cause", "where", "fix")  # Values depend on the processor.
    assert [line for line in shown if line.strip().startswith(stable)] == [
        line for line in report if line.strip().startswith(stable)
    ]


def test_the_sample_configs_are_valid():
    config = core.Config()
    config.read_settings(blocks("docs/config.md", "yaml")[0], "docs")
    assert config.end_step == 8
    for path in (ROOT / "configs").glob("*.yaml"):
        config.read_file(path)
        assert (path.parent / config.train.text.partition(":")[0]).is_file()


def run_block(page, count=1, **names):
    code, *others = blocks(f"docs/{page}.md", "python")
    assert 1 + len(others) == count
    exec(code, names := {"gradaudit": gradaudit, "torch": torch, **names})
    return names


def test_the_pytest_example(assert_parity):
    names = run_block("pytest", train=loop())
    names["test_the_step_is_safe_to_capture"](assert_parity)


def test_the_aten_graphs_example(capsys):
    names = run_block("compile", model=torch.nn.LayerNorm(4), x=torch.randn(3, 4))
    assert "aten.rsqrt" in capsys.readouterr().out
    assert any(gradient is not None for gradient in names["gradients"])


def test_the_derivative_example(capsys):
    run_block("gradients")
    shown = blocks("docs/gradients.md", "text")[0].splitlines()
    stable = ("FAIL", "cause", "input", "fix")
    assert {line for line in shown if line.strip().startswith(stable)} <= set(
        capsys.readouterr().out.splitlines()
    )


def test_the_guard_example():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def step(x):
        model(x).sum().backward()

    names = {"fast_step": step, "plain_step": step, "loader": torch.ones(1001, 2)}
    (report,) = run_block("guard", 2, model=model, optimizer=optimizer, **names)["step"].reports
    report.assert_ok()


def test_the_trace_example(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/traces/format1", tmp_path / "before")
    monkeypatch.chdir(tmp_path)
    run_block("scripts")
    assert capsys.readouterr().out == f"0 5.0\n1 {2.0**30}\n"


@pytest.mark.cuda
def test_the_probe_example(capsys):
    run_block("probes", graph=torch.cuda.CUDAGraph(), x=torch.ones(2, device="cuda"))
    assert capsys.readouterr().out == "after_scale 1 tensor([2., 2.])\n"


@pytest.mark.cuda
def test_the_own_capture_example():
    def own(run):
        model, sample = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        model = run_block("audits", run=run, model=model, optimizer=optimizer, sample=sample)[
            "model"
        ]
        for x in torch.randn(3, 2, 4).cuda():
            with run.step():
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()

    gradaudit.audit(own).assert_ok()


def test_the_accumulation_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    shown = blocks("docs/accumulation.md", "text")[0].splitlines()[1:]
    report = gradaudit.audit(config=ROOT / "configs/accumulation.yaml", device="cpu")
    assert str(report).splitlines()[: len(shown)] == shown


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
