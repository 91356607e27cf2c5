"""A long process must not pile up JAX's compiled programs."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend
from scipy import stats

import hmmkit as hk
from hmmkit.selection import resolve
from hmmkit_jax import programs


class Laplace:
    def __init__(self, mu):
        self.mu = mu

    def logdensityof(self, obs_seq):
        return -abs(obs_seq - self.mu) - np.log(2)


@pytest.fixture
def n_new_programs():
    """Counts those that were compiled during the test, and are still held."""
    earlier = get_backend().live_executables()

    def count():
        gc.collect()
        return len(get_backend().live_executables()) - len(earlier)

    return count


def test_programs_for_new_shapes_level_off(n_new_programs, monkeypatch):
    monkeypatch.setattr(programs, "MAX_COMPILATIONS", 10)
    monkeypatch.setattr(programs, "_program", functools.lru_cache(2)(programs._new_program))
    traces = []
    users_own = jax.jit(lambda x: traces.append(x) or jnp.exp(x))
    with hk.use_backend("jax"):
        users_own(1.0)
        for n_steps in range(1201, 1213):  # each compiles a job and three operations, or more
            obs_seq = np.arange(n_steps) / 100
            found = hk.logdensityof(Laplace(0.5), obs_seq)
            np.testing.assert_allclose(found, stats.laplace.logpdf(obs_seq, 0.5))
        assert n_new_programs() <= 10 + 2 + 1
        assert users_own._cache_size() == 1
        users_own(2.0)
    assert len(traces) == 1


def test_vmap_compiles_nothing_the_second_time(caplog, monkeypatch):
    monkeypatch.setattr(programs, "MAX_COMPILATIONS", np.inf)
    monkeypatch.setattr("hmmkit_jax.is_familiar", lambda array: False)
    hmm = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [hk.Normal(0, 1), hk.Normal(3, 1)])
    batch = np.random.default_rng(0).normal(size=(2, 3, 8))
    batch[0, 1, 2], batch[1, 0, 0] = np.nan, np.inf

    def score(obs_seq):
        """Through a callback, and then a branch."""
        total = hk.logdensityof(hmm, obs_seq)
        return resolve(total).if_any(jnp.isnan(obs_seq), lambda: total, lambda: 0 * total)

    expected = [
        [np.nan if np.isinf(x).any() else hk.logdensityof(hmm, x) for x in row] for row in batch
    ]
    with hk.use_backend("jax"):
        jax.vmap(jax.vmap(score))(batch)
        with jax.log_compiles():
            np.testing.assert_allclose(jax.vmap(jax.vmap(score))(batch), expected, rtol=1e-12)
    assert "Compiling" not in caplog.text
