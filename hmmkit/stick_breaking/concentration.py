"""Estimating the concentration of each matrix: exactly, on a grid, or by Adam."""

from collections.abc import Callable
from functools import partial
from math import nan
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Arrays, Backend
from ..chains import as_matrices
from ..data import as_count, spans
from ..domains import POSITIVE, position
from ..memory import at_most, require_room
from ..optimization.adam import Momentum
from ..quoting import quote
from ..registry import peek, public
from ..selection import resolve
from .construction import as_numbers
from .density import Method, choose_method, gather_evidence, loglikelihood

GRID = np.linspace(-5, 7, 607)  # of log b. The estimate is sought this many times more finely:
REFINEMENT = 33
ADAM_ROUND, MAX_ADAM_ROUNDS, ADAM_TOLERANCE = 200, 25, 1e-3
MAX_NEWTON_STEPS, MAX_ADAM_STEPS = 16, 10**6


class Estimate(NamedTuple):
    concentration: Array  # (...)
    history: Array = None  # (..., steps): from Adam, the concentration after each step
    grid: Array = None  # (G,): the concentrations that were tried
    curve: Array = None  # (..., G): their log-likelihoods, less that of the best


def _first_axis_last(xp: Any, array: Array) -> Array:
    return xp.permute_dims(array, (*range(1, array.ndim), 0))


def _refusing(xp: Any, found: Array, failed: Array, cause: str) -> Array:
    """Raise for the first matrix that failed or, where it is being traced, give NaN for it."""
    flags = peek(failed)
    if flags is None:
        return xp.where(failed, nan, found)
    if flags.any():
        raise ValueError(f"For {position('trans', np.argwhere(flags)[0])}, {cause}.")
    return found


def _newton_step(backend: Backend, method: Method, arrays: Arrays) -> Arrays:
    """In 1 / b, where the likelihood stays regular as b grows without limit."""
    xp, b = backend.xp, arrays[0]
    _, slope, bend = loglikelihood(backend, method, arrays)
    concave = bend + slope < 0
    shrink = slope / xp.where(concave, bend + slope, -1e-20)
    ratio = xp.where(shrink > 1, 2.0, xp.where(shrink < -0.8, 0.2, 1 + shrink))
    largest = _largest(backend, method)
    return xp.where(b / ratio > largest, largest, b / ratio), xp.abs(ratio - 1)


def _largest(backend: Backend, method: Method) -> float:
    """Past this, a normalised stick differs from its limit by less than quadrature can tell."""
    return (method.n_cols + 1) * (1e3 if backend.precision == "float64" else 30.0)


def _exact(backend: Backend, method: Method, trans: Array, evidence: Arrays) -> Estimate:
    xp = backend.xp
    if not method.n_nodes:
        found = evidence[0] / evidence[1]
        cause = "every scored draw is zero, so the concentration is infinite"
        return Estimate(_refusing(xp, found, evidence[1] <= 0, cause))

    breaks, length = backend.compile(gather_evidence)(backend, Method(method.n_cols, 0), (trans,))
    found = (breaks + trans.shape[-2]) / (length + trans.shape[-2] / _largest(backend, method))
    tolerance = 1e-5 if backend.precision == "float64" else 1e-3  # the next step is its square
    for _ in range(MAX_NEWTON_STEPS):
        found, moved = backend.compile(_newton_step)(backend, method, (found, *evidence))
        unbounded = found >= _largest(backend, method)
        settled = peek((moved < tolerance) | unbounded)
        if settled is not None and settled.all():
            break
    cause = (
        f"the likelihood still rises at a concentration of {_largest(backend, method):g}: its "
        "weights do not fall from left to right by enough to tell it from infinity"
    )
    return Estimate(_refusing(xp, found, unbounded, cause))


