"""Weights in safetensors files."""

import os
import stat
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fused_lstm as fl


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lstm.safetensors"


@pytest.fixture
def weights():
    return fl.Weights.random(3, 4, 2, bidirectional=True, proj_size=2, seed=0)


def assert_same(actual, expected):
    assert list(actual.state_dict()) == list(expected.state_dict())
    for ours, theirs in zip(actual.arrays(), expected.arrays(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("biases", [0, 1, 2])
def test_round_trip(path, dtype, biases):
    weights = fl.Weights.random(3, 4, 2, True, 2, biases, dtype=dtype, seed=0)
    weights.save(path)
    loaded = fl.Weights.load(path)
    assert_same(loaded, weights)
    assert all(array.flags.writeable for array in loaded.arrays())


def test_strided_views_are_saved_by_value(path, weights):
    weights.map(lambda array: np.asfortranarray(array[::-1])[::-1]).save(str(path))
    assert_same(fl.Weights.load(path), weights)


def test_a_file_of_format_1_opens():
    weights = fl.Weights.load(Path(__file__).parent / "fixtures" / "format-1.safetensors")
    sizes = weights.input_size, weights.hidden_size, weights.num_layers, weights.proj_size
    assert (*sizes, weights.bidirectional, weights.biases) == (3, 4, 2, 2, True, 2)
    values = np.concatenate([array.ravel() for array in weights.arrays()])
    np.testing.assert_array_equal(values, (np.arange(values.size) % 61 - 30) / 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_files_pass_to_and_from_pytorch(path, dtype):
    source, target = (torch.nn.LSTM(3, 4, 2, bidirectional=True, dtype=dtype) for _ in range(2))
    safetensors.torch.save_file(source.state_dict(), path)
    fl.Weights.load(path).save(path)
    target.load_state_dict(safetensors.torch.load_file(path))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)

    fl.Weights.from_state_dict(dict(source.named_parameters())).save(path)
    torch.testing.assert_close(
        safetensors.torch.load_file(path), dict(source.state_dict()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("prefix", "hidden"), [("rnn.", 4), ("rnn", 4), ("rnn2", 5), ("decoder.cell", 6)]
)
def test_a_prefix_picks_one_module(path, prefix, hidden):
    decoder = torch.nn.ModuleDict({"cell": torch.nn.LSTMCell(3, 6)})
    modules = {"rnn": torch.nn.LSTM(3, 4), "rnn2": torch.nn.LSTM(3, 5), "decoder": decoder}
    checkpoint = torch.nn.ModuleDict({**modules, "norm": torch.nn.BatchNorm1d(3)}).state_dict()
    safetensors.torch.save_file(checkpoint, path)
    wrapped = fl.Weights.from_state_dict(checkpoint, prefix)
    assert wrapped.hidden_size == hidden
    assert_same(fl.Weights.load(path, prefix), wrapped.map(torch.Tensor.numpy))
    with pytest.raises(ValueError, match=r"try prefix=.*'decoder\.cell\.'"):
        fl.Weights.load(path)
    with pytest.raises(ValueError, match=r"missing key 'typo\.weight_ih_l0'; try prefix"):
        fl.Weights.from_state_dict(checkpoint, "typo")


def test_one_file_holds_a_whole_model(path, weights):
    table = np.arange(6.0).reshape(2, 3).T
    weights.save(path, "rnn", extra={"table": table}, metadata={"epoch": "3"})
    assert_same(fl.Weights.load(path, "rnn"), weights)
    loaded, extra, metadata = fl.Weights.load_checkpoint(path, "rnn")
    assert_same(loaded, weights)
    np.testing.assert_equal(extra, {"table": table})
    assert metadata == {"epoch": "3"}

    path.write_bytes(path.read_bytes().replace(table[2, 1].tobytes(), bytes(8)))
    with pytest.raises(ValueError, match="'table' does not match its checksum"):
        fl.Weights.load_checkpoint(path, "rnn")
    with pytest.raises(ValueError, match="'table' needs the LSTM under a prefix"):
        weights.save(path, extra={"table": table})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a safetensors file"),
        (lambda data: b"PK\x03\x04" + data, "not a safetensors file"),
        (lambda data: data[:100], "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "'weight_.*' does not match its checksum"),
        (lambda data: data.replace(b'format":"1"', b'format":"2"'), "format version '2'"),
        (lambda data: data.replace(b'crc32":"{', b'crc32":"['), "checksums are unreadable"),
    ],
)
def test_damage_is_named(path, weights, damage, cause):
    weights.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"cannot load {path}.*{cause}"):
        fl.Weights.load(path)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "missing key 'weight_ih_l0'"),
        ({"conv.weight": np.ones(3)}, "'conv.weight' is not a key of an LSTM"),
        ({"weight_ih_l0": np.ones((8, 3))}, "missing key 'weight_hh_l0'"),
        ({"weight_ih": np.ones((4, 1), "int8"), "weight_hh": np.ones((4, 1))}, "got int8"),
        ({"weight_ih": np.ones((4, 1), ml_dtypes.float8_e5m2)}, "has the dtype F8_E5M2"),
        ({"weight_ih": np.ones((12, 3)), "weight_hh": np.ones((12, 4))}, "must have shape"),  # GRU
    ],
)
def test_an_unrelated_file_is_named(path, arrays, cause):
    safetensors.numpy.save_file(arrays, path)
    with pytest.raises(ValueError, match=f"cannot load {path}.*{cause}"):
        fl.Weights.load(path)


def test_bad_paths(path, weights):
    with pytest.raises(FileNotFoundError, match=path.name):
        fl.Weights.load(path)
    with pytest.raises(IsADirectoryError):
        fl.Weights.load(path.parent)
    with pytest.raises(FileNotFoundError, match="absent/lstm"):
        weights.save(path.parent / "absent" / "lstm")
    path.touch()
    with pytest.raises(NotADirectoryError, match="safetensors/lstm"):
        weights.save(path / "lstm")
    with pytest.raises(ValueError, match="not a regular file"):
        weights.save(path.parent)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": 3}, "path must be a string or a path"),
        ({"prefix": 3}, "prefix must be a string"),
        ({"extra": np.ones(3)}, "extra must hold arrays by name"),
        ({"extra": {3: np.ones(3)}}, "the keys of extra must be strings"),
        ({"extra": {"epoch": 3}}, r"extra\['epoch'\] must be an array"),
        ({"metadata": {"epoch": 3}}, "metadata must map strings to strings"),
        ({"extra": {"small": np.ones(3, ml_dtypes.float8_e5m2)}}, "'small' has the dtype float8"),
        ({"extra": {"__metadata__": np.ones(3)}}, "reserves the key '__metadata__'"),
        ({"metadata": {"fused_lstm.format": "2"}}, "reserves the key 'fused_lstm.format'"),
    ],
)
def test_a_bad_argument_writes_nothing(path, weights, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        weights.save(**{"path": path, "prefix": "rnn", **arguments})
    assert not any(path.parent.iterdir())


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(path, weights, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    weights.save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        weights.map(np.negative).save(path)
    assert_same(fl.Weights.load(path), weights)
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path, weights):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    weights.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert_same(fl.Weights.load(path), weights)
