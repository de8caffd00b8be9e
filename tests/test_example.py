"""The language-model example: its text, its gradients, its validation and its command line."""

import dataclasses
import re
import sys

import numpy as np
import pytest
from processes import execute

import fused_lstm as fl
import language_model
from wordlm import corpus
from wordlm.checkpoint import Checkpoint
from wordlm.model import Model
from wordlm.recipes import RECIPES, Recipe
from wordlm.softmax import Softmax

TINY = Recipe(12, 5, 0.3, epochs=2, full_rate_epochs=1, decay=0.5, batch=4, word_dropout=0.2)
VOCABULARY = 17
LINES = ["the dog and the cat", "the cat sat", "a dog sat and a cat ran", "the dog ran"]


def random_ids(count, seed):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count)


def arrays(model):
    return [model.table, *model.lstm.arrays(), model.softmax.weight]


def write_corpus(directory, render="\n".join, valid=LINES):
    directory.mkdir(exist_ok=True)
    for split, lines in {"train": LINES * 50, "valid": valid, "test": LINES[::-1]}.items():
        (directory / f"pets.{split}.txt").write_bytes(render(lines).encode())
    return directory


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "data")


@pytest.fixture
def run(data, capsys, monkeypatch):
    """Runs the command line on a tiny model, and returns what it printed."""
    monkeypatch.setitem(RECIPES, "quick", TINY)

    def run(*arguments):
        language_model.main(["--data", str(data), *map(str, arguments)])
        return capsys.readouterr().out

    return run


def printed(split, output):
    return [float(n) for n in re.findall(rf"^{split} perplexity (\S+)$", output, re.MULTILINE)]


@pytest.mark.parametrize(
    "render",
    [
        lambda lines: "\ufeff" + "\n".join(lines),
        lambda lines: "\r\n".join(lines) + "\r\n",
        lambda lines: "\n \n\n".join(["", *lines, ""]),
        lambda lines: "\ufeff\r\n" + " \r\n\t\r\n ".join(lines),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "all of them"],
)
def test_untidy_text_reads_as_clean_text(data, tmp_path, render):
    clean = corpus.from_directory(data)
    assert [clean.vocabulary[n] for n in clean.valid[:6]] == [*LINES[0].split(), "<eos>"]
    np.testing.assert_equal(corpus.from_directory(write_corpus(tmp_path / "untidy", render)), clean)


def test_unseen_words_read_as_unknown(tmp_path):
    text = corpus.from_directory(write_corpus(tmp_path, valid=["the émeu sat"]))
    assert [text.vocabulary[n] for n in text.valid] == ["the", "<unk>", "sat", "<eos>"]


@pytest.mark.parametrize("words", [1, 3, 4, 20, 23, 41, 59])
def test_batches_hold_every_word_once_and_in_order(words):
    ids = np.arange(1, words + 1)
    streams = [[] for _ in range(4)]
    for inputs, targets in corpus.batches(ids, rows=4, steps=5):
        np.testing.assert_array_equal(inputs, targets - 1)
        for stream, column in zip(streams, targets.T, strict=False):
            stream += list(column)
    assert [word for stream in streams for word in stream] == list(ids)


def test_perplexity_counts_every_word():
    model, ids = Model.random(VOCABULARY, TINY, seed=0), random_ids(47, seed=1)
    previous, losses = np.concatenate([[corpus.END_ID], ids[:-1]]), []
    for places in np.array_split(np.arange(len(ids)), 4):  # Each stream whole, and on its own.
        y = fl.fused_lstm(model.table[previous[places], None], model.lstm)[:, 0].astype(np.float64)
        logits = y @ model.softmax.weight[:, :-1].T + model.softmax.weight[:, -1]
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), ids[places]])
    expected = np.exp(np.mean(losses))
    assert model.perplexity(corpus.batches(ids, 4, 5)) == pytest.approx(expected, rel=1e-5)


def test_validation_over_a_generator_repeats_and_leaves_training_bit_identical():
    train, valid = random_ids(130, seed=1), random_ids(47, seed=2)
    assert [b.targets.shape for b in corpus.batches(valid, 4, 5)][-2:] == [(1, 4), (1, 3)]
    undisturbed, validated = (Model.random(VOCABULARY, TINY, seed=0) for _ in range(2))
    results = []

    def validate_twice(step):
        results.append([validated.perplexity(corpus.batches(valid, 4, 5)) for _ in range(2)])

    plain, _ = language_model.train_epoch(undisturbed, train, TINY, 1, 0, lambda step: None)
    interrupted, _ = language_model.train_epoch(validated, train, TINY, 1, 0, validate_twice)
    assert all(first == second for first, second in results)
    assert len({first for first, _ in results}) == 8  # It saw the weights of every step.
    assert interrupted == plain
    np.testing.assert_equal(arrays(validated), arrays(undisturbed))


