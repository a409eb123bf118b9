"""The docs' examples are true."""

import re

import gradaudit
from gradaudit._native import core
from loops import ROOT
from quickstart import train


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / path).read_text(), re.DOTALL)


def test_the_readme_shows_the_quickstart_and_its_report(monkeypatch):
    assert blocks("README.md", "python")[0] in (ROOT / "examples/quickstart.py").read_text()
    monkeypatch.chdir(ROOT)
    report = str(gradaudit.audit(train, device="cpu")).splitlines()
    shown = blocks("README.md", "text")[0].splitlines()[1:]
    stable = ("FAIL", "cause", "where", "fix")  # Values depend on the processor.
    assert [line for line in shown if line.strip().startswith(stable)] == [
        line for line in report if line.strip().startswith(stable)
    ]


def test_the_sample_configs_are_valid():
    config = core.Config()
    config.read_settings(blocks("docs/config.md", "yaml")[0], "docs")
    assert config.end_step == 8
    for path in (ROOT / "configs").glob("*.yaml"):
        config.read_file(path)
        assert (path.parent / config.train.text.partition(":")[0]).is_file()


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
