"""State paths: the best one, and random ones."""

from math import inf

from hmmkit.backend import Array

from .compiler import Kernel, Mode, kernel, specialized
from .simd import any_lane, gather, load, maximum, splat, store, where


@specialized
def backtrace(mode: Mode) -> Kernel:
    width = mode.width

    def backtrace(
        forward: Array,
        emissions: Array,
        breaks: Array,
        log_moves: Array,
        max_rounds: int,
        path: Array,
    ) -> None:
        """Find the best state at each step, given the next; ties go to the lowest index.

        No back-pointers are kept: the argmax is taken only along the path. Lanes are repaired as
        in the sweep. Column `n_states` of `log_moves` is zero and stands for "no next state".
        """
        n_states, n_slots = len(forward), len(breaks) - width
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
                best, state = splat(width, -inf), splat(width, 0.0)
                for i in range(n_states):
                    score = load(width, forward, i, slot) + load(width, emissions, i, slot)
                    score += gather(log_moves, i, after)
                    state = where(score > best, i, state)
                    best = maximum(score, best)
                if round_number > 0 and not any_lane(state != load(width, path, 0, slot)):
                    break
                store(path, 0, slot, state)
                after = state

    return backtrace


@kernel
def walk(thresholds: Array, uniforms: Array, path: Array) -> None:
    """Follow a chain from the last row of `thresholds`; see `Backend.walk`."""
    n_states = thresholds.shape[1]
    state = n_states
    for t in range(len(uniforms)):
        row, state, remaining = state, 0, n_states
        while remaining > 1:  # a binary search with no branch to mispredict
            half = remaining // 2
            state += half * (thresholds[row, state + half - 1] < uniforms[t])
            remaining -= half
        path[t] = state
