"""The drop-in for `nn.Embedding`, with word-type dropout."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from fused_lstm._options import Scope, Tokens
from fused_lstm.torch import _arguments, _dispatch, _recording, _unfused
from fused_lstm.torch._call import Call, SparseTokens


class EmbeddingDropout(nn.Embedding):
    """`nn.Embedding` that zeroes whole word types in training, and scales the rest by 1/(1-p).

    Args:
        num_embeddings, embedding_dim, padding_idx, *args, **kwargs: As for `nn.Embedding`.
        p: The probability of dropping a word.
        batch_first: Whether ids are [batch, steps] or [steps, batch]. The "sequence" scope needs
            it, since a wrong guess would silently tie the masks across the wrong axis.
        scope: Which occurrences of a word go or stay together: those in one "sequence", those in
            the whole "batch", or none, with each "token" drawing for itself.
    """

    __prepare_scriptable__ = _recording.refuse_scripting

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *args: Any,
        p: float = 0.0,
        batch_first: bool | None = None,
        scope: Scope = "sequence",
        **kwargs: Any,
    ) -> None:
        if isinstance(padding_idx, float):
            raise TypeError(f"padding_idx must be an integer; for a rate, write p={padding_idx}")
        super().__init__(num_embeddings, embedding_dim, padding_idx, *args, **kwargs)
        self.p, self.batch_first, self.scope = p, batch_first, scope
        self._check_dropout()

    @classmethod
    def from_pretrained(
        cls,
        *args: Any,
        p: float = 0.0,
        batch_first: bool | None = None,
        scope: Scope = "sequence",
        **kwargs: Any,
    ) -> Self:
        """As `nn.Embedding.from_pretrained`, with the constructor's dropout arguments."""
        module: Self = super().from_pretrained(*args, **kwargs)  # type: ignore[no-untyped-call]
        module.p, module.batch_first, module.scope = p, batch_first, scope
        module._check_dropout()
        return module

    def _check_dropout(self) -> None:
        _arguments.check_scope(self.scope)
        p = _arguments.check_rate("p", self.p)
        if p and self.scope == "sequence" and self.batch_first is None:
            raise TypeError("EmbeddingDropout needs batch_first=True or False to drop by sequence")

    def extra_repr(self) -> str:
        dropout = f"p={self.p}, batch_first={self.batch_first}, scope={self.scope!r}"
        return f"{super().extra_repr()}, {dropout}"

    def tokens(self, ids: Tensor) -> Tokens:
        """An input for `LSTM`, which then gathers, drops and projects each distinct word once.

        The ids are in the LSTM's axis order.
        """
        if self.max_norm is not None or self.scale_grad_by_freq:
            raise NotImplementedError("tokens() does not support max_norm or scale_grad_by_freq")
        return self._tokens(ids)

    def _tokens(self, ids: Tensor) -> Tokens:
        kind = SparseTokens if self.sparse else Tokens
        p = self.p if self.training else 0.0
        return kind(ids, self.weight, p, None, self.scope, self.padding_idx)

    def forward(self, input: Tensor) -> Any:
        """One axis is one sequence. Axes after the second count as further steps."""
        if not isinstance(input, Tensor):
            return _recording.as_leaf(self, input)
        if not self.training or self.p == 0:
            return super().forward(input)
        self._check_dropout()
        if input.dtype not in (torch.int64, torch.int32):
            raise RuntimeError(f"ids must be int64 or int32, got {input.dtype}")
        if input.dim() == 2:
            return self._drop(input, bool(self.batch_first))
        if input.dim() < 2:
            return self._drop(input.reshape(1, -1), True).view(*input.shape, self.embedding_dim)
        axis = 0 if self.batch_first else 1
        rows = input.movedim(axis, 0)
        x = self._drop(rows.flatten(1), True)
        return x.view(*rows.shape, self.embedding_dim).movedim(0, axis).contiguous()

    def _drop(self, ids: Tensor, batch_first: bool) -> Tensor:
        tokens = self._tokens(ids)
        table = tokens.table
        _arguments.check_supported(table)
        if ids.device != table.device:
            raise RuntimeError(f"ids must be on {table.device} like the weight, got {ids.device}")
        tokens = _arguments.settled_tokens(tokens, True)
        if self.max_norm is not None or self.scale_grad_by_freq:
            return _unfused.drop_words(super().forward(ids), tokens, Call(batch_first=batch_first))
        return _dispatch.embed(tokens, batch_first)