@pytest.mark.parametrize("dropout", [{}, {"dropout": 0.4}, {"variational_dropout": 0.3}], ids=str)
def test_gradients_match_finite_differences(dropout):
    recipe = dataclasses.replace(TINY, **dropout)
    drawn = Model.random(VOCABULARY, recipe, seed=0)
    softmax = Softmax(drawn.softmax.weight.astype(np.float64))
    model = Model(drawn.table.astype(np.float64), drawn.lstm.to(dtype="float64"), softmax)
    batch = next(corpus.batches(random_ids(40, seed=1), 4, 5))

    def evaluate():
        return model.gradients(batch, model.lstm.zero_state(4), recipe, np.random.default_rng(2))

    _, gradients = evaluate()
    dtable = np.zeros_like(model.table)
    gradients.table.add_to(dtable)
    dense = [dtable, *gradients.lstm.arrays(), gradients.softmax.copy()]
    rng = np.random.default_rng(3)
    for array, gradient in zip(arrays(model), dense, strict=True):
        nudge = 1e-5 * rng.standard_normal(array.shape)
        array += nudge
        above, _ = evaluate()
        array -= 2 * nudge
        below, _ = evaluate()
        array += nudge
        slope = (above - below) / (2 * recipe.batch)
        assert np.vdot(gradient, nudge) == pytest.approx(slope, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("max_norm", [1e-2, 1e3])
def test_a_step_is_the_gradient_with_its_norm_clipped(max_norm):
    model = Model.random(VOCABULARY, TINY, seed=0)
    before = [array.copy() for array in arrays(model)]
    batch = next(corpus.batches(random_ids(40, seed=1), 4, 5))
    _, gradients = model.gradients(batch, model.lstm.zero_state(4), TINY, np.random.default_rng(2))

    def norm(parts):
        return np.linalg.norm(np.concatenate([part.ravel() for part in parts]))

    whole = norm([gradients.table.values, *gradients.lstm.arrays(), gradients.softmax])
    model.descend(gradients, rate=0.5, max_norm=max_norm)
    moved = norm(map(np.subtract, arrays(model), before))
    assert moved == pytest.approx(0.5 * min(whole, max_norm), rel=1e-3)


def test_the_small_recipe_halves_its_rate_after_the_fourth_epoch():
    assert [RECIPES["small"].learning_rate(n) for n in (1, 4, 5, 6)] == [1, 1, 0.5, 0.25]


def test_variational_dropout_changes_training_and_still_learns(run):
    plain, variational = run(), run("--variational-dropout", 0.2)
    assert printed("valid", plain) != printed("valid", variational)
    assert printed("valid", variational)[-1] < 4  # A blind guess among its nine types scores 9.


def test_a_resumed_run_matches_an_unbroken_one(run, tmp_path):
    whole, parts = tmp_path / "whole.safetensors", tmp_path / "parts.safetensors"
    expected = printed("valid", run("--checkpoint", whole, "--epochs", 3))
    first = printed("valid", run("--checkpoint", parts, "--epochs", 1))
    rest = printed("valid", run("--checkpoint", parts, "--epochs", 3))
    assert len(rest) == 2
    assert first + rest == expected
    np.testing.assert_equal(*(arrays(Checkpoint.load(path).model) for path in (whole, parts)))


@pytest.mark.parametrize("format", ["bfloat16", "float16", "int8"])
def test_a_saved_model_evaluates_through_a_pack(run, tmp_path, format):
    path = tmp_path / "model.safetensors"
    exact = printed("test", run("--checkpoint", path))
    output = run("--checkpoint", path, "--pack", format)
    assert printed("valid", output) == []
    assert printed("test", output) == pytest.approx(exact, rel=0.03)


def test_bad_files_are_named_and_left_alone(run, data, tmp_path):
    saved, notes = tmp_path / "model.safetensors", tmp_path / "notes.txt"
    run("--checkpoint", saved, "--epochs", 0)
    notes.write_text("not a checkpoint")
    with pytest.raises(SystemExit, match=r"notes\.txt.*not a safetensors file"):
        run("--checkpoint", notes)
    assert notes.read_text() == "not a checkpoint"
    with pytest.raises(SystemExit, match="has 12 units, not 200"):
        run("--checkpoint", saved, "--config", "small")
    damaged = tmp_path / "damaged.safetensors"
    table = Checkpoint.load(saved).model.table
    damaged.write_bytes(saved.read_bytes().replace(table.tobytes(), (-table).tobytes()))
    with pytest.raises(SystemExit, match=r"embedding\.weight.*checksum"):
        run("--checkpoint", damaged)
    with pytest.raises(SystemExit, match="No such file"):
        run("--checkpoint", tmp_path / "absent" / "model.safetensors")

    train = data / "pets.train.txt"
    for content, message in [
        (b"other words, other words,", "another text"),
        (b"caf\xe9", r"train\.txt is not UTF-8"),
        (b"\r\n\r\n", r"train\.txt has no words"),
    ]:
        train.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            run("--checkpoint", saved)
    train.unlink()
    with pytest.raises(SystemExit, match=r"one file like train\.txt"):
        run()


def test_the_script_learns_the_python_docs(tmp_path):
    output = execute(sys.executable, language_model.__file__, "--epochs", 1, cwd=tmp_path)
    (valid,) = printed("valid", output)
    assert valid < len(corpus.from_python_docs().vocabulary) / 4
    assert re.search(r"step \d+: .* validation", output)
    assert "words/s" in output
    assert len(output.rpartition("\n\n")[2].split()) > 40
