import os

import pytest
from devices import Cpu, Device
from gpu_devices import TIERS, gpu_params

from fused_lstm import _cpu

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ["JAX_NUM_CPU_DEVICES"] = "3"  # For shard_map.

CPUS = [pytest.param(Cpu(isa), id=isa) for isa in _cpu.instruction_sets()]


@pytest.fixture(params=[*CPUS, *gpu_params(TIERS)])
def device(request):
    with request.param.selected():
        yield request.param


@pytest.fixture(params=CPUS)
def cpu(request):
    """Every instruction set, for what only the CPU back end does."""
    with request.param.selected():
        yield request.param


@pytest.fixture(params=["float32", "float64", "float16", "bfloat16"])
def dtype(request, device):
    return request.param


def pytest_collection_modifyitems(items):
    """Leaves out what does not apply to a device, rather than list it as skipped."""

    def applies(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if not isinstance(device := params.get("device"), Device):
            return True
        if params.get("pack") in device.missing_packs:
            return False
        if device.only_for_packs:
            return "pack" in params
        return "dtype" not in params or params["dtype"] in device.dtypes

    items[:] = filter(applies, items)
