"""Where anchors are kept, and what happens when they have too little room."""

import pytest
import torch
from torch import nn

import gradaudit
from gradaudit._run import anchors
from local_loops import UP, audit, runs_of, training, with_faults
from loops import assert_inconclusive, where
from planting import Fault, plant


def test_a_step_that_does_not_fit_is_judged_in_windows(monkeypatch):
    monkeypatch.setattr(anchors, "MOST_BYTES", 1 << 20)
    report, runs = runs_of(training(), backend="eager")
    report.assert_ok()
    assert report.sensitivity < 0.01
    assert any(run.startswith("candidate, anchors 2 of") for run in runs)
    assert any("begin in step 1 or later" in gap for gap in report.coverage["not_checked"])
    fault = Fault("head", "backward", 1.01)
    assert where(audit(training(with_faults(fault)))) == (0, "head", "input_grad")


@pytest.mark.parametrize("has_room", [False, True], ids=["in files", "where they are"])
def test_anchors_serve_wherever_they_lie(has_room, device, monkeypatch):
    monkeypatch.setattr(anchors, "_have_room", lambda _tensors: has_room)
    monkeypatch.setattr(anchors, "_STAGING_BYTES", 1000)
    train = training(with_faults(Fault("head", "backward", 1.01)))
    report = gradaudit.audit(train, backend="eager", device=device)
    assert where(report) == (0, "head", "input_grad")


def test_a_large_fault_after_equal_bits_is_judged_where_it_lies():
    fault = Fault(UP, "backward", 1.5)
    report, runs = runs_of(training(lambda model: plant(model, [UP], fault)), backend="eager")
    assert where(report) == (0, UP, "input_grad")
    assert report.findings[0].evidence["factor"] == pytest.approx(1.5, rel=0.01)
    assert [run for run in runs if "with anchors" in run] == [
        "candidate, with anchors at the fault"
    ]


def test_a_full_disk_leaves_the_judging_to_noise(monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(anchors, "_write", refuse)
    report = audit(training())
    assert_inconclusive(report, "could pass")
    assert "No space left on device" in str(report)
    audit(training(precision="fp32")).assert_ok()


def test_anchors_touch_nothing_of_the_users_and_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data = torch.randn(8, 16)
    kept = data.clone()

    def train(run):
        model = nn.Linear(16, 4)
        run.watch(model)
        with run.step():
            model(data if run.is_reference else data * 1.01).sum().backward()

    assert where(audit(train)) == (0, "model", "input")
    assert torch.equal(data, kept)
    assert not list(tmp_path.glob("gradaudit-*"))
