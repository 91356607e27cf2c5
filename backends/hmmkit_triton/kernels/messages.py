"""The recursion: one sweep serves the filter, the backward pass and Viterbi.

Backwards, positions and chunks count from the last step, so all else stays the same. `marks` is
positive at the first step of each sequence, and one past the last step.
"""

import triton
import triton.language as tl

from .logs import INF, by_precision, finite, load_rows, relative, store_rows


@triton.jit
def _columns(values: tl.tensor, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`values[:, first : first + TILE]`, for registers, which cannot be sliced."""
    LANES: tl.constexpr = values.shape[0]
    COUNT: tl.constexpr = values.shape[1] // TILE
    if COUNT > 1:
        wanted = tl.arange(0, COUNT)[None, :, None] * TILE == first
        values = tl.max(tl.where(wanted, tl.reshape(values, (LANES, COUNT, TILE)), -INF), 1)
    return values


@triton.jit
def _moves_from(
    matrices: tl.tensor, first: tl.tensor, n_states: tl.tensor, other: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(1 or LANES, TILE, WIDTH): some rows of the matrix that each pointer leads to."""
    sources = first + tl.arange(0, TILE)[None, :, None]
    targets = tl.arange(0, WIDTH)[None, None, :]
    inside = (sources < n_states) & (targets < n_states)
    return tl.load(matrices[:, None, None] + (sources * n_states + targets), inside, other)


@triton.jit
def in_logs(
    weighted: tl.tensor, log_moves: tl.tensor, n_states: tl.tensor, MAXIMAL: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The best, or the sum, of the moves into each state."""
    WIDTH: tl.constexpr = weighted.shape[1]
    top = tl.full(weighted.shape, -INF, weighted.dtype)
    mass = tl.zeros(weighted.shape, weighted.dtype)
    first = 0
    while first < n_states:
        terms = _columns(weighted, first, TILE)[:, :, None]
        terms += _moves_from(log_moves, first, n_states, -INF, TILE, WIDTH)
        higher = tl.maximum(top, tl.max(terms, 1))
        if not MAXIMAL:
            added = tl.sum(tl.exp(terms - finite(higher)[:, None, :]), 1)
            mass = mass * tl.exp(top - finite(higher)) + added
        top = higher
        first += TILE
    if not MAXIMAL:
        top += tl.log(mass)
    return top


@triton.jit
def _propagate(
    weighted: tl.tensor, moves: tl.tensor, log_moves: tl.tensor, needed: tl.tensor,
    n_states: tl.tensor, MAXIMAL: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The next message, and this step's normaliser."""
    WIDTH: tl.constexpr = weighted.shape[1]
    total = tl.max(weighted, 1)
    weighted -= finite(total)[:, None]
    if MAXIMAL:
        message = in_logs(weighted, log_moves, n_states, MAXIMAL, TILE)
    else:
        shares = tl.exp(weighted)
        sums = tl.zeros(shares.shape, shares.dtype)
        first = 0
        while first < n_states:
            chances = _moves_from(moves, first, n_states, 0.0, TILE, WIDTH)
            sums += tl.sum(_columns(shares, first, TILE)[:, :, None] * chances, 1)
            first += TILE
        message = tl.log(sums)
        # A sum above this is exact to rounding, whatever underflowed on the way to it.
        doubtful = sums < by_precision(sums, 1e-270, 1e-27)
        doubtful &= needed[:, None] & (tl.arange(0, WIDTH) < n_states)[None, :]
        if tl.max(doubtful.to(tl.int32)) > 0:
            exact = in_logs(weighted, log_moves, n_states, MAXIMAL, TILE)
            message = tl.where(doubtful, exact, message)
        log_mass = tl.log(tl.sum(shares, 1))
        message -= finite(log_mass)[:, None]
        total += log_mass
    return message, total


@triton.jit
def advance(
    weighted: tl.tensor, restart: tl.tensor, moves: tl.tensor, log_moves: tl.tensor,
    which: tl.tensor, marks: tl.tensor, step: tl.tensor, live: tl.tensor, backward: tl.tensor,
    n_states: tl.tensor, MAXIMAL: tl.constexpr, BY_STEP: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Across the edge after `step`, or before it. Also gives whether a sequence ends there."""
    edge = step + 1 - backward
    restarts = tl.load(marks + edge, live, 1) > 0
    if BY_STEP:
        offsets = tl.load(which + edge, ~restarts, 0).to(tl.int64) * n_states * n_states
    else:
        offsets = tl.zeros([1], tl.int32)
    message, total = _propagate(
        weighted, moves + offsets, log_moves + offsets, ~restarts, n_states, MAXIMAL, TILE
    )
    return tl.where(restarts[:, None], restart, message), total, restarts


@triton.jit
def step_at(position: tl.tensor, backward: tl.tensor, n_steps: tl.tensor) -> tl.tensor:
    return position + backward * (n_steps - 1 - 2 * position)


@triton.jit
def load_restart(
    log_init: tl.tensor, backward: tl.tensor, n_states: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    states = tl.arange(0, WIDTH)
    logs = tl.load(log_init + states, states < n_states, -INF)
    return tl.where((states < n_states) & (backward > 0), 0.0, logs)[None, :]


@triton.jit
def differ(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For each lane, whether two runs have yet to merge."""
    size = tl.minimum(tl.abs(a), tl.abs(b))
    allowed = by_precision(a, 1e-13, 4e-6) + by_precision(a, 2e-15, 1e-6) * size
    close = (a == b) | (tl.abs(a - b) < allowed)
    return tl.min(close.to(tl.int32), 1) == 0


@triton.jit
def _guess(chunks: tl.tensor, n_states: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Uneven, and unlike its neighbours', so that an exit which depends on it changes each turn.

    An even guess would pass through missing data unchanged, and seem to have been forgotten.
    """
    states = tl.arange(0, WIDTH)[None, :]
    scrambled = (chunks % 1021 + 1).to(tl.int32)[:, None] * (states + 1) % 1021
    return tl.where(states < n_states, (scrambled * scrambled * 389 % 1021) * -0.001, -INF)


@triton.jit
def run_chunks(
    message: tl.tensor, chunks: tl.tensor, real: tl.tensor, again: tl.tensor, chain: tl.tuple,
    messages: tl.tensor, scores: tl.tensor, sizes: tl.tuple, MAXIMAL: tl.constexpr,
    BY_STEP: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """From each chunk's entry to its exit, storing each step's message and score on the way.

    A chunk that runs `again` stops once it meets what is stored. Also gives which did.
    """
    WIDTH: tl.constexpr = message.shape[1]
    table, log_init, moves, log_moves, which, marks = chain
    n_steps, n_states, length, backward = sizes
    position = chunks * length
    stop = tl.minimum(position + length, n_steps)
    step = step_at(position, backward, n_steps)
    restart = load_restart(log_init, backward, n_states, WIDTH)
    message = tl.where((tl.load(marks + step + backward, real, 1) > 0)[:, None], restart, message)

    running, merged = real, ~real
    densities = load_rows(table, step, running, n_states, WIDTH)
    while tl.max(running.to(tl.int32)) > 0:
        if again:
            merged |= running & ~differ(
                message, load_rows(messages, step, running, n_states, WIDTH)
            )
            running &= ~merged
            tl.debug_barrier()  # every thread must read the stored message before one replaces it
        store_rows(messages, step, running, n_states, message)
        emissions, shift = relative(densities)
        position += 1
        following, goes_on = step_at(position, backward, n_steps), running & (position < stop)
        densities = load_rows(table, following, goes_on, n_states, WIDTH)  # ahead of its use
        moved, total, _ = advance(
            message + emissions, restart, moves, log_moves, which, marks, step, running,
            backward, n_states, MAXIMAL, BY_STEP, TILE,
        )  # fmt: skip
        tl.store(scores + step, total + shift, running & (backward == 0))
        message = tl.where(running[:, None], moved, message)
        step, running = following, goes_on
    return message, merged


@triton.jit(do_not_specialize=["n_steps", "n_states", "length", "backward", "turn"])
def sweep(
    table: tl.tensor, log_init: tl.tensor, moves: tl.tensor, log_moves: tl.tensor, which: tl.tensor,
    marks: tl.tensor, messages: tl.tensor, scores: tl.tensor, exits: tl.tensor,
    unsettled: tl.tensor, changed: tl.tensor, pending: tl.tensor, n_steps: tl.tensor,
    n_states: tl.tensor, length: tl.tensor, backward: tl.tensor, turn: tl.tensor,
    MAXIMAL: tl.constexpr, BY_STEP: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill in each step's message, and its term of the log-likelihood.

    Turn 0 starts each chunk from a guess. A later one starts it from where its predecessor left
    off in the turn before. `changed` says which chunks now end differently, and `unsettled[turn]`
    whether any does; if none does, all are exact and later turns do nothing.
    Turns write to the two halves of `exits` alternately.
    """
    if (turn == 0) & (tl.program_id(0) == 0):
        turns = tl.arange(0, 16)
        tl.store(unsettled + turns, (turns == 0).to(tl.int32))
    if tl.load(unsettled + turn - 1, turn > 0, 1) == 0:
        return

    n_chunks = tl.cdiv(n_steps, length)
    chunks = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    real, earlier = chunks < n_chunks, (1 - turn % 2) * n_chunks + chunks
    message = load_rows(exits, earlier - 1, real & (chunks > 0) & (turn > 0), n_states, WIDTH)
    message = tl.where(turn == 0, _guess(chunks, n_states, WIDTH).to(message.dtype), message)
    message, merged = run_chunks(
        message, chunks, real, turn > 0, (table, log_init, moves, log_moves, which, marks),
        messages, scores, (n_steps, n_states, length, backward), MAXIMAL, BY_STEP, TILE,
    )  # fmt: skip
    if turn > 0:
        before = load_rows(exits, earlier, real, n_states, WIDTH)
        message = tl.where(merged[:, None], before, message)
        differs = (real & differ(message, before)).to(tl.int32)
        tl.store(changed + chunks, differs, real)
        tl.atomic_max(unsettled + turn, tl.max(differs))
    else:
        tl.store(pending + chunks, 0, real)
    store_rows(exits, turn % 2 * n_chunks + chunks, real, n_states, message)
