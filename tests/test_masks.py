"""The statistics of the mask generator. The property tests tie each back end to these bits."""

import numpy as np
import pytest

from fused_lstm.reference.masks import Purpose, dropped, dropped_words

COUNT = 2**17
AXES = {"seed": 7, "place": 1, "stream": 3, "counter": 11, "unit": 5}


def draws(p, purpose=Purpose.ZONEOUT_H, **axes):
    return dropped(p, purpose=purpose, **AXES | axes)


def assert_rate(events, p):
    """Within five standard deviations."""
    assert abs(events.mean() - p) <= 5 * (p * (1 - p) / events.size) ** 0.5


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("p", [0, 0.01, 0.3, 0.5, 0.9, 1])
def test_rate_along_each_axis(axis, p):
    assert_rate(draws(p, **{axis: np.arange(COUNT)}), p)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_draws_along_an_axis_are_independent(axis, p):
    values = draws(p, **{axis: np.arange(COUNT)})
    for lag in (1, 2, 4, 8, 16, 32, 256, 1024):
        pairs = values.reshape(-1, 2, lag)
        assert_rate(pairs[:, 0] & pairs[:, 1], p * p)


@pytest.mark.parametrize("axis", ["seed", "place", "stream", "counter"])
def test_the_masks_of_neighbours_are_uncorrelated(axis):
    signs = 1 - 2.0 * draws(0.5, unit=np.arange(4096), **{axis: np.arange(64)[:, None]})
    correlations = (signs @ signs.T / 4096)[np.triu_indices(64, 1)]
    assert np.abs(correlations).max() < 5 / 64
    assert correlations.std() == pytest.approx(1 / 64, rel=0.1)


def test_purposes_are_independent():
    masks = [draws(0.5, purpose, unit=np.arange(COUNT)) for purpose in Purpose]
    assert_rate(np.all(masks, axis=0), 0.5 ** len(Purpose))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_words_are_independent_across_sequences_words_and_seeds(p):
    ids, streams = np.tile(np.arange(256)[:, None], 256), np.arange(256)
    first, second = (dropped_words(ids, p, seed, "sequence", streams) for seed in (0, 1))
    assert_rate(first, p)
    assert_rate(first[::2] & first[1::2], p * p)
    assert_rate(first[:, ::2] & first[:, 1::2], p * p)
    assert_rate(first & second, p * p)
    assert_rate((first & first.T)[np.triu_indices(256, 1)], p * p)
