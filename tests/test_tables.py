"""Frames, Series and lists give the result of the clean array, or an error that names the cause."""

import datetime
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import hmmkit as hk
from hmmkit.data import as_array

HMM = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [hk.Poisson(0.3), hk.Poisson(2)])
WHOLE, GAPPED = [1, 0, 0, 1], [1, None, 0, 1]
HOLDERS = {
    "tuple": tuple,
    "generator": lambda x: (value for value in x),
    "pd.NA": lambda x: [pd.NA if value is None else value for value in x],
    "objects": lambda x: pd.Series(x, dtype=object),
    "Int8": lambda x: pd.Series(x, dtype="Int8", index=range(len(x), 0, -1)),
    "UInt64": lambda x: pd.Series(x, dtype="UInt64"),
    "Float64": lambda x: pd.Series(x, dtype="Float64"),
    "Categorical": lambda x: pd.Series(x, dtype="category"),
    "Index": lambda x: pd.Index(x, dtype="Int64"),
    "frame": lambda x: pd.DataFrame({"x": x}, dtype="Int64"),
    "polars Int8": lambda x: pl.Series(x, dtype=pl.Int8),
    "polars Decimal": lambda x: pl.Series([v if v is None else Decimal(v) for v in x]),
    "polars frame": lambda x: pl.DataFrame({"x": x}),
}
BOOLEANS = {
    "boolean": lambda x: pd.Series(x, dtype="boolean"),
    "polars Boolean": lambda x: pl.Series(x).cast(pl.Boolean),
}


def assert_same(found, expected):
    assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("holder", HOLDERS | BOOLEANS)
def test_observations_and_states(holder):
    held = (HOLDERS | BOOLEANS)[holder]
    for values in (WHOLE, GAPPED):
        clean = np.array(values, float)
        assert_same(hk.forward(HMM, held(values)).alpha, hk.forward(HMM, clean).alpha)
    expected = hk.joint_logdensityof(HMM, WHOLE, np.array(WHOLE))
    assert hk.joint_logdensityof(HMM, WHOLE, held(WHOLE)) == expected


@pytest.mark.parametrize("holder", HOLDERS)
def test_controls_seq_ends_and_weights(holder):
    held = HOLDERS[holder]
    periodic = hk.PeriodicHMM(HMM.init, [HMM.trans] * 2, [HMM.dists, HMM.dists[::-1]])
    expected = hk.forward(periodic, WHOLE, np.arange(4), seq_ends=np.array([1, 4]))
    found = hk.forward(periodic, WHOLE, held(list(range(4))), seq_ends=held([1, 4]))
    assert_same(found.logL, expected.logL)
    assert hk.seq_limits(held([1, 4]), 1) == (1, 4)
    hk.fit_(dist := hk.Poisson(), range(4), held([1, 0, 0, 3]))
    assert dist.lam == pytest.approx(2.25)


def test_frames_of_mixed_dtypes():
    columns = {"a": [1, None, 3], "b": [True, False, None], "c": [0.5, 1.5, 2.5]}
    clean = np.array([[1, 1, 0.5], [np.nan, 0, 1.5], [3, np.nan, 2.5]])
    frames = pd.DataFrame(columns), pd.DataFrame(columns).convert_dtypes(), pl.DataFrame(columns)
    for frame in frames:
        assert_same(as_array(frame, "obs_seq"), clean)
    assert as_array(pl.DataFrame(columns).cast(pl.Float32), "obs_seq").dtype == np.float32


def test_odd_arrays():
    assert_same(as_array(np.array([2**63], np.uint64), "x"), np.array([2.0**63]))
    assert_same(as_array(np.array([1, True], object), "x"), np.array([1, 1]))
    assert_same(as_array(np.ma.array([1, "?"], object, mask=[0, 1]), "x"), np.array([1, np.nan]))
    assert_same(as_array([[1, pd.NA], pd.NA], "x"), np.array([[1, np.nan], [np.nan, np.nan]]))


