"""The probability that the last stay outlasts the data, against closed forms."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance.probes import e_step

N = 200
ZEROS = np.zeros(N)


def one_stay(dist):
    """The likelihood of `ZEROS` is the probability that `dist` gives N - 1 or more."""
    return hk.HSMM([1, 0], [[0, 1], [1, 0]], [hk.Bernoulli(0), hk.Bernoulli(1)], [dist, dist])


def with_rare(far, weight):
    return hk.MixtureModel([hk.Poisson(1.0), far], [1 - weight, weight])


class Opaque:
    """A user's class, whose structure hmmkit cannot see."""

    def __init__(self, dist):
        self.dist = dist

    def logdensityof(self, obs_seq):
        return self.dist.logdensityof(obs_seq)


class Indexed:
    def __init__(self):
        self.logs = np.full(9002, -np.inf)
        self.logs[[2, 9000]] = np.log([1 - 1e-8, 1e-8])

    def logdensityof(self, obs_seq):
        return self.logs[np.minimum(obs_seq, 9001)]


FAR_VALUE = hk.DiscreteNonParametric([2, 10**9], [1, 1e-200])
CASES = {
    "rare": (with_rare(hk.Poisson(5000), 5e-7), np.log(5e-7)),
    "rarest": (with_rare(hk.Poisson(1e7), 1e-300), np.log(1e-300)),
    "nested": (hk.ZeroInflated(with_rare(FAR_VALUE, 1e-20), 0.5), np.log(0.5e-220)),
    "far mode": (hk.Poisson(5000), 0),
    "far value": (FAR_VALUE, np.log(1e-200)),
    "far symbol": (hk.Categorical(np.r_[1, np.zeros(3000), 1e-30]), np.log(1e-30)),
    "binomial": (with_rare(hk.Binomial(10**6, 0.5), 1e-12), np.log(1e-12)),
    "long geometric": (with_rare(hk.Geometric(1e-9), 1e-9), np.log(1e-9) - 199e-9),
    "thin and long": (hk.NegativeBinomial(1e-9, 1e-6), stats.nbinom.logsf(N - 2, 1e-9, 1e-6)),
    "zipf": (hk.from_scipy(stats.zipf(4, -1)), np.log(special.zeta(4, N) / special.zeta(4))),
    "heavy": (hk.from_scipy(stats.zipf(1.1, -1)), np.log(special.zeta(1.1, N) / special.zeta(1.1))),
    "listed": (
        hk.from_scipy(stats.rv_discrete(values=([1, 10**7], [1, 1e-20]))()),
        np.log(1e-20),
    ),
    "hidden mode": (Opaque(with_rare(hk.Poisson(1e6), 1e-100)), np.log(1e-100)),
    "hidden value": (Indexed(), np.log(1e-8)),
}


@pytest.mark.parametrize("case", CASES)
def test_no_mass_is_lost(case):
    dist, expected = CASES[case]
    assert hk.logdensityof(one_stay(dist), ZEROS) == pytest.approx(expected, rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("case", ["rare", "far symbol", "binomial", "thin and long", "zipf"])
def test_no_mass_is_lost_in_float32(case):
    dist, expected = CASES[case]
    with hk.use_backend("numpy", dtype="float32"):
        assert float(hk.logdensityof(one_stay(dist), ZEROS)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("weight", [1e-7, 1e-300])
def test_gradients_reach_a_rare_component(backend, weight):
    with hk.use_backend(backend):
        model = one_stay(with_rare(hk.Geometric(1e-4), weight))
        found = hk.logdensity_and_gradient(model, ZEROS).gradient.dur_dists[0]
    assert float(found.prior[1]) == pytest.approx(1 / weight, rel=1e-8)
    assert float(found.components[1].p) == pytest.approx(-(N - 1) / (1 - 1e-4), rel=1e-8)


def test_a_traced_float32_model_keeps_its_tail():
    model = tree.map_leaves(jax.numpy.float32, one_stay(with_rare(hk.Geometric(0.01), 1e-20)))
    value, gradient = jax.jit(jax.value_and_grad(hk.logdensityof))(model, ZEROS.astype("float32"))
    assert float(value) == pytest.approx(np.log(1e-20 * 0.99 ** (N - 1)), rel=1e-5)
    assert float(gradient.dur_dists[0].components[1].p) == pytest.approx(-(N - 1) / 0.99, rel=1e-3)


@pytest.mark.parametrize("hide", [lambda dist: dist, Opaque])
def test_a_stay_that_is_cut_short_is_spread_over_a_far_mode(hide):
    counts = e_step(one_stay(hide(with_rare(hk.Poisson(5000), 1e-40))), ZEROS, None).duration_counts
    np.testing.assert_allclose(
        counts[:, 0], stats.poisson.pmf(range(len(counts)), 5000), atol=1e-12
    )
    assert counts.sum() == pytest.approx(1, rel=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
@pytest.mark.parametrize("p", [1e-3, 1e-7])
def test_gradients_and_fits_take_in_every_length(p, dtype, tolerance):
    """A geometric stay forgets its age, so its expected length is N - 1 more than the mean."""
    with hk.use_backend("numpy", dtype=dtype):
        gradient = hk.logdensity_and_gradient(one_stay(hk.Geometric(p)), ZEROS).gradient
        with pytest.warns(hk.FitWarning, match="weight"):
            fitted = hk.baum_welch(one_stay(hk.Geometric(p)), ZEROS, max_iterations=1).hmm
    assert gradient.dur_dists[0].p == pytest.approx(-(N - 1) / (1 - p), rel=tolerance)
    assert 1 / fitted.dur_dists[0].p == pytest.approx(N - 1 + 1 / p, rel=tolerance / 100)


def test_the_gradient_for_a_component_too_rare_to_affect_the_likelihood():
    """With the first component the one stay has probability 0.1 ** 5, and with the second 1."""
    dist = hk.MixtureModel([hk.Geometric(0.9), hk.Poisson(1e8)], [1, 1e-300])
    gradient = hk.logdensity_and_gradient(one_stay(dist), ZEROS[:6]).gradient
    np.testing.assert_allclose(gradient.dur_dists[0].prior, [1, 1e5], rtol=1e-8)


def test_a_far_value_is_fitted():
    dist = hk.DiscreteNonParametric([2, 10**9], [0.999, 0.001])
    obs_seq = np.r_[0, 0, 0, 1, 1, 1, ZEROS]
    fitted = hk.baum_welch(one_stay(dist), obs_seq).hmm
    np.testing.assert_allclose(fitted.dur_dists[0].p, [0.5, 0.5])
