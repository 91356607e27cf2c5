"""Distributions.jl's short constructors and its order of draws, and mistakes in compounds."""

import warnings

import numpy as np
import pytest
from scipy import stats
from test_families import FAMILIES, NUMBERS, build

import hmmkit as hk


def test_short_constructors():
    normals = [hk.Normal(0, 1), hk.Normal(2, 3)]
    for short, full in [
        (hk.Categorical(4), hk.Categorical([0.25] * 4)),
        (hk.Categorical(0.25, 0.75), hk.Categorical([0.25, 0.75])),
        (hk.Multinomial(5, np.int64(2)), hk.Multinomial(5, [0.5, 0.5])),
        (hk.Dirichlet(3, 2.0), hk.Dirichlet([2, 2, 2])),
        (hk.MvNormal(2 * np.eye(2)), hk.MvNormal([0, 0], 2 * np.eye(2))),
        (hk.MixtureModel(hk.Normal, [(0, 1), (2, 3)]), hk.MixtureModel(normals)),
        (hk.MixtureModel(hk.Poisson, [3], [1]), hk.MixtureModel([hk.Poisson(3)])),
        (hk.MixtureModel(normals, hk.Categorical(1, 0)), hk.MixtureModel(normals, [1, 0])),
    ]:
        assert repr(short) == repr(full)


def test_short_constructors_refuse_mistakes():
    for error, message, call in [
        (ValueError, "at least 1", lambda: hk.Categorical(0)),
        (ValueError, "must be a vector", lambda: hk.Categorical(0.5)),
        (MemoryError, "fewer entries", lambda: hk.Categorical(10**15)),
        (ValueError, "whole number", lambda: hk.Dirichlet(2.5, 1)),
        (ValueError, "cov must be a matrix", lambda: hk.MvNormal([0, 0])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_compounds_draw_one_step_at_a_time():
    means = np.arange(20.0)
    mixture = hk.MixtureModel([hk.Uniform(), hk.Normal(means, 2)], [0.3, 0.7])
    dist = hk.Product([mixture, hk.ZeroInflated(hk.LogNormal(), means / 20), hk.Bernoulli(0.4)])
    rng, expected = hk.StableRNG(1), []
    for mu in means:
        first = rng.random() if rng.random() < 0.3 else rng.normal(mu, 2)
        second = 0 if rng.random() < mu / 20 else np.exp(rng.standard_normal())
        expected.append([first, second, rng.random() < 0.4])
    np.testing.assert_allclose(hk.rand(hk.StableRNG(1), dist, 20), expected)


def test_a_table_draws_in_the_order_of_its_values():
    found = hk.rand(hk.StableRNG(2), hk.DiscreteNonParametric([5, -1], [0.2, 0.8]), 30)
    assert found.tolist() == np.where(hk.StableRNG(2).random(30) < 0.8, -1, 5).tolist()


def test_any_other_draw_warns():
    bound = hk.ControlBoundEmission(hk.LinearRegression([1.0]), np.arange(3.0))
    dists = {name: build(name) for name in FAMILIES | NUMBERS}
    dists |= {"scipy": hk.from_scipy(stats.norm()), "bound": hk.Product([bound, bound])}
    silent = set()
    for name, dist in dists.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hk.rand(hk.StableRNG(0), dist, 3)
        silent |= set() if any("Julia" in str(one.message) for one in caught) else {name}
    names = "Normal LogNormal IsoNormal Uniform Bernoulli DiscreteNonParametric"
    assert silent == set(names.split())


def test_compounds_of_controlled_parts():
    class Shifted:
        def logdensityof(self, obs_seq, control_seq):
            return -abs(obs_seq - control_seq)

    line, controls = hk.LinearRegression([2.0]), np.arange(3.0)
    for part in (line, Shifted()):
        for make in (hk.Product, hk.MixtureModel, lambda parts: hk.ZeroInflated(*parts, 0.1)):
            with pytest.raises(TypeError, match="needs controls"):
                make([part])
    dist = hk.Product([hk.ControlBoundEmission(part, controls) for part in (line, Shifted())])
    expected = stats.norm.logpdf(1, 2 * controls) - abs(1 - controls)
    np.testing.assert_allclose(dist.logdensityof(np.ones((3, 2))), expected)


TURNS = np.random.default_rng(0).vonmises(np.repeat([0, 3], 50), 4)
FITS = {
    "fit_": hk.fit_,
    "baum_welch": lambda dist, x: hk.baum_welch(hk.HMM([1], [[1]], [dist]), x, max_iterations=2),
    "fit_gradient": lambda dist, x: hk.fit_gradient(hk.HMM([1], [[1]], [dist]), x),
    "fit_hmm": lambda dist, x: hk.fit_hmm(x, 1, dist),
}


@pytest.mark.parametrize("fit", FITS)
def test_angles_in_degrees_are_reported(fit):
    inflated = hk.ZeroInflated(hk.MixtureModel([hk.VonMises()]), 0.1)
    steps = np.linspace(1, 300, 100)
    for make, lay_out in [
        (hk.VonMises, np.asarray),
        (lambda: hk.Product([hk.Gamma(), inflated]), lambda x: np.column_stack([steps, x])),
    ]:
        for radians in (TURNS % (2 * np.pi), TURNS + 10 * np.pi):
            FITS[fit](make(), lay_out(radians))
        for degrees in (np.degrees(TURNS), np.degrees(TURNS) % 360, 3 * TURNS + 90):
            with pytest.warns(hk.FitWarning, match="look like degrees"):
                FITS[fit](make(), lay_out(degrees))
