"""Draws under transformations are fresh or refused, and never silently repeated."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import sparse, stats

import hmmkit as hk
from hmmkit import stick_breaking as sb

TRANS = np.array([[0.7, 0.3], [0.4, 0.6]])
DISTS = [hk.Normal(0, 1), hk.Normal(1, 1)]
HMM = hk.HMM([0.3, 0.7], TRANS, DISTS)
HSMM = hk.HSMM([0.5, 0.5], [[0, 1], [1, 0]], DISTS, [hk.Poisson(1.0), hk.Poisson(2.0)])
OBS_SEQ = np.where(np.arange(40) == 3, np.nan, np.random.default_rng(0).random(40))


class Laplace:
    def __init__(self, mu):
        self.mu = mu

    def logdensityof(self, obs_seq):
        return -abs(obs_seq - self.mu) - np.log(2)


DRAWS = {
    "paths": lambda rng: hk.sample_states(rng, HMM, OBS_SEQ, seq_ends=[9, 40], n_samples=3),
    "semi-Markov path": lambda rng: hk.sample_states(rng, HSMM, OBS_SEQ),
    "path of a user's class": lambda rng: hk.sample_states(
        rng, hk.HMM([0.5, 0.5], sparse.csr_array(TRANS), [Laplace(0.0), Laplace(1.0)]), OBS_SEQ
    ),
    "chain": lambda rng: hk.markov_sequence(rng, TRANS, 40),
    "sticks": lambda rng: sb.transition_matrix(rng, 3, [1.0, 2.0], stickiness=2.0),
    "model": lambda rng: hk.rand(rng, HMM, 40).obs_seq,
    "durations": lambda rng: hk.rand(rng, HSMM, 40).duration_seq,
    "vector": lambda rng: hk.rand_prob_vec(rng, 3),
    "matrix": lambda rng: hk.rand_trans_mat(rng, 3),
}
NEEDING_VALUES = {
    "distribution": lambda rng: hk.rand(rng, DISTS[0], 5),
    "residuals": lambda rng: hk.pseudo_residuals(
        hk.HMM([1], [[1]], [hk.Poisson(2.0)]), [1, 4, 0], rng=rng
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_traced_key_draws_as_it_does_outside_a_trace(name):
    draw, keys = DRAWS[name], jax.random.split(jax.random.key(0), 3)
    expected = np.stack([draw(key) for key in keys])
    assert len(np.unique(expected, axis=0)) == 3
    np.testing.assert_allclose(jax.jit(jax.vmap(draw))(keys), expected, rtol=1e-5)
    if name in ("paths", "chain", "model"):
        np.testing.assert_allclose(jax.vmap(draw)(jax.random.key_data(keys)), expected, rtol=1e-5)


@pytest.mark.parametrize("name", [*DRAWS, *NEEDING_VALUES])
def test_a_generator_is_refused_where_its_draws_would_repeat(name):
    draw = (DRAWS | NEEDING_VALUES)[name]
    transforms = (jax.jit, jax.vmap, lambda f: jax.vmap(jax.grad(lambda x: f(x[None]))))
    generators = (np.random.default_rng(0), hk.StableRNG(0), None)
    for transform, rng in zip(transforms, generators):
        with pytest.raises(TypeError, match="Pass a JAX key"):
            transform(lambda _, rng=rng: draw(rng))(np.zeros(2))


@pytest.mark.parametrize("name", NEEDING_VALUES)
def test_other_calls_take_a_key_that_has_a_value(name):
    draw = NEEDING_VALUES[name]
    expected = draw(np.random.default_rng([0, 45]))
    np.testing.assert_array_equal(draw(jax.random.key(45)), expected)
    np.testing.assert_array_equal(draw(jax.random.PRNGKey(45)), expected)
    with pytest.raises(TypeError, match="the key cannot be traced"):
        jax.jit(draw)(jax.random.key(45))


def test_keyed_paths_follow_the_enumerated_posterior():
    obs_seq, n = np.array([0.2, np.nan, 1.1]), 1000
    densities = np.nan_to_num(stats.norm.pdf(obs_seq[:, None], [0, 1]), nan=1)
    chances = np.array(
        [
            [0.3, 0.7][a] * TRANS[a, b] * TRANS[b, c] * densities[range(3), [a, b, c]].prod()
            for a, b, c in itertools.product([0, 1], repeat=3)
        ]
    )

    def draw(key, hmm, obs_seq, seq_ends):
        return hk.sample_states(key, hmm, obs_seq, seq_ends=seq_ends, n_samples=n)

    mapped = jax.jit(jax.vmap(draw, (0, None, None, None)))
    keys = jax.random.split(jax.random.key(1), 10)
    counts = np.bincount(np.ravel(mapped(keys, HMM, obs_seq, np.array([3])) @ np.array([4, 2, 1])))
    assert stats.chisquare(counts, 10 * n * chances / chances.sum()).pvalue > 0.01
    assert (mapped(keys, HMM, obs_seq, np.array([2])) == -1).all()


def test_seeds_and_fixed_keys_are_constants_under_jit():
    class Nested:
        logdensityof = DISTS[0].logdensityof

        def rand(self, rng, n):
            return hk.rand(rng, DISTS[0], n)

    for rng in (7, jax.random.key(7)):
        expected = hk.rand(rng, DISTS[0], 4)
        found = jax.jit(lambda rng=rng: hk.rand(rng, Nested(), 4))()
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_gradients_pass_through_draws():
    def corner(b, rng):
        return sb.transition_matrix(rng, 2, b)[0, 1]

    left = 1 - np.random.default_rng([0, 5]).random()
    expected = -np.log(left) * left**0.5 / 4  # of left ** (1 / b), at b = 2
    b, key = torch.tensor(2.0), jax.random.key(5)
    assert torch.func.grad(corner)(b, np.random.default_rng([0, 5])) == pytest.approx(expected)
    assert jax.grad(corner)(2.0, np.random.default_rng([0, 5])) == pytest.approx(expected, 1e-5)
    assert jax.jit(jax.grad(corner))(2.0, key) == pytest.approx(expected, 1e-5)

    def weighted(mu, key):
        hmm = hk.HMM([0.5, 0.5], TRANS, [hk.Normal(mu, 1.0), DISTS[1]])
        return mu * hk.sample_states(key, hmm, OBS_SEQ).sum()

    assert jax.jit(jax.grad(weighted))(0.5, key) == weighted(0.5, key) / 0.5


@pytest.mark.parametrize(
    ("rng", "message"),
    [
        (lambda: jax.random.split(jax.random.key(0)), "must be one key"),
        (lambda: jax.random.split(jax.random.PRNGKey(0)), "must be one key"),
        (lambda: jnp.zeros(2), "is not a key"),
        (lambda: torch.zeros(2), "must be a seed"),
    ],
)
def test_other_arrays_are_not_keys(rng, message):
    with pytest.raises(TypeError, match=message):
        hk.markov_sequence(rng(), TRANS, 3)


def test_a_traced_key_needs_a_model_that_the_host_can_sample():
    def draw(key, mu):
        return hk.rand(key, hk.HMM([1.0], [[1.0]], [hk.Normal(mu, 1.0)]), 3)

    with pytest.raises(TypeError, match="parameters and controls are not traced"):
        jax.jit(draw)(jax.random.key(0), 1.0)


@pytest.mark.parametrize("name", ["paths", "chain", "sticks", "model"])
def test_torch_shares_a_generators_draws_only_when_told_to(name):
    def draw(_):
        return torch.as_tensor(DRAWS[name](np.random.default_rng(0)))

    for randomness in ("error", "different"):
        with pytest.raises(TypeError, match="would draw once"):
            torch.func.vmap(draw, randomness=randomness)(torch.zeros(2))
    shared = torch.func.vmap(draw, randomness="same")(torch.zeros(2))
    np.testing.assert_array_equal(shared, [DRAWS[name](0)] * 2)
