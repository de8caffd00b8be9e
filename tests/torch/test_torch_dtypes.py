"""16-bit modules, autocast and TF32."""

from functools import partial

import pytest
import torch
from torch import nn
from torch_support import (
    assert_same,
    floats,
    on_each_device,
    randn,
    twins,
    with_gradients,
)

import fused_lstm.torch as flt


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_narrow_dtypes(place, dtype, kind):
    _, fused = twins(kind, 9, 12, dtype=dtype, device=place)
    exact = getattr(nn, kind)(9, 12, dtype=torch.float64, device=place)
    exact.load_state_dict(fused.state_dict())
    steps, cells = ((5,), (1,)) if kind == "LSTM" else ((), ())
    shapes = (*steps, 3, 9), (*cells, 3, 12), (*cells, 3, 12)
    x, h, c = (randn(*shape, dtype=dtype, device=place) for shape in shapes)
    actual = floats(with_gradients(fused, x, (h, c), precision="ieee"))
    with torch.no_grad():
        actual += floats(fused(x, (h, c), precision="ieee"))
    expected = with_gradients(exact, x.double(), (h.double(), c.double()))
    for found, truth in zip(actual, floats([expected, expected[0]]), strict=True):
        assert found.dtype == dtype
        bound = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 4) * truth.abs().max()
        assert (found - truth).abs().max() <= bound


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (1, 7), (3, 2), (9, 5)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_16_bit_inference_in_short_and_long_calls(dtype, steps, batch, layout):
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 21}
    stock, fused = twins("LSTM", 35, 37, dtype=dtype, **options)
    if layout == "columns":
        fused.weight_hh_l1.data = fused.weight_hh_l1.data.T.contiguous().T
    x, state = randn(steps, batch, 35, dtype=dtype), fused.zero_state(batch + 2)
    with torch.no_grad():
        y, _ = fused(x, state, inplace=True, slots=range(2, batch + 2))
        expected = stock.double()(x.double())
    actual = y, tuple(part[:, 2:] for part in state)
    for found, truth in zip(floats(actual), floats(expected), strict=True):
        assert (found - truth).abs().max() <= 4 * torch.finfo(dtype).eps * truth.abs().max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("steps", [1, 20])
def test_16_bit_peepholes(dtype, steps):
    _, fused = twins("LSTM", 5, 19, dtype=dtype)
    x, peepholes = randn(steps, 2, 5, dtype=dtype), randn(1, 19, 3, dtype=dtype).transpose(1, 2)
    with torch.no_grad():
        found = fused(x, peepholes=peepholes)[0]
        truth = fused.double()(x.double(), peepholes=peepholes.double())[0]
    assert (found - truth).abs().max() <= 4 * torch.finfo(dtype).eps * truth.abs().max()


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_cpu_autocast(kind):
    stock, fused = twins(kind, 3, 4, dtype=torch.float32)
    x = torch.randn(5, 2, 3) if kind == "LSTM" else torch.randn(2, 3)
    exact = with_gradients(stock, x)
    for given in (x, x.bfloat16()):
        with torch.autocast("cpu", torch.bfloat16):
            results, gradients = with_gradients(fused, given)
        # The stock LSTM is not called here: its bfloat16 needs a recent CPU.
        dtype = torch.bfloat16 if kind == "LSTM" else given.dtype
        assert {t.dtype for t in floats(results)} == {dtype}
        assert {t.dtype for t in gradients} == {torch.float32}
        assert_same((results, gradients), exact, rtol=0.02, atol=0.02, check_dtype=False)
    with torch.autocast("cpu", torch.bfloat16):
        assert floats(fused.double()(x.double()))[0].dtype == torch.float64


@on_each_device
def test_autocast_takes_back_its_own_state(place):
    stock, fused = twins("LSTM", 3, 4, dtype=torch.float32, device=place)
    x = torch.randn(6, 2, 3, device=place)
    with torch.autocast(place, torch.float16):
        y, _ = fused(x[3:], fused(x[:3])[1])
    assert_same(y, stock(x)[0][3:].half(), rtol=0, atol=4e-3)


@on_each_device
@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_tf32_switches(place, kind, request):
    stock, fused = twins(kind, 256, 256, dtype=torch.float32, device=place)
    x = torch.randn(4, 32, 256, device=place)[slice(None) if kind == "LSTM" else 0]
    switch = torch.backends.cudnn.rnn if kind == "LSTM" else torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    for precision in ("tf32", "ieee"):
        switch.fp32_precision = precision
        assert_same(fused(x), fused(x, precision=precision), rtol=0, atol=0)
        assert flt._kernels.allows_tf32("rnn" if kind == "LSTM" else "matmul") == (
            precision == "tf32"
        )
    assert_same(fused(x), stock.double()(x.double()), rtol=0, atol=2e-6, check_dtype=False)


@on_each_device
def test_16_bit_modules_carry_a_float32_cell_state(place):
    stock, fused = twins("LSTM", 3, 4, dtype=torch.bfloat16, device=place)
    x, state = torch.randn(20, 2, 3, device=place).bfloat16(), fused.zero_state(2)
    with torch.no_grad():
        for frame in x.split(1):
            fused(frame, state, inplace=True)
    assert [part.dtype for part in state] == [torch.bfloat16, torch.float32]
    assert_same(state, stock.double()(x.double())[1], rtol=0, atol=0.01, check_dtype=False)
