"""What an online filter remembers, and the portable form of its recursion.

The filter is kept in logarithms, so no mass is lost. For smoothing, each recent step keeps the
chance of every move given the state that it led to. Those lie between 0 and 1 and sum to 1, so
marginals pass back through them as plain probabilities.
"""

from typing import NamedTuple

import numpy as np

from ..backend import Array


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
            recent[step % len(recent)] = np.nan_to_num(np.exp(flows - predicted[targets]))
        term = top + total - totals[2]  # Kahan's summation
        totals[:] = step + 1, totals[1] + term, (totals[1] + term - totals[1]) - term
        filtered[:] = np.exp(joint - total), joint - total
        out[t] = filtered[0]
        for later in range(step, step - len(recent), -1) if step >= len(recent) else ():
            out[t] = step_back(moves, belief, later, out[t])
    return len(out)
