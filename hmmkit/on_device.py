"""The recursions for arrays on an accelerator: where each chain runs, and what guards it."""

from functools import cached_property
from typing import Any

import numpy as np

from . import tree
from .backend import Array, Backend
from .domains import EDITED_TOLERANCE
from .hosted import HostedRecursions
from .lanes import MAX_STATES_TO_MIX, plan_lanes
from .memory import require_room
from .recursions import Recursions
from .selection import default_backend
from .sparse import Pattern
from .trellis import Expectations, Summarize, Trellis

# Nanoseconds. They are reasoned from the operations involved, and not measured on a device.
COPY, HOST_TERM = 3, 1  # an entry of the table, there and back; a term of a sum on the host
DEVICE_STEP, DEVICE_TERM = 200_000, 0.05  # the launches for one step of a scan; a term there
LIVE_DURATIONS = 32  # about as many as the host's kernels weigh for each state
MAX_PAIRS = 2**28  # of (T, N, N), which the portable semi-Markov recursions hold at once


def host_is_quicker(trellis: Trellis, wants_path: bool) -> bool:
    """For a sparse or semi-Markov chain with known `seq_ends`, from the shapes alone."""
    chain, n_steps, n_states = trellis.chain, trellis.n_steps, trellis.n_states
    if chain.stays is not None:
        if n_steps * n_states**2 > MAX_PAIRS:
            return True
        in_order, n_durations = n_steps, chain.stays.log_exactly.shape[-1]
        on_host = n_states * (n_states + min(n_durations, LIVE_DURATIONS))
        on_device = n_states * (n_states + n_durations)
    else:
        assert chain.pattern is not None
        lanes = plan_lanes(n_steps, int(np.diff(trellis.seq_ends, prepend=0).max()), n_states)
        on_host = len(chain.pattern.targets)
        on_device = n_states * int(np.diff(chain.pattern.incoming.starts).max())
        # A sparse chain seldom forgets its start, so lanes that all guess theirs do not help.
        mixed = not lanes.all_restart and n_states <= MAX_STATES_TO_MIX
        in_order = 2 * lanes.length if lanes.all_restart or mixed else n_steps
        on_device *= n_states if mixed or wants_path else 1
    host_time = n_steps * (COPY * n_states + HOST_TERM * on_host)
    return bool(host_time < DEVICE_STEP * in_order + DEVICE_TERM * n_steps * on_device)


class DeviceRecursions(Recursions):
    """The base of a device's kernels, and all there is on a device that has none.

    Sparse and semi-Markov chains go to the host's kernels where that is quicker, unless they are
    being traced. Traced input cannot raise an error, so if it is invalid the results are NaN.
    """

    is_opaque = True  # or a derivative would keep the values, too, from the host's kernels

    def suiting(self, semi_markov: bool) -> Recursions:
        return self

    def loglikelihoods(self, trellis: Trellis) -> Array:
        return self._answer("loglikelihoods", trellis)

    def filter(self, trellis: Trellis) -> Any:
        return self._answer("filter", trellis)

    def smooth(self, trellis: Trellis) -> Any:
        return self._answer("smooth", trellis)

    def decode(self, trellis: Trellis) -> Any:
        return self._answer("decode", trellis)

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        return self._answer("sample", trellis, uniforms)

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        return self._answer("expect", trellis, summarize)  # type: ignore[no-any-return]

    def run(self, call: str, trellis: Trellis, *arguments: Any) -> Any:
        """The method named `call`, for valid input. A device's kernels override this."""
        backend, chain = self.backend, trellis.chain
        special = chain.pattern is not None or chain.stays is not None
        known = isinstance(trellis.seq_ends, np.ndarray)
        if special and known and host_is_quicker(trellis, call in ("decode", "sample")):
            table = backend.floats(trellis.table(slice(0, trellis.n_steps)))
            if not backend.is_traced(table, *chain.arrays):
                return self._on_host(call, trellis, table, *arguments)
        portable = self._portable.suiting(chain.stays is not None)
        return getattr(portable, call)(trellis, *arguments)

    @cached_property
    def _portable(self) -> Recursions:
        return Recursions(self.backend)

    @cached_property
    def _hosted(self) -> Recursions:
        return HostedRecursions(self.backend, default_backend(self.backend.precision, True))

    def _on_host(self, call: str, trellis: Trellis, table: Array, *arguments: Any) -> Any:
        backend = self.backend
        require_room("The log-densities", table.shape[::-1], precision=backend.precision)
        copy = backend.to_numpy(table)  # at once, since each read waits for the device
        trellis = trellis._replace(table=lambda steps: copy[:, steps], any_order=True)
        found = getattr(self._hosted, call)(trellis, *arguments)
        if call != "expect":
            return tree.map_leaves(backend.asarray, found)
        kept = {"statistics": found.statistics}
        if trellis.chain.stepwise is not None:  # then these are whatever its tally returned
            kept["transition_counts"] = found.transition_counts
        arrays = found._replace(**dict.fromkeys(kept))
        return tree.map_leaves(backend.asarray, arrays)._replace(**kept)

    def _answer(self, call: str, trellis: Trellis, *arguments: Any) -> Any:
        backend = self.backend
        trellis, valid = _made_valid(backend, trellis)
        found = self.run(call, trellis, *arguments)
        if call == "loglikelihoods":
            return found if valid is True else backend.xp.where(valid, found, np.nan)
        if backend.has_values(found[0]):  # then the caller raises an error for any NaN
            return found
        return _spoiled(backend, trellis, valid, found)


