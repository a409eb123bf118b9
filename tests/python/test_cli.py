"""The gradaudit command."""

import json
import os
import pty
import subprocess
import sys

import pytest

from gradaudit._cli import main
from loops import ROOT

LOOPS = """
import sys
from loops import decay_rate_at_step_4, loop

good = loop()
bad = loop(before_step=decay_rate_at_step_4)
short = loop(steps=1)

def broken(run):
    return {}["missing"]

def leaving(run):
    sys.exit(0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "mes réglages"
    path.mkdir()
    (path / "train.py").write_text(LOOPS)
    monkeypatch.chdir(tmp_path)
    return path


@pytest.mark.parametrize(
    ("name", "status", "word"),
    [("good", 0, "PASS"), ("bad", 1, "FAIL"), ("short", 3, "INCONCLUSIVE")],
)
def test_the_exit_status_is_the_verdict(name, status, word, folder, capsys):
    arguments = ["run", f"{folder}/train.py:{name}", "--report", "a.json", "--report", "a.txt"]
    assert main([*arguments, "--device", "cpu"]) == status
    output = capsys.readouterr()
    assert output.out.startswith(word)
    assert output.err == ""
    assert json.loads((folder.parent / "a.json").read_text())["verdict"] == word.lower()
    assert (folder.parent / "a.txt").read_text() == output.out


def test_loops_are_found_beside_the_config_and_flags_win(folder, capsys):
    config = folder / "audit.yaml"
    config.write_text("train: train.py:bad\nreference: train.py:bad\nbackend: replay\ndevice: cpu")
    assert main(["run", str(config)]) == 1
    assert "FAIL  eager vs replay" in capsys.readouterr().out
    assert main(["run", str(config), "--backend", "eager"]) == 3
    assert "nothing sets the two runs apart" in capsys.readouterr().out
    assert str(folder) not in sys.path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train: train.py:good\nwarmpu: 1",
            'audit.yaml:2:1: unknown key "warmpu"; did you mean "warmup"?',
        ),
        (
            "train: train.py:god",
            "audit.yaml:1:8: train.py has no function 'god'; did you mean 'good'?",
        ),
        ("train: trian.py:good", "did you mean 'train.py'?"),
        ("train: no_such_module:good", "audit.yaml:1:8: there is no module"),
        ("train: train.py", "expected FILE.py:FUNCTION"),
        ("train: train.py:good\ndevice: tpu", "audit.yaml:2:9: cannot audit on 'tpu'"),
        (
            "train: train.py:good\nprobes: [{match: fc}]",
            'audit.yaml:2:18: no module or tensor matches "fc"',
        ),
        ("seed: 1", "no loop to audit"),
    ],
)
def test_a_bad_config_is_one_located_line(text, message, folder, capsys):
    (folder / "audit.yaml").write_text(text)
    assert main(["run", str(folder / "audit.yaml")]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


def test_bad_arguments(folder, capsys):
    assert main(["run", "absent.yaml"]) == 2
    assert main(["run", f"{folder}/train.py:broken", "--report", "report.pdf"]) == 2
    error = capsys.readouterr().err
    assert "absent.yaml: cannot read it: No such file" in error
    assert "report.pdf: a report's name must end in" in error


@pytest.mark.parametrize(("name", "last"), [("broken", "KeyError"), ("leaving", "SystemExit")])
def test_an_exception_shows_the_users_traceback_and_not_ours(name, last, folder, capsys):
    assert main(["run", f"{folder}/train.py:{name}"]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert lines[1].endswith(f"in {name}")
    assert lines[-1].startswith(last)


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    assert "a frozen learning rate fails" in capsys.readouterr().out


def test_a_terminal_shows_progress():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gradaudit", "run", str(ROOT / "configs/gpt.yaml")]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012  # The terminal closes.
            while True:
                shown += os.read(ours, 4096)
        assert child.stdout.read().startswith(b"PASS")
    os.close(ours)
    assert b"candidate without probes" in shown


def test_importing_the_package_does_not_import_torch():
    code = "import sys, gradaudit; gradaudit.ConfigError; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
