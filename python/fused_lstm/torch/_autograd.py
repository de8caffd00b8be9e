"""Gradients in eager mode. These functions cost a fraction of what a custom operator does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_lstm._options import Tokens
from fused_lstm.torch import _kernels, _unfused
from fused_lstm.torch._call import WEIGHTS, C, Call, H, Inputs, Pair, Results, X

STEP = Call(precision="matmul", output="none")
"""What `LSTMCell` asks for."""


def kernel_suffices(upstream: Sequence[Tensor | None]) -> bool:
    """Not for a gradient that is differentiated again, nor for a batch of them under vmap."""
    if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
        return False
    return all(map(torch._C._has_storage, [g for g in upstream if g is not None]))


def unfused_gradients(
    function: Callable[[Inputs], Sequence[Tensor | None]],
    inputs: Inputs,
    upstream: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Runs `function` again, in ordinary operations, and has autograd differentiate that."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial where inputs are tied, or one has another in its
        # history, as a carried state has the weights.
        inputs = [t.view_as(t) if needed else t for t, needed in zip(inputs, needs, strict=True)]
        results = function(inputs)
    pairs = [
        (result, gradient)
        for result, gradient in zip(results, upstream, strict=True)
        if gradient is not None and result is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, given = zip(*pairs, strict=True)
    wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in needs]


def _readable(upstream: Sequence[Tensor | None]) -> Any:
    """Autograd has lazy zeros and lazy negation, which DLPack cannot describe."""
    return tuple([None if g is None or g._is_zerotensor() else g.resolve_neg() for g in upstream])


def _with_tokens(tokens: Tokens | None, inputs: Inputs) -> Inputs:
    return inputs if tokens is None else (tokens._replace(table=inputs[X]), *inputs[1:])


def _gradients(
    call: Call,
    tokens: Tokens | None,
    inputs: Inputs,
    tape: Tensor,
    upstream: Results,
    needs: Sequence[bool],
) -> list[Any]:
    if kernel_suffices(upstream):
        inputs = _with_tokens(tokens, inputs)
        return _kernels.backward(call, inputs, tape, _readable(upstream), needs)
    return unfused_gradients(
        lambda inputs: _unfused.lstm(call, _with_tokens(tokens, inputs)), inputs, upstream, needs
    )


def save(ctx: Any, call: Call, tokens: Tokens | None, tape: Tensor, inputs: Inputs) -> None:
    ctx.call, ctx.tokens = call, tokens
    ctx.save_for_backward(tape, *inputs)
    ctx.set_materialize_grads(False)


class FusedLstm(torch.autograd.Function):
    """Takes the `Inputs`, with the table in place of any tokens, and returns the `Results`."""

    @staticmethod
    def forward(ctx: Any, call: Call, tokens: Tokens | None, inplace: bool, *inputs: Any) -> Any:
        final, saved = None, inputs
        if inplace:
            final = inputs[H], inputs[C]
            saved = (*inputs[:H], *gathered(final, call.slots), *inputs[WEIGHTS:])
        given = _with_tokens(tokens, inputs)
        tape = _kernels.empty_tape(call, given)
        y, h, c, cells = _kernels.forward(call, given, tape, final)
        save(ctx, call, tokens, tape, saved)
        return (y, None, None, cells) if inplace else (y, h, c, cells)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        tape, *inputs = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        return None, None, None, *_gradients(ctx.call, ctx.tokens, inputs, tape, upstream, needs)


def gathered(state: Pair, slots: Tensor | None) -> Pair:
    """A copy of the rows that a call starts from."""
    h, c = state
    if slots is None:
        return h.clone(), c.clone()
    slots = slots.clamp(0, h.shape[1] - 1)  # A bad slot is for the kernel to report.
    return h.index_select(1, slots), c.index_select(1, slots)


def one_step(inputs: Inputs) -> Inputs:
    x, _, h, c = inputs[:WEIGHTS]
    if h is None:
        return (x[None], *inputs[1:])
    return (x[None], None, h[None], c[None], *inputs[WEIGHTS:])


def step(call: Call, inputs: Inputs, record: bool) -> tuple[Tensor, Tensor, Any]:
    """`_kernels.forward` for x, h and c without their first axis. The results are not views."""
    x, weight_hh = inputs[X], inputs[WEIGHTS + 1]
    batch, _ = x.shape
    h = x.new_empty(batch, weight_hh.shape[1])
    c = torch.empty_like(h)
    sequence = one_step(inputs)
    tape = _kernels.empty_tape(call, sequence) if record else None
    _kernels.forward(call, sequence, tape, (h[None], c[None]))
    return h, c, tape


class FusedLstmCell(torch.autograd.Function):
    """`step`. Views around `FusedLstm` would add five nodes to the graph for each step."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Any:
        h, c, tape = step(call, inputs, True)
        save(ctx, call, None, tape, inputs)
        return h, c

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        tape, *inputs = ctx.saved_tensors
        dh, dc = [None if gradient is None else gradient[None] for gradient in upstream]
        needs = ctx.needs_input_grad[1:]
        found = _gradients(ctx.call, None, one_step(inputs), tape, (None, dh, dc, None), needs)
        return None, *[None if g is None else g[0] for g in found[:WEIGHTS]], *found[WEIGHTS:]


class FusedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tokens, batch_first: bool, table: Tensor) -> Tensor:
        # Backward reads only the table's shape, so the table may change in between.
        ctx.tokens, ctx.batch_first = tokens, batch_first
        return _kernels.embed(tokens, batch_first)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        tokens, call = ctx.tokens, Call(batch_first=ctx.batch_first)
        if not kernel_suffices(upstream):
            (dtable,) = unfused_gradients(
                lambda inputs: [_unfused.embed(tokens._replace(table=inputs[0]), call)],
                [tokens.table],
                upstream,
                [True],
            )
            return None, None, dtable
        (dx,) = _readable(upstream)
        return (
            None,
            None,
            None if dx is None else _kernels.embed_backward(tokens, ctx.batch_first, dx),
        )
