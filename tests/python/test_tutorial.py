"""Follows docs/tutorial.md: runs each command that it shows, and makes each edit."""

import re
import shutil
import subprocess
import sys

from loops import ROOT

PROGRAMS = {"python": [sys.executable], "gradaudit": [sys.executable, "-m", "gradaudit"]}


def edit(script, diff):
    before, after = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    assert script.read_text().count(before) == 1
    script.write_text(script.read_text().replace(before, after))


def without_figures(text):
    """They depend on the processor."""
    return re.sub(r"\d+\.\d+(e[+-]\d+)?", "N", text).splitlines()


def test_the_tutorial_leads_to_a_fix(tmp_path):
    script = tmp_path / "fine_tune.py"
    shutil.copy(ROOT / "examples/scripts/fine_tune.py", script)
    page, losses = (ROOT / "docs/tutorial.md").read_text(), []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "diff":
            edit(script, block)
            continue
        for command, shown in re.findall(r"\$ (.*)\n([^$]*)", block):
            program, *words = command.split()
            done = subprocess.run(
                PROGRAMS[program] + words, cwd=tmp_path, capture_output=True, text=True
            )
            assert set(without_figures(shown)) <= set(without_figures(done.stdout)), done
            assert done.returncode == shown.startswith("FAIL")
            if program == "python":
                losses.append(float(done.stdout.split()[1]))
    eager, wrong, mended = losses
    assert wrong > 20 * eager
    assert mended < 2 * eager
