"""A report arrives where it was asked for, and says what it is about."""

import json
import os
import subprocess
import sys
import textwrap
from functools import partial
from xml.etree import ElementTree

import pytest
import torch

import gradaudit
from gradaudit._cli import main
from loops import ROOT, loop

QUICKSTART = f"{ROOT}/examples/quickstart.py:train"


@pytest.mark.parametrize(("output", "status"), [("full", 2), ("closed pipe", 1)])
def test_standard_output_costs_no_file(output, status, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    stdout = os.open("/dev/full", os.O_WRONLY) if output == "full" else writer
    command = ["run", QUICKSTART, "--device", "cpu", "--report", tmp_path / "r.json"]
    done = subprocess.run(
        [sys.executable, "-m", "gradaudit", *command],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "fail"


def test_a_loop_that_changes_its_folder_moves_no_report_and_no_later_run(tmp_path, monkeypatch):
    code = """
        import os, loops
        os.mkdir("a")
        os.chdir("a")
        def train(run):
            os.makedirs("b", exist_ok=True)
            os.chdir("b")
            loops.loop()(run)
        """
    (tmp_path / "moves.py").write_text(textwrap.dedent(code))
    monkeypatch.chdir(tmp_path)
    assert main(["run", "moves.py:train", "--device", "cpu", "--report", "r.txt"]) == 0
    assert list(tmp_path.rglob("r.txt")) == [tmp_path / "r.txt"]
    assert list(tmp_path.rglob("b")) == [tmp_path / "a/b"]


@pytest.fixture(scope="module")
def report():
    return gradaudit.audit(
        partial(lambda run, steps, model: loop(steps=steps)(run), steps=4, model=object()),
        device="cpu",
    )


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_stays_and_its_target_is_written(exists, report, tmp_path):
    target, link = tmp_path / "target.txt", tmp_path / "link.txt"
    if exists:
        target.touch(0o600)
    link.symlink_to(target.name)
    report.write(link)
    assert (link.is_symlink(), target.read_text()) == (True, f"{report}\n")
    assert not exists or target.stat().st_mode & 0o777 == 0o600


def test_a_report_names_its_loop_its_arguments_and_torch(report):
    subject = report.to_dict()["subject"]
    assert subject["train"].endswith(
        "test_delivery.py:report.<locals>.<lambda>(steps=4, model=...)"
    )
    assert (subject["reference"], subject["torch"]) == (None, torch.__version__)
    assert f"{subject['train']}, with torch {torch.__version__}" in str(report)


def test_each_junit_case_has_a_name_of_its_own(report, tmp_path):
    paths = [tmp_path / "a/r.xml", tmp_path / "b/r.xml"]
    for path in paths:
        report.write(path)
    assert len({ElementTree.parse(path).find(".//testcase").get("name") for path in paths}) == 2


def test_json_names_every_site_that_the_text_only_counts():
    def probe(parts):
        for index in range(9 * parts.run.is_reference):
            parts.run.probe(torch.ones(2), f"extra{index}")

    report = gradaudit.audit(loop(before_step=probe), device="cpu")
    assert "and 5 more" in str(report)
    assert any("extra8 (value)" in gap for gap in report.coverage["not_checked"])
