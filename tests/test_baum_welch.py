import copy
import io
import pickle
import sys
import warnings

import numpy as np
import pytest

import hmmkit as hk
from hmmkit import progress

STICKY = [[0.9, 0.1], [0.1, 0.9]]
STATES = np.arange(600) // 50 % 2
NOISE = np.random.default_rng(0).normal(size=(600, 3))
OBS = 4.0 * STATES + NOISE[:, 0]


def model(*dists, **options):
    return hk.HMM([0.5, 0.5], STICKY, dists or [hk.Normal(1, 2), hk.Normal(3, 2)], **options)


def test_a_fit_is_a_pair_with_more_to_tell():
    guess = model()
    before = repr(guess)
    fit = hk.baum_welch(guess, OBS)
    hmm, history = fit
    assert (fit[0], fit[-1] is history, len(fit), fit.converged) == (hmm, True, 2, True)
    assert fit.loglikelihood == pytest.approx(hk.logdensityof(hmm, OBS), rel=1e-13)
    assert history[0] == pytest.approx(hk.logdensityof(guess, OBS), rel=1e-13)
    assert repr(guess) == before
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


def test_no_iterations_is_not_convergence():
    fit = hk.baum_welch(model(), OBS, max_iterations=0)
    assert (fit.converged, len(fit.loglikelihood_evolution)) == (False, 0)


def test_one_distribution_listed_twice_is_fitted_as_two():
    shared = hk.Normal(2, 2)
    hmm = hk.baum_welch(hk.HMM([1, 0], STICKY, [shared, shared]), OBS).hmm
    assert sorted(dist.mu for dist in hmm.dists) == pytest.approx([0, 4], abs=0.2)


@pytest.mark.parametrize("alternating", [False, True])
@pytest.mark.parametrize("family", ["normal", "diag", "full", "gamma"])
def test_unit_noise_on_distant_levels_is_not_floored(family, alternating):
    states = np.arange(600) % 2 if alternating else STATES
    levels = np.array([50, 1e8])
    obs_seq = levels[states, None] + NOISE
    dists, spread = {
        "normal": ([hk.Normal(m, 3) for m in levels], lambda d: d.sigma),
        "gamma": ([hk.Gamma(m**2 / 9, 9 / m) for m in levels], lambda d: d.alpha**0.5 * d.theta),
        "diag": ([hk.DiagNormal([m] * 3, [9] * 3) for m in levels], lambda d: d.var[0] ** 0.5),
        "full": (
            [hk.MvNormal([m] * 3, 9 * np.eye(3)) for m in levels],
            lambda d: d.cov[0, 0] ** 0.5,
        ),
    }[family]
    fit = hk.baum_welch(model(*dists), obs_seq if dists[0].step_shape else obs_seq[:, 0])
    expected = [NOISE[states == i, 0].std() for i in (0, 1)]
    assert [spread(dist) for dist in fit.hmm.dists] == pytest.approx(expected, rel=1e-2)


def test_a_quiet_state_beside_a_loud_one_is_not_floored():
    obs_seq = np.where(np.arange(600) < 60, 7 + 1e-7 * NOISE[:, 0], NOISE[:, 0])
    fit = hk.baum_welch(model(hk.Normal(7, 0.5), hk.Normal(0, 1)), obs_seq)
    assert fit.hmm.dists[0].sigma == pytest.approx(obs_seq[:60].std(), rel=1e-6)


def test_a_wild_reading_takes_one_state_and_spares_the_others():
    obs_seq = np.where(np.arange(600) == 77, 1e12, OBS)
    dists = [hk.Normal(1, 2), hk.Normal(3, 2), hk.Normal(0, 1e11)]
    with pytest.warns(hk.CollapseWarning, match="state 2"):
        fit = hk.baum_welch(hk.HMM([1 / 3] * 3, np.full((3, 3), 1 / 3), dists), obs_seq)
    assert [dist.sigma for dist in fit.hmm.dists[:2]] == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("kind", ["normal", "gamma", "diag", "constant", "collinear", "gaps"])
