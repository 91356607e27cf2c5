"""From messages to marginals and expected counts, in place."""

import operator
from math import inf
from typing import Any

from hmmkit.backend import Array

from .compiler import SCALED, WIDE, Kernel, Mode, kernel, specialized
from .elementary import capped_exp, exp, finite, log
from .layout import CONTINUES, STARTS
from .links import ACCESS
from .messages import TILE, TRUSTED
from .simd import any_lane, load, maximum, registers, splat, store, sum_lanes, where

# Under this logarithm, a weight times an underflowed probability is still negligible.
HEAVY = 600.0


@specialized
def filter_states(mode: Mode) -> Kernel:
    width, scaled = WIDE, mode.arithmetic == SCALED

    def filter_states(forward: Array, emissions: Array, totals: Array) -> None:
        """Turn the forward messages into alpha, running on into the rows' spare room."""
        for tile in range(0, len(totals), TILE):
            slots = range(tile, min(tile + TILE, len(totals)), width)
            for slot in slots:
                total = load(width, totals, 0, slot)
                store(totals, 0, slot, 1.0 / total if scaled else finite(total))
            for i in range(len(forward)):
                for slot in slots:
                    message = load(width, forward, i, slot)
                    density, scale = load(width, emissions, i, slot), load(width, totals, 0, slot)
                    alpha = message * density * scale if scaled else exp(message + density - scale)
                    store(forward, i, slot, alpha)

    return filter_states


@specialized
def smooth_states(mode: Mode) -> Kernel:
    width, scaled = mode.width, mode.arithmetic == SCALED
    times = operator.mul if scaled else operator.add

    def smooth_states(
        forward: Array, backward: Array, emissions: Array, totals: Array, counted: bool
    ) -> bool:
        """Turn the three tables into alpha, gamma and weights; false if that underflows.

        The weight of a state is gamma over its predicted probability, so the chance of a move is
        alpha[i, t] * trans[i, j] * weights[j, t + 1]. All stay in the mode's arithmetic. Unless
        they are to be `counted`, only gamma is made, as probabilities.
        """
        n_states, n_slots = len(forward), len(totals)
        for slot in range(0, n_slots, width):
            mass = splat(width, 0.0 if scaled else -inf)
            for i in range(n_states):
                ahead = times(
                    load(width, emissions, i, slot), load(width, backward, i, slot + width)
                )
                joint = times(load(width, forward, i, slot), ahead)
                store(backward, i, slot + width, ahead)
                mass = mass + joint if scaled else maximum(joint, mass)
            total = load(width, totals, 0, slot)
            if scaled:
                if any_lane(mass < TRUSTED):
                    return False
                to_gamma, to_alpha = 1.0 / mass, 1.0 / total
            else:
                top, mass = finite(mass), splat(width, 0.0)
                for i in range(n_states):
                    joint = load(width, forward, i, slot) + load(width, backward, i, slot + width)
                    mass += exp(joint - top)
                to_gamma, to_alpha = 0.0 - top - finite(log(mass)), 0.0 - finite(total)
            for i in range(0 if counted else n_states):
                joint = times(load(width, forward, i, slot), load(width, backward, i, slot + width))
                store(
                    backward, i, slot + width, joint * to_gamma if scaled else exp(joint + to_gamma)
                )
            for i in range(n_states if counted else 0):
                message = load(width, forward, i, slot)
                ahead = load(width, backward, i, slot + width)
                weight = times(ahead, to_gamma)
                gamma = message * weight if scaled else (message + ahead) + to_gamma
                if not scaled:  # then a huge message and its weight cancel exactly
                    weight = where(message > -inf, gamma - message, weight)
                alpha = times(times(message, load(width, emissions, i, slot)), to_alpha)
                store(forward, i, slot, alpha)
                store(backward, i, slot + width, gamma)
                store(emissions, i, slot, weight)
        for i in range(n_states):  # after a lane's last step comes the next lane's first
            weight = load(width, emissions, i, 1)
            if not scaled:  # huge logarithms can leave a lane's exit and the next entry apart
                leaving = load(width, forward, i, n_slots)
                weight = where(
                    leaving > -inf, load(width, backward, i, width + 1) - leaving, weight
                )
            store(emissions, i, n_slots, weight)
        return True

    return smooth_states


@specialized
def leave_log_space(mode: Mode, kind: str) -> Kernel:
    width, (edges_into, move_along, add_flow) = mode.width, ACCESS[kind]

    def leave_log_space(
        alpha: Array, gamma: Array, weights: Array, breaks: Array, links: Any, heavy: Array
    ) -> None:
        """Exponentiate the three tables. Moves onto weights too large for that go into `heavy`.

        There they are counts where the move is allowed, and the gradient where it is not.
        """
        n_states = len(alpha)
        for slot in range(0, len(breaks), width):
            continues = load(width, breaks, 0, slot) == CONTINUES
            for j in range(n_states):
                weight = load(width, weights, j, slot)
                too_large = continues & (weight > HEAVY)
                if slot > 0 and any_lane(too_large):
                    for e in edges_into(links, j, n_states):
                        i, move = move_along(links, e, j, slot)
                        flow = load(width, alpha, i, slot - width) + weight
                        flow = capped_exp(flow + finite(splat(width, 0.0) + move))
                        add_flow(links, e, j, slot, where(too_large, flow, 0.0), heavy)
                store(weights, j, slot, where(too_large, 0.0, capped_exp(weight)))
        for i in range(n_states):
            for slot in range(0, len(breaks) - width, width):
                store(alpha, i, slot, exp(load(width, alpha, i, slot)))
                store(gamma, i, slot + width, exp(load(width, gamma, i, slot + width)))

    return leave_log_space


@kernel
def count_starts(gamma: Array, weights: Array, breaks: Array, width: int, sums: Array) -> None:
    """Sum gamma and the weights over first steps, then clear what no move leads to."""
    n_slots = len(breaks) - width
    for first in range(0, len(breaks), 4):
        if not any_lane(load(4, breaks, 0, first) != CONTINUES):
            continue
        for slot in range(first, first + 4):
            for i in range(len(gamma) if breaks[slot] != CONTINUES else 0):
                if slot < n_slots and breaks[slot] == STARTS:
                    sums[0, i] += gamma[i, slot + width]
                    sums[1, i] += weights[i, slot]
                elif slot < n_slots:
                    gamma[i, slot + width] = 0.0
                weights[i, slot] = 0.0


@kernel
def count_moves(
    alpha: Array, weights: Array, n_slots: int, width: int, lower: bool, sums: Array
) -> None:
    """Add `alpha[:, :n_slots] @ weights[:, width:].T` to `sums`, a tile of 3 x 3 at a time.

    With `lower`, only the tiles up to the diagonal. BLAS is slow on so few rows, and its threads
    would compete with ours.
    """
    last_row, last_column = len(alpha) - 1, len(weights) - 1
    tile = registers(4, 9)
    for start in range(0, n_slots, 384):
        for i in range(0, last_row + 1, 3):
            for j in range(0, (i if lower else last_column) + 1, 3):
                for k in range(9):
                    tile[k] = splat(4, 0.0)
                for slot in range(start, min(start + 384, n_slots), 4):
                    for row in range(3):
                        before = load(4, alpha, min(i + row, last_row), slot)
                        for column in range(3):
                            after = load(4, weights, min(j + column, last_column), slot + width)
                            tile[3 * row + column] = tile[3 * row + column] + before * after
                for row in range(3):
                    for column in range(3):
                        if i + row <= last_row and j + column <= last_column:
                            sums[i + row, j + column] += sum_lanes(tile[3 * row + column])
