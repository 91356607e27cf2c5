"""A category is never read as an amount, so no result depends on how it is spelt or ordered."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import hmmkit as hk
from hmmkit.analysis.summary import information_criteria
from hmmkit.data import Sequences
from hmmkit.selection import resolve

RNG = np.random.default_rng(0)
LAND, SOIL = RNG.integers(3, size=300), RNG.integers(2, size=300)
Y = RNG.normal(np.array([4, -1, 2])[LAND] + SOIL)
SPELLINGS = [["farm", "forest", "town"], ["z", "a", "m"]]
CODES, INDICATORS = [2, 0, None, 1], [[0, 0, 1], [1, 0, 0], [np.nan] * 3, [0, 1, 0]]


def spelt(names):
    return [None if code is None else names[code] for code in CODES]


COLUMNS = {
    "list": spelt("abc"),
    "text": pd.Series(spelt("abc"), dtype="string"),
    "ordered": pd.Series(pd.Categorical(spelt("zam"), [*"zam"], ordered=True)),
    "numeric": pd.Series(spelt([1, 2, 30]), dtype="category"),
    "bins": pd.cut(pd.Series(CODES, dtype=float), 3),
    "polars text": pl.Series(spelt("abc")),
    "Enum": pl.Series(spelt("zam"), dtype=pl.Enum([*"zam"])),
    "polars Categorical": pl.Series(spelt("123"), dtype=pl.Categorical),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_each_category_gets_a_column(kind):
    table = {"y": np.float32([0, 1, 2, 3]), "x": [5, 6, 7, 8], "land": COLUMNS[kind]}
    by_name = hk.sequences(table, "y", controls=["land", "x"])
    expected = np.column_stack([INDICATORS, table["x"]]).astype(np.float32)
    assert_array_equal(by_name.control_seq, expected, strict=True)
    assert by_name.control_names == [*(f"land={c}" for c in by_name.categories["land"]), "x"]
    assert_array_equal(hk.sequences(table, "y", controls=table["land"]).control_seq, INDICATORS)
    fewer = hk.sequences(table, "y", controls=["land", "x"], drop_first=True)
    assert_array_equal(fewer.control_seq, expected[:, 1:])
    assert fewer.control_names == by_name.control_names[1:]


def test_new_data_get_the_same_columns():
    earlier = hk.sequences({"y": [1, 2, 3], "land": [*"cab"]}, controls="land")
    options = {"controls": "land", "categories": earlier.categories}
    later = hk.sequences({"y": [1], "land": pd.Categorical(["b"])}, **options)
    assert (later.control_seq.tolist(), later.control_names) == ([[0, 1, 0]], earlier.control_names)
    with pytest.raises(ValueError, match="holds 'd' at row 0, which is not among"):
        hk.sequences({"y": [1], "land": ["d"]}, **options)


def test_booleans_and_numbers_stay_one_column_unless_they_are_listed():
    table = {"y": [1, 2, 3], "wet": pd.array([True, None, False]), "hour": [3, 1, 3]}
    plain = hk.sequences(table, controls=["wet", "hour"])
    assert_array_equal(plain.control_seq, [[1, 3], [np.nan, 1], [0, 3]])
    listed = hk.sequences(table, "y", controls="hour", categories={"hour": [3, 1]})
    assert listed.control_seq.tolist() == [[1, 0], [0, 1], [1, 0]]


def test_a_great_many_categories_need_to_be_listed():
    words = [f"w{k}" for k in range(201)]
    table = {"y": range(201), "note": words}
    with pytest.raises(ValueError, match=r"data\['note'\] has 201 categories.*limit is 200"):
        hk.sequences(table, controls="note")
    listed = hk.sequences(table, controls="note", categories={"note": words})
    assert_array_equal(listed.control_seq, np.eye(201))
    with pytest.raises(ValueError, match="holds 'oops' at row 300"):
        hk.sequences({"y": range(301), "x": [*map(str, range(300)), "oops"]}, controls="x")


def prepared(names, drop_first):
    table = {"y": Y, "land": np.array(names)[LAND], "soil": np.array(names)[SOIL]}
    return hk.sequences(table, controls=["land", "soil"], drop_first=drop_first)


@pytest.mark.parametrize("names", SPELLINGS)
@pytest.mark.parametrize(
    ("family", "drop_first"),
    [(hk.LinearRegression, False), (hk.Autoregression, False), (hk.Autoregression, True)],
)
def test_regressions_reach_the_least_squares_of_the_groups(family, drop_first, names):
    design = np.column_stack([np.eye(3)[LAND], SOIL])
    residuals = Y - design @ np.linalg.lstsq(design, Y)[0]
    data = prepared(names, drop_first)
    guess = hk.ControlledEmissionHMM([1], [[1]], [family(np.zeros(len(data.control_names)))])
    fit = hk.baum_welch(guess, data.obs_seq, data.control_seq)
    assert_allclose(fit.loglikelihood, norm.logpdf(residuals, 0, residuals.std()).sum(), 1e-10)


@pytest.mark.parametrize("names", SPELLINGS)
@pytest.mark.parametrize("drop_first", [False, True])
def test_transitions_reach_the_frequencies_of_the_groups(drop_first, names):
    states = np.cumsum(np.random.default_rng(1).random(300) < np.array([0.2, 0.7, 0.3])[LAND]) % 2
    counts = np.zeros((3, 2, 2))
    np.add.at(counts, (LAND[1:], states[:-1], states[1:]), 1)
    data = hk.sequences(states, controls=np.array(names)[LAND], drop_first=drop_first)
    trans = hk.SoftmaxTransitions(np.zeros((2, 2)), np.zeros((len(data.control_names), 2, 2)))
    guess = hk.HMM([0.5, 0.5], trans, [hk.Categorical([1, 0]), hk.Categorical([0, 1])])
    fitted = hk.baum_welch(guess, data.obs_seq, data.control_seq, atol=1e-10).hmm
    expected = (counts / counts.sum(axis=2, keepdims=True))[LAND]
    assert_allclose(hk.transition_matrix(fitted, data.control_seq), expected, atol=1e-8)


@pytest.mark.parametrize("drop_first", [False, True])
def test_criteria_do_not_count_what_is_repeated(drop_first):
    table = {"y": Y, "land": pd.Categorical(LAND), "time": 1.7e9 + 60 * np.arange(300)}
    data = hk.sequences(table, controls=["land", "time"], drop_first=drop_first)
    size, joined = len(data.control_names), Sequences(resolve(), Y, data.control_seq)
    trans = hk.SoftmaxTransitions(np.zeros((2, 2)), np.zeros((size, 2, 2)))
    dists = [hk.Autoregression(np.zeros(size), level) for level in (0, 3)]
    guess = hk.ControlledEmissionHMM([0.5, 0.5], trans, dists)
    # Two moves and two means have three levels and a slope each. The sigmas and init add three.
    for options, count in [({}, 19), ({"tied": "coeffs"}, 16), ({"fixed": "sigma"}, 17)]:
        fit = hk.baum_welch(guess, Y, data.control_seq, max_iterations=1, atol=np.inf, **options)
        assert information_criteria(fit, 0.0, joined)[::2] == (count, 2 * count)


SOFTMAX = hk.HMM([1], hk.SoftmaxTransitions([[0]], [[0]]), [hk.Normal()])
NUMERIC = pd.Series([1, 2, 30, 1], dtype="category")


@pytest.mark.parametrize(
    "controls", [NUMERIC, NUMERIC.array, NUMERIC.to_frame(), COLUMNS["Enum"], [*"abca"]]
)
@pytest.mark.parametrize(
    "call",
    [
        lambda controls: hk.forward(SOFTMAX, Y[:4], controls),
        lambda controls: hk.rand(0, SOFTMAX, controls),
        lambda controls: hk.transition_matrix(SOFTMAX, controls),
        lambda controls: hk.OnlineFilter(SOFTMAX).extend(Y[:4], controls),
        lambda controls: hk.fit_(hk.LinearRegression([0]), Y[:4], controls),
        lambda controls: hk.forward(SOFTMAX, **next(hk.batches(Y[:4], controls, n_steps=2))),
    ],
)
def test_categories_are_refused_as_control_seq(call, controls):
    with pytest.raises(TypeError, match=r"control_seq.*gives each category an indicator"):
        call(controls)


def test_so_are_those_on_dask():
    table = dd.from_pandas(pd.DataFrame({"y": Y[:4], "land": NUMERIC}), 2)
    for controls in (table["land"], table[["land"]]):
        with pytest.raises(TypeError, match=r"control_seq.* is categorical"):
            hk.logdensityof(SOFTMAX, table["y"], controls)
