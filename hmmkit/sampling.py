"""Random draws. They are made on the host, so a seed gives the same data on every backend."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array
from .data import as_array, as_count
from .emissions import Emissions
from .models import HMM, AbstractHMM, check_dists, read_chain
from .registry import to_numpy
from .selection import default_backend, resolve, untyped


class Sample(NamedTuple):
    state_seq: Array  # (T,)
    obs_seq: Array  # (T, ...)


def as_generator(rng: Any) -> Any:
    if hasattr(rng, "standard_normal"):
        return rng
    if rng is None or isinstance(rng, Integral | np.random.SeedSequence):
        return np.random.default_rng(rng)  # type: ignore[arg-type]
    raise TypeError(
        f"rng comes first, and must be a seed, a NumPy generator or hk.StableRNG, "
        f"not {type(rng).__name__}."
    )


def draw(rng: Any, dist: Any, n: int, name: str) -> Array:
    if not hasattr(dist, "rand"):
        raise TypeError(f"{name} needs a method rand(rng, n) to be sampled.")
    draws = to_numpy(dist.rand(rng, n))
    if draws.shape[:1] != (n,):
        raise ValueError(f"{name}.rand returned shape {draws.shape} when asked for {n} draws.")
    return draws


def thresholds(probabilities: Array) -> Array:
    """Running sums, such that rounding can never choose a state of probability zero."""
    sums = np.cumsum(probabilities, axis=-1, dtype=np.float64)
    sums[sums >= sums[..., -1:]] = np.inf
    sums[sums == 0] = -1.0
    return sums


def sample_model(rng: Any, hmm: AbstractHMM, length_or_controls: Any) -> Sample:
    control_seq = None
    if np.ndim(length_or_controls) == 0:
        n_steps = as_count(length_or_controls, "T", least=1)
    else:
        control_seq = as_array(length_or_controls, "control_seq")
        n_steps = as_count(control_seq.shape[0], "The length of control_seq", least=1)
    backend = resolve(hmm, control_seq)
    host = default_backend(kernels=backend.kernels)
    if type(hmm) is not HMM:
        hmm = tree.map_leaves(backend.adopt, hmm)

    def controls(steps: Array) -> Array:
        return None if control_seq is None else backend.asarray(to_numpy(control_seq)[steps])

    init, trans = read_chain(host, hmm, controls(slice(0, 1)))[:2]
    dists = hmm.obs_distributions(controls(slice(0, 1)))
    check_dists(dists, len(init))
    with host.computing():
        Emissions(host, dists)  # checks parameters that were edited
    states = host.walk(thresholds(np.vstack([trans, init])), rng.random(n_steps))

    # All the draws of a state are made in one call and put back in time order, unless the
    # generator must see them as Julia makes them.
    if getattr(rng, "draws_in_time_order", False):
        order = np.arange(n_steps)
    else:
        order = np.argsort(states.astype(np.min_scalar_type(len(init))), kind="stable")
    draws = []
    for steps in np.split(order, np.flatnonzero(np.diff(states[order])) + 1):
        i = states[steps[0]]
        dists = dists if control_seq is None else hmm.obs_distributions(controls(steps))
        draws.append(draw(rng, dists[i], len(steps), f"dists[{i}]"))
    grouped = np.concatenate(draws)
    obs_seq = np.empty_like(grouped)
    obs_seq[order] = grouped
    return Sample(backend.asarray(states), backend.asarray(obs_seq))


def _random_rows(rng: Any, shape: tuple[int, ...]) -> Array:
    weights = as_generator(rng).random(shape).T.copy()  # by columns, as in Julia
    return resolve().asarray(untyped(weights / weights.sum(axis=-1, keepdims=True)))


def rand_prob_vec(rng: Any, n_states: int) -> Array:
    """A random probability vector: uniform draws, divided by their sum."""
    return _random_rows(rng, (as_count(n_states, "n_states", least=1),))


def rand_trans_mat(rng: Any, n_states: int) -> Array:
    """A random transition matrix, with rows as in `rand_prob_vec`."""
    return _random_rows(rng, (as_count(n_states, "n_states", least=1),) * 2)
