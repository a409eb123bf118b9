"""A pass needs something that set the candidate apart from its reference in the compared steps."""

from functools import partial

import pytest
import torch
from torch import nn

import frozen_branch
import gradaudit
from loops import assert_bitwise, batches, decay_rate_at_step_4, loop, mlp
from recordings import PLAIN

AOT = {"backend": "aot_eager"}


def reasons(report):
    assert report.verdict == "inconclusive", report
    return " ".join(obstacle["message"] for obstacle in report.to_dict()["obstacles"])


def test_a_loop_against_itself_shows_nothing():
    wrong = loop(before_step=decay_rate_at_step_4)
    for reference in (None, wrong):
        report = gradaudit.audit(wrong, reference=reference, backend="eager", device="cpu")
        assert "nothing sets the two runs apart" in reasons(report)


def test_a_script_against_itself_shows_nothing():
    report = gradaudit.audit({"script": [PLAIN]}, backend="eager", device="cpu", steps={"to": 2})
    assert "nothing sets the two runs apart" in reasons(report)


def test_another_reference_or_a_branch_on_the_role_makes_two_loops():
    assert_bitwise(gradaudit.audit(loop(), reference=loop(), backend="eager", device="cpu"))
    branching = loop(setup=lambda parts: parts.run.is_reference)
    assert_bitwise(gradaudit.audit(branching, backend="eager", device="cpu"))


def two_functions(run, steps, evaluates=None):
    """The backward runs four times in a step, and the update once, with a rate that it freezes."""
    model = mlp().to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.watch(model, optimizer)

    @run.capture
    def loss_of(x):
        return model(x).square().mean()

    @run.capture
    def backward(x):
        loss_of(x).backward()

    @run.capture
    def apply_update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    def evaluate(x):
        return x.sum()

    evaluate = evaluate if evaluates is None else run.capture(evaluate)
    for parts in torch.randn(steps, 4, 5, 8, device=run.device):
        with run.step():
            for x in parts:
                backward(x)
            apply_update()
            optimizer.param_groups[0]["lr"] *= 0.5 if evaluates is None else 1
    for _ in range(evaluates or 0):
        evaluate(x)


@pytest.mark.parametrize("steps", [2, 3])
def test_one_graph_does_not_vouch_for_another(steps, device):
    report = gradaudit.audit(partial(two_functions, steps=steps), device=device)
    assert (
        reasons(report) == "the graph of apply_update was not replayed twice in the compared steps"
    )


def test_with_two_replays_its_fault_shows(device):
    report = gradaudit.audit(partial(two_functions, steps=4), device=device)
    assert [finding.cause for finding in report.findings] == ["frozen_scalar"]


def test_a_function_outside_the_steps_is_listed_if_it_was_replayed_there(device):
    def audit(evaluates):
        return gradaudit.audit(partial(two_functions, steps=4, evaluates=evaluates), device=device)

    assert "graph of evaluate" in reasons(audit(0))
    assert "graph of evaluate" in reasons(audit(2))
    report = audit(3)
    assert_bitwise(report)
    assert "replayed only outside the compared steps: evaluate" in report.coverage["not_checked"]


def test_a_function_that_is_captured_again_too_late_is_listed(device):
    report = gradaudit.audit(frozen_branch.unfrozen_layer.fixed, device=device)
    assert_bitwise(report)
    assert report.coverage["not_checked"][-1].endswith("replays in the compared steps: step#2")


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("first", "verdict"), [(0, "pass"), (1, "inconclusive")])
def test_compiled_code_counts_only_in_the_compared_steps(own, first, verdict):
    def train(run):
        model = mlp()
        run.watch(model)
        if own:
            fast = model if run.is_reference else torch.compile(model, **AOT)
        else:
            fast = run.capture(model)
        for index, (x, _) in enumerate(batches("cpu", 3)):
            with run.step():
                (model if index else fast)(x).sum().backward()

    settings = {} if own else {"backend": "compile", "compile": AOT}
    report = gradaudit.audit(train, device="cpu", steps={"from": first}, **settings)
    assert report.verdict == verdict, report
    assert ("no compiled code ran" in str(report)) == bool(first)
    assert str(report).split(":")[0].endswith("eager vs compile")
    assert report.to_dict()["backend"] == "compile"


def test_a_list_of_checks_needs_what_each_needs():
    def train(run, captures, parts=2, clears=False):
        model = nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.watch(model, optimizer)

        def step(batch):
            optimizer.zero_grad()
            for x in batch.chunk(parts):
                if clears:
                    optimizer.zero_grad()
                (model(x).square().mean() / parts).backward()
            optimizer.step()

        step = run.capture(step) if captures else step
        for batch in torch.randn(4, 6, 8):
            with run.step():
                step(batch)

    def audit(reference=None, **options):
        both = ["accumulation", "Parity"]
        return gradaudit.audit(
            partial(train, **options), reference=reference, check=both, device="cpu"
        )

    report = audit(captures=True)
    assert_bitwise(report)
    assert report.to_dict()["check"] == "parity, accumulation"
    assert str(report).startswith("PASS  eager vs replay, accumulation: ")
    assert "nothing was captured" in reasons(audit(captures=False))
    assert "two finite micro-batches" in reasons(audit(captures=True, parts=1))
    assert [f.cause for f in audit(captures=True, clears=True).findings] == ["micro_batch_lost"]

    twin = audit(partial(train, captures=False), captures=True)
    assert_bitwise(twin)
    assert twin.coverage["sites"] == report.coverage["sites"]
    whole = audit(partial(train, captures=False, parts=1), captures=True)
    whole.assert_ok()
    assert any("takes each batch whole" in gap for gap in whole.coverage["not_checked"])
