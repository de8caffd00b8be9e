"""The benchmarks: one `bench_*.py` for each suite, and what they share in `harness`."""

import os
import sys

# Two peers report their use over the network. OpenVINO does so when it imports its model
# converter, which it treats as optional and which nothing here needs.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
