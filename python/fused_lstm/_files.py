"""Named arrays in safetensors files, with a format version and a checksum for each."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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

    hosted = {name: on_host(array) for name, array in arrays.items()}
    checksums = {name: _checksum(array) for name, array in hosted.items()}
    header = {**metadata, _VERSION_KEY: FORMAT_VERSION, _CHECKSUMS_KEY: json.dumps(checksums)}
    # The library's own save_file neither syncs nor obeys the umask.
    content = safetensors.numpy.save(hosted, header)

    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it exists and is not a regular file")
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
        draft.unlink(missing_ok=True)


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
    name = os.fspath(path)
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {name}: {error}") from None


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