def test_a_collapse_is_floored_with_one_warning(kind, unit, precision):
    vectors = unit * (4.0 * STATES[:, None] + NOISE)
    full = [hk.MvNormal([unit * m] * 3, unit**2 * 4 * np.eye(3)) for m in (1, 3)]
    if kind in ("normal", "gamma"):
        obs_seq = unit * np.where(STATES, 9 + NOISE[:, 0], 0.1)
        family = {"normal": hk.Normal, "gamma": lambda m, s: hk.Gamma((m / s) ** 2, s * s / m)}[
            kind
        ]
        dists = [family(unit * m, unit) for m in (1, 8)]
    elif kind in ("diag", "constant"):
        obs_seq = np.where([True, False, True], vectors, 0.3 * unit)
        dists = full if kind == "constant" else [hk.DiagNormal(d.mu, np.diag(d.cov)) for d in full]
    else:
        obs_seq, dists = vectors @ [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 0]], full
        if kind == "gaps":
            obs_seq[np.random.default_rng(0).random(obs_seq.shape) < 0.05] = np.nan
    with hk.use_backend("numpy", dtype=precision), pytest.warns(hk.CollapseWarning) as caught:
        fit = hk.baum_welch(model(*dists), obs_seq)
    assert len({str(warning.message) for warning in caught}) == len(caught)
    assert caught[0].filename == __file__
    assert hk.valid_hmm(fit.hmm)
    assert fit.converged or precision == "float32"
    assert (hk.viterbi(fit.hmm, obs_seq).path == STATES).mean() > 0.99


def test_a_guess_that_has_already_collapsed():
    line = NOISE[:, :1] * [1, 0.3] + [0, 1 / 3]
    cov = np.array([[1, 0.3], [0.3, 0.09 + 1e-15]])
    guess = model(hk.MvNormal([0, 1 / 3], cov), hk.MvNormal([9, 9], np.eye(2)))
    with pytest.warns(hk.CollapseWarning):
        obs_seq = np.where(STATES[:, None], 9 + NOISE[:, 1:], line)
        assert hk.valid_hmm(hk.baum_welch(guess, obs_seq, atol=-np.inf, max_iterations=30).hmm)


def test_a_state_with_no_weight_keeps_its_parameters(route):
    with pytest.warns(hk.FitWarning, match="State 1 was given no weight"):
        hmm = hk.baum_welch(model(hk.Normal(0, 1), hk.Normal(1e4, 2)), OBS[:50]).hmm
    assert (float(hmm.dists[1].mu), float(hmm.dists[1].sigma)) == (1e4, 2)
    np.testing.assert_allclose(hk.to_numpy(hmm.trans), [[1, 0], STICKY[1]])


def test_data_that_are_all_missing_change_no_emission():
    with pytest.warns(hk.FitWarning):
        fit = hk.baum_welch(model(), [None] * 5)
    assert (fit.loglikelihood, fit.hmm.dists[1].mu) == (pytest.approx(0, abs=1e-14), 3)


def test_families_can_be_mixed():
    obs_seq = np.where(STATES, 30 + NOISE[:, 0], np.random.default_rng(0).poisson(2, 600))
    fit = hk.baum_welch(model(hk.Normal(25, 3), hk.Poisson(1)), obs_seq)
    assert fit.hmm.dists[0].mu == pytest.approx(obs_seq[STATES == 1].mean())
    assert fit.hmm.dists[1].lam == pytest.approx(obs_seq[STATES == 0].mean())


def test_a_large_alphabet():
    symbols = np.random.default_rng(0).integers(6000, size=2000)
    fit = hk.baum_welch(hk.HMM([1], [[1]], [hk.Categorical(np.full(6000, 1 / 6000))]), symbols)
    np.testing.assert_allclose(fit.hmm.dists[0].p, np.bincount(symbols, minlength=6000) / 2000)


