"""A script's step is an iteration, however it updates."""

import pytest

import gradaudit
from recordings import record

HEAD = """
import copy, gc, random, weakref, numpy as np, torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
data = torch.randn(6, 8, 4)
def sgd(part):
    return torch.optim.SGD(part.parameters(), lr=0.1)
"""

BY_HAND = """
call = {}
for x in data:
    model.zero_grad()
    call(x).square().mean().backward()
    for p in model.parameters():
        p.data.add_(p.grad, alpha=-0.1)
"""

# It updates copies of the weights one by one, from sums that it keeps itself.
ON_COPIES = """
copies = [p.detach().clone().requires_grad_() for p in model.parameters()]
optimizer = torch.optim.SGD(copies, lr=0.1, momentum=0.5)
group, parts, weight = optimizer.param_groups[0], {}, {}
for batch in data:
    sums = [0] * len(copies)
    for x in batch.chunk(parts):
        (model(x).square().mean() * weight).backward()
        sums = [total + p.grad for total, p in zip(sums, model.parameters())]
        model.zero_grad()
    for one, total, p in zip(copies, sums, model.parameters()):
        group["params"], one.grad = [one], total
        optimizer.step()
        group["params"], one.grad = [], None
        p.data.copy_(one)
"""

SCRIPTS = {
    "on copies": ON_COPIES.format(1, 1),
    "two optimizers": """
optimizers = sgd(model[0]), sgd(model[2])
for x in data:
    model(x).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
""",
    "a backward for each": """
first, second = sgd(model[0]), sgd(model[2])
for x in data:
    hidden = model[0](x)
    model[2](hidden.detach()).sum().backward()
    second.step()
    hidden.sum().backward()
    first.step()
""",
    "one in place of another": """
unused, optimizer = sgd(model), sgd(model)
for x in data:
    model(x).square().mean().backward()
    optimizer.step()
""",
    "in the backward": """
optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
for p in optimizers:
    p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
for x in data:
    model(x).square().mean().backward()
""",
    "skipped": """
optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
for number, x in enumerate(data):
    optimizer.zero_grad()
    scaler.scale(model(x).sum() * (1 if number % 2 else torch.inf)).backward()
    scaler.step(optimizer)
    scaler.update()
""",
    "by hand": BY_HAND.format("model"),
    "by hand, with a compiled model": BY_HAND.format("torch.compile(model, backend='eager')"),
    "by hand, with a compiled function": BY_HAND.format(
        "torch.compile(lambda x: model(x), backend='eager', fullgraph=True)"
    ),
    "after a reset of the compiler": """
torch.compiler.reset()
optimizer, call = sgd(model), torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
for x in data:
    call(x).sum().backward()
    optimizer.step()
""",
}


@pytest.fixture
def steps_of(tmp_path):
    def steps(code, **settings):
        (tmp_path / "train.py").write_text(HEAD + code)
        path = tmp_path / f"trace{len(list(tmp_path.iterdir()))}"
        trace = gradaudit.load_trace(record(path, script=tmp_path / "train.py", **settings))
        assert trace.error is None
        return trace.steps

    return steps


def hashes(step, name, kind):
    return [r.hash for r in step.records if (r.name, r.kind) == (name, kind)]


@pytest.mark.parametrize("kind", SCRIPTS)
def test_each_iteration_is_one_step(kind, steps_of):
    steps = steps_of(SCRIPTS[kind])
    assert [len(hashes(step, "0", "value")) for step in steps] == [1] * 6
    assert len(steps_of(SCRIPTS[kind], steps={"to": 2})) == 2


def test_micro_batches_before_an_update_by_hand_are_one_step(steps_of):
    code = BY_HAND.format("model").replace("    call(x)", "    for x in x.chunk(2): call(x)")
    assert [len(hashes(step, "0", "value")) for step in steps_of(code)] == [2] * 6


@pytest.mark.parametrize(
    ("weight", "has_reference", "verdict"),
    [(0.5, True, "pass"), (1, True, "fail"), (0.5, False, "inconclusive")],
)
def test_sums_for_an_optimizer_of_copies(weight, has_reference, verdict, tmp_path):
    (tmp_path / "whole.py").write_text(HEAD + ON_COPIES.format(1, 1))
    (tmp_path / "split.py").write_text(HEAD + ON_COPIES.format(2, weight))
    report = gradaudit.audit(
        {"script": [tmp_path / "split.py"]},
        reference={"script": [tmp_path / "whole.py"]} if has_reference else None,
        check="accumulation",
        backend="eager",
        steps={"to": 2},
    )
    assert report.verdict == verdict, report


def test_an_optimizer_that_never_steps_is_waited_for_once(steps_of):
    code = """
idle, optimizer = sgd(model[0]), sgd(model[2])
for x in data:
    model(x).sum().backward()
    optimizer.step()
"""
    assert [len(hashes(step, "0", "value")) for step in steps_of(code)] == [2, 1, 1, 1, 1]


def test_a_script_that_catches_everything_is_stopped(steps_of):
    code = """
optimizer = sgd(model)
for epoch in range(3):
    try:
        for x in data:
            try:
                model(x).sum().backward()
                optimizer.step()
            except BaseException:
                continue
    except:
        pass
raise RuntimeError("it ran to its end")
"""
    assert len(steps_of(code, steps={"to": 2})) == 2


def test_a_snapshot_takes_the_place_of_the_last(steps_of):
    code = """
optimizer, made = sgd(model), []
for x in data:
    old = copy.deepcopy(model).requires_grad_(False)
    made.append(weakref.ref(old))
    (model(x) - old(x) + 1).square().mean().backward()
    optimizer.step()
gc.collect()
assert sum(ref() is not None for ref in made) == 1
"""
    steps = steps_of(code)
    assert len({frozenset(record.name for record in step.records) for step in steps}) == 1


@pytest.mark.parametrize(
    "draw",
    [
        "np.random.default_rng().random()",
        "np.random.RandomState().rand()",
        "random.Random().random()",
        "random.seed() or random.random()",
        "torch.seed() and torch.rand(()).item()",
    ],
)
def test_a_generator_without_a_seed_draws_alike_in_each_run(draw, steps_of):
    code = f"""
optimizer = sgd(model)
for _ in range(3):
    model(torch.full((4,), {draw})).sum().backward()
    optimizer.step()
"""
    one, other = ([hashes(step, "0", "input")[0] for step in steps_of(code)] for _ in range(2))
    assert one == other
    assert len(set(one)) == 3
