"""Named arrays in safetensors files, with a format version and a checksum for each."""

import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from fused_lstm._arrays import Array, numpy_dtype, on_host

FORMAT_VERSION = "1"
_VERSION_KEY = "fused_lstm.format"
_CHECKSUMS_KEY = "fused_lstm.crc32"  # A JSON object: array name -> CRC-32 of its bytes.


def write(
    path: str | os.PathLike[str], arrays: Mapping[str, Array], metadata: Mapping[str, str]
) -> None:
    """Replaces `path` in one step: a reader, or a crash, finds the old file or the new one."""
    import safetensors.numpy  # Here, so that an offline install with only NumPy still runs.

    target = _checked(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it exists and is not a regular file")
    hosted = {name: on_host(array, name) for name, array in arrays.items()}
    _check_reads_back(hosted, metadata)
    checksums = {name: _checksum(array) for name, array in hosted.items()}
    header = {**metadata, _VERSION_KEY: FORMAT_VERSION, _CHECKSUMS_KEY: json.dumps(checksums)}
    # The library's own save_file neither syncs nor obeys the umask.
    content = safetensors.numpy.save(hosted, header)

    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def read(
    path: str | os.PathLike[str], select: Callable[[list[str]], Iterable[str]]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays that `select` picks from the file's names, and the caller's own metadata."""
    import safetensors

    open(path, "rb").close()  # The library misreports directories and missing permissions.
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            checksums = _checksums(metadata)
            arrays = {}
            for name in select(file.keys()):
                dtype = file.get_slice(name).get_dtype()
                if dtype.startswith(("F4", "F6_", "F8_")):
                    raise ValueError(f"{name!r} has the dtype {dtype}, which NumPy lacks")
                if dtype == "BF16":
                    numpy_dtype("bfloat16")  # The library looks it up by name.
                arrays[name] = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged, or not a safetensors file ({error})") from None
    for name, array in arrays.items():
        if name in checksums and checksums[name] != _checksum(array):
            raise ValueError(f"it is damaged: {name!r} does not match its checksum")
    return arrays, {k: v for k, v in metadata.items() if k not in (_VERSION_KEY, _CHECKSUMS_KEY)}


@contextmanager
def loading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever is wrong with a file's content is a ValueError that names the file."""
    name = _checked(path)
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {name}: {error}") from None


def _checked(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return Path(path)


def _check_reads_back(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """The library would write some files that it cannot read, in place of a good one."""
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for item in metadata.items() for text in item
    ):
        raise TypeError(f"metadata must map strings to strings, got {metadata!r}")
    if taken := {"__metadata__"} & {*arrays} or {_VERSION_KEY, _CHECKSUMS_KEY} & {*metadata}:
        raise ValueError(f"the file format reserves the key {min(taken)!r}")
    for name, array in arrays.items():
        if not re.fullmatch(
            r"bool|u?int(8|16|32|64)|b?float(16|32|64)|complex64", array.dtype.name
        ):
            raise TypeError(f"{name!r} has the dtype {array.dtype}, which cannot be saved")


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _checksums(metadata: Mapping[str, str]) -> dict[str, int]:
    """Files that other programs wrote have neither a version nor checksums."""
    version = metadata.get(_VERSION_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version!r} and this release reads {FORMAT_VERSION!r}: "
            "upgrade fused-lstm"
        )
    try:
        return dict(json.loads(metadata.get(_CHECKSUMS_KEY, "{}")))
    except (TypeError, ValueError):
        raise ValueError("it is damaged: its checksums are unreadable") from None
