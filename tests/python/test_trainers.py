"""Unchanged scripts on Hugging Face's Trainer and on Lightning. `make test-all` runs these."""

import pytest

import gradaudit
from loops import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(params=["hf_trainer", "lightning_trainer"])
def script(request):
    def of(*arguments):
        return {"script": [ROOT / f"examples/scripts/{request.param}.py", *arguments]}

    of.name = request.param
    return of


def test_compiled_against_eager(script):
    report = gradaudit.audit(script("--compile"), reference=script())
    report.assert_ok()
    assert report.coverage["compiled_graphs"] > 0
    assert report.coverage["sites"] > 50
    assert report.sensitivity < 0.01


def test_four_micro_batches_against_one(script):
    report = gradaudit.audit(script("--accumulate", 4), reference=script(), check="accumulation")
    report.assert_ok()
    assert report.sensitivity < 0.01


def test_a_planted_mistake(script):
    flag, cause = {
        "hf_trainer": ("--mean-of-means", "micro_batch_weights"),
        "lightning_trainer": ("--divide-again", "grad_scaled"),
    }[script.name]
    train = script("--accumulate", 4, flag)
    report = gradaudit.audit(train, reference=script(), check="accumulation")
    assert [(finding.cause, finding.step) for finding in report.findings] == [(cause, 0)], report
