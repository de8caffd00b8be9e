"""The custom operators, torch.compile, torch.export, TorchScript tracing and ONNX."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode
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

import fused_lstm.torch as flt

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch, tmp_path_factory):
    """The caches on disk would not notice an edit to an operator's gradient."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
    torch.manual_seed(0)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fused_lstm":
            self.calls[func.name()] = func, args
        return func(*args, **kwargs or {})


@on_each_device
@pytest.mark.parametrize("plain", [True, False])
def test_opcheck(place, plain):
    ids = torch.randint(9, (2, 3), device=place)
    with Recording() as recording:
        if plain:
            with_gradients(flt.LSTM(3, 4, device=place), torch.randn(5, 2, 3, device=place))
        else:
            module = flt.LSTM(5, 4, 2, True, True, 0.5, True, 2, place, torch.float64)
            x = flt.Tokens(ids, randn(9, 3, device=place), 0.5)
            hx = randn(4, 2, 2, device=place), randn(4, 2, 4, device=place)
            extras = {"static": randn(2, 2, device=place), "lengths": [3, 2], "cells": True}
            loss = loss_of(module(x, hx, reset=ids > 4, **extras))
            for create_graph in (False, True):
                torch.autograd.grad(loss, x.table, retain_graph=True, create_graph=create_graph)
    assert len(recording.calls) == (2 if plain else 4)
    for name, (operator, args) in recording.calls.items():

        def fresh(tensor, learns=name == "fused_lstm::lstm"):
            return tensor.detach().requires_grad_(learns and tensor.is_floating_point())

        torch.library.opcheck(
            operator, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args)
        )


@pytest.mark.parametrize("autocast", [False, True])
def test_a_gpu_gets_16_bits_a_float32_cell_state_and_a_seed_of_its_own(autocast, request):
    """On fake tensors, so it needs no GPU."""
    module = flt.LSTM(3, 4, 2, dropout=0.5, device="meta")
    like = {"device": "cuda:0", "dtype": torch.float32 if autocast else torch.float16}
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    torch.set_autocast_enabled("cuda", autocast)
    with torch._subclasses.FakeTensorMode(), torch.no_grad(), Recording() as recording:
        weights = {name: torch.empty(p.shape, **like) for name, p in module.named_parameters()}
        x, h, c = (torch.empty(2, 2, size, **like) for size in (3, 4, 4))
        results = torch.func.functional_call(module, weights, (x, (h, c)))
    tensors, _, _, *fields = recording.calls["fused_lstm::lstm"][1]
    call = flt._call.Call(*fields)
    assert [t.dtype for t in tensors[:4]] == [torch.half, torch.half, torch.float, torch.half]
    assert (call.seed.device, call.precision) == (x.device, "rnn")
    assert {(t.dtype, t.device) for t in floats(results)} == {(torch.half, x.device)}


@on_each_device
def test_one_compiled_graph_serves_every_length_and_batch(place):
    stock, fused = twins("LSTM", 3, 4, 2, bidirectional=True, batch_first=True, device=place)
    compiled = torch.compile(fused, fullgraph=True, dynamic=True)
    for steps, batch in ((7, 5), (2, 9), (30, 200)):
        x = randn(batch, steps, 3, device=place)
        hx = randn(4, batch, 4, device=place), randn(4, batch, 4, device=place)
        with torch.compiler.set_stance("default" if steps == 7 else "fail_on_recompile"):
            assert_same(with_gradients(compiled, x, hx), with_gradients(stock, x, hx))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = flt.EmbeddingDropout(11, 4, p=0.3, batch_first=False)
        self.lstm = flt.LSTM(4, 4, 2, dropout=0.3)
        self.cell = flt.LSTMCell(4, 3)

    def forward(self, ids, state, slots, lengths):
        dropout = flt.Dropout(recurrent=0.2)
        extras = {"slots": slots, "lengths": lengths, "dropout": dropout, "output": "last"}
        last, _ = self.lstm(self.embedding.tokens(ids), state, inplace=True, **extras)
        return self.cell(last, self.cell(self.lstm(self.embedding(ids))[0][-1]))