def _curve(backend: Backend, method: Method, evidence: Arrays, grid: Array) -> Array:
    """`grid` is `(G, ...)`. Blocks of it keep the quadrature's arrays small."""
    xp, size = backend.xp, int(np.prod(evidence[2].shape)) if method.n_nodes else 0
    blocks = spans(grid.shape[0], backend.block_values // max(size * method.n_nodes, 1))
    score = partial(backend.compile(loglikelihood), backend, method)
    values = xp.concat([score((grid[block, ...], *evidence))[0] for block in blocks])
    return _first_axis_last(xp, values)


def _on_grid(backend: Backend, method: Method, evidence: Arrays, given: Array) -> Estimate:
    xp, column = backend.xp, (-1,) + (1,) * evidence[0].ndim
    grid = backend.floats(np.exp(GRID) if given is None else given)
    remedy = "Use a coarser grid, or take fewer matrices at a time."
    require_room("The curves", (6, *evidence[0].shape, grid.shape[0]), remedy)

    def best(points: Array, curve: Array) -> Array:
        chosen = backend.take(points, xp.reshape(xp.argmax(curve, axis=-1), (-1,)))
        return xp.reshape(chosen, curve.shape[:-1])

    curve = _curve(backend, method, evidence, xp.reshape(grid, column))
    found = best(grid, curve)
    at_edge = (found == xp.min(grid)) | (found == xp.max(grid)) | xp.isnan(curve[..., 0])
    if given is None:
        offsets = np.linspace(-1, 1, 2 * REFINEMENT + 1) * (GRID[1] - GRID[0])
        factors = backend.floats(np.exp(offsets))
        around = _curve(backend, method, evidence, found * xp.reshape(factors, column))
        found = found * best(factors, around)
    cause = "the best concentration is at the edge of the grid. Pass a wider one as grid="
    found = _refusing(xp, found, at_edge, cause)
    return Estimate(found, grid=grid, curve=curve - xp.max(curve, axis=-1, keepdims=True))


def _adam_round(backend: Backend, method: Method, arrays: Arrays) -> Arrays:
    xp, (rate, counts, log_b, mean, square, *evidence) = backend.xp, arrays

    def step(carry: Any, row: Arrays) -> tuple[Any, Arrays]:
        slope = loglikelihood(backend, method, (xp.exp(carry[0]), *evidence))[1]
        momentum, move = carry[1].update(slope, row[0], 1e-8, square_memory=0.999)
        return (carry[0] + rate * move, momentum), (carry[0] + rate * move,)

    (log_b, momentum), (history,) = backend.scan(step, (log_b, Momentum(mean, square)), (counts,))
    _, slope, bend = loglikelihood(backend, method, (xp.exp(log_b), *evidence))
    settled = xp.abs(slope) < -ADAM_TOLERANCE * bend
    return settled, _first_axis_last(xp, xp.exp(history)), log_b, *momentum


def _by_adam(
    backend: Backend, method: Method, evidence: Arrays, rate: float, n_steps: int | None
) -> Estimate:
    xp, histories = backend.xp, []
    length = ADAM_ROUND if n_steps is None else as_count(n_steps, "n_steps", least=1)
    at_most(length, "n_steps", MAX_ADAM_STEPS)
    remedy = "Take fewer steps, or fewer matrices at a time."
    require_room("Adam's history", (3, *evidence[0].shape, length), remedy)
    state = [backend.floats(np.full(evidence[0].shape, start)) for start in (1.0, 0.0, 0.0)]

    def run(done: int, count: int) -> Arrays:
        schedule = map(backend.floats, (np.array(rate), np.arange(count) + done + 1.0))
        return backend.compile(_adam_round)(backend, method, (*schedule, *state, *evidence))

    for done in range(0, length * (MAX_ADAM_ROUNDS if n_steps is None else 1), length):
        settled, history, *state = run(done, length)
        histories.append(history)
        if (flags := peek(settled)) is None or flags.all():
            break
    history = xp.concat(histories, axis=-1) if len(histories) > 1 else histories[0]
    if n_steps is not None:
        return Estimate(history[..., -1], history)

    def further() -> Array:  # a trace cannot add rounds one by one, nor lengthen the history
        at_last, later, *_ = run(length, length * (MAX_ADAM_ROUNDS - 1))
        return xp.where(settled, history[..., -1], xp.where(at_last, later[..., -1], nan))

    if flags is None:
        return Estimate(backend.if_any(~settled, further, lambda: history[..., -1]), history)
    cause = 'Adam found no maximum. Try method="exact", or pass n_steps to see how far it gets'
    return Estimate(_refusing(xp, history[..., -1], ~settled, cause), history)


@public
def fit_concentration(
    trans: Any,
    *,
    remainder: str = "append",
    num_cols: int | None = None,
    method: str = "exact",
    grid: Any = None,
    learning_rate: float = 0.05,
    n_steps: int | None = None,
) -> Estimate:
    """The concentration that maximises `logpdf`, for each matrix.

    "exact" is a closed form, or for "normalize" quadrature. "grid" tries the concentrations in
    `grid`, and keeps the curve. "adam" climbs in log b from 1 and keeps its history, for
    `n_steps` or else in rounds of 200 until it is within 0.1%.

    Where there is no estimate it raises an error, or gives NaN if it is being traced.
    """
    trans = as_matrices(as_numbers(trans, "trans"), square=False)
    if trans.shape[-1] == 1:
        raise ValueError("trans has one state, so it says nothing of the concentration.")
    POSITIVE.check(learning_rate * np.ones(()), "learning_rate")
    if grid is not None:
        grid = as_numbers(grid, "grid")
        POSITIVE.check(grid, "grid")
        if grid.ndim != 1 or grid.shape[0] < 3:
            raise ValueError(f"grid must list 3 or more concentrations, not {tuple(grid.shape)}.")
    backend = resolve(trans)
    ways: dict[str, Callable[[Method, Arrays], Estimate]] = {
        "exact": lambda how, evidence: _exact(backend, how, backend.floats(trans), evidence),
        "grid": partial(_on_grid, backend, given=grid),
        "adam": partial(_by_adam, backend, rate=learning_rate, n_steps=n_steps),
    }
    if method not in ways:
        raise ValueError(f"method must be one of {tuple(ways)}, not {quote(method)}.")
    with backend.computing():
        how = choose_method(backend, trans, remainder, num_cols, censor=True)
        evidence = backend.compile(gather_evidence)(backend, how, (backend.floats(trans),))
        estimate = ways[method](how, evidence)
        return estimate._replace(concentration=backend.adopt(estimate.concentration))
