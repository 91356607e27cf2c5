"""Paths of states, drawn from their distribution given the data."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .data import as_count
from .draws import TracedKey, as_generator, traced_words
from .memory import require_room
from .models import AbstractHMM
from .problem import PATH, Problem, pose
from .recursions import Recursions
from .registry import public, to_numpy
from .selection import default_backend
from .transforms import table_trellis
from .trellis import Steps, Trellis

# Short data are repeated up to this many steps, and pairs of states, so that one pass draws many.
BATCH_STEPS, BATCH_PAIRS = 2**16, 2**22


def _repeated(backend: Backend, trellis: Trellis, count: int) -> Trellis:
    """The same sequences, `count` times over."""
    n_steps, ends = trellis.n_steps, trellis.seq_ends
    chain, sources = trellis.chain.whole(n_steps), np.tile(np.arange(n_steps), count)
    which = sources if chain.which is None else chain.which[sources]
    stays = chain.stays and chain.stays._replace(laws=chain.stays.laws[sources])
    chain = chain._replace(derived={}, which=which if chain.trans.ndim == 3 else None, stays=stays)
    table, starts = backend.floats(trellis.table(slice(0, n_steps))), np.arange(count) * n_steps

    def columns(steps: Steps) -> Array:
        return backend.take(table, sources[steps], 1)

    starts = starts if isinstance(ends, np.ndarray) else backend.asarray(starts)
    return Trellis(chain, columns, count * n_steps, (starts[:, None] + ends).reshape(-1), True)


def _batches(
    rng: Any, recursions: Recursions, trellis: Trellis, n_paths: int, check: Callable[[Array], None]
) -> Iterator[Array]:
    """Each holds some whole paths, end to end."""
    n_steps, batch = trellis.n_steps, trellis
    size = max(min(BATCH_STEPS, BATCH_PAIRS // trellis.n_states**2) // n_steps, 1)
    for done in range(0, n_paths, size):
        count = min(size, n_paths - done)
        if batch.n_steps != count * n_steps:
            batch = _repeated(recursions.backend, trellis, count)
        paths, loglikelihoods = recursions.sample(batch, rng.random(batch.n_steps))
        if done == 0:
            check(loglikelihoods if count == 1 else loglikelihoods[: trellis.seq_ends.shape[0]])
        yield paths


def _gathered(batches: Iterator[Array], shape: tuple[int, ...]) -> Array:
    """In one NumPy array, so that the paths are never held twice."""
    paths, done = np.empty(shape, np.int64), 0
    for batch in batches:
        paths.reshape(-1)[done : done + batch.shape[0]] = to_numpy(batch)
        done += batch.shape[0]
    return paths


def _require_finite(loglikelihoods: Array) -> None:
    if not np.isfinite(loglikelihoods).all():
        raise ValueError("The data are impossible under the model.")


def _by_key(key: TracedKey, problem: Problem, n_paths: int, shape: tuple[int, ...]) -> Array:
    """The host draws them when the program runs."""
    backend, trellis, n_steps = problem.backend, problem.trellis, problem.data.n_steps
    chain, table = trellis.chain.whole(n_steps), backend.floats(trellis.table(slice(0, n_steps)))
    like = chain.with_arrays(*[None] * len(chain.arrays))  # a callback must hold no tracer
    host = default_backend(backend.precision, backend.kernels)
    recursions = host.recursions.suiting(problem.model.semi_markov)

    def paths(rng: Any, *arrays: Array) -> Arrays:
        with host.computing():
            on_host = table_trellis(host, like, arrays, n_steps)
            return (_gathered(_batches(rng, recursions, on_host, n_paths, _require_finite), shape),)

    return key.draw(backend, paths, [(shape, int)], *chain.arrays, table, trellis.seq_ends)[0]


@public
def sample_states(
    rng: Any,
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    n_samples: int | None = None,
) -> Array:
    """A path of states, (T,), drawn from its distribution given the data; or (n_samples, T).

    `rng` is a seed, a generator or a JAX key. Under `jit` or `vmap`, only a key gives new draws.
    """
    rng = as_generator(rng)
    n_paths = 1 if n_samples is None else as_count(n_samples, "n_samples", least=1)
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, traced_words(rng), keeps=PATH)
    backend, output, n_steps = problem.backend, problem.output, problem.data.n_steps
    shape = (n_steps,) if n_samples is None else (n_paths, n_steps)
    # Other libraries copy the result. Each pass also holds its uniforms and its own path.
    n_held = n_paths * (1 if output.xp is np else 2) + min(n_paths, 2)
    require_room("The paths and their uniforms", (n_held, n_steps), "Draw fewer at a time.")
    with backend.computing(), backend.untracked()():
        if isinstance(rng, TracedKey):
            return _by_key(rng, problem, n_paths, shape)
        has_values, recursions = problem.has_values(), problem.recursions
        if not has_values:
            recursions = Recursions(backend).suiting(problem.model.semi_markov)
        batches = _batches(rng, recursions, problem.trellis, n_paths, problem.check)
        if n_samples is None:
            return output.asarray(next(batches))
        if has_values and backend.on_cpu:
            return output.asarray(_gathered(batches, shape))
        return output.asarray(backend.xp.reshape(backend.xp.concat([*batches]), shape))
