"""Mixtures and softmaxes. Row `i * K + k` of a table is for part k of state i."""

from math import inf

from hmmkit.backend import Array

from .compiler import kernel
from .elementary import exp, finite, log
from .simd import load, maximum, splat, store, sum_lanes, where

WIDTH = 16  # the fewest steps that these take


@kernel
def blend(parts: Array, log_chances: Array, table: Array) -> None:
    """See `Backend.blend`."""
    (n_states, n_parts), n_steps = log_chances.shape, parts.shape[1]
    for i in range(n_states):
        for start in range(0, n_steps, WIDTH):
            t, top, mass = min(start, n_steps - WIDTH), splat(WIDTH, -inf), splat(WIDTH, 0.0)
            check = splat(WIDTH, 0.0)
            for k in range(n_parts):
                joint = load(WIDTH, parts, i * n_parts + k, t) + log_chances[i, k]
                top, check = maximum(joint, top), check + joint
            for k in range(n_parts):
                joint = load(WIDTH, parts, i * n_parts + k, t) + log_chances[i, k]
                mass += exp(joint - finite(top))
            store(table, i, t, where(check < inf, log(mass) + top, check))


@kernel
def share_out(parts: Array, log_chances: Array, weights: Array, shares: Array, sums: Array) -> None:
    """See `Backend.share_out`."""
    (n_states, n_parts), n_steps = log_chances.shape, parts.shape[1]
    for i in range(n_states):
        rows = range(i * n_parts, (i + 1) * n_parts)
        for start in range(0, n_steps, WIDTH):
            t, top, mass = min(start, n_steps - WIDTH), splat(WIDTH, -inf), splat(WIDTH, 0.0)
            for k, row in enumerate(rows):
                top = maximum(load(WIDTH, parts, row, t) + log_chances[i, k], top)
            for k, row in enumerate(rows):
                term = exp(load(WIDTH, parts, row, t) + log_chances[i, k] - finite(top))
                store(shares, row, t, term)
                mass += term
            scale = load(WIDTH, weights, i, t) / mass
            for row in rows:
                store(shares, row, t, where(mass > 0.0, load(WIDTH, shares, row, t) * scale, 0.0))
        for k, row in enumerate(rows):
            total = splat(WIDTH, 0.0)
            for t in range(0, n_steps - WIDTH + 1, WIDTH):
                total += load(WIDTH, shares, row, t)
            sums[i, k] = sum_lanes(total)
            for t in range(n_steps - n_steps % WIDTH, n_steps):
                sums[i, k] += shares[row, t]


@kernel
def softmax(bias: Array, slopes: Array, columns: Array, chances: Array, logs: Array) -> None:
    """See `Backend.softmax`."""
    (n_states, n_parts), n_steps = bias.shape, columns.shape[1]
    for i in range(n_states):
        rows = range(i * n_parts, (i + 1) * n_parts)
        for start in range(0, n_steps, WIDTH):
            t, top, mass = min(start, n_steps - WIDTH), splat(WIDTH, -inf), splat(WIDTH, 0.0)
            for k, row in enumerate(rows):
                logit = splat(WIDTH, bias[i, k])
                for p in range(len(columns)):
                    logit += load(WIDTH, columns, p, t) * slopes[i, k, p]
                store(chances, row, t, logit)
                top = maximum(logit, top)
            for row in rows:
                term = exp(load(WIDTH, chances, row, t) - top)
                store(chances, row, t, term)
                mass += term
            store(logs, i, t, top + log(mass))
            scale = 1.0 / mass
            for row in rows:
                store(chances, row, t, load(WIDTH, chances, row, t) * scale)
