import os

import pytest
from devices import Cpu

from fused_lstm import _cpu

os.environ.setdefault("KERAS_BACKEND", "jax")

DEVICES = [pytest.param(Cpu(isa), id=isa) for isa in _cpu.instruction_sets()]


@pytest.fixture(params=DEVICES)
def device(request):
    with request.param.selected():
        yield request.param


@pytest.fixture(params=["float32", "float64", "float16", "bfloat16"])
def dtype(request, device):
    return request.param


def pytest_collection_modifyitems(items):
    """Leaves out the dtypes that a device does not have, rather than list them as skipped."""

    def supported(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return "dtype" not in params or params["dtype"] in getattr(
            params.get("device"), "dtypes", [params["dtype"]]
        )

    items[:] = filter(supported, items)
