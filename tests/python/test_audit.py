"""Verdicts, the first divergence, tolerances and the report."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
from loops import assert_bitwise, batches, decay_rate_at_step_4, loop, mlp, sgd, where


def in_candidate(action):
    return lambda parts: None if parts.run.is_reference else action(parts)


def scale_fc1_grad(factor):
    return in_candidate(lambda parts: parts.model.fc1.weight.register_hook(lambda g: g * factor))


def test_a_correct_loop_passes(device):
    report = gradaudit.audit(loop(), device=device)
    assert_bitwise(report)
    # 4 modules with 3 sites, the result, and 4 parameters with 3 gradients and 2 states.
    assert (report.coverage["steps"], report.coverage["sites"]) == (6, 4 * 3 + 1 + 4 * 5)
    assert report.coverage["replays"] == 4
    assert any("streams" in gap for gap in report.coverage["not_checked"]) == (device == "cpu")


def test_a_frozen_learning_rate_fails_at_the_right_step_and_tensor(device):
    report = gradaudit.audit(loop(before_step=decay_rate_at_step_4), device=device)
    assert where(report) == (4, "fc1.weight", "state")
    assert len(report.findings) == 1
    assert "equal bit for bit through step 3" in str(report)
    with pytest.raises(AssertionError, match=r"step 4, fc1\.weight \(state\)"):
        report.assert_ok()


def test_the_first_tensors_values_are_kept(device):
    def loss(parts, x, y):
        hidden = parts.model.fc1(x)
        wrong = torch.zeros(16, device=x.device)
        wrong[7:8].fill_(0 if parts.run.is_reference else 0.5)
        return F.cross_entropy(parts.model.fc2(parts.run.probe(hidden + wrong, "shifted")), y)

    report = gradaudit.audit(loop(loss=loss), device=device, warmup=0)
    assert where(report) == (0, "shifted", "value")
    values = report.findings[0].evidence["values"]
    assert (values["differing"], values["elements"]) == (5, 80)
    assert values["worst"][0]["candidate"] - values["worst"][0]["reference"] == pytest.approx(0.5)
    assert values["axes"][1]["error"][7] == pytest.approx(0.5 * 5**0.5)
    assert "only index 7 of axis 1" in str(report)


@pytest.mark.parametrize(
    ("mistake", "cause", "site", "kind"),
    [
        (lambda p: p.model.fc2.bias.data.add_(1), "start_state", "fc2.bias", "state"),
        (
            lambda p: p.model.fc1.bias.requires_grad_(False),
            "grad_missing",
            "fc1.bias",
            "param_grad",
        ),
        (scale_fc1_grad(2), "wrong_backward", "fc1.weight", "param_grad"),
        (scale_fc1_grad(float("inf")), "nonfinite", "fc1.weight", "param_grad"),
        (lambda p: p.optimizer.param_groups[0].update(lr=1), "wrong_update", "fc1.weight", "state"),
        (
            lambda p: setattr(p.optimizer, "step", lambda: 0),
            "wrong_update",
            "fc1.weight",
            "final_grad",
        ),
    ],
)
def test_causes_by_phase(mistake, cause, site, kind, device):
    report = gradaudit.audit(loop(setup=in_candidate(mistake)), device=device, backend="eager")
    assert where(report) == (0, site, kind)
    assert report.findings[0].cause == report.findings[0]["cause"] == cause


@pytest.mark.parametrize(
    ("tolerance", "verdict"),
    [
        ("exact", "fail"),
        ({"relative": 1.02e-3}, "pass"),
        ({"relative": 0.98e-3}, "fail"),
        ({"rtol": 1.02e-3, "atol": 0}, "pass"),
        ({"rtol": 0.98e-3, "atol": 0}, "fail"),
        ({"rtol": 0, "atol": 1e-3}, "pass"),
        ({"relative": 2}, "inconclusive"),
    ],
    ids=str,
)
def test_tolerances_hold_at_their_limits(tolerance, verdict, device):
    train = loop(
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0), setup=scale_fc1_grad(1.001)
    )
    report = gradaudit.audit(train, device=device, tolerance=tolerance)
    assert report.verdict == verdict, report
    assert not report.bitwise
    if "relative" in tolerance:
        assert report.sensitivity == tolerance["relative"]


def test_rules_choose_sites_and_their_tolerances():
    train = loop(before_step=decay_rate_at_step_4)
    rules = [{"match": "fc2*", "kinds": ["value", "final_grad"]}]
    report = gradaudit.audit(train, device="cpu", probes=rules)
    assert where(report) == (5, "fc2", "value")
    assert report.coverage["sites"] == 3
    loose = [{"match": "*"}, {"match": "fc1.weight", "tolerance": {"relative": 0.5}}]
    assert where(gradaudit.audit(train, device="cpu", probes=loose)) == (4, "fc1.bias", "state")
    with pytest.raises(gradaudit.ConfigError, match=r'matches "fc3\.\*"; did you mean "fc1\.\*"'):
        gradaudit.audit(train, device="cpu", probes=[{"match": "fc3.*"}])


def test_steps_selects_a_window_and_stops_the_loop(device):
    last = []
    train = loop(before_step=lambda parts: last.append(parts.index), steps=10**9)
    report = gradaudit.audit(train, device=device, steps={"from": 3, "to": 5})
    assert_bitwise(report)
    assert (report.coverage["steps"], report.coverage["replays"], max(last)) == (2, 2, 4)


def test_an_allowed_finding_is_a_note_and_hides_no_independent_one():
    def watch_counter(parts):
        parts.counter = torch.zeros(())
        parts.run.watch(counter=parts.counter)

    def count(parts):
        parts.counter += 1 + parts.run.is_reference

    allow = [{"cause": "wrong_update", "match": "counter"}]
    report = gradaudit.audit(
        loop(setup=watch_counter, before_step=count), device="cpu", allow=allow
    )
    report.assert_ok()
    assert (report.notes[0].cause, report.notes[0].site) == ("wrong_update", "counter")

    both = loop(setup=watch_counter, before_step=lambda p: (count(p), decay_rate_at_step_4(p)))
    assert where(gradaudit.audit(both, device="cpu", allow=allow)) == (4, "fc1.weight", "state")


def test_generators_are_seeded_again_at_step_0_but_not_per_step(device):
    draws = []

    def train(run):
        for _ in range(0 if run.is_reference else 3):  # A warm-up's draws.
            random.random(), np.random.rand(), torch.rand(1, device=device)
        draws.append([])
        for _ in range(2):
            with run.step():
                noise = torch.rand(1, device=device) + random.random() + np.random.rand()
                draws[-1].append(run.probe(noise, "noise").item())

    assert_bitwise(gradaudit.audit(train, backend="eager", device=device, seed=5))
    assert draws[0][0] != draws[0][1]


def no_step(run):
    run.watch(mlp())


def nothing_watched(run):
    double = run.capture(lambda x: x * 2)
    for x, _ in batches(run.device):
        with run.step():
            double(x)


def nothing_captured(run):
    model = mlp()
    run.watch(model)
    for x, _ in batches(run.device):
        with run.step():
            model(x).sum().backward()


def wrong_model_watched(run):
    run.watch(mlp())
    nothing_watched(run)


@pytest.mark.parametrize(
    ("train", "settings", "reason"),
    [
        (no_step, {}, "no step ran"),
        (nothing_watched, {}, "nothing was watched"),
        (nothing_captured, {}, "nothing was captured"),
        (wrong_model_watched, {}, "nothing that is watched"),
        (loop(steps=3), {}, "no graph was replayed twice"),
        (loop(), {"reference": loop(steps=7)}, "different steps"),
        (loop(), {"probes": [{"match": "*", "skip": True}]}, "no tensor was seen in both"),
        (loop(loss=lambda p, x, _: p.model(x * torch.nan).sum() * torch.nan), {}, "NaN"),
    ],
)
def test_an_audit_that_could_see_no_bug_is_inconclusive(train, settings, reason):
    report = gradaudit.audit(train, device="cpu", **settings)
    assert report.verdict == "inconclusive"
    with pytest.raises(AssertionError, match=reason):
        report.assert_ok()


def test_the_references_exception_is_passed_on():
    with pytest.raises(ZeroDivisionError):
        gradaudit.audit(loop(before_step=lambda _: 1 / 0))


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: None, "must take one argument"),
        (lambda run: run.watch(mlp(), mlp()), "both named"),
        (lambda run: run.watch(3), "got int"),
        (lambda run: run.capture(3), "needs a function"),
        (lambda run: run.probe("x", "x"), "needs a tensor"),
        (lambda run: run.end_step(), "outside a step"),
        (lambda run: (run.begin_step(), run.begin_step()), "cannot be nested"),
        (lambda run: gradaudit.audit(no_step), "cannot overlap"),
    ],
)
def test_wrong_use_is_a_config_error(train, message):
    with pytest.raises(gradaudit.ConfigError, match=message):
        gradaudit.audit(train, device="cpu")


def test_settings_win_over_the_config_and_are_checked():
    report = gradaudit.audit(loop(), config={"warmup": 9, "device": torch.device("cpu")}, warmup=1)
    assert report.coverage["replays"] == 5
    with pytest.raises(gradaudit.ConfigError, match='did you mean "warmup"'):
        gradaudit.audit(loop(), warm_up=1)
    with pytest.raises(gradaudit.ConfigError, match="needs a CUDA device"):
        gradaudit.audit(loop(), backend="cuda_graph", device="cpu")


def test_an_op_without_a_deterministic_kernel_is_an_error_only_if_asked():
    def loss(parts, x, _):
        torch.zeros(2).put_(torch.tensor([0]), torch.tensor([1.0]))
        return parts.model(x).sum()

    assert_bitwise(gradaudit.audit(loop(loss=loss), device="cpu"))
    with pytest.raises(RuntimeError, match="deterministic implementation"):
        gradaudit.audit(loop(loss=loss), device="cpu", deterministic=True)


def test_a_sparse_gradient_is_read_in_a_replay():
    def train(run):
        table = nn.Embedding(10, 4, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
        run.watch(table, optimizer)

        @run.capture
        def step(y):
            optimizer.zero_grad()
            table(y).square().sum().backward()
            optimizer.step()

        for _, y in batches("cpu"):
            with run.step():
                step(y)

    report = gradaudit.audit(train, device="cpu")
    assert_bitwise(report)
    assert not any("sparse" in gap for gap in report.coverage["not_checked"])
    assert report.coverage["sites"] == 7


def test_reports_are_written_by_suffix(tmp_path):
    report = gradaudit.audit(loop(optimizer=sgd, before_step=decay_rate_at_step_4), device="cpu")
    report.write(tmp_path / "new" / "report.json")
    report.write(str(tmp_path / "report.txt"))
    stored = json.loads((tmp_path / "new" / "report.json").read_text())
    assert stored == report.to_dict()
    assert (stored["format"], stored["verdict"], stored["bitwise"]) == (1, "fail", False)
    assert stored["findings"][0] == dict(report.findings[0])
    assert (tmp_path / "report.txt").read_text() == f"{report}\n"
    with pytest.raises(gradaudit.ConfigError, match="must end in"):
        report.write(tmp_path / "report.pdf")


@pytest.mark.cuda
def test_a_step_that_overflows_the_log_is_run_again_with_a_larger_one():
    def train(run):
        x = torch.zeros(4, device=run.device)
        count = run.capture(lambda: [run.probe(x.add_(1), "x") for _ in range(100)] and None)
        with run.step():
            for _ in range(100):
                count()

    report = gradaudit.audit(train, device="cuda")
    assert_bitwise(report)
    assert report.coverage["tensors"] == 10_000
