"""The floor of a shape: the time below which no kernel can go on this machine.

It is the largest of three terms, each from rates that `probe` measures. They assume perfect overlap
and a perfect split over the threads, and count no call overhead, padding or synchronisation.
"""

from bench.harness import probe
from bench.harness.shapes import Shape

_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


def inference(shape: Shape, format: str = "float32") -> dict[str, float]:
    """Seconds for each term."""
    return {
        "arithmetic": shape.flops / probe.product_rate(format) + _activations(shape),
        "traffic": _traffic(shape, _WEIGHT_BYTES[format]),
        "latency": _latency(shape),
    }


def training(shape: Shape) -> dict[str, float]:
    """For forward and backward in float32. Backward's activations are counted as free."""
    return {
        "arithmetic": 3 * shape.flops / probe.product_rate("float32") + _activations(shape),
        "traffic": 2 * _traffic(shape, _WEIGHT_BYTES["float32"]),
        "latency": _latency(shape),
    }


def _activations(shape: Shape) -> float:
    units = shape.steps * shape.batch * shape.layers * shape.directions * shape.hidden
    return units / probe.cell_rate()


def _traffic(shape: Shape, weight_bytes: int) -> float:
    """All the weights are read once, and each recurrent matrix again at every later step.

    Each is read at the bandwidth measured for its own size, so from the cache that holds it.
    """
    whole = shape.parameters * weight_bytes
    seconds = whole / probe.bandwidth(whole, alternate=False)
    if sweeps := (shape.steps - 1) * shape.layers * shape.directions:
        recurrent = 4 * shape.hidden**2 * weight_bytes
        seconds += sweeps * recurrent / probe.bandwidth(recurrent, alternate=True)
    return seconds


def _latency(shape: Shape) -> float:
    """Layers of one direction can overlap as a wavefront; those of two cannot."""
    chain = shape.steps + shape.layers - 1 if shape.directions == 1 else shape.steps * shape.layers
    return chain * probe.step_latency(shape.hidden)
