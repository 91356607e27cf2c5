"""Stationary distributions."""

from hmmkit.backend import Array

from .compiler import kernel


@kernel
def eliminate(matrices: Array, moves: Array, distributions: Array) -> None:
    """See `hmmkit.stationary.eliminate`. `moves` is room for one matrix."""
    n_states = len(moves)
    for m in range(len(matrices)):
        for i in range(n_states):
            for j in range(n_states):
                moves[i, j] = matrices[m, i, j]
        for k in range(n_states - 1, 0, -1):
            exits, rate = moves[k], 0.0
            for j in range(k):
                rate += exits[j]
            for j in range(k):
                exits[j] = exits[j] / rate if rate > 0 else j == k - 1
            exits[k] = rate
            for i in range(k):
                row, inflow = moves[i], moves[i, k]
                for j in range(k if inflow > 0 else 0):
                    row[j] += inflow * exits[j]
        weights = distributions[m]
        weights[0] = 1.0
        for k in range(1, n_states):
            inflow = 0.0
            for i in range(k):
                inflow += weights[i] * moves[i, k]
            total = inflow + moves[k, k]
            for i in range(k):
                weights[i] *= moves[k, k] / total
            weights[k] = inflow / total
