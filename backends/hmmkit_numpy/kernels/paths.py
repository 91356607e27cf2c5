"""State paths: the best one, and random ones."""

import operator
from math import inf
from typing import Any

from hmmkit.backend import Array

from .compiler import LOG, MAX, SCALED, Kernel, Mode, kernel, specialized
from .elementary import exp, finite
from .links import SPARSE, STEPWISE
from .simd import any_lane, gather, load, maximum, splat, store, where


@specialized
def backtrace(mode: Mode, kind: str) -> Kernel:
    width = mode.width
    scaled, logarithmic, maximal = (mode.arithmetic == name for name in (SCALED, LOG, MAX))
    times = operator.mul if scaled else operator.add
    sparse, stepwise = kind == SPARSE, kind == STEPWISE
    certain, impossible = (1.0, 0.0) if scaled else (0.0, -inf)

    def backtrace(
        forward: Array,
        emissions: Array,
        breaks: Array,
        links: Any,
        uniforms: Array,
        last_state: int,
        max_rounds: int,
        path: Array,
        scratch: Array,
    ) -> None:
        """Find the best state at each step given the next, or draw one. Ties go to the lowest.

        No back-pointers are kept: the choice is made only along the path. Lanes are repaired as
        in the sweep. The state `n_states` stands for "none", and every move to it is certain.
        """
        n_states, n_slots, moves = len(forward), len(breaks) - width, links[0]
        for round_number in range(max_rounds):
            after = load(width, path, 0, 1) if round_number > 0 else splat(width, n_states)
            if round_number > 0:
                moved = where(load(width, breaks, 0, n_slots) > 0.0, n_states, after)
                if not any_lane(moved != load(width, path, 0, n_slots)):
                    return
                after = moved
            store(path, 0, n_slots, after)
            for slot in range(n_slots - width, -1, -width):
                after = where(load(width, breaks, 0, slot + width) > 0.0, n_states, after)
                if stepwise:
                    after += load(width, links[4], 0, slot + width) * float(moves.shape[1])
                if sparse:  # each lane's column of the matrix is laid out in full
                    for i in range(n_states):
                        store(
                            scratch, i, width, where(after < float(n_states), impossible, certain)
                        )
                    store(scratch, 0, 0, after)
                    for lane in range(width):
                        j = int(scratch[0, lane])
                        for e in range(links[2][j], links[2][min(j + 1, n_states)]):
                            scratch[links[3][e], width + lane] = moves[0, e]
                best, state = splat(width, -inf), splat(width, 0.0)
                for i in range(n_states):
                    score = times(load(width, forward, i, slot), load(width, emissions, i, slot))
                    move = load(width, scratch, i, width) if sparse else gather(moves, i, after)
                    score = times(score, move)
                    if maximal:
                        state = where(score > best, i, state)
                    else:
                        store(scratch, i, 0, score)
                    best = maximum(score, best)
                if not maximal:
                    total = splat(width, 0.0)
                    for i in range(n_states):
                        score = load(width, scratch, i, 0)
                        total += exp(score - finite(best)) if logarithmic else score
                        store(scratch, i, 0, total)
                    target = load(width, uniforms, 0, slot) * total
                    for i in range(n_states):
                        running = load(width, scratch, i, 0)
                        state += where(running > target, 0.0, where(running < total, 1.0, 0.0))
                if last_state >= 0 and slot == n_slots - width:
                    store(scratch, 0, 0, state)
                    scratch[0, width - 1] = last_state
                    state = load(width, scratch, 0, 0)
                if round_number > 0 and not any_lane(state != load(width, path, 0, slot)):
                    break
                store(path, 0, slot, state)
                after = state

    return backtrace


@kernel
def walk(thresholds: Array, uniforms: Array, path: Array, offsets: Array) -> None:
    """See `Backend.walk`. Each step's row is further down by its offset, if there are any."""
    n_states = thresholds.shape[1]
    state = len(thresholds) - 1
    for t in range(len(uniforms)):
        row, state, remaining = state + (offsets[t] if t and len(offsets) else 0), 0, n_states
        while remaining > 1:  # a binary search with no branch to mispredict
            half = remaining // 2
            state += half * (thresholds[row, state + half - 1] < uniforms[t])
            remaining -= half
        path[t] = state
