"""Two scripts whose DataLoaders give other samples."""

import pytest
import torch

from gradaudit._audit.audit import run_audit
from gradaudit._runners.scripts.batches import _checksums, _columns_of, _filled

SCRIPT = """
import sys, torch
parts, options = int(sys.argv[1]), sys.argv[2:]
images, labels = torch.randn(64, 6), torch.randn(64, 1)
model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

class Flipping(torch.utils.data.Dataset):
    def __len__(self):
        return len(images)
    def __getitem__(self, i):
        sample = {"x": images[i].flip(0) if torch.rand(()) < 0.5 else images[i], "y": labels[i]}
        return {**sample, "file": f"{i}.png"} if "named" in options else sample

loader = torch.utils.data.DataLoader(Flipping(), 8 // parts, num_workers=2)
if "peek" in options:
    next(iter(loader))
for index, batch in enumerate(loader, start=1):
    if "unloaded" in options:
        batch["x"] = images[torch.randperm(64)[: 8 // parts]]
    loss = (model(batch["x"]) - batch["y"]).square().mean()
    (loss if "undivided" in options else loss / parts).backward()
    if index % parts == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def audit(tmp_path):
    def against(train, reference, check="accumulation", script=SCRIPT):
        (tmp_path / "train.py").write_text(script)
        settings = {"check": check, "device": "cpu", "backend": "eager", "steps": {"to": 2}}
        for key, words in (("train", train), ("reference", reference)):
            settings[key] = {"script": [tmp_path / "train.py", *words.split()]}
        runs = []
        return run_audit(None, settings, lambda purpose, _: runs.append(purpose)), runs

    return against


def test_micro_batches_get_the_samples_of_the_whole_batch(audit):
    report, _ = audit("4", "1")
    report.assert_ok()
    assert "DataLoaders give the reference's samples, not their own" in report.coverage["changed"]


def test_a_mistake_is_found_on_the_shared_samples(audit):
    (finding,) = audit("4 undivided", "1")[0].findings
    assert (finding.cause, finding.evidence["factor"]) == ("grad_scaled", pytest.approx(4, 1e-3))


def test_a_look_at_the_first_batch_may_draw_another_seed_for_the_workers(audit):
    report, _ = audit("1 peek", "1", "parity")
    assert (report.verdict, report.bitwise) == ("pass", True), report


@pytest.mark.parametrize("option", ["named", "unloaded"])
def test_data_that_cannot_be_shared_ends_the_audit_after_two_runs(audit, option):
    script = SCRIPT if option == "named" else SCRIPT.replace("< 0.5", "< 0")
    report, runs = audit(f"4 {option}", f"1 {option}", script=script)
    assert (report.verdict, runs) == ("inconclusive", ["reference", "candidate"])
    assert "fed different data" in str(report)


@pytest.mark.parametrize(
    ("shapes", "samples"),
    [([(3, 2), (3,)], 3), ([(1,)], 1), ([(3, 0), (3,)], 3), ([(5, 3), (3,)], 1), ([(), (2,)], 1)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64])
def test_a_batch_of_any_layout_takes_the_values_of_another(shapes, samples, dtype):
    own, other = ([make(s, dtype=dtype) for s in shapes] for make in (torch.zeros, torch.ones))
    filled = _filled(own, _columns_of(other))
    torch.testing.assert_close(filled, other)
    assert not any(tensor.any() for tensor in own)
    assert len(_checksums(_columns_of(own))) == samples
    assert _checksums(_columns_of(own)) != _checksums(_columns_of(filled))