def test_a_prior_keeps_structural_zeros():
    guess = hk.HMM([1, 0], [[0.9, 0.1], [0, 1]], model().dists, trans_prior=hk.DirichletPrior(3))
    fit = hk.baum_welch(guess, OBS[:100])
    np.testing.assert_allclose(fit.hmm.trans, [[51 / 54, 3 / 54], [0, 1]], atol=2e-3)
    assert fit.hmm.trans[1, 0] == 0
    assert fit.loglikelihood + hk.logdensityof(fit.hmm) == pytest.approx(fit[1][-1], abs=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_a_sparse_prior_never_stops_a_fit(seed):
    rng = np.random.default_rng(seed)
    dists = [hk.Normal(mu, 1.5) for mu in rng.uniform(-1, 5, 5)]
    prior = hk.DirichletPrior(0.05)
    guess = hk.HMM(hk.rand_prob_vec(rng, 5), hk.rand_trans_mat(rng, 5), dists, trans_prior=prior)
    with warnings.catch_warnings(action="ignore", category=hk.FitWarning):
        fit = hk.baum_welch(guess, OBS[:200], max_iterations=300)
    assert (fit.hmm.trans == 0).any()
    assert np.isfinite(fit.loglikelihood_evolution).all()


def test_a_sparse_prior_leaves_a_route_to_every_step():
    common = [hk.Categorical([0.5, 0.5, 0]) for _ in range(3)]
    dists = [*common, hk.Categorical([0, 0, 1])]
    guess = hk.HMM([0.25] * 4, np.full((4, 4), 0.25), dists, trans_prior=hk.DirichletPrior(0.5))
    assert np.isfinite(hk.baum_welch(guess, [0, 1] * 20 + [2] + [0, 1] * 20).loglikelihood)


def test_a_faulty_update_is_reported():
    class Drifting(hk.Normal):
        def fit_(self, obs_seq, weights):
            self.mu += 3

    guess = model(Drifting(0, 1), Drifting(4, 1))
    with pytest.raises(RuntimeError, match="decreased"):
        hk.baum_welch(guess, OBS)
    assert not hk.baum_welch(guess, OBS, loglikelihood_increasing=False).converged


def test_rounding_in_single_precision_is_no_fall():
    obs_seq = np.tile(OBS, 200).astype(np.float32)
    fit = hk.baum_welch(model(), obs_seq, atol=-np.inf, max_iterations=25)
    assert fit.hmm.trans.dtype == fit.hmm.dists[0].mu.dtype == np.float32


def test_edits_to_a_model_are_always_seen():
    hmm = model(hk.MvNormal([0, 0, 0], np.eye(3)), hk.MvNormal([1, 1, 1], np.eye(3)))
    twin = copy.deepcopy(hmm)
    first = hk.logdensityof(hmm, NOISE)
    for array in (hmm.trans, hmm.init, hmm.dists[1].mu):
        before = hk.viterbi(hmm, NOISE[:9]).logL
        array[...] = {2: [[0.6, 0.4], [0.3, 0.7]], 1: [0.2, 0.8, 0][: len(array)]}[array.ndim]
        after = hk.logdensityof(hmm, NOISE[:9])
        with hk.use_backend("numpy", kernels=False):
            assert after == pytest.approx(hk.logdensityof(copy.deepcopy(hmm), NOISE[:9]))
        assert after != before
    assert hk.forward_backward(twin, NOISE).logL == pytest.approx(first, rel=1e-14)


@pytest.mark.parametrize(
    ("wanted", "terminal", "delay", "shown"),
    [
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
        (True, False, 60, True),
        (False, True, 0, False),
    ],
)
def test_progress_shows_on_long_fits_that_someone_watches(
    wanted, terminal, delay, shown, monkeypatch
):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    hk.baum_welch(model(), OBS, progress=wanted)
    assert ("log-likelihood" in stream.getvalue()) == shown
