"""Every loop of examples/bugs gets its cause and its line, and every twin passes."""

import importlib
import inspect
import runpy
from functools import partial

import pytest

import grad_scaled
import gradaudit
from frozen_scalar import scheduled_rate
from gallery import Bug
from gradaudit._audit.audit import run_audit
from loops import ROOT

BUGS = [
    pytest.param(path.stem, loop, device, id=f"{name}-{device}", marks=marks)
    for path in sorted((ROOT / "examples/bugs").glob("*.py"))
    for name, loop in vars(importlib.import_module(path.stem)).items()
    if isinstance(loop, Bug)
    for device, marks in (("cpu", ()), ("cuda", pytest.mark.cuda))
    if device == "cuda" or not loop.needs_gpu
]


@pytest.mark.parametrize(("cause", "bug", "device"), BUGS)
def test_the_bug_gets_its_cause_and_line(cause, bug, device):
    report = gradaudit.audit(bug, device=device, **bug.settings)
    assert [finding.cause for finding in report.findings] == [cause], report
    lines, first = inspect.getsourcelines(bug.loop)
    for number, line in enumerate(lines, first):
        if line.endswith("# reported\n"):
            assert report.findings[0].source == f"{cause}.py:{number}", report


@pytest.mark.parametrize(("cause", "bug", "device"), BUGS)
def test_the_twin_passes(cause, bug, device):
    settings = dict(bug.settings)
    if "reference" in settings and "fixed" in inspect.signature(settings["reference"]).parameters:
        settings["reference"] = partial(settings["reference"], fixed=True)
    gradaudit.audit(bug.fixed, device=device, **settings).assert_ok()
    if settings.get("check") != "gradients" and "ranks" not in settings:
        gradaudit.audit(bug.fixed, device=device, check="gradients").assert_ok()


@pytest.mark.parametrize(
    ("bug", "is_fixed", "further_runs"),
    [
        (scheduled_rate, True, []),
        (scheduled_rate, False, ["eager's ops", "the candidate's ops"]),
        (grad_scaled.no_division, True, ["reference, again", "noise run 1"]),
        (grad_scaled.no_division, False, ["the candidate's ops"]),
    ],
)
def test_an_audit_makes_only_the_runs_that_it_needs(bug, is_fixed, further_runs):
    starts = []
    settings = {"train": bug.fixed if is_fixed else bug, "device": "cpu", **bug.settings}
    run_audit(None, settings, lambda purpose, step: starts.append((purpose, step)))
    runs = [purpose for purpose, step in starts if step is None]
    assert runs == ["reference", "candidate", "candidate without probes", *further_runs]


def test_the_docs_pages_are_the_gallerys():
    pages = runpy.run_path(str(ROOT / "scripts/generate.py"))["pages"]()
    assert {path: path.read_text() for path in (ROOT / "docs/causes").iterdir()} == pages
