"""Called the stock way, the modules do what the stock modules do."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch_support import (
    assert_same,
    floats,
    on_each_device,
    randn,
    twins,
    with_gradients,
)

import fused_lstm.torch as flt

CONFIGS = [
    {},
    {"bias": False, "batch_first": True},
    {"num_layers": 3, "bidirectional": True},
    {"num_layers": 2, "proj_size": 3, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "proj_size": 2, "bias": False},
    {"num_layers": 2, "dropout": 1.0},
]


def state_for(module, *batch, **kwargs):
    cells = module.num_layers * (1 + module.bidirectional)
    sizes = module.proj_size or module.hidden_size, module.hidden_size
    return tuple(randn(cells, *batch, size, **kwargs) for size in sizes)


@on_each_device
@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("form", ["batched", "unbatched", "sorted", "unsorted", "no rows"])
@pytest.mark.parametrize("stateful", [False, True])
def test_lstm_matches(place, config, form, stateful):
    stock, fused = twins("LSTM", 5, 7, device=place, **config)
    batch = {"unbatched": (), "no rows": (0,)}.get(form, (4,))
    x = randn(*((*batch, 6) if stock.batch_first else (6, *batch)), 5, device=place)
    if form in ("sorted", "unsorted"):
        lengths = [6, 4, 4, 1] if form == "sorted" else [2, 5, 1, 3]
        x = pack_padded_sequence(x, lengths, stock.batch_first, enforce_sorted=form == "sorted")
    hx = state_for(stock, *batch, device=place) if stateful else None
    before = copy.deepcopy(hx)
    expected = with_gradients(stock, x, hx)
    assert_same(with_gradients(fused, x, hx), expected)
    with torch.inference_mode():
        results = fused(x, hx)
    assert_same(results, expected[0])
    assert type(results[0]) is type(expected[0][0])
    assert_same(hx, before)


@on_each_device
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(), (3,), (0,)])
@pytest.mark.parametrize("stateful", [False, True])
def test_cell_matches(place, bias, batch, stateful):
    stock, fused = twins("LSTMCell", 5, 7, bias, device=place)
    x = randn(*batch, 5, device=place)
    hx = (randn(*batch, 7, device=place), randn(*batch, 7, device=place)) if stateful else None
    before = copy.deepcopy(hx)
    assert_same(with_gradients(fused, x, hx), with_gradients(stock, x, hx))
    with torch.no_grad():
        assert_same(fused(x, hx), stock(x, hx))
    assert_same(hx, before)


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_same_arguments_initial_values_and_repr(kind):
    modules = []
    for library in (nn, flt):
        torch.manual_seed(3)
        modules.append(getattr(library, kind)(4, 6, bias=False))
    stock, fused = modules
    assert list(fused.state_dict()) == list(stock.state_dict())
    assert_same(fused.state_dict(), stock.state_dict())
    assert repr(fused) == repr(stock)
    stock_class = nn.RNNBase if kind == "LSTM" else nn.LSTMCell
    expected, actual = (
        [(p.name, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (stock_class, type(fused))
    )
    assert actual == [pair for pair in expected if pair[0] != "mode"]


X, H = torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)
PACKED = pack_padded_sequence(X, [5, 3])
MISUSES = {
    "rank 1": ("LSTM", X[0, 0]),
    "rank 4": ("LSTM", X[None]),
    "width": ("LSTM", X[..., :2]),
    "no steps": ("LSTM", X[:0]),
    "dtype": ("LSTM", X.double()),
    "integers": ("LSTM", X.long()),
    "device": ("LSTM", X.to("meta")),
    "h dtype": ("LSTM", X, (H.double(), H)),
    "c dtype": ("LSTM", X, (H, H.double())),
    "h batch": ("LSTM", X, (H[:, :1], H)),
    "c width": ("LSTM", X, (H, H[..., :3])),
    "unbatched state": ("LSTM", X, (H[0], H[0])),
    "batched state": ("LSTM", X[:, 0], (H[:, :1], H[:, :1])),
    "three states": ("LSTM", X, (H, H, H)),
    "stacked state": ("LSTM", X, torch.stack([H, H])),
    "packed dtype": ("LSTM", PACKED.double()),
    "packed width": ("LSTM", pack_padded_sequence(X[..., :2], [5, 3])),
    "packed state": ("LSTM", PACKED, (H[:, :1], H[:, :1])),
    "cell rank": ("LSTMCell", X),
    "cell width": ("LSTMCell", X[0, :, :2]),
    "cell dtype": ("LSTMCell", X[0].double()),
    "cell state rank": ("LSTMCell", X[0], (H, H)),
    "cell state batch": ("LSTMCell", X[0], (H[0, :1], H[0])),
    "cell batched state": ("LSTMCell", X[0, 0], (H[0, :1], H[0, :1])),
    "cell three states": ("LSTMCell", X[0], (H[0], H[0], H[0])),
}


@pytest.mark.parametrize("misuse", MISUSES)
@pytest.mark.parametrize("gradients", [False, True])
def test_same_error_types(misuse, gradients):
    kind, *args = MISUSES[misuse]
    stock, fused = twins(kind, 3, 4, dtype=torch.float32)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        stock(*args)
    with torch.set_grad_enabled(gradients), pytest.raises(expected.type, match=r"input|hx"):
        fused(*args)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("kind", "x", "h"), [("LSTM", X, H), ("LSTMCell", X[0], H[0])])
def test_half_a_state_and_wider_input_are_refused(kind, x, h, gradients):
    module = getattr(flt, kind)(3, 4)
    with torch.set_grad_enabled(gradients):
        for hx in ((None, h), (h, None), (None, None)):
            with pytest.raises(TypeError, match="hx"):
                module(x, hx)
        with pytest.raises((RuntimeError, ValueError), match="input must be"):
            module.bfloat16()(x, (h, h))


def test_what_is_unsupported_says_so():
    with pytest.raises(NotImplementedError, match="complex64"):
        flt.LSTM(3, 4, dtype=torch.complex64)(X.to(torch.complex64))
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        module = flt.LSTMCell(3, 4)
        module.weight_ih = nn.Parameter(torch.empty(16, 3, device="xla"))
        with pytest.raises(NotImplementedError, match="CPU and CUDA devices, got xla"):
            module(torch.empty(2, 3, device="xla"))
    for module in (flt.LSTM(3, 4), flt.LSTMCell(3, 4), flt.EmbeddingDropout(3, 4)):
        with pytest.raises(NotImplementedError, match=r"torch\.jit\.script"):
            torch.jit.script(nn.ModuleList([module]))


def test_meta_device_gives_shapes():
    stock, fused = twins("LSTM", 3, 4, 2, proj_size=2, device="meta", dtype=torch.float32)
    x = X.to("meta")
    assert [t.shape for t in floats(with_gradients(fused, x))] == [
        t.shape for t in floats(with_gradients(stock, x))
    ]


@on_each_device
def test_dropout_between_layers(place):
    stock, fused = twins("LSTM", 3, 4, 2, dropout=0.5, device=place)
    x = randn(5, 1, 3, device=place).expand(5, 4000, 3)

    def seeded(module, seed):
        torch.manual_seed(seed)
        return module(x)[0]

    assert torch.equal(seeded(fused, 1), seeded(fused, 1))
    assert not torch.equal(seeded(fused, 1), seeded(fused, 2))
    assert not torch.equal(fused(x)[0], fused(x)[0])
    ours, theirs = seeded(fused, 1), seeded(stock, 1)
    error = theirs.std(1) * (2 / 4000) ** 0.5
    assert ((ours.mean(1) - theirs.mean(1)).abs() < 5 * error).all()
    assert_same(ours.std(1), theirs.std(1), rtol=0.1, atol=0)
    assert_same(fused.eval()(x), stock.eval()(x))


@on_each_device
def test_backward_in_evaluation_mode(place):
    stock, fused = twins("LSTM", 3, 4, 2, dropout=0.5)
    x = randn(5, 2, 3)
    actual = with_gradients(fused.to(place).eval(), x.to(place))
    assert_same(actual, with_gradients(stock.eval(), x), rtol=0, atol=1e-11, check_device=False)
