"""Both fingerprint kernels against a plain float64 reference, on seeded random tensors."""

import math
import random

import numpy as np
import pytest
import torch

import gradaudit

NAMES = """bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu float16 bfloat16 float32 float64
    complex32 bcomplex32 complex64 complex128"""
DTYPES = [getattr(torch, name) for name in NAMES.split() if hasattr(torch, name)]

pytestmark = pytest.mark.filterwarnings("ignore:.*Complex.* support is experimental")


def observe(tensor, keep="values"):
    with gradaudit.Probe(keep=keep, when="always") as probe:
        probe(tensor, "x")
        (seen,) = probe.read()
    return seen


def sketch_of(seen):
    return np.array(seen._record.fingerprint.sketch())


def as_float64(tensor):
    tensor = tensor.cpu()
    return (
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten().numpy()
    )


def mix32(x):
    x = x.astype(np.uint32) * np.uint32(0x9E3779B1)
    x = (x ^ (x >> 15)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def plain_sketch(values, index):
    tile_class, position = index // 256 % 263, index % 256
    by_chunk = mix32(index // 8 + 1) >> 31
    by_class = mix32(0x40000000 + tile_class * 32 + position // 8) >> 24 >> position % 8 & 1
    bucket = (position + (mix32(0x20000000 + tile_class) >> 24)) % 256
    return np.bincount(bucket, np.where(by_chunk ^ by_class, -values, values), minlength=256)


def assert_matches_reference(seen, values, index=None):
    finite = np.where(np.isfinite(values), values, 0)
    largest = np.abs(finite).max(initial=0)
    unit = largest or 1
    norm = np.linalg.norm(finite / unit)
    assert seen.nans == np.isnan(values).sum()
    assert seen.infinities == np.isinf(values).sum()
    assert seen.largest == largest
    assert seen.norm / unit == pytest.approx(norm, rel=1e-6)
    expected = plain_sketch(finite / unit, np.arange(len(values)) if index is None else index)
    assert np.linalg.norm(sketch_of(seen) / unit - expected) <= 3e-7 * norm


def random_storage(rng, dtype, count):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.5
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex):
        size = (count * dtype.itemsize,)
        return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)
    real = torch.view_as_real(torch.empty(1, dtype=dtype)).dtype if dtype.is_complex else dtype
    scale = 10.0 ** rng.choice([0, 0, -3, 3, -30, 30] + [-200, 200] * (real == torch.float64))
    values = torch.randn(count * (1 + dtype.is_complex), generator=generator).double() * scale
    specials = [0.0, -0.0, math.nan, math.inf, -math.inf, -1e9]
    for _ in range(rng.choice([0, 0, 5])):
        values[rng.randrange(len(values))] = rng.choice(specials)
    return values.to(real).view(dtype)


def random_view(rng, dtype, device):
    """Any offset, and dimensions that are dense, permuted, sliced or expanded."""
    shape = [rng.choice([1, 2, 3, 8, 17, 64, 129]) for _ in range(rng.randrange(4))]
    strides, reach = [0] * len(shape), 1
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.5:
        rng.shuffle(order)
    for dim in order:
        strides[dim] = reach * rng.choice([1, 1, 1, 1, 2, 0])
        reach = max(reach, strides[dim] * shape[dim])
    offset = rng.choice([0, 0, 1, 3, 8])
    return random_storage(rng, dtype, reach + offset).to(device).as_strided(shape, strides, offset)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_views(dtype, device):
    rng = random.Random(str(dtype))
    for _ in range(20):
        tensor = random_view(rng, dtype, device)
        seen, values = observe(tensor), as_float64(tensor)
        assert (seen.shape, seen.dtype) == (tensor.shape, dtype)
        assert_matches_reference(seen, values)
        np.testing.assert_array_equal(as_float64(seen.tensor()), values)
        assert seen.hash == observe(seen.tensor()).hash  # A dense copy on the CPU.


@pytest.mark.parametrize(
    "dtype", [d for d in DTYPES if d.itemsize <= 2 and d != torch.bool], ids=str
)
def test_every_bit_pattern_decodes_as_torch_does(dtype, device):
    stored = torch.uint8 if dtype.itemsize == 1 else torch.int16
    tensor = torch.arange(256**dtype.itemsize).to(stored).view(dtype)
    assert observe(tensor.to(device)).hash == observe(tensor.float()).hash


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_subnormals_and_zeros_among_ordinary_values_keep_their_bits(dtype, device):
    patterns = torch.arange(2**16).to(torch.int16).view(dtype)
    ordinary = patterns[patterns.abs() < 1000]
    tensor = ordinary[torch.randperm(len(ordinary), generator=torch.Generator().manual_seed(0))]
    seen = observe(tensor.to(device))
    assert seen.hash == observe(tensor.float()).hash
    assert_matches_reference(seen, as_float64(tensor))


def test_packed_float4_counts_both_halves(device):
    packed = torch.arange(256, dtype=torch.uint8, device=device)[::3]
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    halves = torch.stack([packed & 15, packed >> 4], dim=1).flatten().cpu().numpy()
    seen = observe(packed.view(torch.float4_e2m1fn_x2))
    assert_matches_reference(seen, np.concatenate([sizes, -sizes])[halves])
    assert torch.equal(seen.tensor().view(torch.uint8), packed.cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_large_tensor(dtype, device):
    count = 40_000_003 if device == "cuda" else 1_000_003
    tensor = torch.randn(count, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    seen = observe(tensor, keep="fingerprint")
    assert_matches_reference(seen, as_float64(tensor))
    assert seen.hash == observe(tensor.cpu(), keep="fingerprint").hash


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((2048, 1100), (0, 1)),
        ((2051, 1029), (1, 0)),
        ((70_001, 37), (1, 0)),
        ((12, 56, 56, 64), (0, 3, 1, 2)),
        ((40, 7, 7, 1200), (0, 3, 1, 2)),
        ((3, 1000, 12, 64), (0, 2, 1, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1, 1e-25])
def test_large_tensors_in_the_layouts_of_real_models(shape, order, dtype, scale, device):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
    tensor.view(-1)[::1001] = -0.0
    tensor = tensor.to(device, dtype).permute(order)
    seen = observe(tensor, keep="fingerprint")
    assert_matches_reference(seen, as_float64(tensor))
    assert seen.hash == observe(tensor.cpu().contiguous(), keep="fingerprint").hash


def test_over_two_to_the_32_elements(device):
    # Windows of a small storage: only the last one reaches the numbers at its end.
    rows, width = 2**12 + 2, 2**20
    storage = torch.zeros(width + rows - 1, dtype=torch.int8, device=device)
    storage[-1] = 7
    tensor = storage.as_strided((rows, width), (1, 1))
    for view in [tensor, tensor.contiguous()] if device == "cuda" else [tensor]:
        seen = observe(view, keep="fingerprint")
        assert_matches_reference(seen, np.array([7.0]), np.array([rows * width - 1]))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 30], ids=len)
def test_scalars_and_empty_tensors(shape, device):
    tensor = torch.full(shape, 2.0, device=device)
    seen = observe(tensor)
    assert seen.norm == 2 * tensor.numel()
    assert torch.equal(seen.tensor(), tensor.cpu())


def test_lazy_conjugates_count_by_their_logical_values(device):
    tensor = torch.tensor([1 + 2j, 3 - 4j], device=device).conj()
    assert observe(tensor).hash == observe(tensor.resolve_conj()).hash
    assert observe(tensor).hash != observe(tensor.conj()).hash
