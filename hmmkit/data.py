"""Observations, controls and sequence boundaries, checked and converted once per call."""

import operator
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, reduce
from math import isfinite, prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .backend import Array, Backend
from .domains import require
from .objects import Objects, as_objects, is_absent
from .quoting import quote
from .reading import as_array as as_array
from .registry import namespace_of, owner, peek, to_numpy
from .selection import default_backend
from .trellis import Steps


def as_count(n: Any, name: str, least: int = 0) -> int:
    if not isinstance(n, Integral) or isinstance(n, bool) or int(n) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {quote(n)}.")
    return int(n)


def as_whole_numbers(values: Any, name: str) -> Array:
    array = values if type(values) is np.ndarray else to_numpy(as_array(values, name))
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"{name} must be a list of whole numbers, but its shape is {array.shape}.")
    if array.dtype.kind != "i":
        array = as_array(array, name)
        whole = np.isfinite(array) & (array == np.floor(array))
        require(whole, array, name, "it must be a whole number")
    return np.array(array, dtype=np.int64)


def read_seq_ends(seq_ends: Any, n_steps: int) -> Array:
    """Checked. An array of integers is not copied, since it may be on disk."""
    if seq_ends is None:
        return np.array([n_steps], dtype=np.int64)
    ends = seq_ends
    if type(ends) not in (np.ndarray, np.memmap) or ends.ndim != 1 or ends.dtype.kind not in "iu":
        ends = as_whole_numbers(seq_ends, "seq_ends")
    if len(ends) == 0 or ends.item(-1) != n_steps:
        stop = f"stops at {ends[-1]}" if len(ends) else "is empty"
        hint = " These look like lengths; pass np.cumsum of them." * bool(ends.sum() == n_steps)
        raise ValueError(
            f"seq_ends {stop}, but obs_seq has {n_steps} steps. seq_ends holds the cumulative "
            f"lengths of the sequences, so its last entry must be {n_steps}.{hint}"
        )
    for first in range(0, len(ends) - 1, 2**20):
        some = ends[first : first + 2**20 + 1]
        if some.item(0) < 0 or np.count_nonzero(some[1:] < some[:-1]):
            rule = "they are cumulative lengths, so none can be negative or below the one before"
            require(np.append(some[0] >= 0, some[1:] >= some[:-1]), some, "seq_ends", rule, first)
    return ends


@lru_cache(16)
def _known_ends(ends: bytes, n_steps: int) -> Array:
    return read_seq_ends(np.frombuffer(ends, np.int64), n_steps)


def as_seq_ends(seq_ends: Any, n_steps: int) -> Array:
    if type(seq_ends) is not np.ndarray and owner(seq_ends) and peek(seq_ends) is None:
        return seq_ends
    small = type(seq_ends) is np.ndarray and seq_ends.ndim == 1 and len(seq_ends) <= 4096
    if small and seq_ends.dtype == np.int64:
        return _known_ends(seq_ends.tobytes(), n_steps).copy()
    return np.array(read_seq_ends(seq_ends, n_steps), dtype=np.int64)


def nonempty_ends(seq_ends: Array) -> Array:
    """Those of the sequences that have a step. Traced ones are left as they are."""
    if not isinstance(seq_ends, np.ndarray) or len(seq_ends) == 1:
        return seq_ends
    if seq_ends.item(0) and b"\1" not in (seq_ends[1:] == seq_ends[:-1]).tobytes():
        return seq_ends
    return seq_ends[np.diff(seq_ends, prepend=0) > 0]


def check_steps(obs_seq: Array, control_seq: Array) -> None:
    if obs_seq.ndim == 0 or 0 in obs_seq.shape:
        raise ValueError(
            f"obs_seq must have at least one step along its first axis, but its shape is "
            f"{tuple(obs_seq.shape)}."
        )
    if control_seq is not None and control_seq.shape[:1] != obs_seq.shape[:1]:
        n_steps, n_controls = obs_seq.shape[0], control_seq.shape[0] if control_seq.ndim else 0
        lacking = "control" if n_controls < n_steps else "observation"
        raise ValueError(
            f"control_seq has {n_controls} steps, but obs_seq has {n_steps}, so step "
            f"{min(n_controls, n_steps)} has no {lacking}. Time is the first axis. "
            "Pass seq_ends by keyword."
        )


