"""The pytest plugin, as a user's project meets it."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch

from loops import ROOT

HEAD = """
import pytest
from loops import decay_rate_at_step_4, loop

good = loop()
bad = loop(before_step=decay_rate_at_step_4)
"""

THREE_VERDICTS = f"""{HEAD}
def test_good(assert_parity):
    assert assert_parity(good).verdict == "pass"

def test_bad(assert_parity):
    assert_parity(bad)

def test_short(assert_parity):
    assert_parity(loop(steps=1))
"""


@pytest.fixture
def project(pytester, monkeypatch):
    # pytester forgets what a run imported, and torch's lazy parts cannot be imported twice.
    def forget_the_projects(_snapshot):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_the_projects)
    monkeypatch.delenv("GRADAUDIT_REQUIRE_CUDA", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/python"), prepend=":")
    pytester.makeini("[pytest]\ngradaudit_device = cpu")
    return pytester


def test_it_costs_no_torch_until_used(project):
    project.makepyfile(
        """
        import sys

        def test_light(assert_parity):
            assert "gradaudit._pytest.plugin" in sys.modules
            assert not {"torch", "numpy", "rich"} & set(sys.modules)
        """
    )
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= gradaudit*")


def test_a_failure_shows_the_report_and_not_our_stack(project):
    project.makepyfile(THREE_VERDICTS)
    result = project.runpytest("--strict-markers", "--junitxml=all.xml")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            ">*assert_parity(bad)",
            "E*cause   frozen_scalar*",
            "E*because *",
            "*= gradaudit: 1 pass, 1 fail, 1 inconclusive =*",
            "PASS  *::test_good  eager vs replay: equal bit for bit*",
            "FAIL  *::test_bad  *(frozen_scalar)",
            "INCONCLUSIVE  *::test_short *",
        ]
    )
    result.stdout.no_fnmatch_line("*/gradaudit/_*")
    assert "frozen_scalar" in ElementTree.parse("all.xml").find(".//failure").text


def test_errors_show_only_the_users_frames(project):
    project.makepyfile(
        HEAD
        + """
def test_loop(assert_parity):
    assert_parity(loop(loss=lambda parts, x, y: 1 / 0))

def test_setting(assert_parity):
    assert_parity(good, warmpu=1)

@pytest.mark.gradaudit("compile")
def test_marker(assert_parity):
    assert_parity(good)
"""
    )
    result = project.runpytest()
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["E*ZeroDivisionError*", 'E*did you mean "warmup"?', "E*keywords*"])
    result.stdout.no_fnmatch_line("*/gradaudit/_*")


def test_the_call_wins_over_markers_and_they_over_options_and_configs(project):
    project.mkdir("sub").joinpath("a.yaml").write_text("backend: compile\nsteps: {to: 5}")
    project.makepyfile(
        **{
            "sub/test_settings": HEAD
            + """
def test_option(assert_parity):
    report = assert_parity(good, reference=loop(), config="a.yaml").to_dict()
    assert (report["backend"], report["coverage"]["steps"]) == ("eager", 5)

@pytest.mark.gradaudit(backend="replay", steps={"to": 5})
class TestMarked:
    @pytest.mark.gradaudit(steps={"to": 4})
    def test_nearest(self, assert_parity):
        report = assert_parity(bad).to_dict()
        assert (report["backend"], report["coverage"]["steps"]) == ("replay", 4)

    def test_call(self, assert_parity):
        assert assert_parity(good, steps={"to": 6}).coverage["steps"] == 6
        with pytest.raises(AssertionError, match="nothing sets the two runs apart"):
            assert_parity(bad, backend="eager")

def test_other():
    pass
"""
        }
    )
    result = project.runpytest("--gradaudit-backend=eager", "-m", "gradaudit")
    result.assert_outcomes(passed=3, deselected=1)


def test_configs_are_tests_and_leave_no_modules_behind(project):
    for name in ("good", "bad"):
        folder = project.mkdir(name)
        (folder / "parts.py").write_text(f"{HEAD}\nchosen = {name}")
        (folder / "train.py").write_text("from parts import chosen as train")
        (folder / "a.gradaudit.yaml").write_text("train: train.py:train")
        (folder / "b.gradaudit.yml").write_text("train: train:train")
    project.makefile(".gradaudit.yaml", typo="seed: 1\nbakend: eager")
    project.makefile(".yaml", other="not: ours")
    project.makepyfile(
        test_z="import sys\ndef test_z(): assert not {'parts', 'train'} & set(sys.modules)"
    )
    result = project.runpytest("bad", "good", "test_z.py", "typo.gradaudit.yaml")
    result.assert_outcomes(passed=3, failed=3)
    result.stdout.fnmatch_lines(
        ["FAIL  eager vs replay*", "*typo.gradaudit.yaml:2:1: unknown key*", "PASS  good/a*"]
    )
    result.stdout.no_fnmatch_line("*Traceback*")
    assert "5 tests collected" in project.runpytest(
        "--co", "-q", "-m", "gradaudit"
    ).stdout.str().replace("/6", "")


def test_asking_for_cuda_without_any_skips_unless_it_is_required(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    project.makefile(".gradaudit.yaml", gpu="train: absent.py:train\nbackend: cuda_graph")
    project.makepyfile(
        test_gpu=HEAD
        + """
@pytest.mark.parametrize("settings", [{"device": "cuda"}, {"backend": "cuda_graph"}])
def test_gpu(assert_parity, settings):
    assert_parity(good, **settings)
"""
    )
    result = project.runpytest("-rs")
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["SKIPPED*test_gpu.py*torch sees 0 CUDA devices"])
    monkeypatch.setenv("GRADAUDIT_REQUIRE_CUDA", "1")
    project.runpytest().assert_outcomes(failed=3)


def test_xdist_workers_write_reports_and_reach_the_summary(project):
    project.makepyfile(
        THREE_VERDICTS
        + """
@pytest.mark.parametrize("name", ["../a", "..?a"])
def test_twice(assert_parity, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_parity(good)
    assert_parity(good, seed=1)
"""
    )
    result = project.runpytest_subprocess("-n2", "--gradaudit-report-dir", "my reports")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        ["*= gradaudit: 5 pass, 1 fail, 1 inconclusive =*", "*test_bad*.html"]
    )
    folder = project.path / "my reports"
    verdicts = sorted(json.loads(path.read_text())["verdict"] for path in folder.glob("*.json"))
    assert verdicts == ["fail", "inconclusive", *["pass"] * 5]
    assert len(list(folder.glob("*.html"))) == 7
