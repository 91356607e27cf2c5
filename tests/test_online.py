"""The online filter and stepwise EM."""

import copy
import json
import pickle
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance.generated import CHAINS, FORMS, draw_example
from hmmkit_conformance.oracles import step_by_step

HMM = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [hk.Normal(0, 1), hk.Normal(3, 1)])


def in_pieces(online, obs_seq, control_seq, seed):
    """Blocks of random lengths, with single steps between them."""
    rng, rows, t = np.random.default_rng(seed), [], 0
    while t < len(obs_seq):
        size = int(rng.choice([0, 1, 1, 2, 17]))
        if size == 1:
            row = online.update(obs_seq[t], None if control_seq is None else control_seq[t])
            rows += [] if row is None else [hk.to_numpy(row)]
        else:
            arrays = (a if a is None else a[t : t + size] for a in (obs_seq, control_seq))
            rows += [*hk.to_numpy(online.extend(*arrays))]
        t += size
    return np.array([*rows, *hk.to_numpy(online.pending)])


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("separation", [1.0, 40.0])
@pytest.mark.parametrize(
    ("kind", "form"), [*((kind, "dense") for kind in CHAINS), *(("zeros", f) for f in FORMS[1:])]
)
def test_a_stream_matches_the_oracle(kind, form, separation, kernels):
    example = draw_example(0, kind, 4, (90,), separation, form)
    with hk.use_backend("numpy", kernels=kernels):
        online = hk.OnlineFilter(example.hmm)
        alpha = in_pieces(online, example.obs_seq, example.control_seq, 1)
    assert alpha == pytest.approx(example.truth.alpha, abs=1e-10)
    assert online.loglikelihood == pytest.approx(example.truth.loglikelihoods[0], rel=1e-12)
    assert (online.n_steps, *online.alpha) == (90, *alpha[-1])


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("kind", "form", "lag"),
    [
        ("dense", "dense", 1),
        ("left-to-right", "dense", 6),
        ("zeros", "sparse", 3),
        ("zeros", "stepwise", 50),
    ],
)
def test_a_lag_smooths_each_step_on_what_follows(kind, form, lag, kernels):
    example = draw_example(1, kind, 3, (30,), 25.0 if kind == "left-to-right" else 1.0, form)
    init, trans, table = example.arrays

    def given_up_to(stop):
        matrices = trans[:stop] if trans.ndim == 3 else trans
        return step_by_step(init, matrices, table[:stop], np.array([stop])).gamma

    expected = np.array([given_up_to(min(t + lag + 1, 30))[t] for t in range(30)])
    with hk.use_backend("numpy", kernels=kernels):
        found = in_pieces(
            hk.OnlineFilter(example.hmm, lag), example.obs_seq, example.control_seq, 2
        )
    assert found == pytest.approx(expected, abs=1e-10)


TRANS = [[0.8, 0.2], [0.3, 0.7]]
SOFTMAX = hk.SoftmaxTransitions(np.log(TRANS), [[0.0, 1.0], [-1.0, 0.0]])
MODELS = {
    "poisson": (hk.HMM("stationary", TRANS, [hk.Poisson(1), hk.Poisson(9)]), None),
    "vectors": (
        hk.HMM([1, 0], TRANS, [hk.MvNormal([m, 0], [[1, 0.5], [0.5, 1]]) for m in (0, 2)]),
        None,
    ),
    "mixture": (hk.HMM([1, 0], TRANS, [hk.MixtureModel(HMM.dists), hk.Normal(9, 1)]), None),
    "periodic": (
        hk.PeriodicHMM([1, 0], [TRANS, TRANS[::-1]], [HMM.dists, HMM.dists[::-1]]),
        np.arange(40),
    ),
    "softmax": (hk.HMM([0.5, 0.5], SOFTMAX, HMM.dists), np.linspace(-2, 2, 40)),
    "regression": (
        hk.ControlledEmissionHMM([1, 0], TRANS, [hk.LinearRegression([b]) for b in (1, -2)]),
        np.linspace(-2, 2, 40)[:, None],
    ),
}


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_matches_forward(name, backend):
    hmm, controls = MODELS[name]
    obs_seq = hk.rand(0, hmm, 40 if controls is None else controls).obs_seq
    with hk.use_backend(backend):
        online, expected = hk.OnlineFilter(hmm), hk.forward(hmm, obs_seq, controls)
        found = in_pieces(online, obs_seq, controls, 3)
        assert type(online.alpha) is type(expected.alpha)
    assert found == pytest.approx(hk.to_numpy(expected.alpha), abs=1e-12)
    assert online.loglikelihood == pytest.approx(float(expected.logL[0]), rel=1e-12)