def as_phases(control_seq: Array, period: int) -> Array:
    if control_seq is None:
        raise TypeError("A periodic model needs a control_seq of whole numbers, such as the hour.")
    controls = as_array(control_seq, "control_seq")
    controls = controls[:, 0] if tuple(controls.shape[1:]) == (1,) else controls
    if peek(controls) is None:
        xp = namespace_of(controls)
        return xp.astype(controls % period, xp.int32)
    numbers = as_whole_numbers(controls, "control_seq")
    return numbers - numbers // period * period  # NumPy divides by a constant much faster


class Origin(NamedTuple):
    """Where some data begin in those that the user passed, for the positions in messages."""

    step: int = 0
    sequence: int = 0


# From some observations, on any device, the number of steps before them, and their origin.
Scan = Callable[[Array, int, Origin], Any]
WHOLE = Origin()


class Stretch(NamedTuple):
    """Some steps of the data."""

    obs: Array  # a step that is missing altogether holds a copy of one that is not
    absent: Array  # marks those steps; None if there are none
    has_gaps: bool  # whether `obs` may still hold NaN, in single coordinates
    controls: Array = None  # if asked for; at a missing step, those of the one that is copied


def filled(array: Array, absent: Array) -> Array:
    """With a copy of the first step that is present in place of each that is not."""
    xp = namespace_of(array)
    if xp is np and type(absent) is np.ndarray:
        first, copy = absent.argmin(), array.copy()
        copy[np.flatnonzero(absent)] = 0 if absent[first] else array[first]
        return copy
    first = xp.reshape(xp.argmin(xp.astype(absent, xp.int8)), (1,))
    stand_in = xp.take(array, first, axis=0)
    stand_in = xp.where(xp.all(absent), xp.zeros_like(stand_in), stand_in)
    return xp.where(xp.reshape(absent, (-1,) + (1,) * (array.ndim - 1)), stand_in, array)


def all_finite(values: Array) -> bool:
    """The quickest way differs with the size, and the largest need no mask as large."""
    if values.size <= 64:
        return all(map(isfinite, values.ravel().tolist()))
    if values.size > 2**15 and isfinite(np.einsum("i->", values.ravel())):  # it never warns
        return True
    return b"\0" not in np.isfinite(values).tobytes()


