"""A chain that starts from its own stationary distribution."""

from collections.abc import Callable

import numpy as np

from .backend import Array
from .registry import peek
from .selection import resolve


def _recurrent_states(trans: Array) -> Array:
    if trans.all():
        return np.arange(len(trans))
    from scipy.sparse.csgraph import connected_components

    count, classes = connected_components(trans > 0, connection="strong")
    leaks = ((trans > 0) & (classes[:, None] != classes)).any(axis=1)
    closed = np.setdiff1d(np.arange(count), classes[leaks])
    if len(closed) > 1:
        first, second = sorted(int(np.argmax(classes == label)) for label in closed[:2])
        raise ValueError(
            f'init="stationary" is ambiguous: in trans, neither of the states {first} and {second} '
            "can be reached from the other, so there are many stationary distributions. "
            "Give init as probabilities."
        )
    return np.flatnonzero(classes == closed[0])


def _by_elimination(trans: Array) -> Array:
    """Grassmann-Taksar-Heyman. With no subtraction, rare moves keep their digits."""
    states = _recurrent_states(trans)
    moves = trans[np.ix_(states, states)].astype(np.float64)
    for k in range(len(states) - 1, 0, -1):
        moves[:k, k] /= moves[k, :k].sum()
        moves[:k, :k] += moves[:k, k, None] * moves[k, :k]
    weights = np.ones(len(states))
    for k in range(1, len(states)):
        weights[k] = weights[:k] @ moves[:k, k]
        weights[: k + 1] /= weights[: k + 1].sum()
    distribution = np.zeros(len(trans), trans.dtype)
    distribution[states] = weights
    return distribution


def stationary(trans: Array) -> Array:
    """It depends on the entries off the diagonal alone, and so do its derivatives."""
    if isinstance(trans, np.ndarray):
        return _by_elimination(trans.astype(np.result_type(trans, 1.0), copy=False))
    backend, values = resolve(trans), peek(trans)
    exact = None if values is None else backend.asarray(_by_elimination(values))
    if not backend.is_traced(trans):
        return exact
    xp, identity = backend.xp, backend.asarray(np.eye(trans.shape[0]))
    moves = backend.floats(trans) * (1 - identity)
    rates = xp.sum(moves, axis=1)
    balance = (identity * rates - moves) / (xp.max(rates) + backend.tiny) + 1
    solved = xp.linalg.solve(balance.T, xp.ones_like(rates))
    if exact is None:  # rounding can leave a transient state just below zero
        exact = backend.constant(xp.where(solved > 0, solved, 0.0))
    return exact + (solved - backend.constant(solved))


def pull_back(trans: Array, init: Array, gradient: Array) -> Array:
    """What a gradient for `init = stationary(trans)` adds to that for `trans`, in NumPy."""
    moves = trans * (1 - np.eye(len(trans)))
    rates = moves.sum(axis=1)
    balance = np.diag(rates) - moves + (rates.max() or 1) * init
    worth = np.linalg.lstsq(balance, gradient, rcond=0)[0]
    return init[:, None] * (worth - worth[:, None])


def fit_transitions(
    trans: Array,
    starts: Array,
    counts: Array,
    pseudocounts: Array,
    log_prior: Callable[..., Array] | None,
) -> Array:
    """The M-step, where first states are evidence about `trans` too. There is no closed form.

    At the maximum, each row is proportional to its counts plus what the first states pull with.
    Steps towards that are shortened until they gain, so the objective never falls.
    """

    def evaluate(matrix: Array) -> tuple[float, Array]:
        try:
            init = _by_elimination(matrix)
        except ValueError:
            return -np.inf, None
        pairs = ((counts, matrix), (starts, init))
        value = sum(weights[weights > 0] @ np.log(p[weights > 0]) for weights, p in pairs)
        return value + (float(log_prior(matrix)) if log_prior else 0), init

    value, init = evaluate(trans)
    for _ in range(100):
        slopes = pull_back(trans, init, starts / np.where(init > 0, init, 1))
        lowest = np.where(trans > 0, slopes, np.inf).min(axis=1, keepdims=True)
        target = pseudocounts + trans * (slopes - lowest)
        target = np.where(target.sum(axis=1, keepdims=True) > 0, target, trans)
        target /= target.sum(axis=1, keepdims=True)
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
