"""What hmmkit asks of an array library.

A backend supplies the abstract members. The rest are written on the Array API and work as they
are; a backend overrides one only to do the same thing faster.
"""

from __future__ import annotations

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from . import tree
from .logspace import capped_exp, finite, log, logsumexp

if TYPE_CHECKING:
    from .recursions import Recursions

Array: TypeAlias = Any
# `formula(xp, *arrays)`, elementwise: arithmetic, `<`, `>`, `==`, `&`, `abs`, and xp's `where`,
# `log`, `log1p` and `exp`.
Formula: TypeAlias = Callable[..., Array]
Arrays: TypeAlias = tuple[Array, ...]
ScanStep: TypeAlias = Callable[[Any, Arrays], tuple[Any, Arrays]]
Linearization: TypeAlias = Callable[[Sequence[Array], Arrays], tuple[Arrays, Callable[..., Any]]]
Shapes: TypeAlias = list[tuple[tuple[int, ...], Any]]  # each with `float`, `int` or a dtype's name


@cache
def _registry() -> Any:
    from . import registry  # which imports this module

    return registry


class Operation(NamedTuple):
    """One function of arrays in two forms: fast but opaque, and in plain array operations."""

    run: Callable[..., Arrays]
    differentiable: Callable[..., Arrays]


