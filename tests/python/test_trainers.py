"""One command for each unchanged script on a real library. `make test-all` runs these."""

import json

import pytest

from gradaudit._cli import main
from loops import ROOT

pytestmark = pytest.mark.slow

MISTAKES = {
    "hf_trainer": ("--mean-of-means", "micro_batch_weights"),
    "trl_lora": ("--mean-of-means", "micro_batch_weights"),
    "lightning_trainer": ("--divide-again", "grad_scaled"),
    "characters": ("--clear-early", "micro_batch_lost"),
    "image_classifier": ("--no-division", "grad_scaled"),
}
AGAINST_WHOLE = ["--check", "accumulation", "--reference", ""]


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(options, name, *arguments):
        script = str(ROOT / f"examples/scripts/{name}.py")
        main(["run", "--report", "report.json", *options, script, *arguments])
        assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.mark.parametrize("name", ["hf_trainer", "lightning_trainer"])
def test_compiled_against_eager(audit, name):
    report = audit([], name, "--compile")
    assert (report["verdict"], report["backend"]) == ("pass", "compile")
    assert report["coverage"]["sites"] > 50
    assert report["sensitivity"] < 0.01


@pytest.mark.parametrize("name", MISTAKES)
def test_four_micro_batches_against_one(audit, name):
    report = audit(AGAINST_WHOLE, name, "--accumulate", "4")
    assert report["verdict"] == "pass"
    assert report["sensitivity"] < 0.01


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake(audit, name):
    flag, cause = MISTAKES[name]
    findings = audit(AGAINST_WHOLE, name, "--accumulate", "4", flag)["findings"]
    assert [(finding["cause"], finding["step"]) for finding in findings] == [(cause, 0)]


def test_an_agent_in_an_unseeded_world(audit):
    assert audit([], "policy_gradient")["verdict"] == "pass"


@pytest.mark.cuda
@pytest.mark.parametrize(("flags", "causes"), [([], []), (["--rebind-rate"], ["rebound_tensor"])])
def test_an_agent_with_graphs(audit, flags, causes):
    report = audit(["--reference", " ".join(flags)], "policy_gradient", "--graphs", *flags)
    assert (report["verdict"], report["backend"]) == ("fail" if flags else "pass", "cuda_graph")
    assert [finding["cause"] for finding in report["findings"]] == causes
