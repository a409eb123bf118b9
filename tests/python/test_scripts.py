"""Audits of unchanged scripts, and what gradaudit finds to watch in one."""

import textwrap

import pytest

import gradaudit
from gradaudit._cli import main
from gradaudit._errors import RemoteError
from gradaudit._native import core
from loops import ROOT
from recordings import PLAIN, record

HEAD = """
import copy, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.fc(torch.ones(1, 4))  # As to learn a shape.
        self.out = nn.Linear(4, 4)

    def forward(self, x):
        return self.out(self.fc(x).tanh())
"""


@pytest.fixture
def traced(tmp_path):
    def trace(code, *arguments, **settings):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(code))
        path = tmp_path / f"trace{len(list(tmp_path.iterdir()))}"
        stored = gradaudit.load_trace(
            record(path, *arguments, script=tmp_path / "train.py", **settings)
        )
        assert stored.error is None
        return stored

    return trace


def seen(step, kind):
    return {record.name for record in step.records if record.kind == kind}


def test_every_root_is_watched(traced):
    trace = traced(
        """
        teacher, dropped = Net().requires_grad_(False), Net()
        dropped.cycle = [dropped]
        del dropped
        student, critic = Net(), nn.Linear(4, 1)

        class Wrapping(torch.optim.SGD):
            def step(self, closure=None):
                return super().step(closure)

        torch.optim.SGD(critic.parameters())  # Now SGD.step has hooks of its own.
        optimizers = [Wrapping(part.parameters(), momentum=0.9) for part in (student, critic)]
        for step, x in enumerate(torch.randn(4, 8, 4)):
            if step == 2:
                unused, average = copy.deepcopy(student), copy.deepcopy(student)
                average(x)
            loss = nn.MSELoss()(student(x), teacher(x)) + critic(x).mean()
            optimizers[0].step(loss.backward)
            optimizers[1].step()
        sys.exit(0)
        """
    )
    assert [step.index for step in trace.steps] == [0, 1, 2, 3]
    first, _, third, _ = trace.steps
    assert seen(first, "input") == {"model", "fc", "out", "Linear", "Net", "Net.fc", "Net.out"}
    assert seen(first, "final_grad") >= {"fc.weight", "out.bias"}
    assert "Linear.weight:momentum_buffer" in seen(first, "state")
    assert seen(third, "value") - seen(first, "value") == {"Net#2", "Net#2.fc", "Net#2.out"}
    assert len(trace.start) == 10


@pytest.mark.parametrize("how", ["function", "module", "in place", "by the backend"])
def test_compiled_code_has_the_same_sites(how, traced, tmp_path):
    code = """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters())
        call = {
            "function": lambda: torch.compile(lambda x: model(x), backend="eager", fullgraph=True),
            "module": lambda: torch.compile(model, backend="eager", fullgraph=True),
            "in place": lambda: model.compile(backend="eager", fullgraph=True) or model,
        }.get(sys.argv[1], lambda: model)()
        for x in torch.randn(2, 8, 4):
            call(x).sum().backward()
            optimizer.step()
        """
    settings = {"backend": "compile", "compile": {"backend": "eager"}} if "by" in how else {}
    eager, compiled = traced(code, "eager"), traced(code, how, **settings)
    of_eager, of_compiled = (
        core.Recording.open(tmp_path / name).read(0, 0).facts.compilation
        for name in ("trace1", "trace2")
    )
    assert of_compiled.graphs_run > of_eager.graphs_run == 0
    assert of_compiled.graph_breaks == 0
    for kind in ("input", "value", "grad", "final_grad", "state"):
        assert seen(compiled.steps[1], kind) == seen(eager.steps[1], kind) != set()
        assert seen(compiled.steps[0], kind) >= seen(eager.steps[0], kind) - {"model"}


def test_a_script_is_its_own_reference_with_compilation_off():
    report = gradaudit.audit(
        {"script": [PLAIN, "--compile", "aot_eager"]}, steps={"from": 2, "to": 4}
    )
    report.assert_ok()
    assert (report.coverage["steps"], report.coverage["compiled_graphs"]) == (2, 1)


def test_a_fault_gets_its_line_and_values_across_processes():
    report = gradaudit.audit(
        {"script": [PLAIN, "--decay", "1"]},
        reference={"script": PLAIN},
        backend="eager",
        tolerance="exact",
    )
    [finding] = report.findings
    assert (finding.cause, finding.step, finding.site) == ("wrong_update", 4, "0.weight")
    assert "lr=0.1, and 0.05" in finding.message
    assert finding.evidence["source"]["code"] == "optimizer.step()"
    assert finding.evidence["values"]["differing"] == 8 * 32
    assert finding.evidence["op_diff"]


def test_a_script_that_fails_is_an_error_with_its_output():
    with pytest.raises(RemoteError, match=r"(?s)unrecognized arguments: --nope.*sys.exit\(2\)"):
        gradaudit.audit({"script": [PLAIN, "--nope"]})
    with pytest.raises(gradaudit.ConfigError, match=r"did you mean 'plain\.py'"):
        gradaudit.audit({"script": ROOT / "examples/scripts/plane.py"})


@pytest.mark.cuda
def test_a_replayed_update_ends_a_step():
    def audit(decay):
        arguments = [PLAIN, "--decay", decay]
        return gradaudit.audit(
            {"script": [*arguments, "--graphs"]}, reference={"script": arguments}
        )

    right = audit(1)
    right.assert_ok()
    assert (right.coverage["steps"], right.coverage["replays"]) == (6, 4)
    assert [(f.cause, f.step) for f in audit(0.5).findings] == [("frozen_scalar", 4)]


@pytest.mark.cuda
def test_the_warm_up_of_graphed_callables_does_not_count(tmp_path):
    code = """
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if sys.argv[1:]:
            torch.cuda.make_graphed_callables(model, (torch.ones(8, 4, device="cuda"),))
        for x in torch.randn(4, 8, 4, device="cuda"):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        """
    script = tmp_path / "train.py"
    script.write_text(HEAD + textwrap.dedent(code))
    report = gradaudit.audit({"script": [script, "graphed"]}, reference={"script": script})
    report.assert_ok()
    assert report.coverage["replays"] == 8


def test_a_diff_names_dropout_as_the_reason_that_a_whole_batch_is_incomparable(tmp_path, capsys):
    code = """
        model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 4), nn.Dropout(0.5))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        parts = int(sys.argv[1])
        for batch in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            for x in batch.chunk(parts):
                (model(x).square().mean() / parts).backward()
            optimizer.step()
        """
    script = tmp_path / "train.py"
    script.write_text(HEAD + textwrap.dedent(code))
    whole, split = (
        str(record(tmp_path / parts, parts, script=script, check="accumulation")) for parts in "12"
    )
    assert main(["diff", whole, split]) == 3
    assert "dropout draws other masks" in capsys.readouterr().out
