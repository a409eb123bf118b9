"""A graph backend on a script that has no graphs: would capturing its model be safe?"""

import pytest

import gradaudit

SCRIPT = """
import sys, torch
from torch.utils.checkpoint import checkpoint
device, options = sys.argv[1], sys.argv[2:]

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
        self.norm, self.unused = torch.nn.BatchNorm1d(8), torch.nn.Linear(1, 1)
        self.gain, self.size = 1.0, None

    def forward(self, x):
        if self.size is None:
            self.size = x.abs().max().item()
        if "reentrant" in options:
            hidden = checkpoint(self.first, x, use_reentrant=True)
        else:
            hidden = self.first(x)
        hidden = self.norm(hidden).tanh() * self.gain  # gain
        if "syncs" in options:
            if hidden.max() > 9:  # branch
                hidden = hidden / 2
            self.kept = hidden[hidden > 0]  # mask
            self.shown = hidden.tolist()  # list
        return {"score": self.last(hidden), "hidden": hidden, "best": hidden.argmax()}

model = Net().to(device)
model.last.weight.register_hook(lambda gradient: gradient / 2)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(9):
    x = torch.randn(6 + step * ("shapes" in options), 4, device=device, requires_grad=True)
    with torch.no_grad():
        model(x[:3])
    for part in range(2):
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in options):
            loss = model(x * (part + 1))["score"].float().square().mean()  # call
            if "twice" in options:
                loss = loss + model(-x)["hidden"].float().mean()
        if "penalty" in options:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model.gain += 0.1 * ("gain" in options)
"""


@pytest.fixture
def audit(tmp_path, device):
    (tmp_path / "train.py").write_text(SCRIPT)
    backend = "replay" if str(device) == "cpu" else "cuda_graph"
    return lambda *options: gradaudit.audit(
        {"script": [tmp_path / "train.py", str(device), *options]},
        backend=backend,
        device=device,
        steps={"to": 4},
    )


def marks(report):
    return [(f.cause, f.evidence["source"]["code"].partition("# ")[2]) for f in report.findings]


@pytest.mark.parametrize("options", [("bf16",), ("twice",)])
def test_a_safe_model_passes(audit, options):
    report = audit(*options)
    report.assert_ok()
    assert report.coverage["replays"] >= 12


def test_every_host_sync_and_changing_shape_has_its_line(audit):
    lines = ["branch", "mask", "list", "call"]
    assert marks(audit("syncs", "shapes")) == [("not_capturable", line) for line in lines]


def test_a_number_that_the_graph_would_freeze(audit):
    assert marks(audit("gain")) == [("frozen_scalar", "gain")]


@pytest.mark.parametrize("option", ["penalty", "reentrant"])
def test_what_only_a_graph_of_the_whole_step_holds_is_no_fault(audit, option):
    report = audit(option)
    assert report.verdict == "inconclusive"
    assert "graphs of the model alone cannot hold" in str(report)
