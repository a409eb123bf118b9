"""`check: accumulation`: causes, weights, and correct loops."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
import overwritten_buffer
from gpt import GPT, Size
from gradaudit._cli import main
from loops import ROOT, mlp

TINY = Size(layers=2, heads=2, width=32, context=64, vocabulary=64, batch=1)


def language_loop(counts, share, *, whole=False, bf16=False, repeat=False, dropout=0.0, **options):
    """Micro-batch i is one row with counts[i] targets, and its mean loss is scaled by share(i)."""

    def train(run):
        model = GPT(TINY, dropout).to(run.device)
        model.unused = nn.Parameter(torch.ones(3, device=run.device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(run.device.type, enabled=options.get("scaler", False))
        run.watch(model, optimizer)
        for _ in range(options.get("steps", 1)):
            rows = torch.randint(TINY.vocabulary, (len(counts), TINY.context + 1)).to(run.device)
            rows = rows[:1].expand_as(rows) if repeat else rows
            x, y = rows[:, :-1], rows[:, 1:].clone()
            for row, count in zip(y, counts, strict=True):
                row[count:] = -100
            with run.step():
                if options.get("zero", True):
                    optimizer.zero_grad()
                parts = [(x, y)] if whole else zip(x.split(1), y.split(1), strict=True)
                for i, part in enumerate(parts):
                    if not whole and i == options.get("clear_at"):
                        optimizer.zero_grad()
                    with torch.autocast(run.device.type, torch.bfloat16, enabled=bf16):
                        loss = model(*part)
                    scaler.scale(loss if whole else loss * share(i)).backward()
                    if not whole and i == options.get("halve_after"):
                        torch._foreach_mul_([p.grad for p in model.blocks.parameters()], 0.5)
                scaler.unscale_(optimizer)
                if not whole and "divide" in options:
                    grads = [p.grad for p in model.parameters() if p.grad is not None]
                    torch._foreach_div_(grads, options["divide"])
                if options.get("clip"):
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()

    return train


def audit(counts, share, device="cpu", seed=0, **options):
    train = language_loop(counts, share, **options)
    reference = language_loop(counts, share, whole=True, **{**options, "zero": True})
    return gradaudit.audit(
        train, reference=reference, check="accumulation", device=device, seed=seed
    )


SIZES = [(2, False), (7, False), (64, False), (2, True), (8, True)]


def assert_weights(report, cause, expected, bf16):
    assert [finding.cause for finding in report.findings] == [cause], report
    weights = report.findings[0].evidence["weights"]
    assert weights == pytest.approx(expected, abs=(0.02 if bf16 else 0.001) * max(expected))


@pytest.mark.parametrize(("count", "bf16"), SIZES)
def test_a_mean_of_means_over_counts_that_differ_by_five_percent(count, bf16, device):
    counts = [60 + 3 * (i % 2) for i in range(count)]
    report = audit(counts, lambda _: 1 / count, device, bf16=bf16)
    assert_weights(report, "micro_batch_weights", [sum(counts) / count / n for n in counts], bf16)


@pytest.mark.parametrize("seed", [3, 6, 7])
def test_a_small_error_in_every_weight_is_not_lost_in_the_noisiest_one(seed):
    report = audit([60, 63] * 4, lambda _: 1 / 8, seed=seed, bf16=True)
    assert_weights(report, "micro_batch_weights", [61.5 / 60, 61.5 / 63] * 4, bf16=True)


@pytest.mark.parametrize(("count", "bf16"), [(2, False), (64, False), (4, True), (64, True)])
@pytest.mark.parametrize("mistake", ["scaled", "uneven", "lost", "modified", "not zeroed"])
def test_each_cause_has_its_weights(mistake, count, bf16, device):
    half = count // 2
    cause, share, options, expected = {
        "scaled": ("grad_scaled", lambda _: 1, {}, [count] * count),
        "uneven": (
            "micro_batch_weights",
            lambda i: (1 + i % 2) / count,
            {},
            [1 + i % 2 for i in range(count)],
        ),
        "lost": ("micro_batch_lost", None, {"clear_at": half}, [0] * half + [1] * half),
        "modified": ("grad_modified", None, {"halve_after": half - 1}, [0.5] * half + [1] * half),
        "not zeroed": ("grad_not_zeroed", None, {"zero": False, "steps": 2}, [1] * count),
    }[mistake]
    report = audit([64] * count, share or (lambda _: 1 / count), device, bf16=bf16, **options)
    assert_weights(report, cause, expected, bf16)
    if mistake == "not zeroed":
        assert report.findings[0].evidence["previous_weight"] == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("seed", range(16))
def test_correct_loops_pass(seed, device):
    rng = random.Random(seed)
    repeat, divide = seed % 4 == 3, rng.random() < 0.5
    counts = [64 if repeat else rng.randint(8, 64) for _ in range(rng.randint(2, 6))]
    options = {name: rng.random() < 0.5 for name in ("bf16", "clip", "scaler")}
    options |= {"divide": sum(counts)} if divide else {}
    total = 1 if divide else sum(counts)
    audit(
        counts, lambda i: counts[i] / total, device, seed, steps=3, repeat=repeat, **options
    ).assert_ok()


def test_weights_of_repeated_micro_batches_are_ambiguous():
    (finding,) = audit([64] * 3, lambda _: 1, repeat=True).findings
    assert finding.cause == "grad_scaled"
    assert finding.evidence["ambiguous"] == [True] * 3
    assert finding.evidence["weights"] == pytest.approx([3] * 3, rel=1e-3)


def test_dropout_is_named_as_the_obstacle():
    report = audit([64] * 2, lambda _: 0.5, dropout=0.1)
    assert report.verdict == "inconclusive"
    assert "dropout" in str(report)
    gradaudit.audit(
        language_loop([64] * 2, lambda _: 0.5, dropout=0.1), check="accumulation"
    ).assert_ok()


def test_a_loop_that_accumulates_nothing_is_inconclusive():
    report = gradaudit.audit(language_loop([64], lambda _: 1), check="accumulation", device="cpu")
    assert report.verdict == "inconclusive"
    assert audit([64], lambda _: 1).verdict == "inconclusive"


def mlp_loop(parts, *, make=mlp, dtype=torch.float32, prepare=None, rows=12):
    def train(run):
        model = make().to(run.device, dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        before_update = prepare(model) if prepare else None
        for x in torch.randn(3, 12, 8, device=run.device, dtype=dtype):
            with run.step():
                for part in x[:rows].chunk(parts):
                    (F.softplus(model(part)).sum() / 12).backward()
                if before_update:
                    before_update()
                optimizer.step()
                optimizer.zero_grad()

    return train


def test_a_custom_layer_that_mixes_samples_and_a_missing_micro_batch():
    class Center(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    def make():
        return nn.Sequential(nn.Linear(8, 8), Center(), nn.Linear(8, 4))

    settings = {"check": "accumulation", "device": "cpu"}
    report = gradaudit.audit(mlp_loop(3, make=make), reference=mlp_loop(1, make=make), **settings)
    assert [(f.cause, f.site) for f in report.findings] == [("batch_statistics", "1")]
    report = gradaudit.audit(mlp_loop(2, rows=8), reference=mlp_loop(1), **settings)
    assert [f.cause for f in report.findings] == ["micro_batch_lost"]


def running_mean(parameters, losses, fault):
    for count, loss in enumerate(losses, 1):
        if count > 1:
            torch._foreach_mul_([p.grad for p in parameters], (count - 1) / count * fault)
        (loss / count).backward()


def held_by_the_loop(parameters, losses, fault):
    shares = [torch.autograd.grad(loss / len(losses), parameters) for loss in losses]
    for parameter, own in zip(parameters, zip(*shares, strict=True), strict=True):
        parameter.grad = own[0] * fault + sum(own[1:])


def moved_out_and_back(parameters, losses, fault):
    totals = [0] * len(parameters)
    for loss in losses:
        (loss / len(losses)).backward()
        for i, parameter in enumerate(parameters):
            totals[i], parameter.grad = totals[i] * fault + parameter.grad, None
    for parameter, total in zip(parameters, totals, strict=True):
        parameter.grad = total


@pytest.mark.parametrize("gather", [running_mean, held_by_the_loop, moved_out_and_back])
@pytest.mark.parametrize(("fault", "verdict"), [(1, "pass"), (0.999, "fail"), (0.5, "fail")])
def test_other_ways_to_gather_are_held_to_their_result(gather, fault, verdict, device):
    def train(run):
        model = mlp().to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        for x in torch.randn(3, 12, 8, device=run.device):
            with run.step():
                losses = [F.softplus(model(part)).sum() / 4 for part in x.chunk(3)]
                gather(list(model.parameters()), losses, fault)
                optimizer.step()
                optimizer.zero_grad()

    report = gradaudit.audit(train, reference=mlp_loop(1), check="accumulation", device=device)
    assert report.verdict == verdict, report


def test_a_broken_sum_that_the_reference_shares_is_no_excuse():
    train, reference = (language_loop([64] * 4, lambda _: 0.25, clear_at=2) for _ in range(2))
    report = gradaudit.audit(train, reference=reference, check="accumulation", device="cpu")
    assert_weights(report, "micro_batch_lost", [0, 0, 1, 1], bf16=False)


def test_a_note_says_what_a_bf16_accumulator_lost(device):
    report = gradaudit.audit(
        mlp_loop(12, dtype=torch.bfloat16), check="accumulation", device=device
    )
    report.assert_ok()
    assert 1e-3 < report.notes[0].evidence["lost"] < 5e-2


@pytest.mark.parametrize("gather", [torch.Tensor.add_, torch.Tensor.copy_])
def test_main_grad(gather, device):
    def prepare(model):
        def move(parameter):
            gather(parameter.main_grad, parameter.grad)
            parameter.grad = None

        def before_update():
            for parameter in model.parameters():
                parameter.grad = parameter.main_grad

        for parameter in model.parameters():
            parameter.main_grad = torch.zeros_like(parameter)
            parameter.register_post_accumulate_grad_hook(move)
        return before_update

    settings = {"check": "accumulation", "device": device, "grad_attribute": "main_grad"}
    settings["steps"] = {"to": 1}
    report = gradaudit.audit(mlp_loop(3, prepare=prepare), reference=mlp_loop(1), **settings)
    if gather is torch.Tensor.add_:
        report.assert_ok()
    else:
        assert_weights(report, "micro_batch_lost", [0, 0, 1], bf16=False)
    with pytest.raises(gradaudit.ConfigError, match="no watched parameter has 'main_grad'"):
        gradaudit.audit(mlp_loop(3), **settings)


@pytest.mark.parametrize("backend", ["auto", "compile"])
@pytest.mark.parametrize("divisor", [12, 4])
def test_under_a_backend(backend, divisor, device):
    def train(run):
        model = mlp().to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)
        backward = run.capture(lambda x: (F.softplus(model(x)).sum() / divisor).backward())
        for x in torch.randn(3, 12, 8, device=run.device):
            with run.step():
                optimizer.zero_grad(set_to_none=False)
                for part in x.chunk(3):
                    backward(part)
                optimizer.step()

    settings = {"check": "accumulation", "device": device}
    settings |= {"compile": {"backend": "aot_eager"}} if backend == "compile" else {}
    report = gradaudit.audit(train, reference=mlp_loop(1), backend=backend, **settings)
    if divisor == 12:
        report.assert_ok()
        assert report.coverage["one_sided"] == []
    else:
        assert_weights(report, "grad_scaled", [3] * 3, bf16=False)


def test_the_sample_config(capsys):
    assert main(["run", str(ROOT / "configs/accumulation.yaml")]) == 1
    assert "0.70 x micro-batch 0 + 1.58 x micro-batch 1" in capsys.readouterr().out


@pytest.mark.cuda
@pytest.mark.parametrize("check", ["parity", "accumulation"])
def test_make_graphed_callables_weights_the_last_micro_batch_twice(check):
    bug = overwritten_buffer.graphed_callable_with_accumulation
    report = gradaudit.audit(bug, check=check)
    assert_weights(report, "overwritten_buffer", [0, 0, 2], bf16=False)
    assert "zero_grad(set_to_none=False)" in report.findings[0].fix
    gradaudit.audit(bug.fixed, check=check).assert_ok()
