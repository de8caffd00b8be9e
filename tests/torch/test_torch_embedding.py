"""EmbeddingDropout."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch_support import assert_same, loss_of, on_each_device, with_gradients

import fused_lstm.torch as flt


def kept_words(x):
    return x.detach().ne(0).any(-1)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "stock_options",
    [{}, {"sparse": True}, {"padding_idx": -2}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}],
    ids=str,
)
def test_is_the_stock_embedding_times_a_mask(place, dtype, stock_options):
    torch.manual_seed(0)
    stock = nn.Embedding(20, 6, device=place, dtype=dtype, **stock_options)
    nn.init.normal_(stock.weight)
    fused = flt.EmbeddingDropout.from_pretrained(
        stock.weight.detach().clone(), False, p=0.5, batch_first=True, **stock_options
    )
    ids = torch.randint(20, (4, 9), device=place)
    x = fused(ids)
    expected = stock(ids) * 2 * kept_words(x)[..., None]
    assert 0 < kept_words(x).sum() < ids.numel()
    assert_same(x, expected)
    for result in (x, expected):
        result.backward(torch.arange(6, device=place).to(dtype).expand_as(x))
    assert fused.weight.grad.is_sparse == stock.sparse
    assert_same(fused.weight.grad.to_dense(), stock.weight.grad.to_dense())
    assert_same(fused.eval()(ids), stock(ids))


@on_each_device
@pytest.mark.parametrize("batch_first", [False, True])
def test_scopes(place, batch_first):
    sentence = torch.tensor([0, 1, 2, 0, 3], device=place)  # the dog and the cat

    def kept(scope, rows=2000):
        torch.manual_seed(0)
        module = flt.EmbeddingDropout(4, 3, p=0.3, batch_first=batch_first, scope=scope).to(place)
        ids = sentence.expand(rows, 5)
        return kept_words(module(ids)) if batch_first else kept_words(module(ids.T)).T

    by_sequence, by_batch, by_token = map(kept, ("sequence", "batch", "token"))
    assert torch.equal(by_sequence[:, 0], by_sequence[:, 3])
    assert (by_batch == by_batch[0]).all()
    assert not torch.equal(by_token[:, 0], by_token[:, 3])
    for flags in (by_sequence, by_token):
        assert (flags.float().mean(0) - 0.7).abs().max() < 0.05


@pytest.mark.parametrize("shape", [(), (7,), (0, 3), (30, 40, 5)])
@pytest.mark.parametrize("batch_first", [False, True])
def test_any_number_of_axes(shape, batch_first):
    torch.manual_seed(1)
    module = flt.EmbeddingDropout(1, 2, p=0.5, batch_first=batch_first)
    x = module(torch.zeros(shape, dtype=torch.int32))
    assert x.shape == (*shape, 2)
    if len(shape) == 3:
        rows = kept_words(x).movedim(0 if batch_first else 1, 0).flatten(1)
        assert (rows == rows[:, :1]).all()
        assert rows.any()
        assert not rows.all()


def test_masks_follow_manual_seed_on_every_path():
    module = flt.EmbeddingDropout(100, 4, p=0.5, batch_first=True, dtype=torch.float64)
    ids = torch.arange(100).view(4, 25)

    def seeded(seed, call):
        torch.manual_seed(seed)
        return kept_words(call(ids))

    expected = seeded(1, module)
    for call in (copy.deepcopy(module).half(), pickle.loads(pickle.dumps(module))):
        assert torch.equal(seeded(1, call), expected)
    with torch.no_grad():
        assert torch.equal(seeded(1, module), expected)
    assert not torch.equal(seeded(2, module), expected)
    assert not torch.equal(module(ids), module(ids))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_thousand_padding_ids_give_no_gradient(sparse):
    module = flt.EmbeddingDropout(5, 3, 2, p=0.1, batch_first=True, sparse=sparse)
    module(torch.full((10, 100), 2)).sum().backward()
    assert not module.weight.grad.to_dense().any()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_tokens_and_tied_weights(sparse, training):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = flt.EmbeddingDropout(11, 4, 0, p=0.4, batch_first=True, sparse=sparse)
            self.lstm = flt.LSTM(4, 4, batch_first=True)
            self.head = nn.Linear(4, 11)
            self.head.weight = self.embedding.weight

        def forward(self, ids, how):
            torch.manual_seed(0)
            if how == "stock":
                kept = kept_words(self.embedding(ids))[..., None]
                x = nn.functional.embedding(ids, self.head.weight, 0)
                x = x * kept / 0.6 if training else x
            else:
                x = self.embedding.tokens(ids) if how == "tokens" else self.embedding(ids)
            return self.head(self.lstm(x)[0])

    model, ids = Model().double().train(training), torch.randint(11, (3, 8))
    expected = with_gradients(model, ids, "stock")
    for how in ("tokens", "embedded"):
        assert_same(with_gradients(model, ids, how), expected)


def test_sparse_adam_touches_only_the_words_used():
    embedding = flt.EmbeddingDropout(50, 4, p=0.1, batch_first=False, sparse=True)
    before, ids = embedding.weight.detach().clone(), torch.tensor([[3, 7]]).repeat(4, 20)
    loss_of(flt.LSTM(4, 2)(embedding.tokens(ids))).backward()
    torch.optim.SparseAdam(embedding.parameters()).step()
    assert (embedding.weight != before).any(1).nonzero().flatten().tolist() == [3, 7]


def test_errors():
    with pytest.raises(TypeError, match="batch_first"):
        flt.EmbeddingDropout(5, 3, p=0.1)
    with pytest.raises(TypeError, match=r"p=0\.1"):
        flt.EmbeddingDropout(5, 3, 0.1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        flt.EmbeddingDropout(5, 3, p=1.5, batch_first=True)
    with pytest.raises(ValueError, match="scope"):
        flt.EmbeddingDropout(5, 3, scope="word")
    module = flt.EmbeddingDropout(5, 3, p=0.1, scope="batch")
    for training in (True, False):
        with pytest.raises(IndexError):
            module.train(training)(torch.tensor([[5]]))
        with pytest.raises(RuntimeError):
            module(torch.tensor([[1.0]]))