def _made_valid(backend: Backend, trellis: Trellis) -> tuple[Trellis, Any]:
    """With harmless values in place of traced ones that are invalid, and whether none was."""
    xp, chain, ends, valid = backend.xp, trellis.chain, trellis.seq_ends, True

    def is_unknown(array: Array) -> bool:
        return backend.owns(array) and not backend.has_values(array)

    if is_unknown(ends):
        given = xp.reshape(ends, (-1,))
        ends = xp.astype(given, backend.index_dtype)
        starts = xp.concat([0 * ends[:1], ends[:-1]])
        valid = xp.all((ends == given) & (ends >= starts)) & (ends[-1] == trellis.n_steps)
        trellis = trellis._replace(seq_ends=xp.where(valid, ends, trellis.n_steps))
    for name, pattern in (("init", None), ("trans", chain.pattern)):
        if is_unknown(array := getattr(chain, name)):
            valid = valid & _is_stochastic(backend, array, pattern)
            chain = chain._replace(**{name: xp.where(valid, array, 1 / trellis.n_states)})
    return (trellis if valid is True else trellis._replace(chain=chain)), valid


def _is_stochastic(backend: Backend, array: Array, pattern: Pattern | None) -> Array:
    xp = backend.xp
    if pattern is not None:
        padded = xp.concat([array, xp.zeros_like(array[:1])])
        places = pattern.outgoing.padded()[1].T
        array = xp.reshape(backend.take(padded, places.reshape(-1)), places.shape)
    return xp.all(array >= 0) & xp.all(xp.abs(xp.sum(array, axis=-1) - 1) <= EDITED_TOLERANCE)


def _spoiled(backend: Backend, trellis: Trellis, valid: Any, found: Any) -> Any:
    """NaN, or a state of -1, for each sequence whose log-likelihood is NaN, and in any total."""
    xp, counted = backend.xp, isinstance(found, Expectations)
    loglikelihoods = found[0] if counted else found[1]
    if valid is not True:
        loglikelihoods = xp.where(valid, loglikelihoods, np.nan)
    bad, steps = xp.isnan(loglikelihoods), xp.arange(trellis.n_steps, device=backend.device)
    sequences = xp.searchsorted(backend.asarray(trellis.seq_ends), steps, side="right")
    bad_steps = xp.take(bad, sequences)

    def by_step(array: Array) -> Array:
        if array.ndim == 1:
            return xp.where(bad_steps, -1, array)
        return xp.where(bad_steps[:, None], np.nan, array)

    if not counted:
        return by_step(found[0]), loglikelihoods
    totals = found._replace(loglikelihoods=None, gamma=None)
    totals = tree.map_leaves(lambda array: xp.where(xp.any(bad), np.nan, array), totals)
    gamma = None if found.gamma is None else by_step(found.gamma)
    return totals._replace(loglikelihoods=loglikelihoods, gamma=gamma)