def test_steps_may_come_as_users_hold_them():
    online = hk.OnlineFilter(HMM)
    for obs in (1, 2.5, None, np.float32(0.5), np.array(3.0), [1.0], float("nan"), True):
        online.update(obs)
    expected = hk.forward(HMM, [1, 2.5, np.nan, 0.5, 3, 1, np.nan, 1])
    assert online.alpha == pytest.approx(expected.alpha[-1])


def two_states(*dists):
    return hk.HMM([0.5, 0.5], TRANS, dists)


NAN = float("nan")
STEPS = {
    "truths": (
        two_states(hk.Bernoulli(0.2), hk.Bernoulli(0.7)),
        [True, 1, np.False_, 0.0, None],
    ),
    "counts": (MODELS["poisson"][0], [3, 3.0, np.uint8(3), NAN, np.float32(3), torch.tensor(4), 3]),
    "rows": (
        MODELS["vectors"][0],
        [[0, 1], (0.5, 1), [NAN, 2.0], [None, 1], [NAN, NAN], np.array([1, 0]), torch.ones(2)],
    ),
    "tallies": (
        two_states(hk.Multinomial(3, [0.1, 0.9]), hk.Multinomial(3, [0.6, 0.4])),
        [[1, 2], [2, 1], [1, 2], [1.0, 2.0], None, [2, 1]],
    ),
    "columns": (
        two_states(*(hk.Product([hk.Normal(k, 1), hk.Poisson(k)]) for k in (1, 4))),
        [[0.5, 1], [NAN, 3], [2.0, NAN], [1, 1], [1, 1]],
    ),
    "periodic": (MODELS["periodic"][0], [1, 1, 1, None, 2.5, 1], [0, 1, np.int32(2), 3, -1, 4.0]),
    "regression": (MODELS["regression"][0], [1, 1, 1, NAN, 2.5], [[0], [2], [1.5], [NAN], [2]]),
}


@pytest.mark.parametrize("name", STEPS)
def test_single_steps_in_any_form_match_their_clean_sequence(name):
    hmm, *columns = STEPS[name]
    shape = np.shape(columns[0][0])
    clean = [np.broadcast_to(hk.to_numpy(step).astype(float), shape) for step in columns[0]]
    expected = hk.forward(hmm, clean, *(np.array(column, float) for column in columns[1:]))
    online = hk.OnlineFilter(hmm)
    assert np.array([*map(online.update, *columns)]) == pytest.approx(expected.alpha, abs=1e-12)
    assert online.loglikelihood == pytest.approx(expected.logL[0], rel=1e-12)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("rows", ([1, 2, 3],), "shape"),
        ("rows", ([NAN, np.inf],), r"obs_seq\[1, 1\] is inf"),
        ("rows", (["a", 1],), "text"),
        ("tallies", ([NAN, 1],), "every coordinate"),
        ("tallies", ([1, 1],), r"obs_seq\[1\]"),
        ("periodic", (1.0,), "needs a control"),
        ("periodic", (None,), "needs a control"),
        ("periodic", (1.0, 0.5), "whole number"),
        ("regression", (None,), "needs a control"),
        ("regression", (1.0, [NAN]), r"control_seq\[1"),
        ("regression", (1.0, [np.inf]), r"control_seq\[1"),
    ],
)
def test_a_bad_single_step_is_refused(name, bad, message):
    hmm, *columns = STEPS[name]
    online = hk.OnlineFilter(hmm)
    online.update(*(column[0] for column in columns))
    with pytest.raises((ValueError, TypeError), match=message):
        online.update(*bad)
    assert online.n_steps == 1


class Words(hk.OneAtATime):
    def __init__(self, length):
        self.length = length

    def logdensityof_one(self, word):
        return -abs(len(word) - self.length)