@on_each_device
def test_compiled_extras_and_masks_match_eager(place):
    model = LanguageModel().to(place, torch.float64)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    ids = torch.randint(11, (6, 2), device=place)
    slots, lengths = torch.tensor([[3, 1], [6, 4]], device=place)
    found = []
    for module in (compiled, model):
        torch.manual_seed(0)
        state = model.lstm.zero_state(5)
        found.append([[with_gradients(module, ids, state, slots, lengths) for _ in "ab"], state])
    assert_same(*found)
    assert state[0][:, 3].all()


def test_compiled_chunks_of_a_stream_share_one_backward_and_one_graph():
    module, x = flt.LSTM(3, 4, 2, dtype=torch.float64), randn(5, 2, 3)

    def chunk(state, offset):
        dropout = flt.Dropout(zoneout=0.2, seed=7 + offset, step_offset=offset)
        return loss_of(module(x, state, inplace=True, dropout=dropout)[0])

    found = []
    for call in (torch.compile(chunk, backend="aot_eager", fullgraph=True, dynamic=True), chunk):
        state = module.zero_state(2)
        loss = call(state, 10)
        with torch.compiler.set_stance("fail_on_recompile"):
            loss = loss + call(state, 15) + call(state, 20)
        found.append([torch.autograd.grad(loss, [x, *module.parameters()]), state])
    assert_same(*found)


def test_compiled_function_transform():
    module, x = flt.LSTM(3, 4), torch.randn(2, 2, 3)
    gradient = torch.func.grad(lambda x: module(x)[0].sum())
    assert_same(torch.compile(gradient, backend="eager", fullgraph=True)(x), gradient(x))


def test_compiled_autocast():
    module, x = flt.LSTM(3, 4), torch.randn(5, 2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        assert_same(with_gradients(compiled, x), with_gradients(module, x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, bidirectional=True)
        self.cell = nn.LSTMCell(8, 5)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return y, h, c, *self.cell(y[-1])


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes(strict):
    stock = Tagger().double().eval()
    dynamic = [{0: Dim("steps"), 1: Dim("batch")}]
    x, file = randn(5, 2, 3).detach(), io.BytesIO()
    program = torch.export.export(converted(stock), (x,), dynamic_shapes=dynamic, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert loaded.code.count("fused_lstm.lstm") == 2
    x = randn(9, 4, 3)
    assert_same(with_gradients(loaded, x), with_gradients(stock, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace():
    stock = Tagger().eval()
    traced = torch.jit.trace(converted(stock), torch.randn(5, 2, 3))
    x = torch.randn(9, 4, 3)
    assert_same(traced(x), stock(x))


def test_fx_sees_leaf_modules():
    model, ids = nn.Sequential(flt.EmbeddingDropout(9, 3), flt.LSTM(3, 4)), torch.arange(9)
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["0", "1"]
    assert_same(traced(ids), model(ids))


def test_reverted_modules_can_be_scripted():
    model, x = converted(Tagger()), torch.randn(5, 2, 3)
    expected = model(x)
    assert_same(torch.jit.script(flt.revert(model))(x), expected)
    assert type(flt.revert(flt.EmbeddingDropout(9, 3))) is nn.Embedding


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_of_tokens_with_a_dynamic_length(tmp_path):
    class Encoder(LanguageModel):
        def forward(self, ids):
            return self.lstm(self.embedding.tokens(ids))[0]

    model, path, ids = Encoder().eval(), tmp_path / "model.onnx", torch.randint(11, (9, 2))
    axes = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "steps"}}}
    torch.onnx.export(model, (ids[:4],), path, dynamo=False, **axes)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"ids": ids.numpy()})
    assert_same(torch.from_numpy(y), model(ids))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_gives_standard_nodes(dynamo, tmp_path):
    stock, x, path = Tagger().eval(), torch.randn(5, 2, 3), tmp_path / "model.onnx"
    torch.onnx.export(converted(stock), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    nodes = onnx.load(path).graph.node
    assert [node.op_type for node in nodes].count("LSTM") == 3
    assert {node.domain for node in nodes} == {""}
    results = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_same([torch.from_numpy(array) for array in results], floats(stock(x)))


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_refuses_extras_by_name(tmp_path):
    class Reversed(flt.LSTM):
        def forward(self, x):
            return super().forward(x, reverse=True)

    with pytest.raises(NotImplementedError, match="ONNX export does not support reverse"):
        torch.onnx.export(Reversed(3, 4), (torch.randn(5, 2, 3),), tmp_path / "m", dynamo=False)
