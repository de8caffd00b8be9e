"""Times `fused_lstm.torch.LSTM`, with each tier forced in turn, beside `nn.LSTM` on cuDNN.

Times are from the host, over calls issued back to back, so they include what a call costs to issue.
Each tier's time stands beside the plan's estimate, which is what cuda/plan.cpp is tuned from.
"""

import argparse
import functools
import importlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import fused_lstm as fl
import fused_lstm.torch as flt
from bench.harness import shapes
from fused_lstm._arrays import runtime_of, runtime_on
from fused_lstm._native import backend

TIERS = ("steps", "single", "block", "cluster", "grid")
PRECISIONS = {"float16": "float16", "tf32": "float32", "float32": "float32", "bfloat16": "bfloat16"}
SWEEP = [
    shapes.named(f"100x{batch}x{hidden}x{hidden}x1x1")
    for batch in (16, 1, 64, 256)
    for hidden in (64, 128, 256, 512, 768, 1024, 1536)
]
SAMPLE_SECONDS = 0.005


class Bench:
    def __init__(self, device: str, runtime: Any) -> None:
        self.device, self.runtime, self.native = device, runtime, backend(runtime)

    def microseconds(self, call: Callable[[], object]) -> float:
        """The median of three samples, after one call for any trial and one to size them."""

        def sample(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                call()
            if self.device == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / count

        sample(1)
        count = 1 + int(SAMPLE_SECONDS / sample(1))
        return round(1e6 * statistics.median(sample(count) for _ in range(3)), 1)

    def lstm_rows(self, shape: shapes.Shape, precision: str) -> Iterator[dict[str, Any]]:
        dtype, tf32 = PRECISIONS[precision], precision == "tf32"
        # Both modules follow this switch.
        torch.backends.cudnn.rnn.fp32_precision = "tf32" if tf32 else "ieee"  # type: ignore[attr-defined]
        place: dict[str, Any] = {"device": self.device, "dtype": getattr(torch, dtype)}
        stock, fused = (
            kind(
                shape.input,
                shape.hidden,
                shape.layers,
                bidirectional=shape.directions == 2,
                **place,
            )
            for kind in (torch.nn.LSTM, flt.LSTM)
        )
        fused.load_state_dict(stock.state_dict())
        x = torch.randn(shape.steps, shape.batch, shape.input, requires_grad=True, **place)
        dy = torch.randn(shape.steps, shape.batch, shape.directions * shape.hidden, **place)
        state = tuple(
            torch.rand(2, shape.layers * shape.directions, shape.batch, shape.hidden, **place)
        )
        sizes = shape.steps, shape.batch, shape.input, shape.hidden, shape.directions

        def run(module: torch.nn.Module, training: bool) -> Any:
            if training:
                return torch.autograd.grad(module(x, state)[0], [x, *module.parameters()], dy)[0]
            with torch.no_grad():
                return module(x, state)[0]

        for training in (False, True)[: 1 + shape.trained]:
            stock.train(training)
            fused.train(training)
            expected = run(stock, training).float()
            contenders: dict[str, Any] = {}
            for tier in (None, *TIERS):
                self.native.force_tier(tier)
                plans = [
                    self.native.plan(self.runtime, *sizes, dtype, tf32, backward)
                    for backward in (False, True)[: 1 + training]
                ]
                if tier in (None, plans[0]["tier"]):
                    difference = (
                        run(fused, training) - expected
                    ).abs().max() / expected.abs().max()
                    contenders[tier or "auto"] = {
                        "us": self.microseconds(functools.partial(run, fused, training)),
                        "estimated_loops_us": shape.layers * sum(p["microseconds"] for p in plans),
                        "difference": float(difference),
                        "plans": plans,
                    }
            self.native.force_tier(None)
            peer = self.microseconds(functools.partial(run, stock, training))
            yield {
                "shape": shape.name,
                "precision": precision,
                "mode": "training" if training else "inference",
                "cudnn_us": peer,
                "speedup": peer / contenders["auto"]["us"],
                "tiers": contenders,
            }

    def embedding(self, steps: int, batch: int, features: int) -> dict[str, float]:
        """Shares of a copy's bandwidth. The rate is so low that nearly every row is read."""
        table = torch.randn(steps * batch // 2, features, device=self.device)
        ids = torch.randint(len(table), (steps, batch), device=self.device)
        out, other = torch.empty(2, steps, batch, features, device=self.device)
        call = functools.partial(fl.embedding_dropout, ids, table, 1e-3, batch_first=False, out=out)
        copy, checked = self.microseconds(lambda: out.copy_(other)), self.microseconds(call)
        with fl.unchecked_indices():
            return {"checked": copy / checked, "unchecked": copy / self.microseconds(call)}


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """For each precision and mode: the speed-ups, and what the plan loses to the best tier."""

    def regret(row: dict[str, Any]) -> float:
        return float(row["tiers"]["auto"]["us"] / min(tier["us"] for tier in row["tiers"].values()))

    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(f"{row['precision']} {row['mode']}", []).append(row)
    result = {}
    for name, group in groups.items():
        slowest, misplanned = min(group, key=lambda row: row["speedup"]), max(group, key=regret)
        result[name] = {
            "shapes": len(group),
            "geometric_mean": round(statistics.geometric_mean(row["speedup"] for row in group), 2),
            "worst": f"{slowest['speedup']:.2f} on {slowest['shape']}",
            "plan_over_best_tier": f"{regret(misplanned):.2f} on {misplanned['shape']}",
            "largest_difference": max(t["difference"] for r in group for t in r["tiers"].values()),
        }
    return result


def measure(bench: Bench, cases: list[shapes.Shape], scale: int, path: Path, end: float) -> None:
    """Writes after every shape, so that a fault loses only the rest."""
    rows: list[dict[str, Any]] = []
    report = {
        "versions": {
            "fused-lstm": fl.info().cuda,
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        },
        "embedding_share_of_copy": bench.embedding(scale, scale // 4, scale),
        "rows": rows,
    }
    for done, shape in enumerate(cases, 1):
        rows += itertools.chain(*(bench.lstm_rows(shape, precision) for precision in PRECISIONS))
        progress = {"summary": summary(rows), "shapes_left_out": [s.name for s in cases[done:]]}
        path.write_text(json.dumps(progress | report))
        if time.monotonic() > end:
            break
    print(f"Timed {done} of {len(cases)} shapes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the JSON file to write")
    parser.add_argument("--seconds", type=float, default=3600, help="start no shape after this")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with emulated plans")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds
    if arguments.rehearse:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        with importlib.import_module("gpu_devices").Emulated().selected():
            tiny = [shapes.named("1x2x3x4x2x1"), shapes.named("3x2x3x4x1x2")]
            measure(Bench("cpu", runtime_on("cuda")), tiny, 8, arguments.path, end)
    else:
        # Otherwise nn.LSTM leaves bfloat16 weights apart, and cuDNN copies them at every call.
        torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
        bench = Bench("cuda", runtime_of(torch.empty(1, device="cuda")))
        measure(bench, [*shapes.listed().values(), *SWEEP], 1024, arguments.path, end)


if __name__ == "__main__":
    main()
