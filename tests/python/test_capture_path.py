"""Models that take another path while they are captured, and what a passing graph has frozen."""

import pytest
import torch
from torch.nn import functional as F

import gradaudit
from loops import assert_bitwise, loop


def with_paths(usual, captured):
    def loss(parts, x, y):
        path = captured if torch.cuda.is_current_stream_capturing() else usual
        return F.cross_entropy(path(parts.model(x)), y)

    return loop(loss=loss)


def test_another_path_with_the_same_result_passes_with_a_note(device):
    report = gradaudit.audit(
        with_paths(lambda x: x / 3, lambda x: x * (1 / 3) + 0.5), device=device
    )
    report.assert_ok()
    assert not report.bitwise
    assert 0 < report.sensitivity < 1e-4
    assert "runs other ops while it is captured" in report.notes[0].message


def test_another_path_with_the_very_same_bits_passes_with_a_note(device):
    report = gradaudit.audit(with_paths(lambda x: x * 2, lambda x: x + x), device=device)
    assert_bitwise(report)
    assert "may take another path" in report.notes[0].message


def test_another_path_that_draws_other_masks_at_the_same_rate_passes(device):
    train = with_paths(lambda x: F.dropout(x), lambda x: F.dropout(x.flip(0)).flip(0))
    report = gradaudit.audit(train, device=device)
    report.assert_ok()
    assert "draw other masks" in report.notes[0].message


@pytest.mark.parametrize(
    ("usual", "captured"),
    [(lambda x: x, lambda x: x * 1.001), (lambda x: F.dropout(x), lambda x: x)],
    ids=["scaled", "dropout left out"],
)
def test_another_path_with_another_result_fails(usual, captured, device):
    report = gradaudit.audit(with_paths(usual, captured), device=device)
    assert [(f.cause, f.step) for f in report.findings] == [("frozen_branch", 2)], report


def test_a_pass_lists_the_frozen_numbers(device):
    (note,) = gradaudit.audit(loop(), device=device).notes
    assert {entry["value"] for entry in note.evidence["frozen"]} == {"-0.1", "0.9"}
    assert "alpha=-0.1" in note.message
