"""`logdensity_and_gradient`, against differences of an independent likelihood."""

import numpy as np
import pytest
from scipy import stats

import hmmkit as hk
from hmmkit_conformance.oracles import step_by_step

INIT, TRANS = np.array([1.0, 0.0]), np.array([[0.9, 0.1], [0.0, 1.0]])
NOISE = np.random.default_rng(0).normal(size=30)


class OwnNormal:
    def __init__(self, mu, sigma):
        self.mu, self.sigma, self.label, self.degree = mu, sigma, "own", 2

    def logdensityof(self, obs_seq):
        z = (obs_seq - self.mu) / self.sigma
        return -(z**self.degree) / 2 - hk.namespace(z).log(self.sigma * (2 * np.pi) ** 0.5)


def oracle_slope(obs_seq, parameters, name, index, step):
    def total(k):
        values = {key: np.array(value, dtype=float) for key, value in parameters.items()}
        values[name][index] += k * step
        table = stats.norm.logpdf(obs_seq[:, None], values["mu"], values["sigma"])
        return step_by_step(values["init"], values["trans"], table, [30]).loglikelihoods[0]

    return (-3 * total(0) + 4 * total(1) - total(2)) / (2 * step)  # one-sided, for the zeros


@pytest.mark.parametrize("family", [hk.Normal, OwnNormal])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_gradient_in_any_units_and_at_zeros(family, unit, route):
    obs_seq = unit * (NOISE + 0.5 * (np.arange(30) > 12))
    given = {"init": INIT, "trans": TRANS, "mu": [0.0, unit / 2], "sigma": [unit, 1.1 * unit]}
    hmm = hk.HMM(INIT, TRANS, [*map(family, given["mu"], given["sigma"])])
    total, gradient = hk.logdensity_and_gradient(hmm, obs_seq)
    assert float(total) == pytest.approx(float(hk.logdensityof(hmm, obs_seq)), rel=1e-13)
    for name in ("init", "trans"):
        found = hk.to_numpy(getattr(gradient, name))
        for index in np.ndindex(found.shape):
            expected = oracle_slope(obs_seq, given, name, index, 1e-6)
            assert found[index] == pytest.approx(expected, rel=1e-6, abs=1e-6)
    for i, name in [(0, "mu"), (1, "mu"), (0, "sigma"), (1, "sigma")]:
        expected = oracle_slope(obs_seq, given, name, i, 1e-5 * unit)
        assert float(getattr(gradient.dists[i], name)) == pytest.approx(expected, rel=1e-6, abs=0)


class Logits(hk.AbstractHMM):
    def __init__(self, stay, slopes):
        self.parameters = {"stay": stay, "slopes": slopes}

    def initialization(self):
        return [0.5, 0.5]

    def transition_matrix(self, control_seq):
        stay = self.parameters["stay"]
        p = 1 / (1 + hk.namespace(stay).exp(-stay))
        return [[p, 1 - p], [1 - p, p]]

    def obs_distributions(self, control_seq):
        return [hk.Normal(self.parameters["slopes"][i] * control_seq, 1.0) for i in (0, 1)]


def test_gradient_of_an_own_model_with_controls(route):
    controls = np.linspace(-1, 2, 30)

    def total(stay, slope):
        p = 1 / (1 + np.exp(-stay))
        table = stats.norm.logpdf(NOISE[:, None], np.outer(controls, [slope, 1]))
        return step_by_step([0.5, 0.5], [[p, 1 - p], [1 - p, p]], table, [30]).loglikelihoods[0]

    model = Logits(0.7, np.array([-0.2, 1.0]))
    found = hk.logdensity_and_gradient(model, NOISE, controls).gradient.parameters
    by_stay, by_slope = (
        (total(0.7 + a, -0.2 + b) - total(0.7 - a, -0.2 - b)) / 2e-5 for a, b in 1e-5 * np.eye(2)
    )
    assert (float(found["stay"]), float(found["slopes"][0])) == pytest.approx((by_stay, by_slope))


def test_gradient_of_a_state_that_sinks_and_returns(route):
    obs_seq = np.repeat([0.0, 5, 0], [20, 80, 200])
    hmm = hk.HMM(INIT, TRANS, [hk.Normal(0, 1), hk.Normal(5, 1)])
    gradient = hk.logdensity_and_gradient(hmm, obs_seq).gradient
    assert np.isfinite(hk.to_numpy(gradient.trans)).all()
    assert float(gradient.trans[0, 0]) == pytest.approx(299 / 0.9)
    assert float(gradient.dists[0].mu) == pytest.approx(400)


def test_impossible_data_give_minus_infinity_and_no_nan(route):
    hmm = hk.HMM(INIT, TRANS, [hk.Poisson(0), hk.Poisson(2)])
    total, gradient = hk.logdensity_and_gradient(hmm, [1, 0, 2])
    assert (float(total), float(gradient.dists[0].lam)) == (-np.inf, 0)
