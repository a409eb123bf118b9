"""State is seen wherever it lies, and whenever it comes."""

import textwrap

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import gradaudit
from loops import assert_bitwise, loop, mlp, where


class Averaging(nn.Module):
    """A graph freezes the weight of its running mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.count = 0

    def forward(self, x):
        self.count += 1
        self.mean.lerp_(x.detach().mean(0), 1 / self.count)
        return x


class Growing(nn.Sequential):
    def forward(self, x):
        if len(self) == 1:
            self.add_module("late", Averaging().to(x.device))
        return super().forward(x)


@pytest.mark.parametrize(
    ("train", "site"),
    [
        (
            loop(setup=lambda p: p.model.add_module("late", Averaging().to(p.run.device))),
            "late.mean",
        ),
        (
            loop(
                setup=lambda p: setattr(
                    p.model, "fc2", nn.Sequential(p.model.fc2, Averaging().to(p.run.device))
                )
            ),
            "fc2.1.mean",
        ),
        (loop(lambda: Growing(mlp())), "late.mean"),
    ],
    ids=["appended", "wrapped", "in the forward"],
)
def test_a_module_that_joins_after_the_watch(train, site, device):
    assert where(gradaudit.audit(train, device=device)) == (3, site, "state")


def test_a_layer_that_only_the_candidate_replaces_or_wraps_keeps_its_name():
    def setup(parts):
        if not parts.run.is_reference:
            parts.model.fc1 = nn.Sequential(parts.model.fc1)
            parts.model.act = nn.LeakyReLU()

    assert where(gradaudit.audit(loop(setup=setup), device="cpu")) == (0, "act", "value")


@pytest.mark.parametrize("container", [dict, list])
def test_entries_of_a_watched_container_may_be_rebound_or_added(container):
    def setup(parts):
        parts.averages = container()
        parts.run.watch(ema=parts.averages)

    def average(parts):
        new = parts.model.fc1.weight.detach() * (
            1 if parts.run.is_reference or parts.index < 2 else 2
        )
        if parts.averages or container is dict:
            parts.averages[0] = new
        else:
            parts.averages.append(new)

    report = gradaudit.audit(loop(setup=setup, before_step=average), backend="eager", device="cpu")
    assert where(report) == (2, "ema[0]", "state")


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return {"calls": self.calls}


def test_extra_state():
    report = gradaudit.audit(loop(lambda: Counting(8, 4)), device="cpu")
    assert where(report) == (3, "_extra_state[calls]", "state")


def test_an_unwatched_tensor_is_not_taken_for_a_freed_gradient(device):
    """Of so many new storages, some get the addresses of those that zero_grad has freed."""

    def loss(parts, x, _):
        parts.latest = [x * 2 for _ in range(300)]
        return parts.model(x).square().mean()

    deep = loop(lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))), loss=loss)
    report = gradaudit.audit(deep, device=device)
    assert_bitwise(report)
    assert not any("one run" in gap for gap in report.coverage["not_checked"])


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("how", ["in place", "foreach", "made anew"])
def test_an_unwatched_tensor_that_a_graph_writes(how, is_frozen, device):
    def setup(parts):
        parts.kept = [torch.zeros(4, device=parts.run.device) for _ in range(2)]

    def loss(parts, x, _):
        out = parts.model(x)
        mean, weight = out.detach().mean(0), 1 / (parts.index + 1) if is_frozen else 0.1
        if how == "in place":
            parts.kept[0].lerp_(mean, weight)
        elif how == "foreach":
            torch._foreach_lerp_(parts.kept, [mean, mean], weight)
        else:
            parts.latest = mean * weight
        return out.square().mean()

    report = gradaudit.audit(loop(setup=setup, loss=loss), device=device)
    if is_frozen:
        assert [(f.cause, f.step) for f in report.findings] == [("frozen_scalar", 3)], report
        assert "test_all_state.py" in report.findings[0].site
    else:
        assert_bitwise(report)
        assert not any(
            "unwatched" in gap or "one run" in gap for gap in report.coverage["not_checked"]
        )


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_place_at_which_a_graph_writes_an_unwatched_queue(is_frozen, device):
    def setup(parts):
        parts.queue = torch.empty(16, 4, device=parts.run.device)

    def loss(parts, x, _):
        out = parts.model(x)
        parts.queue[parts.index if is_frozen else 1] = out.detach().mean(0)
        return out.square().mean()

    report = gradaudit.audit(loop(setup=setup, loss=loss), device=device)
    assert [(f.cause, f.step) for f in report.findings] == [("frozen_scalar", 3)] * is_frozen
    assert report.verdict == ("fail" if is_frozen else "pass")


def test_a_scripts_average_that_is_copied_late_and_never_called(tmp_path):
    code = """
        import copy, sys, torch
        model = torch.nn.Linear(8, 4)
        optimizer, average = torch.optim.SGD(model.parameters(), lr=0.1), None
        for x in torch.randn(5, 3, 8):
            model(x).sum().backward()
            optimizer.step()
            average = average or copy.deepcopy(model)
            average.weight.data.lerp_(model.weight.data, float(sys.argv[1]))
        """
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(code))
    train, reference = ({"script": [script, decay]} for decay in (0.5, 0.01))
    report = gradaudit.audit(
        train, reference=reference, backend="eager", tolerance="exact", device="cpu"
    )
    assert where(report)[1:] == ("Linear.weight", "state")


@pytest.mark.parametrize("factor", [1, 2])
def test_sparse_gradients_add_up(factor, device):
    def train(run, parts=2):
        table = nn.Embedding(50, 8, sparse=True).to(run.device)
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
        run.watch(table, optimizer)
        for tokens in torch.randint(50, (3, 12)).to(run.device):
            with run.step():
                optimizer.zero_grad()
                for part in tokens.chunk(parts):
                    (table(part).square().mean() / parts * factor ** (parts > 1)).backward()
                optimizer.step()

    report = gradaudit.audit(
        train, reference=lambda run: train(run, 1), check="accumulation", device=device
    )
    assert [finding.cause for finding in report.findings] == ["grad_scaled"] * (factor > 1)
    assert report.verdict != "inconclusive"
    assert report.coverage["not_checked"] == []


class Quantised(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        return op(
            *tree_map_only(cls, lambda tensor: tensor.codes * tensor.scale, args), **(kwargs or {})
        )


def test_the_parts_of_a_wrapper_subclass():
    def setup(parts):
        parts.packed = Quantised(torch.ones(4, dtype=torch.int8), torch.ones(()))
        parts.run.watch(packed=parts.packed)

    def rescale(parts):
        parts.packed.scale += parts.index == 2 and parts.run.is_reference

    report = gradaudit.audit(loop(setup=setup, before_step=rescale), device="cpu")
    assert where(report) == (2, "packed[scale]", "state")
