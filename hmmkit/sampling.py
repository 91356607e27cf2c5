"""Simulating a model: all its states, and then their observations."""

import bisect
from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array, Arrays
from .data import Sequences, as_count, spans
from .draws import TracedKey, as_generator, draw, drawn_arrays, thresholds, traced_words
from .memory import require_room
from .models import AbstractHMM, Autoregression, ControlledEmissionHMM
from .models.regression import feed_back
from .prepared import PreparedModel, is_own, is_ready_made
from .problem import Problem, read_controls
from .registry import peek, public, to_numpy
from .selection import default_backend, resolve, running_on, untyped


class Sample(NamedTuple):
    state_seq: Array  # (T,)
    obs_seq: Array  # (T, ...), or a list of objects


class SemiMarkovSample(NamedTuple):
    state_seq: Array
    obs_seq: Array
    duration_seq: Array  # (T,): the whole length of each step's stay, even if the end cuts it short


def _next_state(problem: Problem) -> Callable[[int, int, float], int]:
    """From a step, the state before it and a uniform, to the state at that step."""
    chain, rows = problem.moves, dict[int, Any]()
    if chain.pattern is not None:
        pattern, values = chain.pattern, to_numpy(chain.trans)

        def along_edges(step: int, state: int, uniform: float) -> int:
            if state not in rows:
                own = slice(*pattern.starts[state : state + 2])
                rows[state] = thresholds(values[own]).tolist(), pattern.targets[own].tolist()
            return int(rows[state][1][bisect.bisect_left(rows[state][0], uniform)])

        return along_edges

    if chain.stepwise is None:
        table = thresholds(to_numpy(chain.trans)).reshape(-1, *chain.trans.shape[-2:]).tolist()
        which = [0] * problem.data.n_steps if chain.which is None else chain.which.tolist()
        return lambda step, state, uniform: bisect.bisect_left(table[which[step]][state], uniform)

    size = max(2**18 // problem.model.n_states**2, 1)

    def by_step(step: int, state: int, uniform: float) -> int:
        block, offset = divmod(step, size)
        if block not in rows:
            steps = np.arange(block * size, min((block + 1) * size, problem.data.n_steps))
            rows.clear()
            rows[block] = thresholds(to_numpy(problem.matrices(steps)))
        return int(rows[block][offset, state].searchsorted(uniform))

    return by_step


def _walk(rng: Any, problem: Problem) -> Array:
    model, uniforms = problem.model, rng.random(problem.data.n_steps)
    init = to_numpy(model.chain.init)
    chain, walk = problem.moves, default_backend(kernels=problem.backend.kernels).walk
    if chain.pattern is None and chain.stepwise is None:
        rows = thresholds(np.vstack([to_numpy(chain.trans).reshape(-1, len(init)), init]))
        return walk(rows, uniforms, None if chain.which is None else chain.which * len(init))
    if chain.stepwise is not None:
        paths = [walk(thresholds(init[None]), uniforms[:1])]
        for span in spans(len(uniforms) - 1, 2**18 // len(init) ** 2) if len(uniforms) > 1 else ():
            steps = np.arange(span.start, span.stop) + 1
            rows = thresholds(to_numpy(problem.matrices(steps))).reshape(-1, len(init))
            rows = np.vstack([rows, rows[paths[-1][-1]]])
            paths.append(walk(rows, uniforms[steps], np.arange(len(steps)) * len(init)))
        return np.concatenate(paths)
    states, next_state = [int(thresholds(init).searchsorted(uniforms[0]))], _next_state(problem)
    for step, uniform in enumerate(uniforms[1:].tolist(), 1):
        states.append(next_state(step, states[-1], uniform))
    return np.array(states)


def _walk_by_stays(rng: Any, problem: Problem) -> tuple[Array, Array]:
    model, data, next_state = problem.model, problem.data, _next_state(problem)
    state = int(thresholds(to_numpy(model.chain.init)).searchsorted(rng.random()))
    spare: list[list[Any]] = [[] for _ in range(model.n_states)]
    step, stays = 0, []
    while step < data.n_steps:
        state = next_state(step, state, rng.random()) if step else state
        if not spare[state]:
            dist = model.durations_under(data.select(data.control_seq, slice(step, step + 1)))[
                state
            ]
            draws = draw(rng, dist, 1 if model.stays_vary else 64, f"dur_dists[{state}]")
            if not ((draws >= 0) & (draws == np.floor(draws))).all():
                raise ValueError(f"dur_dists[{state}] must draw whole numbers from 0 up.")
            spare[state] = draws.tolist()
        stays.append((state, 1 + int(spare[state].pop())))
        step += stays[-1][1]
    states, lengths = np.array(stays).T
    seen = np.minimum(lengths, data.n_steps - (lengths.cumsum() - lengths))
    return states.repeat(seen), lengths.repeat(seen)


def _observe(
    rng: Any, hmm: AbstractHMM, states: Array, controls: Callable[[Array], Array]
) -> Array:
    """All the draws of a state are made in one call and put back in time order, unless the
    generator must see them as Julia makes them.
    """
    order = np.arange(len(states))
    if not getattr(rng, "draws_in_time_order", False):
        order = np.argsort(states.astype(np.min_scalar_type(states.max())), kind="stable")
    draws, dists = [], None
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(states[order])) + 1, len(order)]):
        i, given = states[order[start]], controls(order[start:stop])
        dists = hmm.obs_distributions(given) if dists is None or given is not None else dists
        draws.append(draw(rng, dists[i], int(stop - start), f"dists[{i}]"))
    grouped = np.concatenate(draws)
    obs_seq = np.empty_like(grouped)
    obs_seq[order] = grouped
    return obs_seq