def test_a_list_of_sequences():
    data = [[1, None], np.array([2]), pd.Series([3, 4], index=[7, 5]), pl.Series([5])]
    obs_seq, seq_ends = joined = hk.sequences(data, controls=[[1, 2], [3], [4, 5], [6]])
    assert_same(obs_seq, np.array([1, np.nan, 2, 3, 4, 5]))
    assert_same(seq_ends, np.array([2, 3, 5, 6]))
    assert_same(joined.control_seq, np.arange(1, 7))
    vectors = np.arange(10, dtype=np.float32).reshape(5, 2)
    assert_same(hk.sequences([vectors[:2], vectors[2:]]).obs_seq, vectors)
    frames = [pd.DataFrame({"a": [1], "b": [2]}), pl.DataFrame({"b": [4], "a": [3]})]
    assert_same(hk.sequences(frames).obs_seq, np.array([[1, 2], [3, 4]]))


@pytest.mark.parametrize(
    "held",
    [
        lambda x: np.array(x, np.int64),
        lambda x: np.array([[value, 0] for value in x], np.float32),
        lambda x: pd.DataFrame({"a": x, "b": x}),
        lambda x: pl.Series("a", x),
        lambda x: pd.Series(pd.Categorical(["cba"[value] for value in x], [*"cba"]), name="a"),
    ],
)
@pytest.mark.parametrize("empty", [[], np.empty((0, 2)), pd.DataFrame(), pl.Series([], dtype=str)])
def test_an_empty_sequence_adds_only_its_end(held, empty):
    first, second = held([0, 2]), held([1])
    expected = hk.sequences([first, second], controls=[["u", "v"], ["u"]])
    found = hk.sequences([empty, first, empty, second], controls=[[], ["u", "v"], [], ["u"]])
    assert_same(found.obs_seq, expected.obs_seq)
    assert_same(found.control_seq, expected.control_seq)
    assert found.categories == expected.categories
    assert (found.seq_ends.tolist(), found.ids.tolist()) == ([0, 2, 2, 3], [0, 1, 2, 3])


TABLE = {
    "id": ["z", "a", "z", "b", "a"],
    "x": [0, 1, 2, 3, 4],
    "sky": ["sun", "fog", None, "sun", "fog"],
}


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_rows_are_grouped_and_put_back(kind):
    joined = hk.sequences(kind(TABLE), by="id", controls="sky")
    assert_same(joined.obs_seq, np.array([0, 2, 1, 4, 3]))
    assert_same(joined.control_seq, np.array([[0, 1], [np.nan] * 2, [1, 0], [1, 0], [0, 1]]))
    assert joined.seq_ends.tolist() == [2, 4, 5]
    assert joined.ids.tolist() == ["z", "a", "b"]
    assert joined.categories == {"sky": ["fog", "sun"]}
    assert joined.in_row_order(joined.obs_seq).tolist() == TABLE["x"]
    assert "seq_ends=[2, 4, 5]" in repr(joined)
    by_values = hk.sequences(kind(TABLE), ["x"], by=kind(TABLE)["id"], controls=TABLE["x"])
    assert_same(by_values.obs_seq, joined.obs_seq[:, None])
    assert_same(by_values.control_seq, joined.obs_seq)


def test_the_order_of_symbols():
    order, words = ["low", "mid", "high"], ["high", "low"]
    for declared in (pd.Categorical(words, order), pl.Series(words, dtype=pl.Enum(order))):
        assert hk.sequences(declared).obs_seq.tolist() == [2, 0]
    assert hk.sequences(pl.Series(words[::-1], dtype=pl.Categorical)).obs_seq.tolist() == [1, 0]
    earlier = hk.sequences(pd.Series(order, name="level"))
    later = hk.sequences({"level": ["mid"]}, categories=earlier.categories)
    assert later.obs_seq.tolist() == [2]
    assert hk.sequences([["2", "1"]], categories=["1", "2"]).obs_seq.tolist() == [1, 0]
    assert hk.sequences([[30, 10]], categories=[10, 20, 30]).obs_seq.tolist() == [2, 0]


