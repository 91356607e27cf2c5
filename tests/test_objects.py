from collections import Counter
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import hmmkit as hk
from hmmkit.objects import as_objects, as_plain

STICKY = [[0.9, 0.1], [0.2, 0.8]]
ROWS = [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]


class Table(hk.OneAtATime):
    def __init__(self, chances):
        self.chances = chances

    def logdensityof_one(self, obs):
        return hk.namespace(self.chances).log(self.chances[obs])

    def rand_one(self, rng):
        return list(self.chances)[rng.choice(3, p=[*map(float, self.chances.values())])]

    def fit_(self, obs_seq, weights):
        totals = Counter()
        for obs, weight in zip(obs_seq, weights):
            totals[obs] += float(weight)
        self.chances = {obs: totals[obs] / totals.total() for obs in self.chances}


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize(
    "things", [("a", "bb", ""), ((1, 2), (3, 4), (5, 6)), ((), Fraction(1, 3), 10**30)]
)
def test_any_objects_are_like_their_numbers(things, backend):
    hmm = hk.HMM([0.5, 0.5], STICKY, [Table(dict(zip(things, row))) for row in ROWS])
    obs_seq = [None, *hk.rand(0, hmm, 40).obs_seq, None]
    numbers = [None if obs is None else things.index(obs) for obs in obs_seq]
    plain = hk.HMM([0.5, 0.5], STICKY, [*map(hk.Categorical, ROWS)])
    expected = hk.baum_welch(plain, numbers, seq_ends=[9, 42], max_iterations=3)
    with hk.use_backend(backend):
        np.testing.assert_allclose(
            hk.baum_welch(hmm, obs_seq, seq_ends=[9, 42], max_iterations=3)[1], expected[1]
        )
        slopes = hk.logdensity_and_gradient(hmm, obs_seq).gradient.dists[0].chances.values()
    np.testing.assert_allclose(
        [*map(float, slopes)], hk.logdensity_and_gradient(plain, numbers)[1].dists[0].p, 1e-6
    )


def test_objects_may_come_in_a_column():
    hmm = hk.HMM([0.5, 0.5], STICKY, [Table(dict(zip("abc", row))) for row in ROWS])
    column = pd.Series(["a", pd.NA, "c"], dtype="string")
    assert hk.logdensityof(hmm, column) == hk.logdensityof(hmm, ["a", None, "c"])
    with pytest.raises(TypeError, match="list of steps, not DataFrame"):
        hk.logdensityof(hmm, column.to_frame())


class Length(hk.OneAtATime):
    """Of a word, about a multiple of the control."""

    def __init__(self, factor):
        self.factor = factor

    def logdensityof_one(self, word, control=1.0):
        return -((len(word) - self.factor * control) ** 2)


def test_objects_under_controls_in_mixtures_and_by_gradients():
    words = ["to", "be", "or", "whether", "nobler"]
    fit = hk.baum_welch(hk.ControlledEmissionHMM([1], [[1]], [Length(1.0)]), words, [2.0] * 5)
    assert fit.hmm.dists[0].factor == pytest.approx(1.9)
    mixture = hk.MixtureModel([Length(1.0), Length(5.0)])
    for call in (hk.baum_welch, hk.fit_gradient):
        fitted = call(hk.HMM([1], [[1]], [mixture]), np.array(words)).hmm.dists[0]
        assert [part.factor for part in fitted.components] == pytest.approx([2, 6.5], abs=1e-4)
    assert hk.logdensityof(Length(2.0), words[2:4]).tolist() == [0, -25]


def test_what_is_computed_from_objects_is_plain():
    steps = as_objects([1.0, 2.0])
    assert (type((steps**2).sum()), type(2 * steps)) == (float, np.ndarray)


@pytest.mark.parametrize(
    ("steps", "dtype", "shape"),
    [
        ([1, 2.5], float, (2,)),
        ([3, np.int64(4)], np.int64, (2,)),
        ([True, False], bool, (2,)),
        ([np.ones(3), np.zeros(3)], float, (2, 3)),
        ([np.ones(3), np.zeros(2)], object, (2,)),
        ([(1, 2), (3, 4)], object, (2,)),
        (["1", "2"], object, (2,)),
        ([Fraction(1, 3), 1], object, (2,)),
        ([2**63 + 1, -1], object, (2,)),
    ],
)
def test_only_numbers_become_numeric(steps, dtype, shape):
    plain = as_plain(as_objects(steps))
    assert (type(plain), plain.dtype, plain.shape) == (np.ndarray, dtype, shape)
    assert all(map(np.array_equal, plain, steps))


class Logs(hk.OneAtATime):
    """Of numbers whose logarithms are about `center`, plus the control."""

    def __init__(self, center):
        self.center = center

    def logdensityof_one(self, obs, control=0.0):
        return -((np.log(obs) - control - self.center) ** 2) / 2

    def fit_(self, obs_seq, control_seq=0.0, weights=None):
        if weights is None:
            control_seq, weights = 0.0, control_seq
        assert type(obs_seq) is np.ndarray
        logs = np.log(obs_seq) - hk.to_numpy(control_seq)
        self.center = np.average(logs, weights=hk.to_numpy(weights))


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_fit_gets_numbers_as_a_numeric_array(backend):
    steps, mean = [1, None, 4.0, 16], np.log(4)
    with hk.use_backend(backend):
        hk.fit_(alone := Logs(0.0), steps)
        plain = hk.baum_welch(hk.HMM([1], [[1]], [Logs(0.0)]), steps).hmm.dists[0]
        mixed = hk.baum_welch(hk.HMM([1], [[1]], [hk.MixtureModel([Logs(0.0)])]), steps).hmm
        guess = hk.ControlledEmissionHMM([1], [[1]], [Logs(0.0)])
        shifted = hk.baum_welch(guess, steps, [1.0, 50, 2, 3]).hmm.dists[0]
    centers = [dist.center for dist in (alone, plain, mixed.dists[0].components[0], shifted)]
    assert [*map(float, centers)] == pytest.approx([mean, mean, mean, mean - 2])


def test_an_impossible_object_is_named():
    hmm = hk.HMM([1], [[1]], [Table({"a": 1.0, "b": 0.0})])
    with pytest.raises(hk.ImpossibleDataError, match=r"obs_seq\[2\] = b"):
        hk.viterbi(hmm, "aab")
