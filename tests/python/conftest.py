import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers fill the cores.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if os.environ.get("GRADAUDIT_REQUIRE_CUDA") == "1":
            pytest.fail("GRADAUDIT_REQUIRE_CUDA=1, and there is no GPU")
        pytest.skip("there is no GPU")


@pytest.fixture
def _precision_restored(monkeypatch):
    """TF32 has two switches, both for the whole process."""
    monkeypatch.setattr(torch.backends, "fp32_precision", torch.backends.fp32_precision)
    before = torch.get_float32_matmul_precision()
    yield
    torch.set_float32_matmul_precision(before)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """An audit's default backend is replay on the one, and cuda_graph on the other."""
    return request.param
