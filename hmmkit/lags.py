"""Lags, and the steps that lack one.

There is no lag at the start of a sequence, or just after a gap. An observation that depends on such
a lag is left out, like a missing one, and a move takes the lag's last known value. Any other
missing control is an error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Array, Backend
from .data import Sequences, Stretch, all_finite, as_array, as_count, as_seq_ends
from .domains import unchecked
from .memory import at_most, require_room
from .padding import is_padding, running_count, sequence_limits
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
    backend, ends = resolve(obs), as_seq_ends(seq_ends, obs.shape[0])
    earlier = np.arange(obs.shape[0])[:, None] - np.arange(1, order + 1)
    values = backend.take(backend.floats(obs), np.maximum(earlier, 0).ravel())
    within = backend.asarray(earlier >= sequence_limits(np, ends, len(earlier))[0][:, None])
    return backend.xp.where(within, backend.xp.reshape(values, earlier.shape), float(fill))


def may_lack_controls(data: Sequences) -> bool:
    if data.control_seq is None or "float" not in str(data.control_seq.dtype):
        return False
    values = peek(data.control_seq)
    return values is None or not all_finite(values)


class MissingControls:
    """Where controls are NaN. The masks are NumPy's, unless the data are being traced."""

    def __init__(self, data: Sequences) -> None:
        values, self.data = peek(data.control_seq), data
        known = values is not None and data.values is not None
        self.is_known = known and isinstance(data.seq_ends, np.ndarray)
        self.backend: Backend = default_backend() if self.is_known else data.backend
        self.xp = self.backend.xp
        self.entries = self._missing_in(values if self.is_known else data.control_seq)
        self.steps = self.xp.any(self.entries, axis=1)
        ends = self.backend.asarray(data.seq_ends)
        self.starts, self.stops = sequence_limits(self.xp, ends, data.n_steps)
        self.numbers = self.backend.asarray(np.arange(data.n_steps))

    def _missing_in(self, array: Array) -> Array:
        return self.xp.reshape(self.xp.isnan(self.backend.asarray(array)), (self.data.n_steps, -1))

    def _absent(self, data: Sequences) -> Array:
        absent = data.absent
        return self.xp.zeros_like(self.steps) if absent is None else self.backend.asarray(absent)

    def like_lags(self) -> Array:
        """The steps among them that open a sequence, follow a gap closely enough, or pad it."""
        xp, data, take, numbers = self.xp, self.data, self.backend.take, self.numbers
        complete = running_count(xp, ~self.steps)
        before = take(complete, self.starts)
        opening, places = complete[1:] == before, numbers + 1 - self.starts
        # The lags reach as far back as a sequence takes to complete them.
        reach = xp.max(xp.where(opening & (take(complete, self.stops) > before), places, 0))
        reach = xp.where(reach > self.entries.shape[1], reach, self.entries.shape[1])
        opening = opening & (places <= reach)
        gaps = absent = self._absent(data)
        if data.at(slice(0, 1)).has_gaps:
            gaps = xp.any(self._missing_in(data.values if self.is_known else data.obs_seq), axis=1)
        gaps = running_count(xp, gaps)
        after_gap = gaps[:-1] > take(gaps, xp.maximum(numbers - reach, self.starts))
        return self.steps & (opening | after_gap | is_padding(xp, absent, self.stops))

    def needed(self, function: Callable[[Array], Array], among: Array) -> Array:
        """The steps `among` these for which `function(steps)`, with the steps last, gives NaN."""
        backend, xp = self.data.backend, self.data.backend.xp

        def fails(steps: Array) -> Array:
            try:
                with unchecked(), backend.computing():
                    values = xp.reshape(function(steps), (-1, len(steps)))
                    return xp.any(xp.isnan(values), axis=0)
            except (ValueError, IndexError):  # as when a lag is cast to an index
                return backend.asarray(np.ones(len(steps), bool))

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

        Failing that it comes from later, and failing that it is 0 where nothing is observed.
        """
        xp, backend, (n_steps, n_columns) = self.xp, data.backend, self.entries.shape
        offsets = self.backend.asarray(n_steps * np.arange(n_columns)[:, None])
        starts, stops = (xp.reshape(a + offsets, (-1,)) for a in (self.starts, self.stops))
        known = running_count(xp, xp.reshape(~self.entries.T, (-1,)))
        wanted = xp.maximum(known[1:], self.backend.take(known, starts) + 1)
        sources = xp.minimum(xp.searchsorted(known, wanted), stops) - 1

        xp, given = backend.xp, backend.asarray(data.control_seq)
        rows = xp.reshape(given, (n_steps, n_columns))
        found = xp.reshape(backend.take(xp.reshape(rows.T, (-1,)), sources), (n_columns, -1)).T
        found = xp.where(xp.isnan(found) & backend.asarray(self._absent(data))[:, None], 0.0, found)
        return xp.reshape(xp.where(backend.asarray(steps)[:, None], found, rows), given.shape)

    def for_emissions(self, table: Callable[[Stretch], Array] | None, steps: Array) -> Sequences:
        """The data, without those of these steps that `table` cannot score; with None, all."""
        data = self.data

        def scores(some: Array) -> Array:
            assert table is not None
            return table(data.at(some)._replace(controls=data.select(data.control_seq, some)))

        steps = steps & ~self._absent(data)
        return data.leaving_out(steps if table is None else self.needed(scores, steps))

    def for_transitions(
        self, data: Sequences, matrices: Callable[[Array], Array], steps: Array
    ) -> Sequences:
        """`data`, with the controls filled in that `matrices` needs at these steps."""
        backend = data.backend

        def entries(some: Array) -> Array:
            found = matrices(data.select(data.control_seq, some))
            return backend.xp.reshape(found, (len(some), -1)).T

        steps = backend.asarray(self.needed(entries, steps & (self.numbers > self.starts)))
        given = backend.asarray(data.control_seq)
        return data.with_controls(
            backend.if_any(steps, lambda: self.carried(data, steps), lambda: given)
        )
