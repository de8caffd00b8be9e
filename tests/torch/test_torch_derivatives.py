"""First and second derivatives against finite differences, and the transforms of torch.func."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence
from torch_support import assert_same, floats, loss_of, on_each_device, randn, twins

import fused_lstm.torch as flt


def as_function(module, call, *shapes):
    """`call(module, *tensors)` as a function of the tensors and the parameters, and a point."""
    names, parameters = zip(*module.double().named_parameters(), strict=True)

    def function(*tensors):
        torch.manual_seed(0)
        given = dict(zip(names, tensors[len(shapes) :], strict=True))

        def bound(*args, **kwargs):
            return functional_call(module, given, args, kwargs)

        return tuple(t for t in floats(call(bound, *tensors[: len(shapes)])) if t.requires_grad)

    device = parameters[0].device
    return function, (*(randn(*shape, device=device) for shape in shapes), *parameters)


def every_option(lstm, x, h, c, static):
    return lstm(
        x,
        (h, c),
        static=static,
        lengths=[3, 2],
        mask=[[1, 1], [0, 1], [1, 1]],
        reset=[[0, 0], [0, 1], [0, 0]],
        cells=True,
        dropout=flt.Dropout(0.2, 0.2, 0.2, 0.2),
    )


def packed(lstm, x):
    return lstm(pack_padded_sequence(x, [1, 3], enforce_sorted=False))


def chained(module, x, h):
    """h and c are one tensor at first, and then have the weights in their history."""
    results = module(x, (h, h))
    return module(x, results[1] if isinstance(results[1], tuple) else results)


CALLS = {
    "stock": lambda: (
        flt.LSTM(2, 3, 2, dropout=0.3, bidirectional=True, proj_size=2, batch_first=True),
        lambda lstm, x, h, c: lstm(x, (h, c)),
        *((2, 3, 2), (4, 2, 2), (4, 2, 3)),
    ),
    "options": lambda: (flt.LSTM(3, 2, 2), every_option, (3, 2, 2), (2, 2, 2), (2, 2, 2), (2, 1)),
    "packed": lambda: (flt.LSTM(2, 2, bias=False), packed, (3, 2, 2)),
    "chained": lambda: (flt.LSTM(2, 2), chained, (2, 2, 2), (1, 2, 2)),
    "cell": lambda: (flt.LSTMCell(2, 3), chained, (2, 2), (2, 3)),
    "tokens": lambda: (
        flt.LSTM(2, 2),
        lambda lstm, table: lstm(flt.Tokens(ids(table), table, 0.3), output="last"),
        (4, 2),
    ),
}


def ids(like):
    return torch.tensor([[0, 1], [2, 1], [0, 3]], device=like.device)


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_gradcheck_and_gradgradcheck(place, name):
    torch.manual_seed(0)
    module, *rest = CALLS[name]()
    function, point = as_function(module.to(place), *rest)
    assert gradcheck(function, point, check_batched_grad=True)
    assert gradgradcheck(function, point, fast_mode=True)
    # gradgradcheck compares the unfused first derivative only with its own derivative.
    once, twice = (
        torch.autograd.grad(loss_of(function(*point)), point, create_graph=create_graph)
        for create_graph in (False, True)
    )
    assert_same(twice, once)


@on_each_device
def test_embedding_gradcheck_and_gradgradcheck(place):
    module = flt.EmbeddingDropout(4, 3, p=0.4, batch_first=False, device=place)
    function, point = as_function(module, lambda embed: embed(ids(module.weight)).sin())
    assert gradcheck(function, point, check_batched_grad=True)
    assert gradgradcheck(function, point)


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_gradient_penalty_matches_stock(kind):
    x, found = randn(4, 3), []
    for module in twins(kind, 3, 5):
        (dx,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
        found.append(torch.autograd.grad(dx.square().sum(), [x, *module.parameters()]))
    assert_same(*found)


def test_function_transforms():
    stock, fused = twins("LSTM", 3, 4, 2)
    x, tangent = randn(5, 2, 3).detach(), randn(5, 2, 3).detach()
    jacobian = torch.autograd.functional.jacobian(lambda x: stock(x)[0], x)

    def outputs(x):
        return fused(x)[0]

    assert_same(torch.func.jacrev(outputs)(x), jacobian)
    assert_same(torch.func.jvp(outputs, (x,), (tangent,))[1], (jacobian * tangent).sum((3, 4, 5)))
    assert_same(torch.vmap(outputs, 1, 1)(x), stock(x)[0])
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = outputs(torch.autograd.forward_ad.make_dual(x, tangent))
        found = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert_same(found, (jacobian * tangent).sum((3, 4, 5)))


def test_per_sample_gradients_with_dropout():
    module, x = flt.LSTM(3, 4, 2, dropout=0.5, dtype=torch.float64), randn(2, 5, 3).detach()

    def loss(parameters, sequence):
        torch.manual_seed(0)
        return loss_of(functional_call(module, parameters, (sequence,)))

    parameters = dict(module.named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 0), randomness="same")(parameters, x)
    expected = torch.autograd.grad(loss(parameters, x[1]), [*parameters.values()])
    assert_same(tuple(gradient[1] for gradient in found.values()), expected)
