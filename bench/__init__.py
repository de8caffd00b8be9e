"""The benchmarks: one `bench_*.py` for each suite, and what they share in `harness`."""

import os
import sys

# Two peers report their use over the network. OpenVINO does so when it imports its model
# converter, which it treats as optional and which nothing here needs.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

# Limiting this package to AVX2 limits PyTorch and the probe too.
AVX2_ONLY = os.environ.get("FUSED_LSTM_ISA") == "avx2"
if AVX2_ONLY:
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2"
    )
