"""Lags, and the steps that lack one.

There is no lag at the start of a sequence, or just after a gap. An observation that depends on such
a lag is left out, like a missing one, and a move takes the lag's last known value. Any other
missing control is an error.
"""

import operator
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .data import Sequences, Stretch, all_finite, as_array, as_count, as_seq_ends
from .domains import unchecked
from .memory import at_most, require_room
from .objects import Objects
from .padding import running_count, sequence_limits
from .registry import peek, public
from .selection import default_backend, resolve


@public
def lagged(obs_seq: Any, order: int = 1, *, seq_ends: Any = None, fill: float = np.nan) -> Array:
    """Earlier observations, to be passed as the controls of an autoregression.

    Parameters
    ----------
    obs_seq : (T,) array
    order : int
        How many steps to look back.
    seq_ends : (K,) integers, optional
        The cumulative lengths of the sequences. No lag crosses from one into the next.
    fill : float
        What stands for the values before a sequence. With NaN, a step that needs one is not scored.

    Returns
    -------
    (T, order) array of floats
        Column k holds the observation k + 1 steps before.

    Examples
    --------
    >>> hk.lagged([5, 6, 7]).tolist()
    [[nan], [5.0], [6.0]]
    """
    obs, order = as_array(obs_seq, "obs_seq"), as_count(order, "order", least=1)
    if obs.ndim == 0 or tuple(obs.shape[1:]) not in ((), (1,)):
        raise ValueError(
            f"obs_seq must have one number a step, but its shape is {tuple(obs.shape)}."
        )
    require_room("The lags", (obs.shape[0], order), "Use a lower order.")
    at_most(order, "order", 10_000)
    ends = as_seq_ends(seq_ends, obs.shape[0])
    backend = resolve(obs, ends)
    earlier = np.arange(obs.shape[0])[:, None] - np.arange(1, order + 1)
    values = backend.take(backend.floats(obs), np.maximum(earlier, 0).ravel())
    counter = default_backend() if isinstance(ends, np.ndarray) else backend
    starts = sequence_limits(counter.xp, ends, counter.asarray(earlier[:, 0] + 1))[0]
    within = backend.asarray(earlier) >= backend.asarray(starts)[:, None]
    return backend.xp.where(within, backend.xp.reshape(values, earlier.shape), float(fill))


def may_lack_controls(data: Sequences) -> bool:
    if data.control_seq is None or "float" not in str(data.control_seq.dtype):
        return False
    values = peek(data.control_seq)
    return values is None or not all_finite(values)


def entries_of(backend: Backend, matrices: Callable[[Array], Array]) -> Callable[..., Array]:
    """Transitions, in the form that `MissingControls.needed` takes."""
    return lambda steps, controls: backend.xp.reshape(matrices(controls), (len(steps), -1)).T


