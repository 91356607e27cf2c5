"""Data as people hold it, and errors that name the argument and the position."""

import re

import numpy as np
import pytest

import hmmkit as hk

TRANS = [[0.9, 0.1], [0.2, 0.8]]
COUNTS = np.array([1, 0, 1, 1, 0, 0, 1, 1] * 4)
FAMILIES = {
    "normal": [hk.Normal(0, 1), hk.Normal(1, 1)],
    "poisson": [hk.Poisson(0.3), hk.Poisson(2)],
    "categorical": [hk.Categorical([0.7, 0.3]), hk.Categorical([0.1, 0.9])],
    "mvnormal": [hk.MvNormal([0], [[1]]), hk.MvNormal([1], [[1]])],
}


def model(family="normal"):
    return hk.HMM([0.5, 0.5], TRANS, FAMILIES[family] if isinstance(family, str) else family)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "held",
    [
        list,
        tuple,
        lambda x: x.astype(bool),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.int8),
        lambda x: x.astype(object),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(">i4"),
        lambda x: x[:, None],
        lambda x: np.repeat(x * 1.0, 2)[::2],
        lambda x: read_only(x * 1.0),
    ],
)
def test_any_form_gives_the_result_of_the_clean_array(family, held):
    expected = hk.baum_welch(model(family), COUNTS, max_iterations=2)
    found = hk.baum_welch(model(family), held(COUNTS), max_iterations=2)
    assert found.loglikelihood == pytest.approx(expected.loglikelihood, rel=1e-13)


@pytest.mark.parametrize("family", FAMILIES)
def test_none_nan_and_a_mask_all_mean_missing(family):
    forms = [[1, None, 0], [1, np.nan, 0], np.ma.array([1, -999, 0], mask=[0, 1, 0])]
    skipping = hk.HMM([0.5, 0.5], np.linalg.matrix_power(TRANS, 2), FAMILIES[family])
    for form in forms:
        assert hk.logdensityof(model(family), form) == pytest.approx(
            hk.logdensityof(skipping, [1, 0])
        )


def test_precision_follows_the_arrays_that_the_user_made():
    single = COUNTS.astype(np.float32)
    assert hk.forward(model(), single).alpha.dtype == np.float32
    assert hk.logdensityof(model(), single).dtype == np.float32
    assert hk.forward(model(), COUNTS).alpha.dtype == np.float64
    double = hk.HMM(np.array([0.5, 0.5]), np.array(TRANS), FAMILIES["normal"])
    assert hk.forward(double, single).alpha.dtype == np.float64
    with hk.use_backend("numpy", dtype=np.float32):
        assert hk.forward(double, COUNTS).logL.dtype == np.float32


def edited(edit):
    hmm = hk.HMM([0.5, 0.5], TRANS, [hk.Normal(0, 1), hk.Normal(1, 1)])
    hk.forward(hmm, COUNTS)
    edit(hmm)
    return hk.forward(hmm, COUNTS)


class Returns:
    def __init__(self, function):
        self.logdensityof = function


def with_own(function, obs_seq=COUNTS):
    return hk.logdensityof(model([Returns(lambda x: np.zeros(len(x))), Returns(function)]), obs_seq)


