"""What the kernels share."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """Zero in place of -inf, so that subtracting it from -inf gives no NaN."""
    return tl.where(x == -INF, 0.0, x)


@triton.jit
def by_precision(like: tl.tensor, DOUBLE: tl.constexpr, SINGLE: tl.constexpr) -> tl.tensor:
    value: tl.constexpr = DOUBLE if like.dtype == tl.float64 else SINGLE
    return tl.full([], value, like.dtype)


@triton.jit
def capped_exp(x: tl.tensor) -> tl.tensor:
    """For gradients, which can truly be beyond the range of a float."""
    return tl.exp(tl.minimum(x, by_precision(x, 690.0, 70.0)))


@triton.jit
def logsumexp(x: tl.tensor) -> tl.tensor:
    """Over the second axis."""
    top = tl.max(x, 1)
    return top + tl.log(tl.sum(tl.exp(x - tl.expand_dims(finite(top), 1)), 1))


@triton.jit
def load_rows(
    array: tl.tensor, rows: tl.tensor, live: tl.tensor, n_states: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With -inf for rows that are not `live`, and past the last state."""
    states = tl.arange(0, WIDTH)[None, :]
    places = rows[:, None].to(tl.int64) * n_states + states
    return tl.load(array + places, live[:, None] & (states < n_states), -INF)


@triton.jit
def store_rows(
    array: tl.tensor, rows: tl.tensor, live: tl.tensor, n_states: tl.tensor, values: tl.tensor,
) -> None:  # fmt: skip
    states = tl.arange(0, values.shape[1])[None, :]
    places = rows[:, None].to(tl.int64) * n_states + states
    tl.store(array + places, values, live[:, None] & (states < n_states))


@triton.jit
def relative(densities: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each step's over its largest, and that largest, which is NaN if any is NaN or +inf."""
    valid = densities < INF
    densities = tl.where(valid, densities, -INF)
    shift = finite(tl.max(densities, 1))
    all_valid = tl.min(valid.to(tl.int32), 1) > 0
    return densities - shift[:, None], tl.where(all_valid, shift, float("nan"))


@triton.jit
def load_emissions(
    table: tl.tensor, steps: tl.tensor, live: tl.tensor, n_states: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    emissions, _ = relative(load_rows(table, steps, live, n_states, WIDTH))
    return emissions
