"""What hmmkit asks of an array library.

A backend supplies the abstract members. The rest are written on the Array API and work as they
are; a backend overrides one only to do the same thing faster.
"""

from __future__ import annotations

import bisect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from . import tree
from .arithmetic import Arithmetic
from .arithmetic import Formula as Formula
from .logspace import Array as Array

if TYPE_CHECKING:
    from .gaps import Gaps
    from .recursions import Recursions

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


class Backend(Arithmetic):
    """An array library, with a device and a precision chosen."""

    name: ClassVar[str]
    compiles_by_shape: ClassVar[bool] = False  # if so, steps are padded to a few lengths
    differentiates: ClassVar[bool] = False
    is_mutable: ClassVar[bool] = True  # whether its arrays can be edited in place
    pickles_exactly: ClassVar[bool] = True  # if not, arrays are unpickled within `chosen_for_block`
    # Wraps each public function as it is called, to keep out a compiler or mixed precision.
    shield: ClassVar[Any] = None

    def __init__(self, device: Any = None, precision: str = "float64", kernels: bool = True):
        self.device = self.find_device(device)
        self.precision = precision
        self.dtype = getattr(self.xp, precision)
        self.tiny = float(np.finfo(precision).tiny)
        self.exact_dtypes = np.dtype(precision), np.dtype(np.int64)  # those that need no cast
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

    @property
    def has_doubles(self) -> bool:
        """Whether the device can hold float64. If not, calls on it compute in float32."""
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

    def copying_once(self) -> AbstractContextManager[Any]:
        """Surrounds a loop that edits no array, so that copies to or from a device may be kept."""
        return nullcontext()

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

    def asarrays(self, *values: Any) -> Arrays:
        """`asarray` of each. They may go to a device in one transfer."""
        return tuple(map(self.asarray, values))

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
        """The same library in float64: on this device if it can be, and otherwise on the CPU."""
        from .selection import instance

        return instance(
            type(self), self.device if self.has_doubles else "cpu", "float64", self.kernels
        )

    # Chains, on the host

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
        host = default_backend(self.precision, kernels=True) if lends else None
        return host if host and host.kernels else None  # Numba may be disabled

    @cached_property
    def recursions(self) -> Recursions:
        from .hosted import HostedRecursions
        from .on_device import DeviceRecursions
        from .recursions import Recursions

        if self.host:
            return HostedRecursions(self, self.host)
        return DeviceRecursions(self) if self.kernels and not self.on_cpu else Recursions(self)

    def gaps(self, columns: Array, mu: Array, precision: Array) -> Gaps:
        from .gaps import Gaps

        return Gaps(self, columns, mu, precision)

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

    def for_each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """`function` of each. They are independent, so they may run on several threads."""
        return [function(item) for item in items]

    def fetch(self, results: Any) -> Any:
        """All the arrays of a tree as NumPy's doubles, in one transfer from the device."""
        to_numpy = _registry().to_numpy
        return tree.map_leaves(lambda x: np.asarray(to_numpy(x), np.float64), self.gather(results))

    def gather(self, results: Any) -> Any:
        """A tree whose floats on an accelerator have come to NumPy, in one transfer."""
        arrays = () if self.on_cpu else tree.arrays(results)
        own = {id(array): array for array in arrays if self.owns(array) and tree.is_float(array)}
        if not own:
            return results
        flat = [self.xp.reshape(self.asarray(array), (-1,)) for array in own.values()]
        if not self.has_values(joined := self.xp.concat(flat)):  # a `jit` traces even constants
            return tree.map_leaves(lambda x: self.to_numpy(x) if id(x) in own else x, results)
        ends = np.cumsum([array.shape[0] for array in flat])
        parts = dict(zip(own, np.split(self.to_numpy(joined), ends)))
        return tree.map_leaves(
            lambda x: parts[id(x)].reshape(x.shape) if id(x) in parts else x, results
        )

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

    @staticmethod
    def key_words(key: Any) -> Array:
        """The integers of one of the library's random keys, which serve as a seed; else None."""
        return None

    @staticmethod
    def repeats_draws() -> bool:
        """Whether it is tracing a function whose one run in Python stands for many."""
        return False

    def is_traced(self, *arrays: Array) -> bool:
        """Whether results computed from these must pass through the library's transformations."""
        return False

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

    def pull_and_gather(self, pull: Callable[..., Any], weights: Arrays, others: Any) -> Any:
        """`pull(weights)` from `linearize`, and `gather(others)`. They may share a transfer."""
        return pull(weights), self.gather(others)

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
