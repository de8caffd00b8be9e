"""Limited to AVX2, against PyTorch limited to AVX2. Run it with FUSED_LSTM_ISA=avx2."""

import pytest
import torch

import fused_lstm as fl
from bench import AVX2_ONLY
from bench.harness import Compare, Shape, Table, passes, peers

INFERENCE = Table("avx2-inference", "Packed float32 inference on AVX2", worst=1.0)
TRAINING = Table("avx2-training", "Forward and backward on AVX2", worst=1.0)


@pytest.fixture(autouse=True)
def limited() -> None:
    if not AVX2_ONLY:
        pytest.skip("needs FUSED_LSTM_ISA=avx2")
    assert (fl.info().isa, torch.backends.cpu.get_cpu_capability()) == ("avx2", "AVX2")


def bench_inference(compare: Compare, shape: Shape) -> None:
    problem = peers.Problem(shape)
    subject, others = peers.packed(problem), list(peers.pytorch(problem))
    compare(INFERENCE, shape.name, subject, others, expected=problem.expected, flops=shape.flops)


@pytest.mark.shapes(keep=lambda shape: shape.trained)
def bench_training(compare: Compare, shape: Shape) -> None:
    problem = peers.Problem(shape)
    subject, others = passes.fused(problem, "training"), list(passes.pytorch(problem, "training"))
    expected, flops = others[-1].result(), 3 * shape.flops
    compare(TRAINING, shape.name, subject, others, expected=expected, tolerance=1e-4, flops=flops)
