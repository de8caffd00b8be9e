"""Text as word ids, and word ids as batches."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]

END, UNKNOWN = "<eos>", "<unk>"
END_ID, UNKNOWN_ID = 0, 1


class Corpus(NamedTuple):
    vocabulary: list[str]
    train: Ids
    valid: Ids
    test: Ids


class Batch(NamedTuple):
    """Both are [steps, rows]. Each row goes on from the same row of the previous batch."""

    inputs: Ids
    targets: Ids


def load(directory: Path | None) -> Corpus:
    """The text in `directory`, or else Python's documentation."""
    return from_directory(directory) if directory else from_python_docs()


def from_directory(directory: Path) -> Corpus:
    """Reads three UTF-8 files, named as in `train.txt` or `ptb.train.txt`."""
    return _encode(*(_read(_find(directory, split)) for split in ("train", "valid", "test")))


def from_python_docs() -> Corpus:
    """The language reference that CPython ships for `help`, a paragraph to a line."""
    paragraphs = (part for topic in topics.values() for part in topic.lower().split("\n\n"))
    tokenized = (" ".join(re.findall(r"\w+|[.,:;?()]", paragraph)) for paragraph in paragraphs)
    lines = list(dict.fromkeys(tokenized))  # Topics overlap, which would leak between the splits.
    train = (line for n, line in enumerate(lines) if n % 20 > 1)
    return _encode(_words(train), _words(lines[0::20]), _words(lines[1::20]))


def batches(ids: Ids, rows: int, steps: int) -> Iterator[Batch]:
    """Cuts the text into `rows` streams, and those into chunks. Every word is a target once.

    The words that do not divide evenly make a last batch with fewer rows.
    """
    previous = np.concatenate([[END_ID], ids[:-1]])
    length, longer = divmod(len(ids), rows)
    starts = np.arange(rows) * length + np.minimum(np.arange(rows), longer)
    for step in range(0, length, steps):
        places = starts + np.arange(step, min(step + steps, length))[:, None]
        yield Batch(previous[places], ids[places])
    if longer:
        places = starts[None, :longer] + length
        yield Batch(previous[places], ids[places])


def _find(directory: Path, split: str) -> Path:
    found = [path for path in directory.iterdir() if split in re.split(r"[._-]", path.name)]
    if len(found) != 1:
        names = ", ".join(sorted(path.name for path in found)) or "none"
        raise ValueError(f"{directory} must hold one file like {split}.txt, found {names}")
    return found[0]


def _read(path: Path) -> list[str]:
    try:
        words = _words(path.read_text(encoding="utf-8-sig").split("\n"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if not words:
        raise ValueError(f"{path} has no words")
    return words


def _words(lines: Iterable[str]) -> list[str]:
    return [word for line in lines if (words := line.split()) for word in (*words, END)]


def _encode(train: list[str], valid: list[str], test: list[str]) -> Corpus:
    counts = Counter(train)
    # Unless the text marks unknown words itself, its rarest stand in for them in training.
    least = 1 if UNKNOWN in counts else 2
    common = (word for word, count in counts.most_common() if count >= least)
    index = {word: n for n, word in enumerate(dict.fromkeys([END, UNKNOWN, *common]))}

    def ids(words: list[str]) -> Ids:
        return np.array([index.get(word, UNKNOWN_ID) for word in words], np.int64)

    return Corpus(list(index), ids(train), ids(valid), ids(test))
