"""The keys under which `nn.LSTM` and `nn.LSTMCell` keep their arrays."""

import re
from collections.abc import Collection, Mapping, Sequence

from fused_lstm._arrays import Array
from fused_lstm._native import CellWeights

_KEY = re.compile(rf"({'|'.join(CellWeights._fields)})(?:_l(\d+)(_reverse)?)?")


def from_cells(cells: Sequence[CellWeights], directions: int) -> dict[str, Array]:
    return {
        key_of(stem, *divmod(index, directions)): array
        for index, cell in enumerate(cells)
        for stem, array in zip(cell._fields, cell, strict=True)
        if array is not None
    }


def to_cells(mapping: Mapping[str, Array], prefix: str) -> tuple[list[CellWeights], bool]:
    """The cells under `prefix`, and whether each layer has two."""
    check_named(mapping, "mapping")
    prefix, matches = keys_under(mapping, prefix)
    found: dict[tuple[int, bool], dict[str, Array]] = {}
    for key, match in matches.items():
        cell = found.setdefault((int(match[2] or 0), bool(match[3])), {})
        if match[1] in cell:
            raise ValueError(f"{key!r} names an array that another key has already given")
        cell[match[1]] = mapping[key]

    bidirectional = any(reverse for _, reverse in found)
    cells = []
    for layer in range(1 + max(layer for layer, _ in found)):
        for reverse in (False, True)[: 1 + bidirectional]:
            arrays = found.get((layer, reverse), {})
            for stem in ("weight_ih", "weight_hh", *found.get((0, False), ())):
                if stem not in arrays:
                    raise ValueError(f"missing key {prefix + key_of(stem, layer, reverse)!r}")
            cells.append(CellWeights(**arrays))
    return cells, bidirectional


def key_of(stem: str, layer: int, reverse: int) -> str:
    return f"{stem}_l{layer}{'_reverse' if reverse else ''}"


def dotted(prefix: str) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    return prefix and prefix.removesuffix(".") + "."


def check_named(arrays: Mapping[str, Array], name: str) -> None:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"{name} must hold arrays by name, got {type(arrays).__name__}")
    for key in arrays:
        if not isinstance(key, str):
            raise TypeError(f"the keys of {name} must be strings, got {type(key).__name__}")


def keys_under(keys: Collection[str], prefix: str) -> tuple[str, dict[str, re.Match[str]]]:
    """The prefix with any missing dot, and the keys under it, which must be those of one LSTM."""
    with_dot = dotted(prefix)
    if not any(key.startswith(prefix + "weight_") for key in keys):
        prefix = with_dot

    def hint() -> str:
        starts = (re.fullmatch(r"(.*)weight_ih(_l0)?", key) for key in keys)
        others = [repr(start[1]) for start in starts if start and start[1] != prefix]
        return f"; try prefix={' or '.join(others)}" if others else ""

    matches = {}
    for key in keys:
        if key.startswith(prefix):
            match = _KEY.fullmatch(key.removeprefix(prefix))
            if match is None:
                raise ValueError(f"{key!r} is not a key of an LSTM{hint()}")
            matches[key] = match
    if not matches:
        raise ValueError(f"missing key {prefix + 'weight_ih_l0'!r}{hint()}")
    return prefix, matches
