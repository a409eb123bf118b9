"""A script's runs go on side by side, as long as that changes nothing."""

import itertools

import pytest

import gradaudit
from gradaudit._runners.scripts import memory
from loops import where

SCRIPT = """
import contextlib, os, sys, time, torch
def say(word):
    with open(os.environ["HF_HOME"] + "/log", "a") as file:
        print(word, file=file)
def company():
    return open(os.environ["HF_HOME"] + "/log").read().count("began") - 1
say("began")
{}
assert not os.path.exists("last.pt")
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(3, 8, 4):
    (model(x).square().mean() * (2 if "double" in sys.argv else 1)).backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
    if "keep" not in sys.argv:
        optimizer.zero_grad()
"""
AWAIT_ALL = "while company() < 2: time.sleep(0.01)"


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """It also returns how many runs began. A download cache is all that they share."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GRADAUDIT_JOBS", "3")

    def run(start, word="other"):
        (tmp_path / "home/train.py").write_text(SCRIPT.format(start))
        scripts = {"train": {"script": ["train.py", word]}, "reference": {"script": ["train.py"]}}
        report = gradaudit.audit(**scripts, backend="eager", device="cpu")
        return report, (tmp_path / "cache/log").read_text().count("began")

    return run


def test_the_first_three_runs_meet_and_each_has_its_own_files(audit):
    report, runs = audit(AWAIT_ALL)
    assert (report.verdict, runs) == ("pass", 3)


def test_a_fault_is_judged_as_without_company(audit):
    report, _ = audit("", "double")
    assert where(report) == (0, "model", "grad")
    assert report.findings[0].evidence["factor"] == pytest.approx(2)


def test_runs_that_follow_anchors_begin_before_those_exist(audit, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADAUDIT_JOBS", "12")
    # After the first three, no run has a step until the eleven that judge a fault have begun.
    start = f"""{AWAIT_ALL}
deadline = time.monotonic() + 60
while 2 < company() < 13 and time.monotonic() < deadline: time.sleep(0.01)
if 2 < company() < 13: say("gave up")"""
    report, _ = audit(start, "double")
    assert "gave up" not in (tmp_path / "cache/log").read_text()
    assert where(report) == (0, "model", "grad")
    assert report.findings[0].evidence["pattern"] == "scale"


def test_another_sum_of_equal_terms_needs_no_measure_of_rounding(audit):
    report, runs = audit("", "keep")
    assert report.findings[0].cause == "grad_not_zeroed"
    assert runs == 8  # Three, the reference again, two for values and two for ops.


@pytest.mark.parametrize(
    "start",
    [
        f"is_first_try = company() < 3\n{AWAIT_ALL}\nassert not is_first_try, 'port in use'",
        f"{AWAIT_ALL}\nwith contextlib.suppress(Exception): torch.cuda.mem_get_info()",
        f"is_first_try = company() < 3\n{AWAIT_ALL}\nif is_first_try: sys.exit()",
    ],
    ids=["it fails", "it asks for the free memory", "it exits"],
)
def test_runs_that_company_may_have_changed_are_made_again(audit, start):
    report, runs = audit(start)
    assert (report.verdict, runs) == ("pass", 6)


def test_runs_make_way_when_memory_runs_low(audit, monkeypatch, tmp_path):
    log, calls = tmp_path / "cache/log", itertools.count()

    def free():
        return 1 if next(calls) and log.exists() and log.read_text().count("began") == 3 else 100

    monkeypatch.setattr(memory, "free_on_host", free)
    report, runs = audit("while company() < 3: time.sleep(0.01)")
    assert (report.verdict, runs) == ("pass", 6)


def test_a_bad_number_of_jobs_is_explained(audit, monkeypatch):
    monkeypatch.setenv("GRADAUDIT_JOBS", "many")
    with pytest.raises(gradaudit.ConfigError, match="GRADAUDIT_JOBS must be a whole number"):
        audit("")
