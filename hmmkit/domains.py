"""The values that a parameter may take, and errors that say where it does not."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array
from .quoting import quote
from .registry import namespace_of, owner, peek
from .selection import precision_of, resolve, untyped
from .sparse import Pattern

# After construction, sums may drift this far, so that finite differences and casts still work.
EDITED_TOLERANCE = 1e-4
_checking = ContextVar("hmmkit_checking", default=True)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    token = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(token)


def position(name: str, index: Any) -> str:
    return f"{name}[{', '.join(str(int(k)) for k in index)}]" if len(index) else name


def require(allowed: Array, values: Array, name: str, rule: str, first: int = 0) -> None:
    """`first` is the number of the first row, if `values` were cut from a longer array."""
    if np.count_nonzero(allowed) < allowed.size:
        index = np.argwhere(~allowed)[0]
        where = position(name, index + first * (np.arange(len(index)) == 0))
        raise ValueError(f"{where} is {values[tuple(index)]}, but {rule}.")


def _real(values: Array, name: str, tolerance: float) -> None:
    require(np.isfinite(values), values, name, "it must be finite")


def _positive(values: Array, name: str, tolerance: float) -> None:
    require((values > 0) & (values < np.inf), values, name, "it must be positive and finite")


def _nonnegative(values: Array, name: str, tolerance: float) -> None:
    require((values >= 0) & (values < np.inf), values, name, "it must be finite and not negative")


def _probability(values: Array, name: str, tolerance: float) -> None:
    require((values >= 0) & (values <= 1), values, name, "it must be between 0 and 1")


def _positive_probability(values: Array, name: str, tolerance: float) -> None:
    require((values > 0) & (values <= 1), values, name, "it must be above 0 and at most 1")


def _logits(values: Array, name: str, tolerance: float) -> None:
    if values.shape[-1] != values.shape[-2]:
        raise ValueError(f"{name} must be square, but its shape is {values.shape}.")
    require(values < np.inf, values, name, "it must be finite, or -inf to forbid a move")
    largest = values.max(axis=-1)
    require(largest > -np.inf, largest, name, "each row must allow some move")


def _count(values: Array, name: str, tolerance: float) -> None:
    _nonnegative(values, name, tolerance)
    require(values == np.floor(values), values, name, "it must be a whole number")


def _distinct(values: Array, name: str, tolerance: float) -> None:
    _real(values, name, tolerance)
    ordered = np.sort(values)
    repeats = ordered[..., 1:][ordered[..., 1:] == ordered[..., :-1]]
    if repeats.size:
        raise ValueError(f"{name} lists {repeats[0]} twice, but its values must be distinct.")


def _probabilities(values: Array, name: str, tolerance: float) -> None:
    require(values >= 0, values, name, "a probability must be between 0 and 1")
    _sum_to_one(np.add.reduce(values, -1, np.float64), name, tolerance)


def _sum_to_one(sums: Array, name: str, tolerance: float) -> None:
    close = abs(sums - 1) <= tolerance
    if np.count_nonzero(close) < close.size:
        index = np.argwhere(~close)[0]
        what = f"Row {index[-1]} of {position(name, index[:-1])}" if len(index) else name
        raise ValueError(
            f"{what} sums to {sums[tuple(index)]:.10g}, but probabilities must sum to 1. "
            "Divide it by its sum."
        )


def check_sparse_rows(
    pattern: Pattern, entries: Array, name: str, tolerance: float = EDITED_TOLERANCE
) -> None:
    values = peek(entries)
    if values is not None and _checking.get():
        for k in np.flatnonzero(~(values >= 0))[:1]:
            entry = position(name, (pattern.sources[k], pattern.targets[k]))
            raise ValueError(f"{entry} is {values[k]}, but a probability must be between 0 and 1.")
        _sum_to_one(pattern.row_sums(values), name, tolerance)


def is_checking() -> bool:
    return _checking.get()


def _covariance(values: Array, name: str, tolerance: float) -> None:
    if values.shape[-1] != values.shape[-2]:
        raise ValueError(f"{name} must be square, but its shape is {values.shape}.")
    _real(values, name, tolerance)
    spreads = np.sqrt(abs(np.linalg.diagonal(values)))
    symmetric = abs(values - values.mT) <= tolerance * spreads[..., None] * spreads[..., None, :]
    require(symmetric, values, name, "its mirror entry differs, and a covariance is symmetric")
    try:
        np.linalg.cholesky(values)
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} is not positive definite: its smallest eigenvalue is "
            f"{np.linalg.eigvalsh(values).min():.3g}. Add a little to its diagonal."
        ) from None


class Domain(NamedTuple):
    ndim: int
    rule: Callable[[Array, str, float], None]
    constraint: str  # how gradient fitting keeps to it

    def check(self, value: Any, name: str, tolerance: float = EDITED_TOLERANCE) -> None:
        """Leading axes, such as one for states, are checked entry by entry."""
        values = peek(value) if _checking.get() else None
        if values is not None:
            self.rule(values, name, tolerance)

    def accept(self, value: Any, name: str, extra_axes: int = 0) -> Any:
        """`value` as it is stored: a float, or an array of floats. Arrays are not copied."""
        value = stacked_if_mixed(value)
        if not owner(value):
            value = _host_floats(value, name)
        if not self.ndim <= np.ndim(value) <= self.ndim + extra_axes or 0 in np.shape(value):
            kind = ("a number", "a vector", "a matrix")[self.ndim]
            raise ValueError(f"{name} must be {kind}, but its shape is {tuple(np.shape(value))}.")
        if self.rule is _probabilities:
            value = widened(value, name)
        self.check(value, name, sum_tolerance(value))
        return value


def half_rounding(arrays: Iterable[Any]) -> float:
    """The epsilon of the coarsest of these that is in half precision, or 0 if none is."""
    dtypes = (getattr(array, "dtype", None) for array in arrays)
    names = [str(d).rpartition(".")[2] for d in dtypes if getattr(d, "itemsize", 0) == 2]
    return 2**-7 if "bfloat16" in names else 2**-10 if "float16" in names else 0


def widened(probabilities: Array, name: str, rounding: float = 0) -> Array:
    """Half-precision rows cannot sum to 1, so they become float32 rows that do.

    Left as they are, their excess would add up over the steps. `rounding` is for rows that were
    made from such arrays.
    """
    if own := half_rounding([probabilities]):
        xp = namespace_of(probabilities)
        probabilities, rounding = xp.astype(probabilities, xp.float32), own
    if not rounding:
        return probabilities
    PROBABILITY_VECTOR.check(probabilities, name, 2 * rounding)
    xp = namespace_of(probabilities)
    probabilities = xp.where(probabilities == 0, 0.0, probabilities)  # its gradient could overflow
    return probabilities / xp.sum(probabilities, axis=-1, keepdims=True)


def sum_tolerance(*values: Any) -> float:
    """How far from 1 probabilities may sum, when they are given in the dtypes of these."""
    single = any(precision_of(getattr(value, "dtype", float)) == "float32" for value in values)
    return EDITED_TOLERANCE if single else 1.5e-8


def stacked_if_mixed(value: Any) -> Any:
    """Nested lists that hold a backend's arrays, as one array that keeps their derivatives."""
    if not isinstance(value, list | tuple) or not any(map(owner, tree.arrays(value))):
        return value
    backend = resolve(value)

    def stack(item: Any) -> Array:
        if isinstance(item, list | tuple):
            return backend.xp.stack([stack(entry) for entry in item])
        return backend.floats(item)

    return stack(value)


def _host_floats(value: Any, name: str) -> Any:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"The rows of {name} must all have the same length.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {quote(value)}.")
    if array.dtype.kind == "f" and (array is value or array.dtype != np.float64):
        return array[()] if array.ndim == 0 else array
    return float(array) if array.ndim == 0 else untyped(array.astype(np.float64))


REAL = Domain(0, _real, "real")
POSITIVE = Domain(0, _positive, "positive")
NONNEGATIVE = Domain(0, _nonnegative, "positive")
PROBABILITY = Domain(0, _probability, "probability")
POSITIVE_PROBABILITY = Domain(0, _positive_probability, "probability")
COUNT = Domain(0, _count, "constant")
DISTINCT_VECTOR = Domain(1, _distinct, "constant")
REAL_VECTOR = Domain(1, _real, "real")
POSITIVE_VECTOR = Domain(1, _positive, "positive")
PROBABILITY_VECTOR = Domain(1, _probabilities, "probabilities")
STOCHASTIC_MATRIX = Domain(2, _probabilities, "probabilities")
COVARIANCE = Domain(2, _covariance, "covariance")
LOGITS = Domain(2, _logits, "logits")
