"""`gradaudit run SCRIPT.py`, with no config."""

import json
from pathlib import Path

import pytest
import torch

from gradaudit._cli import main
from gradaudit._torch import compiler
from recordings import PLAIN

SCRIPT = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--parts", type=int, default=1)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--mistake")
given = parser.parse_args()
def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
model = build()
if given.mistake == "wrapper":
    model = torch.compile(model, backend="eager")
    model.load_state_dict(build().state_dict(), strict=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(given.steps, 8, 4):
    with torch.no_grad():
        model(batch[: 8 // given.parts])
    optimizer.zero_grad()
    for x in batch.chunk(given.parts):
        (model(x).square().mean() / (1 if given.mistake else given.parts)).backward()
    optimizer.step()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools").mkdir()
    Path("tools/train.py").write_text(SCRIPT)
    Path("quick.yaml").write_text("compile: {backend: eager}")

    def audit(*words):
        main(["run", "--report", "report.json", "--device", "cpu", *words])
        return json.loads(Path("report.json").read_text())

    return audit


def test_a_script_is_held_against_itself_compiled(run):
    report = run("--config", "quick.yaml", "tools/train.py", "--steps", "50")
    assert (report["verdict"], report["backend"]) == ("pass", "compile")
    assert report["coverage"]["steps"] == 4


def test_a_module_is_held_against_its_other_arguments(run):
    options = ["--check", "accumulation", "--steps", "2", "--reference", "--parts=1"]
    report = run(*options, "-m", "tools.train", "--parts", "4")
    assert (report["verdict"], report["coverage"]["steps"]) == ("pass", 2)


UNSEEDED = """
import random, numpy as np, torch
def draw():
    own = torch.Generator().manual_seed(torch.seed())
    numbers = [np.random.default_rng().random(), random.Random().random()]
    return torch.tensor([*numbers, torch.rand((), generator=own).item()])
class Draws(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return draw()
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
seen = set()
for x in torch.utils.data.DataLoader(Draws(), num_workers=2, multiprocessing_context="fork"):
    both = torch.cat([x, draw()[None]])
    assert seen.isdisjoint(numbers := both.flatten().tolist())
    seen.update(numbers)
    optimizer.zero_grad()
    model(both).sum().backward()
    optimizer.step()
"""


def test_generators_without_a_seed_draw_alike_in_all_runs_and_apart_in_all_workers(run):
    Path("unseeded.py").write_text(UNSEEDED)
    report = run("--config", "quick.yaml", "unseeded.py")
    assert (report["verdict"], report["coverage"]["steps"]) == ("pass", 4)


def test_weights_lost_to_the_wrapper_are_found(run):
    [finding] = run("--steps", "1", "tools/train.py", "--mistake", "wrapper")["findings"]
    assert finding["cause"] == "start_state"


@pytest.mark.cuda
def test_the_audit_goes_on_until_a_graph_is_replayed_twice(run):
    options = ["--device", "cuda", "--steps", "3", "--reference", "--steps 9"]
    report = run(*options, str(PLAIN), "--steps", "9", "--graphs")
    assert [(f["cause"], f["step"]) for f in report["findings"]] == [("frozen_scalar", 4)]


def test_a_script_may_cope_with_the_wrapper_that_the_reference_lacks():
    model = torch.nn.Linear(1, 1, bias=False)
    with compiler.without_wrappers():
        assert torch.compile(model) is model._orig_mod is model
        assert not hasattr(model, "_orig_mod")
        model.load_state_dict({"_orig_mod.weight": torch.full((1, 1), 3.0)})
    assert model.weight.item() == 3


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["-m", "tools.trian"], "there is no module 'tools.trian'"),
        (["-m", "tools"], "there is no module 'tools'"),
        (["--steps", "0", "tools/train.py"], "--steps must be at least 1"),
        (["--reference", "'a", "tools/train.py"], "no closing quotation"),
        (["quick.yaml", "--reference", "a"], "quick.yaml is no script"),
        (["--config", "quick.yaml", "quick.yaml"], "leave out --config"),
    ],
)
@pytest.mark.usefixtures("run")
def test_a_wrong_command_is_explained(words, error, capsys):
    assert main(["run", *words]) == 2
    assert error in capsys.readouterr().err


@pytest.mark.cuda
def test_a_script_may_choose_its_gpus(run):
    start = "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\n"
    Path("tools/train.py").write_text(f"{start}assert not torch.cuda.is_available(){SCRIPT}")
    report = run("--device", "cuda", "--reference", "--steps 9", "tools/train.py")
    assert report["verdict"] == "pass"