@pytest.mark.parametrize(
    ("hmm", "step"),
    [(MODELS["vectors"][0], (1.0, None)), (hk.HMM([1, 0], TRANS, [Words(1.0), Words(4.0)]), "abc")],
)
def test_a_bare_none_is_a_missing_step_of_any_kind(hmm, step):
    online, steps = hk.OnlineFilter(hmm), [None, step, None, None, step]
    assert np.array([*map(online.update, steps)]) == pytest.approx(hk.forward(hmm, steps).alpha)


@pytest.mark.parametrize("by", ["save", "pickle", "copy"])
@pytest.mark.parametrize("n_before", [0, 2, 11])
def test_a_filter_resumes_to_the_bit(by, n_before, tmp_path):
    obs_seq, online = hk.rand(0, HMM, 20).obs_seq, hk.OnlineFilter(HMM, lag=4)
    online.extend(obs_seq[:n_before])
    hk.save(online, tmp_path / "filter.json")
    resumed = {
        "save": lambda: hk.load(tmp_path / "filter.json"),
        "pickle": lambda: pickle.loads(pickle.dumps(online)),
        "copy": lambda: copy.copy(online),
    }[by]()
    assert resumed.pending.tolist() == online.pending.tolist()
    assert resumed.extend(obs_seq[n_before:]).tolist() == online.extend(obs_seq[n_before:]).tolist()
    assert (resumed.loglikelihood, resumed.n_steps) == (online.loglikelihood, 20)


def test_a_filter_saved_in_format_1_resumes():
    """It had seen 0.5, 3.5 and 2.0."""
    resumed = hk.load(Path(__file__).parent / "saved" / "format-1-filter.json")
    gamma, logL = hk.forward_backward(HMM, [0.5, 3.5, 2.0, -1.0])
    assert resumed.update(-1.0) == pytest.approx(gamma[1], rel=1e-12)
    assert resumed.loglikelihood == pytest.approx(logL[0], rel=1e-12)


def test_a_saved_filter_that_was_edited_is_refused(tmp_path):
    online, path = hk.OnlineFilter(HMM, lag=2), tmp_path / "filter.json"
    online.update(1.0)
    hk.save(online, path)
    path.write_text(path.read_text().replace('"lag": 2', '"lag": 3'))
    with pytest.raises(ValueError, match="does not suit"):
        hk.load(path)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        *(("totals", 0, value, "totals[0] is") for value in (0, 2.5, "inf")),
        ("totals", 1, "nan", "totals[1] is nan"),
        ("totals", 2, 0.5, "totals[2] is 0.5"),
        ("filtered", 0, [-1, 2], "filtered[0][0] is -1"),
        ("filtered", 0, [0.5, 0.6], "sums to 1.1"),
        ("filtered", 1, [-1, -1], "filtered[1][0] is -1"),
        ("recent", 0, [0.5, 0.5, -1, 2], "recent[0, 2] is -1"),
        ("recent", 1, [0.5, 0.5, 0.5, 0.6], "into state 1 sum to 1.1"),
        ("recent", 2, [0, 0, 0.5, 0.5], "into state 0 sum to 0"),
        ("starts", 0, 1, "starts[0] is 1"),
        ("starts", 1, 5, "starts[2] is 4"),
        ("starts", 2, 10**12, "sources has shape (4,)"),
        *(("sources", 1, value, f"sources[1] is {value}") for value in (-1, 0, 2)),
        ("sources", "dtype", "float64", "sources must be an array of int64"),
        ("recent", "dtype", "float32", "recent must be an array of float64"),
    ],
)
def test_each_part_of_a_saved_belief_is_checked(name, index, value, message, tmp_path):
    online, path = hk.OnlineFilter(HMM, lag=3), tmp_path / "filter.json"
    online.extend([0.1, 2, 3, 4, 1])
    hk.save(online, path)
    document = json.loads(path.read_text())
    node = dict(document["model"]["parameters"]["belief"]["dict"])[name]
    (node if index == "dtype" else node["array"])[index] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=re.escape(message)):
        hk.load(path)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("kind", CHAINS)
