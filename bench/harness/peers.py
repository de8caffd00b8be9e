"""Inference by this package and by its peers, each peer at every setting that might be its best.

Every contender reads the same `x` and state, and gives (y, h, c).
"""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
from numpy.typing import NDArray
from onnx import ModelProto
from onnxruntime.quantization import QuantType, quantize_dynamic

import fused_lstm as fl
from bench.harness import onnx_model, probe, threads
from bench.harness.race import Contender
from bench.harness.shapes import Shape

Floats = NDArray[np.float32]


class Problem:
    """The arrays of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.weights = shape.weights()
        self.x = shape.x()
        self.state = shape.state()

    def results(self) -> tuple[Floats, Floats, Floats]:
        """Room for (y, h, c)."""
        width = self.shape.directions * self.shape.hidden
        y = np.zeros((self.shape.steps, self.shape.batch, width), np.float32)
        return y, np.zeros_like(self.state.h), np.zeros_like(self.state.c)

    def tensors(self, dtype: torch.dtype) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """The arguments of an `nn.LSTM`."""
        x, h, c = (torch.tensor(array, dtype=dtype) for array in (self.x, *self.state))
        return x, (h, c)

    @cached_property
    def packed(self) -> fl.PackedWeights:
        return self.weights.pack()

    @cached_property
    def expected(self) -> list[NDArray[np.float64]]:
        """(y, h, c) by PyTorch in float64."""
        with torch.inference_mode():
            y, state = torch_module(self.weights, torch.float64)(*self.tensors(torch.float64))
        return [part.numpy() for part in (y, *state)]

    @cached_property
    def model(self) -> ModelProto:
        return onnx_model.build(self.weights, self.shape.steps, self.shape.batch)

    def bindings(self, results: Sequence[Floats]) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """The arrays for the inputs and for the outputs of `model`, by name."""

        def named(ports: Any, sequence: Floats, *state: Floats) -> dict[str, Floats]:
            arrays = [sequence, *onnx_model.by_layer(fl.State(*state), self.shape.layers)]
            return {port.name: array for port, array in zip(ports, arrays, strict=True)}

        graph = self.model.graph
        return named(graph.input, self.x, *self.state), named(graph.output, *results)


def packed(problem: Problem, format: str = "float32") -> Contender:
    """This package as a user gets it: no setting is tried."""
    x, weights, state = problem.x, problem.weights.pack(format), problem.state.copy()
    out = problem.results()[0]
    return Contender(
        "fused-lstm", lambda: fl.fused_lstm(x, weights, state, out=out), read=lambda y: (y, *state)
    )


def torch_module(weights: fl.Weights, dtype: torch.dtype = torch.float32) -> torch.nn.LSTM:
    """An `nn.LSTM` with a copy of the weights, and zeros for any bias that they lack."""
    module = torch.nn.LSTM(
        weights.input_size,
        weights.hidden_size,
        weights.num_layers,
        bidirectional=weights.bidirectional,
        device="meta",
    )
    given = weights.state_dict()
    arrays = {
        key: torch.tensor(given[key], dtype=dtype)
        if key in given
        else torch.zeros(meta.shape, dtype=dtype)
        for key, meta in module.state_dict().items()
    }
    module.load_state_dict(arrays, assign=True)
    return module


def pytorch(problem: Problem, format: str = "float32") -> Iterator[Contender]:
    dtype = getattr(torch, format)
    module = torch_module(problem.weights, dtype).eval()
    x, (h, c) = problem.tensors(dtype)
    frame, layers = x[0], list(zip(zip(h, c, strict=True), module.all_weights, strict=True))

    def cells() -> Any:
        y, states = frame, []
        for state, weights in layers:
            states.append(torch.lstm_cell(y, state, *weights))
            y = states[-1][0]
        return y, states

    def read_module(result: Any) -> list[Floats]:
        return [part.float().numpy() for part in (result[0], *result[1])]

    def read_cells(result: Any) -> list[Floats]:
        return read_module((result[0], map(torch.stack, zip(*result[1], strict=True))))

    ways: list[tuple[str, Callable[[], Any], Callable[[Any], list[Floats]], bool]]
    ways = [("oneDNN", lambda: module(x, (h, c)), read_module, True)]
    if problem.shape.steps == 1 and problem.shape.directions == 1:
        ways.append(("cells", cells, read_cells, True))
    elif problem.shape.steps <= 4:  # Too short to repay oneDNN's copy of the weights.
        ways.append(("native", ways[0][1], read_module, False))
    for count in threads.CHOICES:
        for way, call, read, onednn in ways:
            context = partial(_torch_inference, onednn)
            yield Contender("PyTorch", call, f"{way}, threads={count}", count, context, read)


@contextmanager
def _torch_inference(onednn: bool) -> Iterator[None]:
    with torch.inference_mode(), torch.backends.mkldnn.flags(onednn, allow_tf32=None):
        yield


def _quantized(model: ModelProto) -> bytes:
    """By ONNX Runtime's dynamic quantisation, with a scale for each output row.

    On x86 without VNNI its sums saturate, by a tenth of the result, unless weights have seven bits.
    """
    saturates = "avx2" in probe.features() and not {"avx_vnni", "avx512_vnni"} & probe.features()
    copy = ModelProto()
    copy.CopyFrom(model)  # The quantiser edits its argument.
    logging.disable(logging.WARNING)  # It advises shape inference, which these graphs do not need.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        quantize_dynamic(
            copy, path, per_channel=True, reduce_range=saturates, weight_type=QuantType.QInt8
        )
        logging.disable(logging.NOTSET)
        return path.read_bytes()


def onnx_session(model: ModelProto, format: str, thread_count: int) -> Any:
    content = _quantized(model) if format == "int8" else model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def onnx_runtime(problem: Problem, format: str = "float32") -> Iterator[Contender]:
    def bound(count: int) -> Contender:
        session, results = onnx_session(problem.model, format, count), problem.results()
        inputs, outputs = problem.bindings(results)
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name, array in outputs.items():
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        call = partial(session.run_with_iobinding, binding)
        return Contender("ONNX Runtime", call, f"threads={count}", read=lambda _: results)

    return map(bound, threads.CHOICES)


def open_vino(problem: Problem, format: str = "float32") -> Iterator[Contender]:
    core = openvino.Core()
    if format == "bfloat16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return iter(())
    model = core.read_model(problem.model.SerializeToString())

    def bound(count: int) -> Contender:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": count,
            # Left alone, it picks bfloat16 on CPUs that have it.
            "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[format],
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        results = problem.results()
        for arrays in problem.bindings(results):
            for name, array in arrays.items():
                request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
        # The native method, without the Python wrapper that sorts out kinds of input.
        call = partial(openvino._pyopenvino.InferRequest.infer, request, {}, True, False)
        return Contender("OpenVINO", call, f"threads={count}", read=lambda _: results)

    return map(bound, threads.CHOICES)