class Backend(ABC):
    """An array library, with a device and a precision chosen."""

    name: ClassVar[str]
    xp: ClassVar[Any]  # its Array API namespace
    # Temporary arrays are kept to about this many values, by working on some steps at a time.
    block_values: ClassVar[int] = 2**24
    compiles_by_shape: ClassVar[bool] = False  # if so, steps are padded to a few lengths
    differentiates: ClassVar[bool] = False
    pickles_exactly: ClassVar[bool] = True  # if not, arrays are unpickled within `chosen_for_block`
    # Wraps each public function as it is called, to keep a compiler from reading it.
    shield: ClassVar[Any] = None

    def __init__(self, device: Any = None, precision: str = "float64", kernels: bool = True):
        self.device = self.find_device(device)
        self.precision = precision
        self.dtype = getattr(self.xp, precision)
        self.tiny = float(np.finfo(precision).tiny)
        self.kernels = kernels
        self.fuses_tables = False  # whether vector densities need no (N, D, T) temporary

    @staticmethod
    @abstractmethod
    def owns(array: Any) -> bool:
        """Whether this is one of the library's arrays."""

    @abstractmethod
    def from_numpy(self, array: Array) -> Array:
        """The same values and dtype, on the device."""

    @staticmethod
    @abstractmethod
    def to_numpy(array: Array) -> Array:
        """One of the library's arrays, on the host."""

    @abstractmethod
    def gammaln(self, x: Array) -> Array:
        """The logarithm of the gamma function, for x > 0."""

    # Devices and settings

    @staticmethod
    def devices() -> list[str]:
        """The names of the kinds of device that are present."""
        return ["cpu"]

    @staticmethod
    def accelerator_of(array: Array) -> Any:
        """The device to follow `array` to, or None for the default."""
        return None

    @property
    def on_cpu(self) -> bool:
        """Whether arrays can be shared with NumPy."""
        return True

    @staticmethod
    def within_reach(precision: str) -> str:
        """`precision`, or less if the library's settings forbid it."""
        return precision

    @staticmethod
    def chosen_for_block() -> AbstractContextManager[Any]:
        """Surrounds a `use_backend` block."""
        return nullcontext()

    @staticmethod
    def chosen_for_process() -> Callable[[], None]:
        """Called by `set_backend`; returns what undoes it."""
        return lambda: None

    def untracked(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes contexts in which any thread computes as this one does, without derivatives."""
        return nullcontext

    def find_device(self, device: Any) -> Any:
        """The library's own object for `device`, or an error if there is none such."""
        if device not in (None, "cpu"):
            raise ValueError(f"The {self.name} backend has no device {device!r}; it has 'cpu'.")
        return None

    def computing(self) -> AbstractContextManager[Any]:
        """Surrounds each call. NumPy's warnings are off: log(0) and overflow are expected."""
        return np.errstate(all="ignore")

    # Conversions

    @property
    def index_dtype(self) -> Any:
        return self.xp.int64

    def asarray(self, value: Any) -> Array:
        """Any library's array, or a number, as this one's. Floats take the chosen precision."""
        if isinstance(value, np.ndarray | np.generic) or not self.owns(value):
            host = value if type(value) is np.ndarray else _registry().to_numpy(value)
            if host.dtype.kind in "fV":  # to NumPy, JAX's bfloat16 is void
                host = host.astype(self.precision, copy=False)
            return self.from_numpy(host)
        if value.dtype != self.dtype and self.xp.isdtype(value.dtype, "real floating"):
            return self.xp.astype(value, self.dtype)
        return value

    def floats(self, value: Any) -> Array:
        """Like `asarray`, but integers become floats too."""
        array = self.asarray(value)
        return array if array.dtype == self.dtype else self.xp.astype(array, self.dtype)

    def adopt(self, parameter: Any) -> Any:
        """A float or array of a user's class, in the form that its methods should see."""
        return self.asarray(parameter)

    def adopt_all(self, model: Any) -> Any:
        return tree.map_leaves(self.adopt, model)

    def detached(self, parameter: Any) -> Any:
        """Like `adopt`, with no history of derivatives, as the start of a fit."""
        return self.adopt(parameter)

    def replace(self, parameter: Any, value: Array) -> Any:
        """A fitted NumPy `value`, as the kind of thing that `parameter` is."""
        return self.adopt(value)

    def in_doubles(self) -> Backend:
        from .selection import instance

        return instance(type(self), self.device, "float64", self.kernels)

    # Arithmetic that a kernel can do in one pass

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        """`xp.take`, for indices that are known to be in range."""
        return self.xp.take(array, self.asarray(indices), axis=axis)

    def rows(self, array: Array, steps: Array) -> Array:
        """Like `take`, for observations, which may be Python's objects."""
        return array[steps] if getattr(array.dtype, "kind", "") == "O" else self.take(array, steps)

    def columns(self, obs: Array) -> Array:
        """`(T, D)` observations as `(D, T)` floats."""
        return self.floats(obs).T

    def squared_distances(self, columns: Array, centers: Array, whiteners: Array) -> Array:
        """`(N, T)`: the squared norm of `whiteners[i] @ (columns[..., t] - centers[i])`.

        The whiteners are lower triangular. `columns` is `(D, T)`, or `(N, D, T)`.
        """
        whitened = whiteners @ (columns - centers[..., None])
        return self.xp.sum(whitened * whitened, axis=1)

    def inner_sums(self, weights: Array, columns: Array) -> Array:
        """`weights @ columns.T`, for a few long rows."""
        return weights @ columns.T

    def outer_sums(self, columns: Array, weights: Array, centers: Array) -> Array:
        """`(N, D, D)`: the outer products of `columns[..., t] - centers[i]`, under `weights`."""
        deviations = columns - centers[..., None]
        return (deviations * weights[:, None, :]) @ deviations.mT

    def exp(self, logs: Array) -> Array:
        """`xp.exp`, for large arrays of numbers that are at most 709."""
        return self.xp.exp(logs)

    def map_repeated(self, function: Callable[[Array], Array], values: Array) -> Array:
        """An elementwise `function` of values that are usually a few small whole numbers."""
        return function(values)

    def tabulate(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        """`formula(xp, *per_step, *per_state)` for each state and step, as an (N, T) table."""
        columns = [p if p.ndim > 1 else p[:, None] for p in per_state]
        return formula(self.xp, *(row[None, :] for row in per_step), *columns)

    def tabulate_summed(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array]
    ) -> Array:
        """The sum of `tabulate` over coordinates. The arrays are (D, T) and (N, D)."""
        steps = zip(*map(self.xp.unstack, per_step))
        states = zip(*(self.xp.unstack(array, axis=1) for array in per_state))
        return sum(self.tabulate(formula, *own) for own in zip(steps, states))

    def power_sums(self, values: Array, weights: Array, centers: Array) -> Sequence[Array]:
        """For k = 0, 1, 2, the sums over t of `weights[i, t] * (values[t] - centers[i]) ** k`.

        With (D, T) values, the centers and the sums are (N, D).
        """
        if values.ndim > 1:
            pairs = zip(self.xp.unstack(values), self.xp.unstack(centers, axis=1))
            by_column = (self.power_sums(column, weights, own) for column, own in pairs)
            return [self.xp.stack(sums, axis=1) for sums in zip(*by_column)]
        deviations = values[None, :] - centers[:, None]
        first = weights * deviations
        return [self.xp.sum(terms, axis=1) for terms in (weights, first, first * deviations)]

    def tabulate_phased(
        self, formula: Formula, per_step: Sequence[Array], per_state: Sequence[Array], phases: Array
    ) -> Array:
        """Like `tabulate`, where each of `per_state` is (N, period) and a step takes one column."""
        return self.tabulate(formula, per_step, [self.take(p, phases, 1) for p in per_state])

    def power_sums_phased(
        self, values: Array, weights: Array, centers: Array, phases: Array
    ) -> Sequence[Array]:
        """Like `power_sums` for each phase apart. `centers` and the sums are (N, period)."""
        deviations = values - self.take(centers, phases, 1)
        first = weights * deviations
        powers = (weights, first, first * deviations)
        return [self.bin_sums(terms, phases, centers.shape[1]) for terms in powers]

    def bin_sums(self, weights: Array, bins: Array, n_bins: int) -> Array:
        """`(N, n_bins)`: entry i, k sums `weights[i, t]` over the steps where `bins[t] == k`."""
        labels, size = self.asarray(np.arange(n_bins)), max(self.block_values // n_bins, 1)
        spans = (slice(t, min(t + size, bins.shape[0])) for t in range(0, bins.shape[0], size))
        return sum(weights[:, span] @ self.floats(bins[span, None] == labels) for span in spans)

    def _blended(self, parts: Array, chances: Array) -> tuple[Array, Array]:
        """Each part's joint density over that of the largest, and the log of the largest."""
        xp = self.xp
        joint = parts + log(xp, xp.where(chances > 0, chances, 0.0))
        top = finite(xp, xp.max(joint, axis=1, keepdims=True))
        terms = xp.exp(joint - top)

        def with_slopes_at_zero() -> Array:  # which the logarithm hides
            return xp.where(chances > 0, terms, chances * capped_exp(xp, parts - top))

        return self.if_any(chances <= 0, with_slopes_at_zero, lambda: terms), top[:, 0, :]

    def blend(self, parts: Array, chances: Array) -> Array:
        """(N, T) log-densities of mixtures, from those of their parts, (N, K, T).

        `chances` is (N, K, 1) or (N, K, T).
        """
        terms, top = self._blended(parts, chances)
        return log(self.xp, self.xp.sum(terms, axis=1)) + top

    def share_out(self, parts: Array, chances: Array, weights: Array) -> tuple[Array, Array]:
        """(N, T) weights, divided among the parts of those mixtures; and the sums over time."""
        xp, terms = self.xp, self._blended(parts, chances)[0]
        sums = xp.sum(terms, axis=1)
        shares = xp.where((sums > 0)[:, None, :], terms * (weights / sums)[:, None, :], 0.0)
        return shares, xp.sum(shares, axis=2)

    def log_tail_sums(self, logs: Array) -> Array:
        """For each entry of a matrix of logarithms, the log of the sum from there to the right."""
        xp = self.xp
        for level in range((logs.shape[1] - 1).bit_length()):
            later = xp.concat(
                [logs[:, 2**level :], xp.full_like(logs[:, : 2**level], -np.inf)], axis=1
            )
            logs = logsumexp(xp, xp.stack([logs, later]), 0)
        return logs

    def walk(self, thresholds: Array, uniforms: Array, offsets: Array = None) -> Array:
        """A path of a chain, on NumPy arrays, starting from the last row of `thresholds`.

        Each step goes to the first state whose threshold, in the current row, reaches its uniform.
        The row is that of the last state, or so much further down as the step's offset says.
        """
        rows, state, path = thresholds.tolist(), -1, []
        shifts = [0] * len(uniforms) if offsets is None else [0, *offsets[1:].tolist()]
        for uniform, shift in zip(uniforms.tolist(), shifts):
            state = bisect.bisect_left(rows[state + shift], uniform)
            path.append(state)
        return np.array(path, dtype=np.int64)

    def advance(self, moves: Any, chances: Array, table: Array, belief: Any, out: Array) -> int:
        """The online filter's recursion, on NumPy arrays."""
        from .streaming.belief import advance

        with self.computing():
            return advance(moves, chances, table, belief, out)

    def stationary(self, trans: Array) -> Array:
        """The stationary distribution of each matrix, or NaN where it is not unique."""
        from .stationary import eliminate

        return eliminate(self, None, (trans,))[0]

    # Recursions

    @cached_property
    def host(self) -> Backend | None:
        """The default backend, where its kernels can stand in for this one's arithmetic."""
        from .selection import default_backend

        lends = self.kernels and self.on_cpu and self.xp is not np
        return default_backend(self.precision) if lends else None

    @cached_property
    def recursions(self) -> Recursions:
        from .hosted import HostedRecursions
        from .recursions import Recursions

        return HostedRecursions(self, self.host) if self.host else Recursions(self)

    def dtype_for(self, kind: Any) -> Any:
        """For an entry of `Shapes`."""
        return {float: self.dtype, int: self.index_dtype}.get(kind) or getattr(self.xp, kind)

    def launch(self, kernels: Callable[..., None], shapes: Shapes, *arrays: Array) -> Arrays:
        """New arrays, which `kernels(*arrays, *new)` fills on the device. All are contiguous."""
        raise NotImplementedError

    def scan(self, step: ScanStep, carry: Any, inputs: Arrays) -> tuple[Any, Arrays]:
        """Run `carry, outputs = step(carry, row)` down the first axis of `inputs`.

        Returns the last carry and the stacked outputs.
        """
        outputs = []
        for row in zip(*map(self.xp.unstack, inputs)):
            carry, output = step(carry, row)
            outputs.append(output)
        return carry, tuple(self.xp.stack(column) for column in zip(*outputs))

    def fetch(self, results: Any) -> Any:
        """All the arrays of a tree as NumPy's doubles, in one transfer from the device."""
        leaves, structure = tree.flatten(results)
        own = [k for k, leaf in enumerate(leaves) if self.owns(leaf) and not self.on_cpu]
        if own:
            flat = self.xp.concat([self.xp.reshape(self.floats(leaves[k]), (-1,)) for k in own])
            ends = np.cumsum([math.prod(leaves[k].shape) for k in own])
            for k, values in zip(own, np.split(self.to_numpy(flat), ends)):
                leaves[k] = values.reshape(leaves[k].shape)
        doubles = (np.asarray(_registry().to_numpy(leaf), np.float64) for leaf in leaves)
        return tree.unflatten(structure, doubles)

    def compile(self, job: Callable[..., Arrays]) -> Callable[..., Arrays]:
        """For `job(backend, settings, arrays)`, where the first two are hashable constants."""
        return job

    # Transformations, for a library that traces or differentiates

    @staticmethod
    def register(cls: type) -> None:
        """Teach the library to look inside instances, by `tree.flatten` and `tree.unflatten`."""
        return None

    @staticmethod
    def has_values(array: Array) -> bool:
        """Whether `to_numpy` would work."""
        return True

    def is_traced(self, *arrays: Array) -> bool:
        """Whether results computed from these must pass through the library's transformations."""
        return False

    def if_any(self, mask: Array, some: Callable[[], Array], none: Callable[[], Array]) -> Array:
        """`some()` is always right; `none()` is faster, and right if `mask` is all false."""
        return some() if self.xp.any(mask) else none()

    def call_on_host(
        self, function: Callable[..., Arrays], shapes: Shapes, *arrays: Array
    ) -> Arrays:
        """Apply a function of NumPy arrays, whose results have these shapes."""
        return tuple(map(self.asarray, function(*map(_registry().to_numpy, arrays))))

    def linearize(self, function: Callable[[Arrays, Arrays], Arrays]) -> Linearization:
        """For `function(arrays, constants)`, which an optimiser will call many times.

        The result takes NumPy `arrays`. It gives the outputs, and a function from one weight for
        each entry of those to the gradient of their weighted sum, again in NumPy.
        """
        from .differences import linearize

        return linearize(self, function)

    @staticmethod
    def is_frozen(leaf: Any, inside: tuple[type, ...]) -> bool:
        """Whether the library says that a leaf, held by objects of these types, is not trained."""
        return False

    def call(self, operation: Operation, arrays: Arrays) -> Arrays:
        """The values of `operation.run`, with the derivatives of `operation.differentiable`."""
        raise NotImplementedError

    def call_with_gradient(
        self, value: Operation, both: Operation, arrays: Arrays, n_parameters: int
    ) -> Array:
        """Like `call`, for one number. `both` adds its gradients for the first `n_parameters`."""
        raise NotImplementedError

    def value_and_gradient(self, function: Callable[..., Array], arrays: Arrays) -> Arrays:
        """`function(*arrays)`, followed by its gradient for each array."""
        raise NotImplementedError

    def constant(self, array: Array) -> Array:
        """The same values, with zero derivative."""
        raise NotImplementedError
