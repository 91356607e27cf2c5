"""Which states of a path are in use.

At any sweep, a few states are near copies of others or hold some stray steps. A state is *in use*
if joining it to another would cost more likelihood than its parameters are worth.
"""

import numpy as np

from ..backend import Array
from ..registry import to_numpy
from .gibbs import Gibbs


def merit(gibbs: Gibbs, states: Array) -> float:
    """The likelihood of the model that a path suggests, less a charge for each state, as in BIC."""
    problem, moves = gibbs.pose(*gibbs.typical(states)), gibbs.moves(states)
    sizes = moves.sum(axis=0)
    n_parameters = gibbs.prior.n_parameters + np.count_nonzero(moves[:-1], axis=1)
    charges = n_parameters * np.log(sizes + 8) / 2 + np.log(len(states))
    charge = charges[sizes > 0].sum()
    return float(to_numpy(problem.recursions.loglikelihoods(problem.trellis)).sum() - charge)


def merged(gibbs: Gibbs, states: Array) -> tuple[Array, float]:
    """Join states to their likest other, cheapest first, for as long as that gains merit."""
    best = merit(gibbs, states)
    while len(used := np.flatnonzero(np.bincount(states))) > 1:
        parameters = gibbs.prior.typical(states, gibbs.n_states)
        scores = gibbs.scores_by_state(states, parameters)[np.ix_(used, used)]
        losses = scores.diagonal()[:, None] - scores + np.diag(np.full(len(used), np.inf))
        cheapest = np.argsort(losses.min(axis=1))
        pairs = (tuple(sorted(used[[k, losses[k].argmin()]])) for k in cheapest)
        for target, source in dict.fromkeys(pairs):
            joined = np.where(states == source, target, states)
            if (found := merit(gibbs, joined)) > best:
                states, best = joined, found
                break
        else:
            break
    return states, best
