"""The true entries of the chunks that the turns of `sweep` left unsettled.

A chunk is *stale* if its predecessor's exit changed in the last turn. Stale chunks come in *runs*,
one for each stretch in which the chain remembers its past, and nothing else is done again. These
kernels correct the exits of that `turn` in place, and one more turn starts from them.
"""

import triton
import triton.language as tl

from .logs import INF, finite, load_rows, logsumexp, relative, store_rows
from .messages import advance, differ, in_logs, load_restart, run_chunks, step_at

RERUN, MIX = tl.constexpr(1), tl.constexpr(2)  # what may be `pending` for a chunk
SPAN = tl.constexpr(256)  # flags that are read or written at once
SIZES = ["n_steps", "n_states", "length", "backward", "turn"]


@triton.jit
def _next(flags: tl.tensor, first: tl.tensor, stop: tl.tensor, SET: tl.constexpr) -> tl.tensor:
    """The first place from `first` on whose flag is set, or is not; `stop` if there is none."""
    found = stop.to(tl.int64)
    while first < found:
        places = first + tl.arange(0, SPAN)
        hits = (places < stop) & ((tl.load(flags + places, places < stop, 0) > 0) == SET)
        found = tl.min(tl.where(hits, places, found))
        first += SPAN
    return found


@triton.jit
def _replace_exit(
    exits: tl.tensor, row: tl.tensor, message: tl.tensor, keep: tl.tensor, n_states: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Gives whether that changed it."""
    before = load_rows(exits, row, row >= 0, n_states, message.shape[1])
    message = tl.where(keep[:, None], before, message)
    tl.debug_barrier()
    store_rows(exits, row, row >= 0, n_states, message)
    tl.debug_barrier()  # it is the next chunk's entry
    return tl.max(differ(message, before).to(tl.int32))


@triton.jit(do_not_specialize=[*SIZES, "longest_run"])
def chase(
    table: tl.tensor, log_init: tl.tensor, moves: tl.tensor, log_moves: tl.tensor, which: tl.tensor,
    marks: tl.tensor, messages: tl.tensor, scores: tl.tensor, exits: tl.tensor,
    unsettled: tl.tensor, changed: tl.tensor, pending: tl.tensor, n_steps: tl.tensor,
    n_states: tl.tensor, length: tl.tensor, backward: tl.tensor, turn: tl.tensor,
    longest_run: tl.tensor, MAXIMAL: tl.constexpr, BY_STEP: tl.constexpr, TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each run's own program goes through it in order, or if it is too long marks it to `MIX`."""
    if tl.load(unsettled + turn) == 0:
        return
    chunk, n_chunks = tl.program_id(0).to(tl.int64) + 1, tl.cdiv(n_steps, length)
    if (tl.load(changed + chunk - 1) == 0) | (tl.load(changed + chunk - 2, chunk > 1, 0) > 0):
        return  # no run begins here
    stop = tl.minimum(_next(changed, chunk, n_chunks, False) + 1, n_chunks)
    if stop - chunk > longest_run:
        while chunk < stop:
            places = chunk + tl.arange(0, SPAN)
            tl.store(pending + places, MIX, places < stop)
            chunk += SPAN
    else:
        differs = 0
        while chunk < stop:
            own = chunk + tl.zeros([1], tl.int64)
            row = turn % 2 * n_chunks + own
            message, merged = run_chunks(
                load_rows(exits, row - 1, own > 0, n_states, WIDTH), own, own > 0, True,
                (table, log_init, moves, log_moves, which, marks), messages, scores,
                (n_steps, n_states, length, backward), MAXIMAL, BY_STEP, TILE,
            )  # fmt: skip
            differs = _replace_exit(exits, row, message, merged, n_states)
            chunk += 1
        tl.store(pending + stop, RERUN, (differs > 0) & (stop < n_chunks))


@triton.jit(do_not_specialize=SIZES)
def transfer(
    table: tl.tensor, log_init: tl.tensor, moves: tl.tensor, log_moves: tl.tensor, which: tl.tensor,
    marks: tl.tensor, transfers: tl.tensor, masses: tl.tensor, unsettled: tl.tensor,
    pending: tl.tensor, n_steps: tl.tensor, n_states: tl.tensor, length: tl.tensor,
    backward: tl.tensor, turn: tl.tensor, MAXIMAL: tl.constexpr, BY_STEP: tl.constexpr,
    LANES: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Run each chunk that is marked to `MIX` from each state alone, for its exit and its mass.

    A mass of +inf says that a sequence ended on the way, so that the exit is the same for all.
    """
    if tl.load(unsettled + turn) == 0:
        return
    lanes = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    position = lanes // n_states * length
    real = tl.load(pending + lanes // n_states, position < n_steps, 0) == MIX
    stop = tl.minimum(position + length, n_steps)
    restart = load_restart(log_init, backward, n_states, WIDTH)
    alone = tl.arange(0, WIDTH)[None, :] == (lanes % n_states)[:, None]
    message = tl.where(alone, 0.0, -INF).to(restart.dtype)
    mass, running, ended = tl.zeros([LANES], tl.float64), real, ~real
    while tl.max(running.to(tl.int32)) > 0:
        step = step_at(position, backward, n_steps)
        emissions, _shift = relative(load_rows(table, step, running, n_states, WIDTH))
        moved, total, restarts = advance(
            message + emissions, restart, moves, log_moves, which, marks, step, running,
            backward, n_states, MAXIMAL, BY_STEP, TILE,
        )  # fmt: skip
        message = tl.where(running[:, None], moved, message)
        mass += tl.where(running, total, 0.0).to(tl.float64)
        ended |= running & restarts
        position += 1
        running &= position < stop
    store_rows(transfers, lanes, real, n_states, message)
    tl.store(masses + lanes, tl.where(ended, INF, mass).to(restart.dtype), real)


@triton.jit
def _mix(
    message: tl.tensor, chunk: tl.tensor, transfers: tl.tensor, masses: tl.tensor,
    n_states: tl.tensor, MAXIMAL: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The exit for this entry, and whether a sequence ended, so that the stored exit is right."""
    mass = load_rows(masses, chunk, chunk > 0, n_states, message.shape[1])
    top = tl.max(mass, 1)
    weighted = tl.where(top[:, None] == INF, message, message + (mass - finite(top)[:, None]))
    total = tl.max(weighted, 1) if MAXIMAL else logsumexp(weighted)
    own = transfers + chunk * n_states * n_states
    return in_logs(weighted - finite(total)[:, None], own, n_states, MAXIMAL, TILE), top == INF


@triton.jit
def _stays_impossible(
    message: tl.tensor, chunk: tl.tensor, marks: tl.tensor, sizes: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """Whether no state is possible as the chunk begins, and no sequence ends in it."""
    n_steps, _n_states, length, backward = sizes
    count = tl.minimum(length, n_steps - chunk * length)
    first = tl.where(backward > 0, n_steps - chunk * length - count, chunk * length + 1)
    impossible = tl.max(message) == -INF
    if impossible:
        impossible = _next(marks, first, first + count, True) == first + count
    return impossible


@triton.jit(do_not_specialize=SIZES)
def link(
    table: tl.tensor, log_init: tl.tensor, moves: tl.tensor, log_moves: tl.tensor, which: tl.tensor,
    marks: tl.tensor, messages: tl.tensor, scores: tl.tensor, exits: tl.tensor,
    unsettled: tl.tensor, pending: tl.tensor, transfers: tl.tensor, masses: tl.tensor,
    n_steps: tl.tensor, n_states: tl.tensor, length: tl.tensor, backward: tl.tensor,
    turn: tl.tensor, MAXIMAL: tl.constexpr, BY_STEP: tl.constexpr, TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program visits the pending chunks in order, and each one whose entry that changes.

    So the result is exact even where a chunk only seemed to have forgotten its entry.
    """
    if tl.load(unsettled + turn) == 0:
        return
    n_chunks, sizes = tl.cdiv(n_steps, length), (n_steps, n_states, length, backward)
    chunk = _next(pending, tl.full([], 1, tl.int64), n_chunks, True)
    while chunk < n_chunks:
        own = chunk + tl.zeros([1], tl.int64)
        row = turn % 2 * n_chunks + own
        message, keep = load_rows(exits, row - 1, own > 0, n_states, WIDTH), own < 0
        if tl.load(pending + chunk) == MIX:
            message, keep = _mix(message, own, transfers, masses, n_states, MAXIMAL, TILE)
        elif not _stays_impossible(message, chunk, marks, sizes):
            message, keep = run_chunks(
                message, own, own > 0, True, (table, log_init, moves, log_moves, which, marks),
                messages, scores, sizes, MAXIMAL, BY_STEP, TILE,
            )  # fmt: skip
        chunk += 1
        if _replace_exit(exits, row, message, keep, n_states) == 0:
            chunk = _next(pending, chunk, n_chunks, True)
