"""What an online filter remembers, and the portable form of its recursion.

The filter is kept in logarithms, so no mass is lost. For smoothing, each recent step keeps the
chance of every move given the state that it led to. Those lie between 0 and 1 and sum to 1, so
marginals pass back through them as plain probabilities.
"""

from typing import Any, NamedTuple

import numpy as np

from ..backend import Array
from ..domains import require
from ..quoting import quote

TOLERANCE = 1e-6  # for the sums in a saved belief


class Moves(NamedTuple):
    """Those that a chain can make, in order of their targets."""

    starts: Array  # (N + 1,): where the moves into each state begin
    sources: Array

    @property
    def targets(self) -> Array:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


class Belief(NamedTuple):
    """NumPy doubles, which are changed in place."""

    totals: Array  # the steps so far, their log-likelihood, and the rounding that it has lost
    filtered: Array  # (2, N): alpha and its logarithm. Before the first step, `init`
    recent: Array  # (lag, moves): the row of step t is `t % lag`


def step_back(moves: Moves, belief: Belief, step: int, marginals: Array) -> Array:
    """From those of `step`, to those of the step before."""
    flows = belief.recent[step % len(belief.recent)] * marginals[moves.targets]
    return np.bincount(moves.sources, flows, len(marginals))


def advance(moves: Moves, chances: Array, table: Array, belief: Belief, out: Array) -> int:
    """Take in a step for each row of `out`; return how many precede one of no finite density.

    `chances` has a row for all steps or for each. Row t of `out` gets the marginals of the step
    that is `lag` before t, if there is one.
    """
    (totals, filtered, recent), targets = belief, moves.targets
    for t, densities in enumerate(table.T[: len(out)]):
        step, predicted = int(totals[0]), filtered[1]
        flows = predicted[moves.sources] + np.log(chances[t % len(chances)])
        if step:
            predicted = np.full(len(densities), -np.inf)
            np.logaddexp.at(predicted, targets, flows)
        top = np.max(densities)
        joint = predicted + (densities - top)
        total = np.logaddexp.reduce(joint)
        if not np.isfinite(total):
            return t
        if step and len(recent):
            shares = np.nan_to_num(np.exp(flows - predicted[targets]))
            # Large logarithms have few digits left after the point, so the sums may be off.
            sums = np.bincount(targets, shares, len(densities))[targets]
            recent[step % len(recent)] = shares / np.where(sums > 0, sums, 1)
        term = top + total - totals[2]  # Kahan's summation
        totals[:] = step + 1, totals[1] + term, (totals[1] + term - totals[1]) - term
        filtered[:] = np.exp(joint - total), joint - total
        out[t] = filtered[0]
        for later in range(step, step - len(recent), -1) if step >= len(recent) else ():
            out[t] = step_back(moves, belief, later, out[t])
    return len(out)


# From a file


def read_belief(arrays: Any, n_states: int, lag: int) -> tuple[Belief, Moves]:
    """Copies of a saved filter's arrays. The kernels trust them, indices included."""
    names = [*Belief._fields, *Moves._fields]
    if not isinstance(arrays, dict) or arrays.keys() != set(names):
        found = [*arrays] if isinstance(arrays, dict) else arrays
        raise ValueError(f"belief must hold the arrays {names}, not {quote(found)}.")

    def read(name: str, dtype: str, *shape: int) -> Array:
        array = arrays[name]
        if not isinstance(array, np.ndarray) or array.dtype.name != dtype:
            raise ValueError(f"{name} must be an array of {dtype}, not {quote(array)}.")
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, not {shape}.")
        return np.array(array, dtype, order="C")

    starts = read("starts", "int64", n_states + 1)
    in_order = np.append(starts[0] == 0, starts[1:] >= starts[:-1])
    require(in_order, starts, "starts", "they must begin at 0, and never fall")
    moves = Moves(starts, sources := read("sources", "int64", int(starts[-1])))
    require((sources >= 0) & (sources < n_states), sources, "sources", "there is no such state")
    rising = np.diff(moves.targets * n_states + sources, prepend=-1) > 0
    require(rising, sources, "sources", "those of one state must be in rising order")
    belief = Belief(
        read("totals", "float64", 3),
        read("filtered", "float64", 2, n_states),
        read("recent", "float64", lag, len(sources)),
    )
    with np.errstate(all="ignore"):
        _check_filter(belief)
        _check_recent(belief, moves)
    return belief, moves


def _check_filter(belief: Belief) -> None:
    (n_steps, total, lost), (alpha, log_alpha) = belief.totals, belief.filtered
    counts = 1 <= n_steps <= 2**53 and n_steps % 1 == 0
    valid = np.array([counts, np.isfinite(total), abs(lost) <= TOLERANCE * max(abs(total), 1)])
    rule = "they must be a number of steps, a finite log-likelihood and its rounding error"
    require(valid, belief.totals, "totals", rule)
    # A step of a very low density leaves that much rounding in the logarithms.
    slack = TOLERANCE + 8 * np.finfo(float).eps * abs(total)
    require((alpha >= 0) & (alpha <= 1 + slack), alpha, "filtered[0]", "it is a probability")
    if not abs(alpha.sum() - 1) <= slack:
        raise ValueError(f"filtered[0] sums to {alpha.sum():.10g}, not 1.")
    agrees = np.isclose(np.exp(log_alpha), alpha, rtol=slack, atol=1e-300)
    require(agrees, log_alpha, "filtered[1]", "it must be the logarithm of that in filtered[0]")


def _check_recent(belief: Belief, moves: Moves) -> None:
    recent, targets, n_steps = belief.recent, moves.targets, int(belief.totals[0])
    require((recent >= 0) & (recent <= 1 + TOLERANCE), recent, "recent", "it is a probability")
    possible = belief.filtered[1] > -np.inf
    for step in range(n_steps - 1, max(n_steps - 1 - len(recent), 0), -1):
        row = step % len(recent)
        sums = np.bincount(targets, recent[row], len(possible))
        for state in np.flatnonzero(possible & (abs(sums - 1) > TOLERANCE))[:1]:
            raise ValueError(
                f"in recent[{row}], the moves into state {state} sum to {sums[state]:.10g}, not 1."
            )
        possible = np.bincount(moves.sources, recent[row] * possible[targets], len(possible)) > 0