class Sequences:
    is_sample = False  # if so, other lengths will follow
    max_duration: int | None = None  # the longest stay that the call allows
    known_states: Array = None  # in a fit: NumPy integers, with -1 where a state is unknown

    def __init__(
        self,
        backend: Backend,
        obs_seq: Array,
        control_seq: Array = None,
        seq_ends: Any = None,
        origin: Origin = WHOLE,
    ) -> None:
        check_steps(obs_seq, control_seq)
        self.backend, self.origin = backend, origin
        self.n_steps = int(obs_seq.shape[0])
        self.all_ends = as_seq_ends(seq_ends, self.n_steps)  # empty sequences included
        self.seq_ends = nonempty_ends(self.all_ends)
        self.obs_seq = self._keep(obs_seq)
        self._given = obs_seq
        if isinstance(self.obs_seq, np.ndarray):
            self.values = self.obs_seq
        self._whole = self._set_missing_aside(self.obs_seq)
        self.control_seq = None if control_seq is None else self._keep(control_seq)
        self._phases: dict[int, Array] = {}

    @cached_property
    def values(self) -> Array:
        """The observations on the host, or None while they are being traced."""
        values = peek(self.obs_seq)
        return peek(self._given) if values is None else values  # JAX traces even its constants

    def require(self, allowed: Array, rule: str) -> None:
        require(allowed, self.values, "obs_seq", rule, self.origin.step)

    def scan(self, scan: Scan) -> Iterator[Any]:
        """Its result for each part of the data. These are all one part."""
        yield scan(self.values if self.backend.on_cpu else self.obs_seq, 0, self.origin)

    def _keep(self, array: Array) -> Array:
        """Data stay NumPy's where selecting steps would compile anew for each length."""
        backend = self.backend
        if isinstance(array, Objects):
            return array
        if backend.compiles_by_shape and backend.on_cpu and not backend.is_traced(array):
            backend = default_backend(backend.precision)
        array = backend.asarray(to_numpy(array) if backend.xp is np else array)
        # From a strided array, NumPy's `take` would copy all the data for each window.
        return np.ascontiguousarray(array) if type(array) is np.ndarray else array

    def _set_missing_aside(self, obs: Array) -> Stretch:
        if isinstance(obs, Objects):
            absent = np.array([*map(is_absent, obs)])
            copies = obs[np.where(absent, absent.argmin(), np.arange(len(obs)))]
            if absent.all():
                raise ValueError("Every step of obs_seq is missing.")
            return Stretch(copies, absent if absent.any() else None, False)
        backend, xp = self.backend, namespace_of(obs)
        on_device = not backend.on_cpu and backend.has_values(obs)
        if on_device and backend.has_values(finite := xp.all(xp.isfinite(obs))) and finite:
            return Stretch(obs, None, False)  # and they need never be read back
        values = self.values
        if values is None:
            if obs.dtype != self.backend.dtype:
                return Stretch(obs, None, False)
            has_gaps = prod(obs.shape[1:]) > 1
        elif values.dtype.kind != "f" or all_finite(values):
            return Stretch(obs, None, False)
        else:
            rule = "observations must be finite. Use NaN for one that is missing"
            self.require(~np.isinf(values), rule)
            missing = np.isnan(values).reshape(self.n_steps, -1)
            absent = reduce(operator.and_, missing.T) if missing.shape[1] < 16 else missing.all(1)
            n_absent = np.count_nonzero(absent)
            has_gaps = bool(np.count_nonzero(missing) > n_absent * missing.shape[1])
            if not n_absent:
                return Stretch(obs, None, has_gaps)

        if xp is not np:
            absent = xp.all(xp.reshape(xp.isnan(obs), (self.n_steps, -1)), axis=1)
        # A real observation is in the support, so neither densities nor gradients turn to NaN.
        return Stretch(filled(obs, absent), absent, has_gaps)

    def select(self, array: Array, steps: Steps) -> Array:
        if array is None:
            return None
        if isinstance(array, Objects):
            return array[steps]
        if isinstance(steps, slice):
            return self.backend.asarray(array[steps, ...])
        if type(array) is not np.ndarray:
            return self.backend.take(array, steps)
        if self.backend.xp is np:
            return self.backend.rows(array, steps)
        return self.backend.asarray(array.take(steps, 0, None, "clip"))

    def at(self, steps: Steps, with_controls: bool = False) -> Stretch:
        obs, absent, has_gaps, _ = self._whole
        controls = self.controls_at(steps) if with_controls else None
        return Stretch(self.select(obs, steps), self.select(absent, steps), has_gaps, controls)

    @cached_property
    def _filled_controls(self) -> Array:
        absent, controls = self._whole.absent, self.control_seq
        if absent is None or controls is None:
            return controls
        if type(absent) is not type(controls):
            absent, controls = map(self.backend.asarray, (absent, controls))
        return filled(controls, absent)

    def controls_at(self, steps: Steps) -> Array:
        """For emissions. Those of a missing step are never used, so they may be NaN."""
        return self.select(self._filled_controls, steps)

    @cached_property
    def _steps_into(self) -> Array:
        steps = np.arange(self.n_steps)
        if isinstance(self.seq_ends, np.ndarray) and len(self.seq_ends) < self.n_steps:
            starts = np.concatenate([[0], self.seq_ends[:-1]])
            steps[starts] = starts[np.argmax(self.seq_ends - starts > 1)] + 1
        return steps

    def steps_into(self, steps: Array) -> Array:
        """No move leads into a first step, so another step stands in for it."""
        return self._steps_into[steps]

    def controls_into(self, steps: Array) -> Array:
        """For transitions. Those of a first step are never used, so they may be NaN."""
        return self.select(self.control_seq, self.steps_into(steps))

    @cached_property
    def distinct_moves(self) -> tuple[Array, Array] | None:
        """If controls are a few integers: a step that has each, and which each step has."""
        controls = peek(self.control_seq)
        if controls is None or controls.dtype.kind != "i" or controls.size != self.n_steps:
            return None
        offsets = controls.reshape(-1)[self._steps_into]
        if int(offsets.max()) - int(offsets.min()) >= min(self.n_steps // 2, 4096):
            return None
        offsets = offsets - offsets.min()
        firsts = np.full(offsets.max() + 1, -1)
        firsts[offsets[::-1]] = self._steps_into[::-1]
        return firsts[firsts >= 0], ((firsts >= 0).cumsum() - 1)[offsets]

    def phases(self, period: int) -> Array:
        if period not in self._phases:
            self._phases[period] = as_phases(self.control_seq, period)
        return self._phases[period]

    @property
    def longest(self) -> int:
        """The length of the longest sequence, or a bound on it if `seq_ends` is being traced."""
        known = isinstance(self.seq_ends, np.ndarray)
        return int(np.diff(self.seq_ends, prepend=0).max()) if known else self.n_steps

    @property
    def arrays(self) -> tuple[Array, Array]:
        return self.obs_seq, self.control_seq

    def like(
        self, backend: Backend, obs_seq: Array, control_seq: Array, seq_ends: Any
    ) -> "Sequences":
        """Other data for the same call."""
        made = Sequences(backend, obs_seq, control_seq, seq_ends)
        made.max_duration, made.known_states = self.max_duration, self.known_states
        return made

    def _changed(self, obs_seq: Array, control_seq: Array) -> "Sequences":
        made = self.like(self.backend, obs_seq, control_seq, self.all_ends)
        made.origin = self.origin
        return made

    def with_controls(self, control_seq: Array) -> "Sequences":
        made = self._changed(self.obs_seq, control_seq)
        made._whole = self._whole
        return made

    def leaving_out(self, steps: Array) -> "Sequences":
        """With the steps that a mask marks as missing."""
        backend, obs, marks = self.backend, self.obs_seq, peek(steps)
        if marks is not None and not marks.any():
            return self
        if isinstance(obs, Objects):
            return self._changed(
                as_objects(None if m else x for m, x in zip(marks, obs)), self.control_seq
            )
        if marks is None and "float" not in str(obs.dtype):  # it may be that none is marked
            made = self._changed(obs, self.control_seq)
            made._whole = Stretch(filled(backend.asarray(obs), steps), steps, False)
            return made
        if marks is not None and isinstance(obs, np.ndarray):
            backend, steps = default_backend(backend.precision), marks
        steps = backend.xp.reshape(backend.asarray(steps), (-1,) + (1,) * (obs.ndim - 1))
        return self._changed(backend.xp.where(steps, np.nan, backend.floats(obs)), self.control_seq)

    def sample(self, sequences: Array) -> "Sequences":
        """Those with these numbers."""
        lengths = np.diff(self.seq_ends, prepend=0)[sequences]
        ends = lengths.cumsum()
        steps = np.arange(ends[-1]) + np.repeat(self.seq_ends[sequences] - ends, lengths)
        arrays = (self.select(array, steps) for array in self.arrays)
        sample = self.like(self.backend, next(arrays), next(arrays), ends)
        sample.is_sample = True
        if self.known_states is not None:
            sample.known_states = self.known_states[steps]
        return sample

    @property
    def absent(self) -> Array:
        """Marks the steps that are missing altogether; None if there are none."""
        return self._whole.absent

    @property
    def whole(self) -> Stretch:
        return self.at(slice(0, self.n_steps))


def spans(n_steps: int, size: int) -> list[slice]:
    """Nearly equal stretches of at most `size` steps."""
    if n_steps <= size:
        return [slice(0, n_steps)]
    count = -(-n_steps // max(size, 1))
    return [slice(k * n_steps // count, (k + 1) * n_steps // count) for k in range(count)]


def seq_limits(seq_ends: Any, k: int) -> tuple[int, int]:
    """The start and stop of sequence `k`, so that it is `obs_seq[start:stop]`."""
    if not isinstance(seq_ends, list | tuple | np.ndarray):  # a Series would look up its labels
        seq_ends = as_whole_numbers(seq_ends, "seq_ends")
    if not 0 <= k < len(seq_ends):
        raise IndexError(f"k is {k}, but the sequences are numbered 0 to {len(seq_ends) - 1}.")
    return (int(seq_ends[k - 1]) if k else 0), int(seq_ends[k])
