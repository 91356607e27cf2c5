"""The stationary distribution of a chain, and fitting a chain that starts from it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .domains import position
from .registry import peek, to_numpy
from .selection import default_backend, resolve


def eliminate(backend: Backend, _: None, arrays: Arrays) -> Arrays:
    """Grassmann-Taksar-Heyman, for `(..., N, N)`. It never subtracts, so no digit is lost.

    The last state is taken out, and moves into it go where it would lead. One that leads nowhere
    is sent to the state before it, which ends with no weight. Where there are several stationary
    distributions the result is NaN. It also returns the smallest rate of leaving that it met.
    """
    xp, (trans,) = backend.xp, arrays
    n_states = trans.shape[-1]
    last = backend.floats(np.arange(n_states) == n_states - 1)
    if n_states == 1:
        return xp.ones_like(trans[..., 0]), xp.ones_like(trans[..., 0, 0])

    def take_out(moves: Array, row: Arrays) -> tuple[Array, Arrays]:
        inflows, outflows = moves[..., :-1, -1], moves[..., -1, :-1]
        rate = xp.sum(outflows, axis=-1, keepdims=True)
        exits = xp.where(rate > 0, outflows / xp.where(rate > 0, rate, 1.0), last[1:])
        rest = moves[..., :-1, :-1] + inflows[..., None] * exits[..., None, :]
        # A first state that nothing reaches keeps the shape the same.
        rest = xp.concat([0 * rest[..., :1, :], rest], axis=-2)
        return xp.concat([0 * rest[..., :1], rest], axis=-1), (inflows, rate)

    def put_back(weights: Array, row: Arrays) -> tuple[Array, Arrays]:
        inflow = xp.sum(weights[..., 1:] * row[0], axis=-1, keepdims=True)
        total = inflow + row[1]
        return xp.concat([weights[..., 1:] * (row[1] / total), inflow / total], axis=-1), ()

    inflows, rates = backend.scan(take_out, trans, (last[1:],))[1]
    in_reverse = (xp.flip(inflows, axis=0), xp.flip(rates, axis=0))
    weights = backend.scan(put_back, 0 * trans[..., 0] + last, in_reverse)[0]
    return weights, xp.min(rates, axis=0)[..., 0]


def _on_host(trans: Array) -> Array:
    host = default_backend()
    with host.computing():
        return host.stationary(trans.astype(np.float64, copy=False))


def _refuse(trans: Array, name: str, remedy: str) -> ValueError:
    from scipy.sparse.csgraph import connected_components

    count, classes = connected_components(trans > 0, connection="strong")
    leaks = ((trans > 0) & (classes[:, None] != classes)).any(axis=1)
    closed = np.setdiff1d(np.arange(count), classes[leaks])
    if len(closed) == 1:
        return ValueError(
            f"Parts of {name} are joined only by routes whose probabilities underflow, so its "
            f"stationary distribution cannot be computed. {remedy}"
        )
    first, second = sorted(int(np.argmax(classes == label)) for label in closed[:2])
    return ValueError(
        f"The stationary distribution of {name} is not unique, and so is ambiguous: neither of the "
        f"states {first} and {second} can be reached from the other. {remedy}"
    )


def stationary(trans: Array, remedy: str = "Give init as probabilities.") -> Array:
    """It depends on the entries off the diagonal alone, and so do its derivatives."""
    values = peek(trans)
    if values is not None:
        exact = _on_host(values)
        if np.isnan(exact).any():
            index = np.argwhere(np.isnan(exact))[0, :-1]
            raise _refuse(values[tuple(index)], position("trans", index), remedy)
        if values is trans:
            return exact.astype(np.result_type(trans, 1.0), copy=False)
    backend = resolve(trans)
    if not backend.is_traced(trans):
        return backend.asarray(exact)
    trans = backend.floats(trans)
    weights, rate = backend.compile(eliminate)(backend, None, (trans,))
    transient = backend.constant(rate) == 0
    return backend.if_any(
        transient, lambda: _resolved(backend, trans, weights, transient), lambda: weights
    )


def _resolved(backend: Backend, trans: Array, weights: Array, transient: Array) -> Array:
    """Elimination cannot see the slope of a move of probability zero out of a closed class."""
    xp, identity = backend.xp, backend.asarray(np.eye(trans.shape[-1]))
    moves = trans * (1 - identity)
    rates = xp.sum(moves, axis=-1, keepdims=True)
    unit = xp.max(rates, axis=-2, keepdims=True) + backend.tiny
    usable = transient[..., None] & xp.isfinite(weights[..., :1])
    balance = xp.where(usable[..., None], (identity * rates - moves) / unit + 1, identity)
    solved = backend.solve(balance.mT, xp.ones_like(rates))[..., 0]
    sloped = backend.constant(weights) + (solved - backend.constant(solved))
    return xp.where(usable, sloped, weights)


def pull_back(trans: Array, init: Array, gradient: Array) -> Array:
    """What a gradient for `init = stationary(trans)` adds to that for `trans`, in NumPy."""
    moves = trans * (1 - np.eye(len(trans)))
    rates = moves.sum(axis=1)
    balance = np.diag(rates) - moves + (rates.max() or 1) * init
    worth = np.linalg.lstsq(balance, gradient, rcond=0)[0]
    return init[:, None] * (worth - worth[:, None])


def fit_transitions(
    trans: Array, starts: Array, counts: Array, prior: Any, mode: Callable[[Array], Array]
) -> Array:
    """The M-step, where first states are evidence about `trans` too. There is no closed form.

    At the maximum, `trans` is the `mode` of its counts plus what the first states pull with.
    Steps towards that are shortened until they gain, so the objective never falls.
    """

    def evaluate(matrix: Array) -> tuple[float, Array]:
        init = _on_host(matrix)
        pairs = ((counts, matrix), (starts, init))
        value = sum(weights[weights > 0] @ np.log(p[weights > 0]) for weights, p in pairs)
        return value + (float(to_numpy(prior.logdensityof(matrix))) if prior else 0), init

    value, init = evaluate(trans)
    for _ in range(100):
        slopes = pull_back(trans, init, starts / np.where(init > 0, init, 1))
        lowest = np.where(trans > 0, slopes, np.inf).min(axis=1, keepdims=True)
        target = mode(counts + trans * (slopes - lowest))
        for share in 0.5 ** np.arange(12):
            trial = (1 - share) * trans + share * target
            trial_value, trial_init = evaluate(trial)
            if trial_value >= value:
                break
        else:
            return trans
        gain, trans, value, init = trial_value - value, trial, trial_value, trial_init
        if gain <= 1e-14 * abs(value):
            break
    return trans
