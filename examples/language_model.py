"""Trains a word-level language model with fused-lstm and NumPy.

With no arguments it learns Python's own documentation in about a minute.
"""

import argparse
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

import fused_lstm as fl
from wordlm import corpus
from wordlm.checkpoint import Checkpoint
from wordlm.model import Model
from wordlm.recipes import RECIPES, Recipe


def train_epoch(
    model: Model,
    ids: corpus.Ids,
    recipe: Recipe,
    epoch: int,
    seed: int,
    after_step: Callable[[int], None],
) -> tuple[float, float]:
    """Truncated back-propagation over the text. Returns its perplexity, and words per second."""
    rng = np.random.default_rng([seed, epoch])  # So that a resumed run draws the same masks.
    state = model.lstm.zero_state(recipe.batch)  # Each batch advances it in place.
    loss = seconds = 0.0
    with tqdm(
        total=len(ids), desc=f"epoch {epoch}", unit=" words", unit_scale=True, leave=False
    ) as bar:
        for step, batch in enumerate(corpus.batches(ids, recipe.batch, recipe.steps), 1):
            started = time.perf_counter()
            batch_loss, gradients = model.gradients(batch, state, recipe, rng)
            model.descend(gradients, recipe.learning_rate(epoch), recipe.max_norm)
            seconds += time.perf_counter() - started
            loss += batch_loss
            bar.update(batch.targets.size)
            after_step(step)
    return math.exp(loss / len(ids)), len(ids) / seconds


def starting_point(
    path: Path | None, vocabulary: list[str], recipe: Recipe, seed: int
) -> Checkpoint:
    """The checkpoint at `path` if there is one, or else a new model."""
    if path is None or not path.exists():
        start = Checkpoint(Model.random(len(vocabulary), recipe, seed), vocabulary, 0)
        if path is not None:
            start.save(path)  # A path that cannot be written should fail now, not after an epoch.
        return start
    start = Checkpoint.load(path)
    if start.vocabulary != vocabulary:
        raise ValueError(f"{path} was trained on another text; pass the same --data")
    if (hidden := start.model.lstm.hidden_size) != recipe.hidden:
        raise ValueError(f"{path} has {hidden} units, not {recipe.hidden}; pass the same --config")
    print(f"resuming {path} after epoch {start.epochs}")
    return start


def run(options: argparse.Namespace) -> None:
    overrides = ("epochs", "word_dropout", "variational_dropout")
    given = {name: value for name in overrides if (value := getattr(options, name)) is not None}
    recipe = dataclasses.replace(RECIPES[options.config], **given)
    text = corpus.load(options.data)
    info = fl.info()
    print(f"{len(text.train):,} training words, {len(text.vocabulary):,} types")
    print(f"fused-lstm {info.version}: {info.isa} kernels, threads: {info.threads}")
    model, _, done = starting_point(options.checkpoint, text.vocabulary, recipe, options.seed)

    def perplexity(ids: corpus.Ids) -> float:
        return model.perplexity(corpus.batches(ids, recipe.batch, recipe.steps), options.pack)

    every = options.validate_every
    if every is None:
        every = len(text.train) // (2 * recipe.batch * recipe.steps) + 2

    def after_step(step: int) -> None:
        if every and step % every == 0:
            tqdm.write(f"  step {step}: {perplexity(text.valid):.2f} on the validation text")

    for epoch in range(done + 1, recipe.epochs + 1):
        trained, speed = train_epoch(model, text.train, recipe, epoch, options.seed, after_step)
        rate = recipe.learning_rate(epoch)
        print(
            f"epoch {epoch}: rate {rate:.3g}, {speed:,.0f} words/s, train perplexity {trained:.2f}"
        )
        print(f"valid perplexity {perplexity(text.valid):.2f}", flush=True)
        if options.checkpoint:
            Checkpoint(model, text.vocabulary, epoch).save(options.checkpoint)

    print(f"test perplexity {perplexity(text.test):.2f}\n")
    sample = model.sample(options.sample, np.random.default_rng(options.seed), options.pack)
    print(" ".join(text.vocabulary[word] for word in sample).replace(f" {corpus.END} ", "\n"))


def count(text: str) -> int:
    if (value := int(text)) < 0:
        raise argparse.ArgumentTypeError(f"must not be negative, got {text}")
    return value


def probability(text: str) -> float:
    if not 0 <= (value := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text}")
    return value


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="holds the train, valid and test text files")
    add("--config", choices=RECIPES, default="quick", help="the recipe (default: quick)")
    add("--epochs", type=count, metavar="N", help="stop after epoch N")
    add("--word-dropout", type=probability, metavar="P", help="drop word types at this rate")
    add(
        "--variational-dropout",
        type=probability,
        metavar="P",
        help="one mask per sequence, on the recurrent state too, in place of the recipe's dropout",
    )
    add(
        "--validate-every",
        type=count,
        metavar="K",
        help="also validate every K steps; 0 for never (default: once in mid-epoch)",
    )
    add("--checkpoint", type=Path, metavar="FILE", help="save each epoch; resume if FILE exists")
    add(
        "--pack",
        choices=("float32", "bfloat16", "float16", "int8"),
        default="float32",
        help="the format of the LSTM's weights in evaluation and sampling",
    )
    add("--sample", type=count, default=80, metavar="N", help="words to generate at the end")
    add("--seed", type=count, default=0, metavar="N", help="of the weights, masks and sample")
    try:
        run(parser.parse_args(arguments))
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
