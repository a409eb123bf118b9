"""The fingerprints of a tensor's shards add up to the whole tensor's."""

import itertools

import numpy as np
import pytest
import torch

import many_ranks
from gradaudit._native import core
from gradaudit._native.shims import shim

STATE = core.Kind.STATE.value


def read(shards, captured=False):
    """Each shard's own fingerprint, and the one by its placement."""
    plan = core.RunPlan(core.Role.CANDIDATE)
    plan.placing = core.Placing()
    tracer = core.Tracer(core.Config(), plan, "")
    tracer.begin_step(0)

    def observe():
        for tensor, placement in shards:
            tracer.place("x", STATE, placement)
            shim.observe(tensor, "x", STATE, core.AUDIT_RECORDER, None)

    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            observe()
        graph.replay()
    else:
        observe()
    tracer.end_step(None)
    records = tracer.close(core.Facts(), None, [], core.Answers()).steps[0].records
    assert len(records) == 2 * len(shards)
    return [[record.fingerprint for record in records[first::2]] for first in (0, 1)]


def cut(whole, segments):
    part = whole
    for dim, ranges in enumerate(segments):
        slices = [part.narrow(dim, *one) for one in ranges]
        part = torch.cat(slices, dim) if len(slices) > 1 else slices[0]
    return part, core.Placement(list(whole.shape), list(segments))


def assert_adds_up(whole, cuts, captured=False):
    (usual,), (by_position,) = read([(whole, core.Placement.of_whole(list(whole.shape)))])
    _, parts = read([cut(whole, segments) for segments in itertools.product(*cuts)], captured)
    assert sum(part.hash for part in parts) % 2**64 == by_position.hash
    assert sum(part.nans for part in parts) == usual.nans
    assert max(part.largest for part in parts) == usual.largest
    assert np.linalg.norm([part.norm for part in parts]) == pytest.approx(usual.norm, rel=1e-6)
    error = np.sum([part.sketch() for part in parts], axis=0) - usual.sketch()
    assert np.linalg.norm(error) <= 1e-6 * usual.norm
    return by_position


ROWS = [[(0, 101)], [(101, 0)], [(101, 7), (200, 103)], [(108, 92)]]
COLUMNS = [[(0, 3)], [(3, 514)]]


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.complex64],
    ids=str,
)
def test_uneven_empty_and_strided_shards_on_two_dimensions(dtype, device):
    values = (100 * torch.randn(517, 303, generator=torch.manual_seed(0))).to(dtype).t()
    ours = assert_adds_up(values.to(device), [ROWS, COLUMNS])
    assert ours.hash == assert_adds_up(values.contiguous(), [ROWS, COLUMNS]).hash


def test_masks_and_nans(device):
    values = torch.randn(303, 517, generator=torch.manual_seed(0))
    values[5], values[250, 9] = -1e9, torch.nan
    assert_adds_up(values.to(device), [ROWS, COLUMNS])


def test_a_scalar(device):
    assert_adds_up(torch.tensor(3.0, device=device), [])


def test_a_shard_in_the_wrong_place_gives_another_hash(device):
    values = torch.randn(8, device=device)
    _, (first, second) = read([(values, core.Placement([16], [[(n, 8)]])) for n in (0, 8)])
    assert first.hash != second.hash


@pytest.mark.cuda
@pytest.mark.parametrize("captured", [False, True])
def test_a_large_tensor_on_a_gpu(captured):
    values = torch.randn(4099, 4096, device="cuda", dtype=torch.bfloat16)
    assert_adds_up(values, [[[(0, 2050)], [(2050, 2049)]], [[(0, 4096)]]], captured)


def test_at_most_4_kb_of_a_tensor_leave_a_rank_in_a_step():
    _, _, size = many_ranks.measure(8)
    assert size <= 4000 * many_ranks.STEPS * many_ranks.TENSORS_OF_STEP