@pytest.mark.parametrize(("form", "separation"), [("dense", 40.0), ("sparse", 1e8)])
def test_a_true_belief_passes_those_checks(form, separation, kind, kernels):
    example = draw_example(2, kind, 4, (12,), separation, form)
    with hk.use_backend("numpy", kernels=kernels):
        online = hk.OnlineFilter(example.hmm, lag=3)
        for obs in [*example.obs_seq, None, *example.obs_seq[::-1]]:
            online.update(obs)
            assert copy.copy(online).pending.tolist() == online.pending.tolist()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (2, hk.ImpossibleDataError, r"obs_seq\[{}\] = 2 has probability zero"),
        (7, ValueError, r"obs_seq\[{}\] is 7, but a symbol"),
        (np.inf, ValueError, r"obs_seq\[{}\] is inf"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(bad, error, message):
    hmm = hk.HMM([0.5, 0.5], TRANS, [hk.Categorical([p, 1 - p, 0]) for p in (0.2, 0.7)])
    online = hk.OnlineFilter(hmm, lag=2)
    online.extend([0, 1, 1])
    before = pickle.dumps(online)
    with pytest.raises(error, match=message.format(3)):
        online.update(bad)
    with pytest.raises(error, match=message.format(5)):
        online.extend([0, 0, bad, 1])
    assert pickle.dumps(online) == before


def test_the_model_is_a_copy_that_can_be_replaced():
    hmm = copy.deepcopy(HMM)
    online = hk.OnlineFilter(hmm)
    hmm.dists[0].mu = 50.0
    assert online.update(1.0) == pytest.approx(hk.forward(HMM, [1.0]).alpha[0])
    joint = online.alpha @ HMM.trans * norm.pdf(49.0, [50, 3])
    online.hmm = hmm
    assert online.update(49.0) == pytest.approx(joint / joint.sum())
    with pytest.raises(ValueError, match="1 states, but the filter has 2"):
        online.hmm = hk.HMM([1], [[1]], HMM.dists[:1])
    online.reset()
    assert online.update(49.0) == pytest.approx(hk.forward(hmm, [49.0]).alpha[0])


def test_a_model_in_training_is_taken_at_its_present_values():
    mu = torch.tensor([0.0, 1.5], dtype=torch.float64, requires_grad=True)
    hmm = hk.HMM(HMM.init, HMM.trans, [hk.Normal(2 * m, 1) for m in mu])
    online, learner = hk.OnlineFilter(hmm), hk.StepwiseEM(hmm)
    assert online.update(1.0).numpy() == pytest.approx(hk.forward(HMM, [1.0]).alpha[0])
    obs_seq = hk.rand(0, HMM, 50).obs_seq
    assert learner.update(obs_seq) == pytest.approx(hk.logdensityof(HMM, obs_seq))


def test_what_cannot_be_followed_says_why():
    with pytest.raises(TypeError, match="semi-Markov"):
        hk.OnlineFilter(hk.HSMM([1, 0], [[0, 1], [1, 0]], HMM.dists, [hk.Poisson(2)] * 2))
    online = hk.OnlineFilter(MODELS["softmax"][0])
    online.update(0.0, np.nan)  # no move leads into the first step
    with pytest.raises(TypeError, match="needs a control"):
        online.update(0.0)
    with pytest.raises(ValueError, match=r"into step 1, under control_seq\[1\] = nan"):
        online.update(0.0, np.nan)


def test_memory_does_not_grow_with_the_stream():
    online, block = hk.OnlineFilter(HMM, lag=5), hk.rand(0, HMM, 1000).obs_seq
    online.extend(block)
    tracemalloc.start()
    for obs in block:
        online.update(obs)
    for _ in range(200):
        online.extend(block)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50_000
    assert online.loglikelihood == pytest.approx(
        hk.logdensityof(HMM, np.tile(block, 202)), rel=1e-13
    )


# Stepwise EM


def leaves(model):
    return np.concatenate([np.ravel(hk.to_numpy(leaf)) for leaf in tree.flatten(model)[0]])


@pytest.mark.parametrize("name", [name for name in MODELS if name != "softmax"])
def test_with_no_decay_on_all_the_data_it_is_baum_welch(name):
    hmm, controls = MODELS[name]
    controls = None if controls is None else np.concatenate([controls] * 10)
    obs_seq = hk.rand(0, hmm, 400 if controls is None else controls).obs_seq
    learner = hk.StepwiseEM(hmm, decay=0)
    history = [learner.update(obs_seq, controls, seq_ends=[150, 400]) for _ in range(3)]
    fit = hk.baum_welch(hmm, obs_seq, controls, seq_ends=[150, 400], max_iterations=3, atol=-np.inf)
    assert history == pytest.approx(fit.loglikelihood_evolution, rel=1e-10)
    assert leaves(learner.hmm) == pytest.approx(leaves(fit.hmm), rel=1e-8)


@pytest.mark.parametrize("decay", [1.0, 0.6])
def test_batches_are_averaged_with_the_stated_shares(decay, route):
    batches = np.random.default_rng(0).gamma(2, size=(5, 30))
    learner, moments = hk.StepwiseEM(hk.HMM([1], [[1]], [hk.Normal()]), decay=decay), 0
    for k, batch in enumerate(batches, 1):
        learner.update(batch)
        moments += k**-decay * (np.array([batch.mean(), np.mean(batch**2)]) - moments)
    expected = [moments[0], np.sqrt(moments[1] - moments[0] ** 2)]
    assert leaves(learner.hmm.dists) == pytest.approx(expected, rel=1e-12)


def test_it_recovers_a_model_from_shuffled_batches():
    obs_seq, seq_ends = hk.rand(0, HMM, 60_000).obs_seq, np.arange(1, 601) * 100
    guess = hk.HMM([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], [hk.Normal(-1, 2), hk.Normal(1, 2)])
    learner = hk.StepwiseEM(guess)
    for batch in hk.batches(obs_seq, seq_ends=seq_ends, n_steps=200, rng=0):
        learner = pickle.loads(pickle.dumps(learner)) if learner.n_batches == 9 else learner
        learner.update(**batch)
    assert (learner.n_batches, learner.n_steps, guess.dists[0].mu) == (300, 60_000, -1)
    assert leaves(learner.hmm)[2:] == pytest.approx(leaves(HMM)[2:], abs=0.05)


@pytest.mark.parametrize(
    "dist", [hk.Categorical([0.5, 0.5, 0]), hk.Bernoulli(0.5), hk.Poisson(1), hk.Geometric(0.5)]
)
def test_what_no_batch_has_shown_yet_stays_possible(dist):
    learner = hk.StepwiseEM(hk.HMM([0.5, 0.5], TRANS, [dist, dist]))
    for _ in range(3):
        learner.update([0, 0, 0])
    assert np.isfinite(learner.update([1, 0]))
    assert hk.valid_hmm(learner.hmm)
    if isinstance(dist, hk.Categorical):
        assert learner.hmm.dists[0].p[2] == 0  # but the guess's own zeros stay


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("family", [hk.LinearRegression, hk.Autoregression])
def test_batches_of_a_regression_add_up_to_least_squares(family, backend):
    rng = np.random.default_rng(0)
    x = rng.normal(5, 1, (90, 2))
    y = rng.normal(1 + x @ [2, -1], 0.5)
    learner = hk.StepwiseEM(hk.ControlledEmissionHMM([1], [[1]], [family([0, 0])]), decay=1)
    with hk.use_backend(backend):
        for batch in np.split(np.arange(90), [10, 50]):
            learner.update(y[batch], x[batch])
    design = np.column_stack([x, np.ones(90)]) if family is hk.Autoregression else x
    coeffs, squares = np.linalg.lstsq(design, y)[:2]
    found = np.concatenate([np.ravel(leaf) for leaf in tree.flatten(learner.hmm.dists)[0]])
    assert np.sort(found) == pytest.approx(np.sort([*coeffs, *np.sqrt(squares / 90)]), rel=1e-10)


def test_a_failed_update_changes_nothing():
    learner = hk.StepwiseEM(hk.HMM([1], [[1]], [hk.Gamma(1, 1)]))
    learner.update([1.0, 2.0, 0.5])
    before = pickle.dumps(learner)
    with pytest.raises(hk.ImpossibleDataError):
        learner.update([1.0, -1.0])
    assert pickle.dumps(learner) == before
    with pytest.raises(TypeError, match=r"none for dists\[0\], which is Laplace"):
        hk.StepwiseEM(hk.HMM([1], [[1]], [hk.Laplace()])).update([1.0])
    with pytest.raises(ValueError, match="decay must be between 0 and 1"):
        hk.StepwiseEM(HMM, decay=2)
