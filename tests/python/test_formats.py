"""JSON, JUnit XML, the terminal and TensorBoard."""

import io
import json
import os
import pickle
import re
import sys
from xml.etree import ElementTree

import pytest
from rich.console import Console

from gradaudit._cli import main
from gradaudit._report import terminal
from loops import ROOT
from reports import MAKERS, SHOWN, report

STYLE = re.compile(r"\x1b\[[0-9;]*m")


def on_screen(sort, width=100, height=40):
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system="standard", width=width, height=height
    )
    return STYLE.sub("", terminal.render(report(sort)._content, console))


@pytest.mark.parametrize("sort", MAKERS)
def test_json_is_strict_and_junit_fails_unless_it_passes(sort, tmp_path):
    found = pickle.loads(pickle.dumps(report(sort)))
    found.write(tmp_path / "a.json")
    found.write(tmp_path / "a.xml")
    text = (tmp_path / "a.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail) == found.to_dict()
    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    [body] = suite.find("testcase")
    assert body.text == str(found)
    assert (body.tag, suite.get("failures")) == (
        ("system-out", "0") if sort == "pass" else ("failure", "1")
    )


def test_nan_and_infinity_are_text_in_json():
    evidence = report("nonfinite").findings[0].evidence
    assert "nan" in [element["candidate"] for element in evidence["values"]["worst"]]
    assert evidence["values"]["tiles"]["error"][0] == [0, "inf", "inf", 0]


def test_the_op_diff_centres_on_the_frozen_number():
    rows = report("capture").findings[0].evidence["op_diff"]
    assert [row["eager"] == row["candidate"] for row in rows[:6]] == [True] * 5 + [False]
    assert [rows[5][side]["arguments"]["lr"] for side in ("eager", "candidate")] == ["0.01", "0.1"]


def test_a_terminal_shows_the_line_in_context():
    shown = on_screen("capture")
    source = report("capture").findings[0].evidence["source"]
    assert re.search(rf"❱ +{source['line']} +{re.escape(source['code'])}", shown)
    assert re.search(rf" {source['line'] - 1} ", shown)
    for word in ("FAIL", "first", "frozen_scalar", "fix", "covered", "sensitivity"):
        assert word in shown


@pytest.mark.parametrize("sort", sorted(set(MAKERS) - {"hostile"}))
def test_it_fits_a_small_screen(sort):
    lines = on_screen(sort, 80, 24).splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert any("covered" in line for line in lines)


def test_users_text_stays_text():
    for shown in (on_screen("hostile", width=400), str(report("hostile"))):
        assert f"{SHOWN} (value)" in shown
        assert f"# {SHOWN}" in shown
        assert "[blue].py" in shown
        assert not {"\x1b", "\u202e"} & set(shown)


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "coloured"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_colour_only_on_a_terminal_that_wants_it(is_terminal, no_color, coloured, monkeypatch):
    out = io.StringIO()
    out.isatty = lambda: is_terminal
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "NO_COLOR": no_color})
    content = report("capture")._content
    monkeypatch.setattr(sys, "stdout", out)
    terminal.show(content)
    assert ("\x1b" in out.getvalue()) == coloured
    assert (out.getvalue() == content.text + "\n") != is_terminal


def test_tensorboard_gets_each_steps_statistics(tmp_path):
    accumulators = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    target = f"{ROOT}/examples/quickstart.py:train"
    options = ["--tensorboard", str(tmp_path), "--report", str(tmp_path / "a.json")]
    assert main(["run", target, "--device", "cpu", *options]) == 1
    evidence = json.loads((tmp_path / "a.json").read_text())["findings"][0]["evidence"]
    events = accumulators.EventAccumulator(str(tmp_path)).Reload()

    def series(tag):
        return {event.step: event.value for event in events.Scalars(tag)}

    assert [series("sites/differing")[step] for step in range(5)] == [0, 0, 0, 0, 2]
    assert series("state.error/weight")[4] == pytest.approx(evidence["relative_error"])
    assert series("state.candidate_norm/weight")[4] == pytest.approx(evidence["candidate"]["norm"])
    assert len(series("final_grad.reference_norm/bias")) == 8


def test_a_missing_tensorboard_is_said_before_the_audit(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert main(["run", "absent.yaml", "--tensorboard", "logs"]) == 2
    assert "pip install tensorboard" in capsys.readouterr().err
