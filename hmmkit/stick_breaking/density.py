"""The likelihood of a concentration b, given the rows of a matrix.

On the scale -log(what is left), the breaks are a Poisson process of rate b. So a stretch of stick
says no more than its number of breaks and its length, and scores `breaks * log(b) - b * length`.
"""

from math import log, nan
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Arrays, Backend
from ..chains import as_matrices
from ..data import as_count, spans
from ..domains import POSITIVE, position
from ..memory import require_room
from ..registry import peek, public
from ..selection import resolve
from .construction import as_numbers, batch_shape, normalizes, tails
from .quadrature import count_nodes, integrate


class Method(NamedTuple):
    n_cols: int  # how many breaks of each row are scored in closed form
    n_nodes: int  # of the quadrature, or 0 if there is none


class Evidence(NamedTuple):
    """Sums over the rows that have a closed form, and the others."""

    breaks: Array  # (...)
    length: Array  # (...)
    tails: Array = None  # (..., rows, K - 1): what is left after each piece but the last
    integrated: Array = None  # (..., rows): which of those count


def choose_method(
    backend: Backend, trans: Array, remainder: str, num_cols: int | None, censor: bool
) -> Method:
    """It raises unless every stick lasts as far as it is scored, or with `censor` underflows."""
    n_states, normalize = trans.shape[-1], normalizes(remainder)
    n_cols = n_states - 1 if num_cols is None else as_count(num_cols, "num_cols", least=1)
    if n_cols >= n_states:
        raise ValueError(f"num_cols is {n_cols}, but {n_states} weights hold {n_states - 1} draws.")
    values, gap = peek(trans), -log(backend.tiny)
    if values is not None:
        _check_lasting(values, n_cols, backend, censor)
    if not normalize or num_cols is not None or n_states == 1:
        return Method(n_cols, 0)
    if values is not None:
        logs = np.log(np.maximum(tails(np, values), backend.tiny))
        gap = float((logs[..., :-1] - logs[..., 1:]).max())
    return Method(n_cols, count_nodes(gap))


def require_scoring_room(method: Method, shape: tuple[int, ...], n_rows: int) -> None:
    """For a batch of this shape. Quadrature holds each row's tails, and a closed form only sums."""
    each = (n_rows, method.n_cols + 8) if method.n_nodes else (4,)
    require_room("Scoring the matrices", (*shape, *each), "Take fewer at a time.")


def _check_lasting(values: Array, n_cols: int, backend: Backend, censor: bool) -> None:
    spent = values[..., n_cols:].sum(axis=-1) < backend.tiny
    if not spent.any():
        return
    left = tails(np, values[spent])
    lasting = left >= backend.tiny
    faded = np.where(lasting, left, 1).min(axis=1) < backend.tiny**0.5
    for k in np.flatnonzero(~(faded & censor))[:1]:
        row, column = position("trans", np.argwhere(spent)[k]), int(lasting[k].sum())
        cause = (
            f"its weights have underflowed {backend.precision}, which loses their density"
            if faded[k]
            else f"short of underflow in {backend.precision}, no concentration gives such zeros"
        )
        remedy = f" Pass num_cols={column - 1} or less to score the columns before." * (column > 1)
        raise ValueError(f"{row} is exactly zero from column {column} on: {cause}.{remedy}")


def gather_evidence(backend: Backend, method: Method, arrays: Arrays) -> Arrays:
    """A stick that underflows is known to have broken no more before it reached `tiny`."""
    xp, (trans,), tiny = backend.xp, arrays, backend.tiny
    rest = xp.sum(trans[..., method.n_cols :], axis=-1)
    spent = rest < tiny

    def censored() -> Array:
        left = tails(xp, trans)[..., 1:]
        faded = xp.any((left >= tiny) & (left < tiny**0.5), axis=-1)
        counted = xp.sum(backend.floats(left >= tiny), axis=-1)
        return xp.where(spent, xp.where(faded, counted, nan), float(method.n_cols))

    breaks = backend.if_any(spent, censored, lambda: xp.zeros_like(rest) + method.n_cols)
    length = -xp.log(xp.where(spent, tiny, rest))
    if not method.n_nodes:
        return xp.sum(breaks, axis=-1), xp.sum(length, axis=-1)
    # What such a stick had left was too small to change it when it was normalised.
    sums = (xp.sum(xp.where(spent, term, 0.0), axis=-1) for term in (breaks, length))
    return *sums, xp.where(spent[..., None], 1.0, tails(xp, trans)[..., 1:]), ~spent