class MissingControls:
    """Where controls are NaN. The masks are NumPy's, unless the data are being traced."""

    def __init__(self, data: Sequences) -> None:
        values, self.data = peek(data.control_seq), data
        known = values is not None and data.values is not None
        self.is_known = known and isinstance(data.seq_ends, np.ndarray)
        self.backend: Backend = default_backend() if self.is_known else data.backend
        self.xp = self.backend.xp
        self.entries = self.xp.isnan(self._rows(observations=False))
        self.steps = reduce(operator.or_, self.xp.unstack(self.entries, axis=1))
        self.ends = self.backend.asarray(data.seq_ends)
        if not self.is_known:  # made within a traced branch, they could not be used outside it
            self.limits = sequence_limits(self.xp, self.ends, self.numbers)

    @cached_property
    def numbers(self) -> Array:
        return self.backend.asarray(np.arange(self.data.n_steps))

    @cached_property
    def limits(self) -> Arrays:
        return sequence_limits(self.xp, self.ends, self.numbers)

    def _counter(self, mask: Array) -> Callable[[Array], Array]:
        """From steps to the number of true entries before each."""
        if self.is_known:
            return np.flatnonzero(mask).searchsorted
        return partial(self.backend.take, running_count(self.xp, mask))

    def _rows(self, observations: bool) -> Array:
        """The observations or the controls, as a matrix of floats."""
        data = self.data
        array = data.obs_seq if observations else data.control_seq
        if self.is_known:
            array = data.values if observations else peek(array)
        return self.xp.reshape(self.backend.floats(array), (data.n_steps, -1))

    def _absent(self, data: Sequences) -> Array:
        absent = data.absent
        return self.xp.zeros_like(self.steps) if absent is None else self.backend.asarray(absent)

    def like_lags(self) -> Array:
        """The steps at which only lags are missing, or that pad a sequence.

        K columns may be any function of the last K steps. One that looks further back must be seen
        to repeat the observations.
        """
        xp, reach = self.xp, self.entries.shape[1]
        gaps = absent = self._absent(self.data)
        if self.data.at(slice(0, 1)).has_gaps:
            gaps = xp.any(xp.isnan(self._rows(observations=True)), axis=1)
        # Where it is known which steps lack a control, only those few are looked at.
        steps = np.flatnonzero(self.steps) if self.is_known else self.numbers
        starts, stops = sequence_limits(xp, self.ends, steps)
        n_lacking, n_gaps, n_absent = map(self._counter, (self.steps, gaps, absent))
        opening = (n_lacking(steps) - n_lacking(starts) == steps - starts) & (
            steps < starts + reach
        )
        after_gap = n_gaps(steps) > n_gaps(xp.maximum(steps - reach, starts))
        near = opening | after_gap | (n_absent(stops) - n_absent(steps) == stops - steps)
        if self.is_known:
            near, found = self.steps.copy(), near
            near[steps] = found
        near = near & self.steps
        if isinstance(self.data.obs_seq, Objects):
            return near

        def with_distant_lags() -> Array:
            unexplained = self.entries & ~self._missing_copies()
            return near | (self.steps & ~xp.any(unexplained, axis=1))

        return self.backend.if_any(self.steps & ~near, with_distant_lags, lambda: near)

    def _missing_copies(self) -> Array:
        """(T, K): where a column that repeats earlier observations has none to repeat."""
        xp, take, controls = self.xp, self.backend.take, self._rows(observations=False)
        counts = xp.cumulative_sum(xp.astype(~self.entries, xp.int32), axis=0)
        counts = xp.concat([0 * counts[:1, :], counts])
        # Each column would look as far back as it takes to begin.
        starts, stops = self.limits
        before, places = take(counts, starts), (self.numbers - starts)[:, None]
        opening = (counts[1:, :] == before) & (take(counts, stops) > before)
        lags = xp.max(xp.where(opening, places + 1, 0), axis=0)
        sources = xp.reshape(xp.where(places < lags, 0, self.numbers[:, None] - lags), (-1,))
        found = xp.zeros_like(self.entries)
        for series in xp.unstack(self._rows(observations=True), axis=1):
            earlier = xp.reshape(take(series, sources), controls.shape)
            earlier = xp.where(places < lags, np.nan, earlier)
            errors = xp.abs(controls - earlier) - 1e-6 * xp.abs(earlier)
            repeats = (lags > 0) & xp.any(errors <= 0, axis=0) & ~xp.any(errors > 0, axis=0)
            found = found | (repeats & xp.isnan(earlier))
        return found

    def needed(self, function: Callable[[Array, Array], Array], among: Array) -> Array:
        """The steps `among` these at which `function(steps, controls)` needs what is missing.

        Its result has the steps last. It may fail, give NaN, or read NaN as 0, as a cast can.
        """
        data, backend, xp = self.data, self.data.backend, self.data.backend.xp

        def under(steps: Array, stand_in: float) -> Array:
            controls = data.select(data.control_seq, steps)
            controls = xp.where(xp.isnan(controls), stand_in, controls)
            try:
                with unchecked(), backend.computing():
                    return xp.reshape(function(steps, controls), (-1, len(steps)))
            except (ValueError, IndexError):
                return backend.floats(np.full((1, len(steps)), np.nan))

        def fails(steps: Array) -> Array:
            found, as_zero, as_one = (under(steps, value) for value in (np.nan, 0.0, 1.0))
            is_zero = xp.all(found == as_zero, axis=0) & xp.any(abs(found - as_one) > 0, axis=0)
            return is_zero | xp.any(xp.isnan(found), axis=0)

        if not self.is_known:
            everywhere = np.arange(self.data.n_steps)
            return backend.if_any(among, lambda: among & fails(everywhere), lambda: among)
        steps = np.flatnonzero(among)
        if not len(steps):
            return among
        # Steps that lack the same columns fare alike.
        _, firsts, which = np.unique(self.entries[steps], True, True, axis=0)
        verdicts = [backend.asarray([False]), *map(fails, steps[firsts, None])]
        places = np.zeros(len(among), np.int64)
        places[steps] = 1 + which.reshape(-1)
        return backend.take(xp.concat(verdicts), places)

    def carried(self, data: Sequences, steps: Array) -> Array:
        """The controls, with each that these steps lack taken from earlier in its sequence.

        Failing that it comes from later, and failing that it is 0 where it cannot matter.
        """
        xp, backend, (n_steps, n_columns) = self.xp, data.backend, self.entries.shape
        offsets = self.backend.asarray(n_steps * np.arange(n_columns)[:, None])
        starts, stops = (xp.reshape(a + offsets, (-1,)) for a in self.limits)
        known = running_count(xp, xp.reshape(~self.entries.T, (-1,)))
        wanted = xp.maximum(known[1:], self.backend.take(known, starts) + 1)
        sources = xp.minimum(xp.searchsorted(known, wanted), stops) - 1

        xp, given = backend.xp, backend.asarray(data.control_seq)
        rows = xp.reshape(given, (n_steps, n_columns))
        found = xp.reshape(backend.take(xp.reshape(rows.T, (-1,)), sources), (n_columns, -1)).T
        unused = backend.asarray(self._absent(data) | (self.numbers == self.limits[0]))
        found = xp.where(xp.isnan(found) & unused[:, None], 0.0, found)
        return xp.reshape(xp.where(backend.asarray(steps)[:, None], found, rows), given.shape)

    def for_emissions(self, table: Callable[[Stretch], Array] | None, steps: Array) -> Sequences:
        """The data, without those of these steps that `table` cannot score; with None, all."""
        data = self.data

        def scores(some: Array, controls: Array) -> Array:
            assert table is not None
            return table(data.at(some)._replace(controls=controls))

        steps = steps & ~self._absent(data)
        return data.leaving_out(steps if table is None else self.needed(scores, steps))

    def for_transitions(
        self, data: Sequences, matrices: Callable[[Array], Array], steps: Array
    ) -> Sequences:
        """`data`, with the controls filled in that `matrices` needs at these steps."""
        backend, moved_into = data.backend, self.numbers > self.limits[0]
        if isinstance(data.seq_ends, np.ndarray):  # then a first step's matrix is never built
            steps = steps & moved_into
        steps = backend.asarray(self.needed(entries_of(backend, matrices), steps))
        given = backend.asarray(data.control_seq)
        return data.with_controls(
            backend.if_any(steps, lambda: self.carried(data, steps), lambda: given)
        )
