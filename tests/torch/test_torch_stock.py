"""Called the stock way, the modules do what the stock modules do."""

import copy
import inspect
import io
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch_support import (
    assert_same,
    converted,
    floats,
    loss_of,
    on_each_device,
    randn,
    twins,
    with_gradients,
)

import fused_lstm as fl
import fused_lstm.torch as flt

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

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


def test_recycled_memory_is_not_reused_while_a_result_holds_it():
    stock, fused = twins("LSTM", 96, 96, batch_first=True)
    fused.weight_hh_l0.data = fused.weight_hh_l0.data.T.contiguous().T
    inputs = [randn(40, 10, 96) for _ in range(3)]
    found = [with_gradients(fused, x) for x in inputs]
    assert found[0][0][0].nbytes >= fl._cpu.LEAST_RECYCLED
    assert [g.stride() for g in found[0][1][1:]] == [p.stride() for p in fused.parameters()]
    assert_same(found, [with_gradients(stock, x) for x in inputs])


@pytest.mark.parametrize("batch", [2, 2000])
def test_results_have_the_stock_layout_and_may_be_edited(batch):
    stock, fused = twins("LSTM", 5, 7, batch_first=True)
    x = randn(batch, 3, 5)
    assert [t.stride() for t in floats(fused(x))] == [t.stride() for t in floats(stock(x))]
    y, (h, c) = fused(x)
    h.detach_(), c.zero_()
    (expected,) = torch.autograd.grad(stock(x)[0].relu().sum(), x)
    assert_same(torch.autograd.grad(y.relu_().sum(), x)[0], expected)
    for part in flt.LSTMCell(5, 7, dtype=torch.float64)(x[0]):
        assert not part.detach_().requires_grad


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


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_pickle_and_deepcopy(kind):
    stock, fused = twins(kind, 3, 4)
    x, file = randn(2, 3), io.BytesIO()
    fused(x)
    torch.save(fused, file)
    file.seek(0)
    clones = torch.load(file, weights_only=False), copy.deepcopy(fused)
    fused.reset_parameters()
    for clone in clones:
        assert type(clone) is type(fused)
        assert_same(with_gradients(clone, x), with_gradients(stock, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_masks(reentrant):
    model = flt.LSTM(3, 4, 2, dropout=0.5, dtype=torch.float64)
    parametrize.register_parametrization(model, "weight_hh_l0", nn.Dropout(0.5))
    x, gradients = randn(5, 2, 3), []
    for wrapper in (lambda f, x, **_: f(x), checkpoint):
        torch.manual_seed(0)
        model.zero_grad()
        loss_of(wrapper(lambda x: model(x)[0], x, use_reentrant=reentrant)).backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_same(*gradients)


class Masked(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, weight):
        return weight * self.mask


@pytest.mark.parametrize("how", ["parametrize", "convert", "attribute", "prune"])
def test_weight_dropout(how):
    stock, fused = twins("LSTM", 3, 4)
    mask = (torch.rand(16, 4) < 0.5).double()
    x, raw = randn(5, 2, 3), fused.weight_hh_l0
    if how == "convert":
        fused = copy.deepcopy(stock)
        raw = fused.weight_hh_l0
    if how in ("parametrize", "convert"):
        parametrize.register_parametrization(fused, "weight_hh_l0", Masked(mask))
        assert isinstance(flt.convert(fused), flt.LSTM)
    elif how == "attribute":  # As AWD-LSTM does it.
        del fused._parameters["weight_hh_l0"]
        fused.weight_hh_l0 = raw * mask
    else:
        prune.custom_from_mask(fused, "weight_hh_l0", mask)
    fused.flatten_parameters()
    stock.weight_hh_l0.data *= mask
    for module in (stock, fused):
        loss_of(module(x)).backward()
    assert_same(raw.grad, stock.weight_hh_l0.grad * mask)
    if how in ("parametrize", "convert"):
        assert_same(copy.deepcopy(fused.to("cpu"))(x), stock(x))
        parametrize.remove_parametrizations(fused, "weight_hh_l0")
        assert type(fused) is flt.LSTM
        assert_same(fused(x), stock(x))


def test_edits_to_the_weights_are_seen():
    stock, fused = twins("LSTM", 3, 4)
    x = randn(5, 2, 3)
    fused(x)
    for module in (stock, fused):
        module.weight_hh_l0.data.mul_(2)
        module.bias_ih_l0.data = module.bias_ih_l0.data + 1
        module.weight_ih_l0 = nn.Parameter(module.weight_ih_l0.detach().T.contiguous().T * 3)
        module.bias_hh_l0.requires_grad_(False)
    assert_same(with_gradients(fused, x), with_gradients(stock, x))
    others = {name: torch.randn_like(p) for name, p in stock.named_parameters()}
    assert_same(*(torch.func.functional_call(m, others, (x,)) for m in (fused, stock)))


def test_editing_a_weight_before_backward_is_an_error():
    module = flt.LSTM(3, 4)
    y, _ = module(X)
    with torch.no_grad():
        module.weight_hh_l0 += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_convert_keeps_modules_parameters_and_hooks():
    class Custom(nn.LSTM):
        pass

    shared, calls = nn.LSTM(3, 4, 2), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.ModuleList([shared, nn.Sequential(nn.LSTMCell(3, 4)), shared, Custom(3, 4)]).eval()
    parameters, expected = list(model.parameters()), (shared(X), model[1](X[0]))
    assert flt.convert(model) is model
    assert [type(m) for m in (shared, model[1][0], model[3])] == [flt.LSTM, flt.LSTMCell, Custom]
    assert model[0] is model[2] is shared
    assert not shared.training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same((shared(X), model[1](X[0])), expected)
    assert len(calls) == 2
    assert type(converted(nn.LSTM(3, 4))) is flt.LSTM


def test_strided_inputs_states_and_upstream_gradients():
    stock, fused = twins("LSTM", 3, 4, 2)
    x, h, c = randn(3, 2, 5).permute(2, 1, 0), randn(2, 2, 8)[..., ::2], randn(4).expand(2, 2, 4)
    negated = torch.randn(5, 2, 4, dtype=torch.complex128).conj().imag
    for dy in (randn(4, 2, 5).permute(2, 1, 0), randn(1).expand(5, 2, 4), negated):
        found = [torch.autograd.grad(m(x, (h, c))[0], (x, h, c), dy) for m in (fused, stock)]
        assert_same(*found)
    assert_same(fused(negated[..., :3]), stock(negated[..., :3]))
    assert not torch.autograd.grad(fused(x)[0].sgn().sum(), x)[0].any()


def test_lengths_below_the_padded_length_leave_zeros():
    stock, fused = twins("LSTM", 3, 4, bidirectional=True)
    x, lengths = randn(6, 2, 3), [2, 4]
    packed, state = stock(pack_padded_sequence(x, lengths, enforce_sorted=False))
    assert_same(fused(x, lengths=lengths), (pad_packed_sequence(packed, total_length=6)[0], state))


@pytest.mark.parametrize("hidden", [16, 19])
def test_saturated_gates_are_zero_and_not_nan(hidden):
    module = flt.LSTM(1, hidden)
    nn.init.constant_(module.bias_ih_l0, -100)
    for tensor in floats(with_gradients(module, torch.zeros(3, 2, 1))):
        assert tensor.abs().max() < 1e-30


def test_more_than_65535_steps():
    stock, fused = twins("LSTM", 1, 2, dtype=torch.float32)
    x = torch.randn(70_000, 1, 1, requires_grad=True)
    y, _ = fused(x)
    tail = stock(x[-200:])[0][-10:]
    assert_same(y[-10:], tail)
    assert_same(*(torch.autograd.grad(part.sum(), x)[0] for part in (y[-10:], tail)))


@pytest.mark.slow
@torch.no_grad()
def test_more_than_2_to_the_31_elements():
    stock, fused = twins("LSTM", 2**15, 1, dtype=torch.float32)
    x = (torch.randn(2**15) / 200).expand(2**16 + 1, 1, -1)
    assert_same(fused(x)[0][-1], stock(x[:300])[0][-1], rtol=0, atol=1e-4)


def test_threads_share_a_module():
    stock, fused = twins("LSTM", 3, 4)
    inputs = [randn(steps, 2, 3) for steps in range(1, 9)] * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(partial(with_gradients, fused), inputs))
    assert_same(found, [with_gradients(stock, x) for x in inputs])


def test_a_graph_is_freed_without_the_garbage_collector():
    module, saved = flt.LSTM(3, 4, 2, dropout=0.1), []

    def keep(tensor):
        saved.append(weakref.ref(copied := tensor.detach()))
        return copied

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = module(X, module.zero_state(2), inplace=True)
    assert all(reference() is not None for reference in saved)
    del results
    assert saved
    assert all(reference() is None for reference in saved)


def test_the_package_alone_does_not_import_torch():
    script = "import sys, fused_lstm; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