PLANE = [hk.MvNormal([0, 0], np.eye(2))] * 2
ERRORS = {
    "init sums to 1.1": lambda: hk.HMM([0.5, 0.6], TRANS, FAMILIES["normal"]),
    "init[1] is -0.5": lambda: hk.HMM([1.5, -0.5], TRANS, FAMILIES["normal"]),
    "trans[1, 0] is nan": lambda: hk.HMM([1, 0], [[1, 0], [np.nan, 1]], FAMILIES["normal"]),
    "rows of trans": lambda: hk.HMM([1, 0], [[1, 0], [1]], FAMILIES["normal"]),
    "trans has shape (1, 1)": lambda: hk.HMM([1, 0], [[1]], FAMILIES["normal"]),
    "dists has 1 distributions": lambda: model([hk.Normal()]),
    "dists[1] is 3": lambda: model([hk.Normal(), 3]),
    "dists must be a list": lambda: model(hk.Normal()),
    "dists[0] has a vector": lambda: hk.forward(model([hk.Normal([0, 1], 1)] * 2), [1, 2]),
    "Normal's sigma is 0": lambda: hk.Normal(0, 0),
    "Normal's mu must hold real numbers": lambda: hk.Normal("1", 1),
    "Poisson's lam is -1": lambda: hk.Poisson(-1),
    "Categorical's p must be a vector": lambda: hk.Categorical([[0.5, 0.5]]),
    "not positive definite": lambda: hk.MvNormal([0, 0], [[1, 2], [2, 1]]),
    "cov[0, 1] is 0.5": lambda: hk.MvNormal([0, 0], [[1, 0.5], [0, 1]]),
    "mu has 3 entries": lambda: hk.MvNormal([0, 0, 0], np.eye(2)),
    "alpha[0, 1] is 0": lambda: hk.DirichletPrior([[1, 0], [1, 1]]),
    "alpha has shape (3, 3)": lambda: hk.HMM(
        [1, 0], TRANS, FAMILIES["normal"], trans_prior=hk.DirichletPrior(np.ones((3, 3)))
    ),
    "dists[1].sigma is -1": lambda: edited(lambda hmm: setattr(hmm.dists[1], "sigma", -1.0)),
    "Row 0 of trans sums to 0.6": lambda: edited(lambda hmm: hmm.trans.put(0, 0.5)),
    "at least one step": lambda: hk.forward(model(), []),
    "obs_seq[1] is 'a'": lambda: hk.forward(model(), np.array([1, "a"], dtype=object)),
    "obs_seq[0] is": lambda: hk.forward(model(), [1j]),
    "obs_seq[1, 0] is inf": lambda: hk.forward(model(PLANE), [[0, 0], [np.inf, 0]]),
    "obs_seq[1] has shape (1,)": lambda: hk.forward(model(), [[1, 2], [3]]),
    "needs obs_seq of shape (T,)": lambda: hk.forward(model(), np.zeros((5, 2))),
    "needs obs_seq of shape (T, 2)": lambda: hk.forward(model(PLANE), np.zeros((2, 5))),
    "obs_seq[1] is 0.5": lambda: hk.logdensityof(model("categorical"), [0, 0.5]),
    "obs_seq[2] is 2": lambda: hk.joint_logdensityof(model("categorical"), [0, 0, 2], [0, 0, 0]),
    "obs_seq[3] = 2.5 (step 1 of sequence 1)": lambda: hk.viterbi(
        model("poisson"), [0, 1, 2, 2.5], seq_ends=[2, 4]
    ),
    "obs_seq[1] is 0.0, but a Gamma": lambda: hk.baum_welch(model([hk.Gamma()] * 2), [1.0, 0, 2]),
    "obs_seq[1] = 0.0 under dists[0] is inf": lambda: hk.viterbi(
        model([hk.Gamma(0.5, 1)] * 2), [1.0, 0]
    ),
    "scale of 1e-200": lambda: hk.baum_welch(model([hk.Normal(0, 1e-200)] * 2), [0, 2e-200]),
    "not set": lambda: hk.forward(model(), {0, 1}),
    "look like lengths": lambda: hk.forward(model(), COUNTS, seq_ends=[16, 16]),
    "seq_ends[1] is 5": lambda: hk.forward(model(), COUNTS, seq_ends=[6, 5, 32]),
    "seq_ends[0] is 2.5": lambda: hk.forward(model(), COUNTS, seq_ends=[2.5, 32]),
    "seq_ends stops at 40": lambda: hk.forward(model(), COUNTS, seq_ends=[40]),
    "Pass seq_ends by keyword": lambda: hk.forward(model(), COUNTS, [16, 32]),
    "state_seq[1] is -1": lambda: hk.joint_logdensityof(model(), [0, 0], [0, -1]),
    "state_seq has 1 steps": lambda: hk.joint_logdensityof(model(), [0, 0], [0]),
    "its model is `.hmm`": lambda: hk.viterbi(hk.baum_welch(model("poisson"), COUNTS), COUNTS),
    "max_iterations must be": lambda: hk.baum_welch(model(), COUNTS, max_iterations=2.5),
    "atol must be": lambda: hk.baum_welch(model(), COUNTS, atol=np.nan),
    "rng comes first": lambda: hk.rand(model(), 10),
    "T must be": lambda: hk.rand(0, model(), -1),
    "weights[1] is -1": lambda: hk.fit_(hk.Normal(), [0, 1], [1, -1]),
    "weights has shape (1,)": lambda: hk.fit_(hk.Normal(), [0, 1], [1]),
    "obs_seq[1] is -2": lambda: hk.fit_(hk.Poisson(), [0, -2]),
    "dists[1].logdensityof returned shape ()": lambda: with_own(np.sum),
    "obs_seq[1] = 0 under dists[1] is nan": lambda: with_own(lambda x: np.where(x, 0, np.nan)),
    "leave out the coordinates": lambda: with_own(lambda x: x.sum(axis=1), [[0, 1], [0, None]]),
    "no backend named 'nope'": lambda: hk.set_backend("nope"),
    "no device 'cuda'": lambda: hk.set_backend("numpy:cuda"),
    "dtype must be": lambda: hk.set_backend("numpy", dtype="int8"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ERRORS[message]()
