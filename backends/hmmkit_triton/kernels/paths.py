"""State paths, best or random. Every step points back from every state that could follow it."""

import triton
import triton.language as tl

from .logs import INF, finite, load_emissions, load_rows


@triton.jit(do_not_specialize=["n_steps", "n_states"])
def point_back(
    table: tl.tensor, forward: tl.tensor, log_moves_into: tl.tensor, which: tl.tensor,
    marks: tl.tensor, uniforms: tl.tensor, pointers: tl.tensor, n_steps: tl.tensor,
    n_states: tl.tensor, MAXIMAL: tl.constexpr, BY_STEP: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`pointers[t, j]` is the state at t, given j at t + 1. Ties go to the lowest."""
    steps = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, states = steps < n_steps, tl.arange(0, WIDTH)[None, None, :]
    filtered = load_rows(forward, steps, live, n_states, WIDTH)
    filtered += load_emissions(table, steps, live, n_states, WIDTH)
    ends = tl.load(marks + steps + 1, live, 1) > 0
    if BY_STEP:
        offsets = tl.load(which + steps + 1, ~ends, 0).to(tl.int64) * n_states * n_states
    else:
        offsets = tl.zeros([1], tl.int32)

    first = 0
    while first < n_states:
        followers = first + tl.arange(0, TILE)[None, :]
        entries = followers[:, :, None] * n_states + states
        inside = (followers[:, :, None] < n_states) & (states < n_states)
        logs = tl.load(log_moves_into + offsets[:, None, None] + entries, inside, -INF)
        scores = filtered[:, None, :] + tl.where(ends[:, None, None], 0.0, logs)
        top = tl.max(scores, 2)[:, :, None]
        if MAXIMAL:
            chosen = tl.min(tl.where(scores == top, states, WIDTH), 2)
        else:
            shares = tl.exp(scores - finite(top))
            target = tl.load(uniforms + steps, live, 0.0)[:, None] * tl.sum(shares, 2)
            passed = (shares > 0) & (tl.cumsum(shares, 2) > target[:, :, None])
            last = tl.max(tl.where(shares > 0, states, 0), 2)  # in case rounding passes none
            chosen = tl.minimum(tl.min(tl.where(passed, states, WIDTH), 2), last)
        places = steps[:, None] * n_states + followers
        tl.store(
            pointers + places,
            tl.minimum(chosen, n_states - 1),
            live[:, None] & (followers < n_states),
        )
        first += TILE


@triton.jit(do_not_specialize=["n_steps", "n_states", "length"])
def compose(
    pointers: tl.tensor, firsts: tl.tensor, settled: tl.tensor, n_steps: tl.tensor,
    n_states: tl.tensor, length: tl.tensor, LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`firsts[c, j]` is chunk c's first state, if j follows it. It is `settled` if j has no say."""
    chunks = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    followers, real = tl.arange(0, WIDTH)[None, :], chunks * length < n_steps
    states = tl.minimum(followers, n_states - 1) + tl.zeros([LANES, 1], tl.int32)
    left = length
    while left > 0:
        left -= 1
        steps = chunks * length + left
        states = tl.load(pointers + steps * n_states + states, steps < n_steps, 0)
    tl.store(firsts + chunks * n_states + followers, states, real & (followers < n_states))
    same = tl.max(states, 1) == tl.min(states, 1)
    tl.store(settled + chunks, same.to(tl.int32)[:, None], real)


@triton.jit(do_not_specialize=["n_steps", "n_states", "length"])
def trace(
    pointers: tl.tensor, firsts: tl.tensor, settled: tl.tensor, path: tl.tensor, n_steps: tl.tensor,
    n_states: tl.tensor, length: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Each chunk looks ahead to a settled one, comes back from there, and writes its path."""
    chunks = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    n_chunks, ahead = tl.cdiv(n_steps, length), chunks + 1
    open_ended = tl.load(settled + ahead, ahead < n_chunks, 1) == 0
    while tl.max(open_ended.to(tl.int32)) > 0:
        ahead += open_ended.to(tl.int64)
        open_ended = tl.load(settled + ahead, ahead < n_chunks, 1) == 0
    states = tl.zeros([LANES], tl.int32)
    while tl.max(ahead - chunks) > 0:
        returning = ahead > chunks
        found = tl.load(firsts + ahead * n_states + states, returning & (ahead < n_chunks), 0)
        states = tl.where(returning, found, states)
        ahead -= returning.to(tl.int64)
    left = length
    while left > 0:
        left -= 1
        steps = chunks * length + left
        states = tl.load(pointers + steps * n_states + states, steps < n_steps, 0)
        tl.store(path + steps, states, steps < n_steps)
