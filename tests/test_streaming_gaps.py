"""Missing lags and empty sequences, in a stream, in batches and in parts."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import hmmkit as hk
from hmmkit import tree
from hmmkit.streaming import partitions
from hmmkit_conformance.oracles import step_by_step

INIT, TRANS = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
Y = 7 + np.random.default_rng(0).normal(size=40).cumsum()
Y[[9, 20, 21, 39]] = np.nan
AR = [hk.Autoregression([0.7, 0.3], 0, 0.5), hk.Autoregression([0.5, 0.2], 2, 2)]
SOFTMAX = hk.SoftmaxTransitions([[0, -2], [-1, 0]], [[[0, 0.2], [0, 0]], [[0, 0], [-0.1, 0]]])


class Walk:
    """It needs only the first column."""

    def __init__(self, sigma):
        self.sigma = sigma

    def logdensityof(self, obs_seq, control_seq):
        return -(((obs_seq - control_seq[:, 0]) / self.sigma) ** 2)


class Step(hk.OneAtATime):
    def __init__(self, sigma):
        self.sigma = sigma

    def logdensityof_one(self, obs, control):
        return -(((obs - control[1]) / self.sigma) ** 2)


LAGS, SEASONAL = hk.lagged(Y, 2), hk.lagged(Y, 5)[:, [0, 4]]
MODELS = {
    "autoregression": (hk.ControlledEmissionHMM(INIT, TRANS, AR), LAGS),
    "seasonal": (hk.ControlledEmissionHMM(INIT, TRANS, AR), SEASONAL),
    "own": (hk.ControlledEmissionHMM(INIT, TRANS, [Walk(1.0), Walk(3.0)]), LAGS),
    "objects": (hk.ControlledEmissionHMM(INIT, TRANS, [Step(1.0), Step(3.0)]), LAGS),
    "moves": (hk.HMM(INIT, SOFTMAX, [hk.Normal(5, 2), hk.Normal(8, 2)]), LAGS),
    "both": (hk.ControlledEmissionHMM(INIT, SOFTMAX, AR), LAGS),
}


def test_a_step_with_no_lag_is_not_scored():
    table = [norm.logpdf(Y, LAGS @ dist.coeffs + dist.intercept, dist.sigma) for dist in AR]
    truth = step_by_step(*map(np.array, (INIT, TRANS)), np.nan_to_num(table).T, np.array([40]))
    online = hk.OnlineFilter(MODELS["autoregression"][0])
    assert_allclose([*map(online.update, Y, LAGS)], truth.alpha, atol=1e-12)
    assert_allclose(online.loglikelihood, truth.loglikelihoods[0], 1e-12)


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "numpy") for name in MODELS), ("both", "torch"), ("both", "jax")]
)
@pytest.mark.parametrize("size", [1, 3])
def test_a_stream_agrees_with_forward(name, backend, size, tmp_path):
    hmm, controls = MODELS[name]
    obs_seq = Y.tolist() if name == "objects" else Y
    alpha, logL = hk.forward(hmm, obs_seq, controls)
    with hk.use_backend(backend):
        online, first = hk.OnlineFilter(hmm), 3 if name in ("moves", "both") else 0
        rows = [*online.extend(obs_seq[:first], controls[:first])]
        for t in range(first, 40, size):
            if size == 1:
                rows.append(online.update(obs_seq[t], controls[t]))
            else:
                rows += [*online.extend(obs_seq[t : t + size], controls[t : t + size])]
            if t in (0, 9, 21):
                hk.save(online, tmp_path / "filter.json")
                online = hk.load(tmp_path / "filter.json", [Walk, Step])
    assert_allclose([*map(hk.to_numpy, rows)], alpha, atol=1e-12)
    assert_allclose(online.loglikelihood, logL[0], 1e-12)


@pytest.mark.parametrize("name", ["autoregression", "own", "moves"])
def test_any_other_missing_control_is_an_error(name):
    hmm, controls = MODELS[name]
    online = hk.OnlineFilter(hmm)
    online.extend(Y[:13], controls[:13])
    with pytest.raises(ValueError, match=r"control_seq\[13\]"):
        online.update(Y[13], [np.nan, 1.0])
    assert online.n_steps == 13


def test_a_move_cannot_wait_for_a_later_control():
    online = hk.OnlineFilter(MODELS["moves"][0])
    online.update(Y[0], LAGS[0])
    with pytest.raises(ValueError, match=r"move into step 1, .* as one block"):
        online.update(Y[1], LAGS[1])


ENDS = np.array([0, 0, 1, 14, 14, 16, 31, 40, 40])


def numbers(hmm):
    return np.concatenate([np.ravel(leaf) for leaf in tree.flatten(hmm)[0]])


@pytest.mark.parametrize("form", ["list", "delayed", "mapped", "dask", "stepwise"])
def test_parts_agree_with_the_whole(form, tmp_path, monkeypatch):
    hmm, lags = MODELS["autoregression"][0], hk.lagged(Y, 2, seq_ends=ENDS)
    options = {"max_iterations": 1, "atol": -np.inf}
    whole = hk.baum_welch(hmm, Y, lags, seq_ends=np.unique(ENDS)[1:], **options)
    data = {"obs_seq": Y, "control_seq": lags, "seq_ends": ENDS}
    if form == "stepwise":
        learner = hk.StepwiseEM(hmm)
        assert (learner.update([], []), learner.n_batches) == (0, 0)
        total, fitted = learner.update(**data), learner.hmm
    else:
        if form == "mapped":
            monkeypatch.setattr(partitions, "PART_VALUES", 3)
            np.save(tmp_path / "y.npy", Y)
            data["obs_seq"] = np.load(tmp_path / "y.npy", mmap_mode="r")
        elif form == "dask":
            data["obs_seq"] = da.from_array(Y, 1)
        else:
            pairs = zip(np.split(Y, ENDS[:-1]), np.split(lags, ENDS[:-1]))
            held = dask.delayed(dict) if form == "delayed" else dict
            data = {"obs_seq": hk.Partitions(held(obs_seq=y, control_seq=u) for y, u in pairs)}
        total, fitted = hk.logdensityof(hmm, **data), hk.baum_welch(hmm, **data, **options).hmm
    assert_allclose(total, whole.loglikelihood_evolution[0], 1e-12)
    assert_allclose(numbers(fitted), numbers(whole.hmm), 1e-8)


@pytest.mark.parametrize("n_steps", [1, 14, 100])
@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_batches_have_steps_and_keep_every_sequence(n_steps, dtype):
    found = [*hk.batches(np.arange(40), seq_ends=ENDS.astype(dtype), n_steps=n_steps)]
    lengths = [np.diff(batch["seq_ends"], prepend=0) for batch in found]
    assert np.concatenate(lengths).tolist() == np.diff(ENDS, prepend=0).tolist()
    assert np.concatenate([batch["obs_seq"] for batch in found]).tolist() == [*range(40)]
    assert all(0 < own.sum() <= max(n_steps, own.max()) for own in lengths)


def test_a_batch_with_nothing_to_score_keeps_what_was_learnt():
    learner = hk.StepwiseEM(MODELS["autoregression"][0], decay=1)
    learner.update(Y, LAGS)
    before = numbers(learner.hmm.dists)
    assert learner.update(Y[:2], LAGS[:2]) == pytest.approx(0, abs=1e-12)
    assert_allclose(numbers(learner.hmm.dists), before, 1e-8)