def loglikelihood(backend: Backend, method: Method, arrays: Arrays) -> Arrays:
    """Of `(b, *evidence)`, with its first two derivatives in log b.

    Where there is a closed form, it leaves out the terms that do not depend on b.
    """
    xp, b, evidence = backend.xp, arrays[0], Evidence(*arrays[1:])
    exposure = b * evidence.length
    closed = (evidence.breaks * xp.log(b) - exposure, evidence.breaks - exposure, -exposure)
    if not method.n_nodes:
        return closed

    shape, n_cols = (*exposure.shape, evidence.tails.shape[-2]), method.n_cols
    left = xp.reshape(xp.broadcast_to(evidence.tails, (*shape, n_cols)), (-1, n_cols))
    each = xp.reshape(xp.broadcast_to(b[..., None], shape), (-1,))
    blocks = spans(left.shape[0], backend.block_values // (n_cols * method.n_nodes))
    parts = [integrate(backend, left[block, :], each[block], method.n_nodes) for block in blocks]
    integral, mean, variance = map(xp.concat, zip(*parts))
    by_row = ((n_cols + 1) * xp.log(each) + integral, n_cols + 1 + mean, mean + variance)
    return tuple(
        total + xp.sum(xp.where(evidence.integrated, xp.reshape(term, shape), 0.0), axis=-1)
        for total, term in zip(closed, by_row)
    )


def constant_terms(xp: Any, trans: Array, method: Method, whole: bool) -> Array:
    """What `loglikelihood` leaves out of the density of the draws or, if `whole`, the weights."""
    if method.n_nodes:
        return xp.zeros_like(trans[..., 0, 0])
    left = tails(xp, trans)
    scored = left[..., (0 if whole else method.n_cols) : method.n_cols + 1]
    return -xp.sum(xp.log(scored), axis=(-2, -1))


def _logpdf(backend: Backend, settings: tuple[Method, bool], arrays: Arrays) -> Arrays:
    xp, (method, whole), (trans, b) = backend.xp, settings, arrays
    value = loglikelihood(backend, method, (b, *gather_evidence(backend, method, (trans,))))[0]
    lasting = xp.all(xp.sum(trans[..., method.n_cols :], axis=-1) >= backend.tiny, axis=-1)
    return (xp.where(lasting, value + constant_terms(xp, trans, method, whole), nan),)


@public
def logpdf(
    trans: Any, concentration: Any, *, remainder: str = "append", num_cols: int | None = None
) -> Array:
    """The log-density of each matrix, `(...)`, whose rows are independent broken sticks.

    With `num_cols`, it is instead that of the first so many `betas` of each row, which is exact
    for "append" and an approximation for "normalize".
    """
    trans = as_matrices(as_numbers(trans, "trans"), square=False)
    concentration = as_numbers(concentration, "concentration")
    POSITIVE.check(concentration, "concentration")
    shape = batch_shape(trans=trans.shape[:-2], concentration=concentration.shape)
    backend = resolve(trans, concentration)
    with backend.computing():
        settings = choose_method(backend, trans, remainder, num_cols, False), num_cols is None
        require_scoring_room(settings[0], shape, trans.shape[-2])
        arrays = (backend.floats(trans), backend.floats(concentration))
        return backend.adopt(backend.compile(_logpdf)(backend, settings, arrays)[0])
