import numpy as np
import pytest
from scipy import stats

import hmmkit as hk
from hmmkit.data import Sequences
from hmmkit.hdp import transitions
from hmmkit.hdp.emissions import PRIORS
from hmmkit.hdp.gibbs import Draw, Gibbs
from hmmkit.selection import default_backend

QUICK = {"n_warmup": 160, "n_samples": 12}
ENDS = np.array([4, 6])


def sticky(dists, stay=0.95):
    n = len(dists)
    return hk.HMM(np.ones(n) / n, stay * np.eye(n) + (1 - stay) / n, dists)


def from_the_prior(rng, prior):
    """The generative model, from SciPy and NumPy alone."""
    breadth = rng.gamma(transitions.BREADTH_PRIOR[0], 1 / transitions.BREADTH_PRIOR[1])
    strength = rng.gamma(transitions.STRENGTH_PRIOR[0], 1 / transitions.STRENGTH_PRIOR[1])
    rho = rng.beta(*transitions.STICKINESS_PRIOR)
    beta = rng.dirichlet([breadth / 3] * 3)
    trans = np.array([rng.dirichlet(strength * ((1 - rho) * beta + rho * e)) for e in np.eye(3)])
    states = []
    for t in range(6):
        states.append(rng.choice(3, p=beta if t in (0, 4) else trans[states[-1]]))
    if prior.family is hk.Poisson:
        parameters = (rng.gamma(prior.shape, 1 / prior.rate, 3),)
    elif prior.family is hk.Categorical:
        parameters = (rng.dirichlet([0.5] * 3, 3),)
    else:
        cov = stats.invwishart.rvs(prior.freedom, prior.scatter, 3, rng)
        parameters = (rng.normal(0, np.sqrt(prior.reach), (3, 2)), cov)
    chain = transitions.Transitions(beta, trans, breadth, strength, rho)
    return Draw(np.array(states), chain, parameters)


def summary(draw):
    beta, trans, *hyper = draw.transitions
    own = np.concatenate([values[draw.states[0]].ravel() for values in draw.parameters])
    path = [len(set(draw.states)), np.count_nonzero(np.diff(draw.states)), beta[draw.states[5]]]
    return np.arcsinh([beta.max(), trans.trace(), *hyper, *path, *own, *own**2])


@pytest.mark.parametrize("family", [hk.MvNormal, hk.Poisson, hk.Categorical])
def test_sweeps_leave_the_joint_distribution_unchanged(family, monkeypatch):
    """Geweke's test, with independent short chains so that the errors are known exactly."""
    monkeypatch.setattr(transitions, "STRENGTH_PRIOR", (2.0, 0.5))
    rng, backend = np.random.default_rng(0), default_backend()
    example = rng.normal(size=(6, 2)) if family is hk.MvNormal else np.arange(6.0) % 3
    prior = PRIORS[family](example)
    gibbs, changes = Gibbs(backend, prior, ENDS, 3), []
    for _ in range(800):
        draw = first = from_the_prior(rng, prior)
        dists = [family(*own) for own in zip(*draw.parameters)]
        prior.obs = np.concatenate([dists[k].rand(rng, 1) for k in draw.states]).astype(float)
        prior.obs.flat[2::5] = np.nan
        gibbs.data = Sequences(backend, prior.obs, None, ENDS)
        with backend.computing():
            for _ in range(3):
                draw = gibbs.sweep(rng, draw)
        changes.append(summary(draw) - summary(first))
    assert np.std(changes, axis=0).min() > 0.01
    assert abs(stats.ttest_1samp(changes, 0).statistic).max() < 3.5


@pytest.mark.parametrize(("n_states", "unit"), [(2, 1e-9), (5, 1e9)])
def test_it_finds_the_states_in_any_units(n_states, unit):
    states, obs_seq = hk.rand(1, sticky([hk.Normal(4 * k, 1) for k in range(n_states)]), 1500)
    fit = hk.fit_hdp_hmm(unit * (obs_seq + 1000), 12, **QUICK)
    assert fit.n_states == len(fit.hmm) == fit.n_states_posterior.argmax() == n_states
    levels = np.array([dist.mu / unit - 1000 for dist in fit.hmm.dists])
    assert (
        np.round(levels[np.minimum(fit.state_samples, n_states - 1)] / 4) == states
    ).mean() > 0.97
    assert fit.loglikelihood_evolution.mean() == pytest.approx(fit.loglikelihood, abs=40)
    assert fit.stickiness.mean() > 0.8


@pytest.mark.parametrize(
    "dists",
    [
        [hk.Normal(0, 1), hk.Normal(0, 4)],
        [hk.Normal(0, 1), hk.Normal(5, 0.01), hk.Normal(1e8, 1)],
        [hk.Poisson(lam) for lam in (1, 8, 30)],
        [hk.Categorical([*p, 0, 0.04]) for p in 0.9 * np.eye(3) + 0.02],
        [hk.MvNormal(mu, [[1, 0.6], [0.6, 1]]) for mu in ([0, 0], [3, 0], [0, 3])],
    ],
    ids=["spreads", "scales", "poisson", "categorical", "mvnormal"],
)
def test_each_family_with_gaps_and_several_sequences(dists):
    obs_seq = hk.rand(0, sticky(dists), 900).obs_seq.astype(float)
    obs_seq.flat[::13] = np.nan
    fit = hk.fit_hdp_hmm(obs_seq, 8, type(dists[0]), seq_ends=[1, 400, 900], **QUICK)
    assert fit.n_states == len(dists)
    assert fit.loglikelihood > hk.logdensityof(sticky(dists), obs_seq, seq_ends=[1, 400, 900])


def test_it_says_when_max_states_is_too_few():
    obs_seq = hk.rand(0, sticky([hk.Normal(6 * k, 1) for k in range(3)]), 500).obs_seq
    with pytest.warns(hk.FitWarning, match="Raise max_states"):
        hk.fit_hdp_hmm(obs_seq, 2, n_warmup=16, n_samples=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0, 2.0], 3, hk.Gamma), "family must be"),
        (([1.5, 2.0], 3, hk.Poisson), r"obs_seq\[0\] is 1.5"),
        (([0, -1], 3, hk.Categorical), r"obs_seq\[1\]"),
        ((np.ones((5, 2)), 3), "MvNormal"),
        (([np.nan], 3), "missing"),
        (([1.0], 10**6), "at most"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        hk.fit_hdp_hmm(*arguments)


def test_states_are_ordered_by_the_steps_that_were_observed():
    levels = np.repeat([0, 9, 0, 9, np.nan, 9], [60, 20, 60, 20, 300, 5])
    fit = hk.fit_hdp_hmm(np.random.default_rng(0).normal(levels), 4, n_warmup=40, n_samples=5)
    assert [dist.mu for dist in fit.hmm.dists] == pytest.approx([0, 9], abs=0.5)