def _step_size(hmm: Any) -> int:
    """How many numbers an observation has, as far as that is known before any is drawn."""
    dists = hmm.distributions() if is_ready_made(hmm) else ()
    return max((prod(getattr(dist, "step_shape", None) or ()) for dist in dists), default=1)


def _sample_by_key(key: TracedKey, hmm: Any, length_or_controls: Any) -> Any:
    """The host makes the whole sample when the program runs. A trial finds its shapes now."""
    given = (hmm, length_or_controls)
    if not is_own(hmm) or any(peek(array) is None for array in tree.arrays(given)):
        raise TypeError(
            "With a traced key, hk.rand needs one of hmmkit's own models, whose parameters and "
            "controls are not traced. Draw from others outside jit and vmap."
        )
    backend, copies = resolve(given, key.words), tree.map_leaves(_on_host, given)

    def sample(rng: Any) -> Arrays:
        with running_on(default_backend(backend.precision, backend.kernels)):
            return sample_model(rng, *copies)

    trial = sample(as_generator(0))
    kinds = {"f": float, "i": int}
    shapes = [(array.shape, kinds.get(array.dtype.kind, array.dtype.name)) for array in trial]
    return type(trial)(*key.draw(backend, sample, shapes))


def _on_host(leaf: Any) -> Any:
    return np.array(to_numpy(leaf)) if tree.is_array(leaf) else leaf


def sample_model(rng: Any, hmm: Any, length_or_controls: Any) -> Sample | SemiMarkovSample:
    if isinstance(rng, TracedKey):
        return _sample_by_key(rng, hmm, length_or_controls)  # type: ignore[no-any-return]
    control_seq = (
        None if np.ndim(length_or_controls) == 0 else read_controls(length_or_controls, hmm)
    )
    n_steps = as_count(length_or_controls, "T", 1) if control_seq is None else control_seq.shape[0]
    # The states and their order, and the observations: as drawn, joined, and put back in time.
    require_room(
        "The sample", (3 + 3 * _step_size(hmm), n_steps), "Draw several shorter sequences."
    )
    output = resolve(hmm, control_seq)
    backend = default_backend(kernels=output.kernels) if is_ready_made(hmm) else output
    feeds_back = (
        control_seq is None
        and isinstance(hmm, ControlledEmissionHMM)
        and all(isinstance(dist, Autoregression) for dist in hmm.dists)
    )
    if feeds_back:
        control_seq = np.zeros((n_steps, max(len(dist.coeffs) for dist in hmm.dists)))
    with backend.computing():
        model = PreparedModel(backend, hmm, control_seq)
        if feeds_back and not model.is_plain:
            raise TypeError("With transitions that depend on controls, pass those in place of T.")
        data = Sequences(backend, np.broadcast_to(0, n_steps), control_seq)
        problem = Problem(model, data)
        states, *lengths = (
            _walk_by_stays(rng, problem) if model.semi_markov else [_walk(rng, problem)]
        )
        if feeds_back:
            obs_seq = feed_back(rng, hmm.dists, states)
        else:
            source = model.hmm if model.emissions else tree.map_leaves(output.adopt, hmm)
            needed = control_seq if model.reads_controls else None
            obs_seq = _observe(
                rng,
                source,
                states,
                lambda s: None if needed is None else output.asarray(to_numpy(needed)[s]),
            )
    obs_seq = obs_seq.tolist() if obs_seq.dtype == object else output.asarray(obs_seq)
    if lengths:
        return SemiMarkovSample(output.asarray(states), obs_seq, output.asarray(lengths[0]))
    return Sample(output.asarray(states), obs_seq)


def _random_rows(rng: Any, shape: tuple[int, ...]) -> Array:
    require_room("The probabilities", (2, *shape), "Use fewer states, or a sparse matrix.")

    def rows(generator: Any) -> Arrays:
        weights = generator.random(shape).T.copy()  # by columns, as in Julia
        return (untyped(weights / weights.sum(axis=-1, keepdims=True)),)

    rng = as_generator(rng)
    return drawn_arrays(rng, resolve(traced_words(rng)), rows, shape)[0]


@public
def rand_prob_vec(rng: Any, n_states: int) -> Array:
    """A random probability vector: uniform draws, divided by their sum."""
    return _random_rows(rng, (as_count(n_states, "n_states", least=1),))


@public
def rand_trans_mat(rng: Any, n_states: int) -> Array:
    """A random transition matrix, with rows as in `rand_prob_vec`."""
    return _random_rows(rng, (as_count(n_states, "n_states", least=1),) * 2)