DATED = {"x": [1], "day": [datetime.datetime(2020, 1, 1)]}
ERRORS = {
    "obs_seq['id'][0] is 'z'*hk.sequences": lambda: hk.forward(HMM, pd.DataFrame(TABLE)),
    "obs_seq['day'][0] is*hk.sequences": lambda: hk.forward(HMM, pl.DataFrame(DATED)),
    "obs_seq[1] is '1.5'*hk.sequences": lambda: hk.forward(HMM, [1, "1.5"]),
    "obs_seq[1] has shape (1,)*hk.sequences": lambda: hk.forward(HMM, [[1, 2], [3]]),
    "obs_seq[0] is a Series*hk.sequences": lambda: hk.forward(HMM, [pd.Series([1, 2])] * 2),
    "obs_seq[0] is [1]*hk.sequences": lambda: hk.forward(HMM, pd.Series([[1], [2, 3]])),
    "not dict*hk.sequences": lambda: hk.forward(HMM, TABLE),
    "data['day'][0] is*dates": lambda: hk.sequences(pd.DataFrame(DATED)),
    "data['sky'] is missing at row 2": lambda: hk.sequences(pd.DataFrame(TABLE), by="sky"),
    "by is missing at row 1": lambda: hk.sequences([1, 2], by=pd.to_datetime(["2020", None])),
    "each of the 5 rows": lambda: hk.sequences(TABLE, by=[1, 2]),
    "no column 'y'": lambda: hk.sequences(TABLE, "y"),
    "'fog' at row 1, which": lambda: hk.sequences(TABLE, "sky", categories=["sun"]),
    "categories names 'skies'": lambda: hk.sequences(TABLE, categories={"skies": ["sun"]}),
    "a repeat": lambda: hk.sequences([["a"]], categories=["a", "a"]),
    "data[1] holds 2 at row 0": lambda: hk.sequences([["a", "b"], [2]]),
    "data is empty": lambda: hk.sequences([[], []]),
    "by is missing at row 0": lambda: hk.sequences([1, 2], by=[" ", "a"]),
    "The closest is ' x'": lambda: hk.sequences({"id": [1], " x": [2]}, "x"),
    "data[0] is 'ACGT'": lambda: hk.sequences(["ACGT"]),
    "data[1] has the columns": lambda: hk.sequences([{"a": [1]}, {"b": [1]}]),
    "data['b'] has 2 rows": lambda: hk.sequences({"a": [1], "b": [1, 2]}),
    "controls has the lengths [2, 1]": lambda: hk.sequences([[1], [2, 3]], controls=[[1, 2], [3]]),
    "each of the 5 steps": lambda: hk.sequences(TABLE).in_row_order([0]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_what_is_ambiguous_is_named(message):
    pattern = ".*".join(map(re.escape, message.split("*")))
    with pytest.raises((TypeError, ValueError), match=pattern):
        ERRORS[message]()


@pytest.mark.parametrize("holder", [list, np.array, pd.Series, pl.Series])
@pytest.mark.parametrize(
    ("cells", "row", "reason"),
    [
        *((["1.5", "2", bad, "0.5"], 2, "also has numbers") for bad in ("#DIV/0!", "NA", "", "<5")),
        (["1.5", "2", "-", "-", "-"], 2, "also has numbers"),
        (["1", "NA", "NA"], 1, "also has numbers"),
        (["1,5", "2,5"], 0, "formatted number"),
        (["12", "1,234.5"], 1, "formatted number"),
        (["12", " 7", "1 234"], 2, "formatted number"),
        (["\u22123", "5%", "$4"], 0, "formatted number"),
        ([" 1.5", "2"], 0, "number held as text"),
        (["sun", "sun", "3"], 2, "mostly words"),
    ],
)
def test_the_cell_at_fault_is_shown(cells, row, reason, holder):
    shown = re.escape(repr(cells[row]))
    with pytest.raises(ValueError, match=rf"data\['x'\] holds {shown} at row {row}, .*{reason}"):
        hk.sequences({"x": holder(cells)})
    with pytest.raises(TypeError, match=rf"obs_seq\[{row}\] is {shown}, .*{reason}"):
        hk.forward(HMM, holder(cells))


@pytest.mark.parametrize("doubtful", ["", "NA", "n/a", "sun ", "fo\u0301g"])
def test_a_doubtful_word_is_a_category_only_if_it_is_listed(doubtful):
    cells = ["f\u00f3g", doubtful, None, "sun"]
    with pytest.raises(ValueError, match=f"holds {doubtful!r} at row 1"):
        hk.sequences([cells])
    listed = hk.sequences([cells], categories=[cells[0], "sun", doubtful])
    assert_same(listed.obs_seq, np.array([0, 2, np.nan, 1]))


def test_spaces_and_dashes_are_letters():
    assert hk.sequences([list("a -\n?")]).obs_seq.tolist() == [4, 1, 2, 0, 3]


LONG, WORDS = "ACGT" * 5000, [f"w{k}" for k in range(5000)]
WIDE = dict.fromkeys(WORDS[:500], (1,))


@pytest.mark.parametrize(
    "call",
    [
        lambda: hk.sequences([LONG]),
        lambda: hk.sequences([[1, 2, LONG]]),
        lambda: hk.sequences([[LONG]], categories=WORDS),
        lambda: hk.sequences([["a"]], categories=LONG),
        lambda: hk.sequences([["a"]], categories=set(WORDS)),
        lambda: hk.sequences([["a"]], categories=WORDS * 2),
        lambda: hk.sequences(WIDE, LONG),
        lambda: hk.sequences(WIDE, categories={LONG: ["a"]}),
        lambda: hk.sequences([WIDE, {LONG: [1]}]),
        lambda: hk.sequences([[1]] * 500, controls=[[1, 2]] * 500),
        lambda: hk.forward(HMM, [LONG]),
        lambda: hk.forward(HMM, pd.Series([WORDS])),
        lambda: hk.forward(HMM, pd.DataFrame({LONG: ["a"]})),
        lambda: hk.logdensityof(HMM, hk.Partitions([WIDE])),
        lambda: hk.StepwiseEM(HMM, decay=WORDS),
        lambda: hk.Normal(WORDS),
        lambda: hk.HMM(LONG, HMM.trans, HMM.dists),
        lambda: hk.HMM([1], [[1]], [WORDS]),
        lambda: hk.MixtureModel(set(WORDS)),
        lambda: hk.fit_hmm(WHOLE, WORDS),
        lambda: hk.baum_welch(HMM, WHOLE, fixed=LONG),
        lambda: hk.load("unread.json", [WORDS]),
    ],
)
def test_messages_stay_short(call):
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    assert 30 < len(str(caught.value)) < 400


def test_ids_that_differ_only_by_spaces():
    with pytest.raises(ValueError, match="'a ' at row 1, but its column also has 'a'"):
        hk.sequences({"id": ["a", "a ", "NA"], "y": [1, 2, 3]}, by="id")


def test_categorical_hours_in_batches():
    hmm = hk.PeriodicHMM([1], [[[1]]] * 2, [[hk.Normal(0)], [hk.Normal(5)]])
    hours = pd.Series([0, 1, 1], index=[7, 0, 1], dtype="category")
    parts = hk.batches([0, 5, 5], hours, seq_ends=[1, 3], n_steps=2)
    assert sum(hk.logdensityof(hmm, **part) for part in parts) == pytest.approx(-2.756815599614)
