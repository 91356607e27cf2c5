"""From messages to marginals, expected counts and log-likelihoods. No sum depends on timing."""

import triton
import triton.language as tl

from .logs import (
    INF,
    by_precision,
    capped_exp,
    finite,
    load_emissions,
    load_rows,
    logsumexp,
    store_rows,
)


@triton.jit(do_not_specialize=["n_steps", "n_states"])
def posterior(
    table: tl.tensor, forward: tl.tensor, backward: tl.tensor, marginals: tl.tensor,
    log_alpha: tl.tensor, log_weights: tl.tensor, n_steps: tl.tensor, n_states: tl.tensor,
    SMOOTHED: tl.constexpr, COUNTED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """alpha or gamma. The weight of a state is gamma over its predicted probability."""
    steps = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = steps < n_steps
    message = load_rows(forward, steps, live, n_states, WIDTH)
    ahead = load_emissions(table, steps, live, n_states, WIDTH)
    if COUNTED:
        filtered = message + ahead
        store_rows(
            log_alpha, steps, live, n_states, filtered - finite(logsumexp(filtered))[:, None]
        )
    if SMOOTHED:
        ahead += load_rows(backward, steps, live, n_states, WIDTH)
    mass = finite(logsumexp(message + ahead))[:, None]
    store_rows(marginals, steps, live, n_states, tl.exp(message + ahead - mass))
    if COUNTED:
        store_rows(log_weights, steps, live, n_states, ahead - mass)


@triton.jit(do_not_specialize=["n_steps", "n_states", "length"])
def count_moves(
    log_alpha: tl.tensor, log_weights: tl.tensor, log_moves: tl.tensor, marks: tl.tensor,
    sums: tl.tensor, n_steps: tl.tensor, n_states: tl.tensor, length: tl.tensor, ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`sums[block]` gets the counts of one matrix's moves, and the gradient, over `length` steps.

    Mostly these are products of alpha and the next step's weights. Where a weight is so heavy
    that an alpha which underflowed would matter, they are taken in log space.
    """
    block = tl.program_id(0).to(tl.int64)
    sources = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :, None]
    targets = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, None, :]
    entries, inside = sources * n_states + targets, (sources < n_states) & (targets < n_states)
    logs = tl.load(log_moves + entries, inside, -INF)
    light = tl.zeros([ROWS, TILE, TILE], logs.dtype)
    heavy = tl.zeros([1, TILE, TILE], logs.dtype)
    first, stop = block * length, tl.minimum((block + 1) * length, n_steps)
    while first < stop:
        steps = first + tl.arange(0, ROWS)[:, None, None]
        moved = tl.load(marks + steps, steps < stop, 1) == 0
        before = tl.load(
            log_alpha + (steps - 1) * n_states + sources, moved & (sources < n_states), -INF
        )
        after = tl.load(
            log_weights + steps * n_states + targets, moved & (targets < n_states), -INF
        )
        too_heavy = after > by_precision(after, 600.0, 45.0)
        light += tl.exp(before) * tl.exp(tl.where(too_heavy, -INF, after))
        if tl.max(too_heavy.to(tl.int32)) > 0:
            flows = capped_exp(before + tl.where(too_heavy, after, -INF) + finite(logs))
            heavy += tl.sum(flows, 0)[None, :, :]
        first += ROWS

    # `heavy` holds counts where a move is allowed, and the gradient where it is not.
    gradient, allowed = tl.sum(light, 0)[None, :, :], logs > -INF
    counts = tl.exp(logs) * gradient + tl.where(allowed, heavy, 0.0)
    gradient += tl.where(allowed, capped_exp(tl.log(heavy) - finite(logs)), heavy)
    own = sums + 2 * block * n_states * n_states + entries
    tl.store(own, counts, inside)
    tl.store(own + n_states * n_states, gradient, inside)


@triton.jit
def score_sequences(
    scores: tl.tensor, seq_ends: tl.tensor, loglikelihoods: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.program_id(0)
    first, stop = tl.load(seq_ends + k - 1, k > 0, 0).to(tl.int64), tl.load(seq_ends + k)
    sums = tl.zeros([ROWS], tl.float64)
    while first < stop:
        steps = first + tl.arange(0, ROWS)
        sums += tl.load(scores + steps, steps < stop, 0.0).to(tl.float64)
        first += ROWS
    tl.store(loglikelihoods + k, tl.sum(sums, 0).to(loglikelihoods.dtype.element_ty))
