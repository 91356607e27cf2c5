"""Gradients at exact zeros and ones, against the polynomial that the likelihood is there."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import hmmkit as hk
from hmmkit import tree

INIT, TRANS = np.array([0.6, 0.4]), np.array([[0.7, 0.3], [0.2, 0.8]])
OBS, ENDS = np.array([0, 1, np.nan, 1, 0, 2, 0]), [4, 7]


class Table:
    constraints = {"p": "probabilities"}  # noqa: RUF012

    def __init__(self, p):
        self.p = p

    def logdensityof(self, obs_seq):
        xp = hk.namespace(obs_seq)
        return xp.log(xp.take(self.p, xp.astype(obs_seq, xp.int32)))


class Rate(hk.Poisson):
    pass


def poisson(lam, x):
    return np.exp(-lam) * lam**x / math.factorial(x)


def symbols(p, x):
    return [p, 0.3, 0.7][x]


# A distribution with a parameter at its boundary, that value, and the density as a function of it.
CASES = {
    "Categorical": (lambda p: hk.Categorical([p, 0.3, 0.7]), 0.0, symbols),
    "support": (lambda p: hk.DiscreteNonParametric([0, 1, 2], [p, 0.3, 0.7]), 0.0, symbols),
    "Poisson": (hk.Poisson, 0.0, poisson),
    "Bernoulli 0": (hk.Bernoulli, 0.0, lambda p, x: [1 - p, p, 0][x]),
    "Bernoulli 1": (hk.Bernoulli, 1.0, lambda p, x: [1 - p, p, 0][x]),
    "Binomial 0": (lambda p: hk.Binomial(2, p), 0.0, lambda p, x: [1 - p, 2 * p, 0][x] * (1 - p)),
    "Binomial 1": (lambda p: hk.Binomial(2, p), 1.0, lambda p, x: [0, 2 * (1 - p), p][x] * p),
    "Geometric": (hk.Geometric, 1.0, lambda p, x: p * (1 - p) ** x),
    "inflated": (
        lambda p: hk.ZeroInflated(hk.Categorical([0, 0.3, 0.7]), p),
        0.0,
        lambda p, x: [p, 0.3 * (1 - p), 0.7 * (1 - p)][x],
    ),
    "mixture": (
        lambda lam: hk.MixtureModel([hk.Poisson(lam), hk.Categorical([0.5, 0, 0.5])]),
        0.0,
        lambda lam, x: (poisson(lam, x) + [0.5, 0, 0.5][x]) / 2,
    ),
    "own rate": (Rate, 0.0, poisson),
    "own": (lambda p: Table(hk.Categorical([p, 0.3, 0.7]).p), 0.0, symbols),
}


def exact_slope(density, at):
    """By a complex step on the sum over all paths, which has no logarithm inside."""
    total = 0
    for sequence in np.split(OBS, ENDS[:-1]):
        likelihood = 0
        for path in itertools.product(range(2), repeat=len(sequence)):
            term = INIT[path[0]] * TRANS[path[:-1], path[1:]].prod()
            for state, x in zip(path, sequence):
                if not np.isnan(x):
                    term = term * (poisson(1.5, int(x)) if state else density(at + 1e-30j, int(x)))
            likelihood += term
        total += np.log(likelihood)
    return total.imag / 1e-30


def model(dist):
    return hk.HMM(INIT.tolist(), TRANS.tolist(), [dist, hk.Poisson(1.5)])


def entry(dist):
    """The first number that is no constant."""
    leaves = [hk.to_numpy(leaf) for leaf in tree.flatten(dist)[0] if tree.is_float(leaf)]
    return leaves[-1 if isinstance(dist, hk.ZeroInflated) else 0].ravel()[0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_gradient_at_a_boundary(name, dtype):
    build, at, density = CASES[name]
    _, gradient = hk.logdensity_and_gradient(model(build(at)), OBS.astype(dtype), seq_ends=ENDS)
    tolerance = 1e-3 if dtype is np.float32 else 1e-5 if "own" in name else 1e-8
    assert entry(gradient.dists[0]) == pytest.approx(exact_slope(density, at), rel=tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "kernels"), [("jax", True), ("torch", True), ("torch", False)])
def test_autodiff_at_a_boundary(name, backend, kernels):
    build, at, density = CASES[name]

    def total(value):
        return hk.logdensityof(model(build(value)), OBS, seq_ends=ENDS)

    with hk.use_backend(backend, kernels=kernels):
        if backend == "jax":
            found = jax.jit(jax.grad(total))(at)
        else:
            value = torch.tensor(at, dtype=torch.float64, requires_grad=True)
            (found,) = torch.autograd.grad(total(value), value)
    assert float(found) == pytest.approx(exact_slope(density, at), rel=1e-8)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_at_a_boundary():
    build, at, density = CASES["Categorical"]
    slope = torch.func.jacfwd(lambda p: hk.logdensityof(model(build(p)), OBS, seq_ends=ENDS))
    assert slope(torch.tensor(at).double()) == pytest.approx(exact_slope(density, at))


def test_a_semi_markov_model_at_boundaries():
    def build(symbol, length):
        dists = [hk.Categorical([symbol, 0.3, 0.7 - symbol]), hk.Poisson(1.5)]
        stays = [hk.Categorical([0.5, length, 0.5 - length]), hk.Poisson(9)]
        return hk.HSMM(INIT, 1 - np.eye(2), dists, stays)

    obs_seq = np.tile(OBS, 6)
    total, gradient = hk.logdensity_and_gradient(build(0, 0), obs_seq)
    by_symbol, by_length = gradient.dists[0].p @ [1, 0, -1], gradient.dur_dists[0].p @ [0, 1, -1]
    for slope, moved in ((by_symbol, build(1e-8, 0)), (by_length, build(0, 1e-8))):
        assert slope == pytest.approx((hk.logdensityof(moved, obs_seq) - total) / 1e-8, rel=1e-5)


def test_impossible_data_still_have_no_gradient():
    total, gradient = hk.logdensity_and_gradient(hk.HMM([1], [[1]], [hk.Bernoulli(0.0)]), [1])
    assert total == -np.inf and gradient.dists[0].p == 0


ALLOWED = np.triu(np.ones((3, 3), bool)) & ~np.eye(3, k=2, dtype=bool)
RETURNING = np.repeat(np.float32([0, 3, 6, 0]), 10)  # a forbidden move would gain e ** 180


@pytest.mark.parametrize("wrap", [lambda dist: dist, lambda dist: hk.MixtureModel([dist])])
def test_float32_gradients_at_a_forbidden_move_are_finite(wrap):
    dists = [wrap(hk.Normal(mu, 1)) for mu in (0, 3, 6)]

    def total(logits, softmax, obs_seq):
        return hk.logdensityof(hk.HMM([1, 0, 0], softmax(logits, -1), dists), obs_seq)

    start = np.where(ALLOWED, 0, -np.inf).astype(np.float32)
    hmm = hk.HMM([1, 0, 0], (ALLOWED / ALLOWED.sum(axis=1, keepdims=True)).tolist(), dists)
    counts = hmm.trans * hk.logdensity_and_gradient(hmm, RETURNING.astype(float)).gradient.trans
    expected = counts - hmm.trans * counts.sum(axis=1, keepdims=True)

    singles = hk.logdensity_and_gradient(hmm, RETURNING).gradient.trans
    assert singles.dtype == np.float32 and np.isfinite(singles).all()
    by_jax = jax.grad(total)(jnp.array(start), jax.nn.softmax, RETURNING)
    logits = torch.tensor(start, requires_grad=True)
    (1024 * total(logits, torch.softmax, RETURNING)).backward()
    np.testing.assert_allclose([by_jax, logits.grad / 1024], [expected] * 2, atol=1e-3)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):  # under data in float64
        logits = torch.tensor(start, dtype=dtype, requires_grad=True)
        total(logits, torch.softmax, RETURNING.astype(float)).backward()
        np.testing.assert_allclose(logits.grad.float(), expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_rows_that_a_model_does_not_declare(backend):
    class Rows(hk.AbstractHMM):
        def __init__(self):
            self.row, self.shift = np.array([0, 0.3, 0.7]), np.zeros(2)

        def initialization(self):
            return INIT

        def transition_matrix(self, control_seq):
            return TRANS

        def obs_distributions(self, control_seq):
            return [hk.Categorical(self.row), hk.Poisson(1.5 + self.shift[0])]

    with hk.use_backend(backend):
        gradient = hk.logdensity_and_gradient(Rows(), OBS, seq_ends=ENDS).gradient
    assert float(gradient.row[0]) == pytest.approx(exact_slope(symbols, 0), rel=1e-6)


class Subclass(hk.HMM):
    pass


class UnitGamma:
    def __init__(self, shape):
        self.shape = shape

    def logdensityof(self, obs_seq):
        return (self.shape - 1) * hk.namespace(obs_seq).log(obs_seq) - obs_seq


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dist: dist,
        lambda dist: hk.MixtureModel([dist]),
        lambda dist: hk.Product([dist]),
        lambda dist: hk.Gamma(dist.shape, 1.0),
        lambda dist: hk.LogNormal(dist.shape, 1.0),
        lambda dist: hk.Weibull(dist.shape, 1.0),
    ],
)
def test_a_row_of_padding_adds_no_gradient(wrap):
    def total(shape, batch, vmap):
        hmm = hk.HMM(INIT, TRANS, [wrap(UnitGamma(shape)), wrap(UnitGamma(shape / 4))])
        return vmap(lambda row: hk.logdensityof(hmm, row))(batch).sum()

    def one_by_one(function):
        return lambda batch: torch.stack([*map(function, batch)])

    batch = np.array([[1.0, 2.5, np.nan], [np.nan] * 3])
    shape = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(total(shape, torch.tensor(batch[:1, :2]), one_by_one), shape)
    for vmap in (one_by_one, torch.func.vmap):
        assert torch.autograd.grad(total(shape, torch.tensor(batch), vmap), shape)[
            0
        ] == pytest.approx(float(expected))
    with hk.use_backend("jax"):
        assert jax.grad(total)(2.0, jnp.array(batch), jax.vmap) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    "halve",
    [
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: torch.tensor(x).half(),
        lambda x: jnp.array(x, jnp.bfloat16),
        lambda x: x.astype(np.float16),
    ],
)
def test_half_precision_probabilities_are_renormalised(halve):
    rows = halve(np.random.default_rng(0).dirichlet(np.ones(8), 8))
    exact = np.array(rows.tolist())
    exact /= exact.sum(axis=1, keepdims=True)
    obs_seq = np.arange(2000) % 8

    def total(rows):
        return float(hk.logdensityof(hk.HMM(rows[0], rows, [*map(hk.Categorical, rows)]), obs_seq))

    assert total(rows) == pytest.approx(total(exact), rel=1e-5)
    for kind in (hk.HMM, Subclass):
        edited = kind(exact[0].tolist(), exact.tolist(), [*map(hk.Categorical, exact.tolist())])
        edited.init, edited.trans = rows[0], rows
        assert float(hk.logdensityof(edited, obs_seq)) == pytest.approx(total(exact), rel=1e-5)
    stationary = hk.to_numpy(hk.stationary_distribution(rows))
    np.testing.assert_allclose(stationary @ exact, stationary, rtol=1e-5)
    with pytest.raises(ValueError, match=r"sums to 1\.1"):
        hk.Categorical(halve(np.array([0.5, 0.625])))
