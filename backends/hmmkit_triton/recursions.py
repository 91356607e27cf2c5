"""The GPU kernels behind the interface of the portable recursions."""

from typing import Any, ClassVar

import numpy as np

from hmmkit.backend import Array, Arrays, Backend
from hmmkit.lanes import mark_starts
from hmmkit.logspace import capped_exp
from hmmkit.on_device import DeviceRecursions
from hmmkit.trellis import Expectations, Summarize, Trellis

from .launches import ALPHA, BEST, COUNTS, GAMMA, RANDOM, SCORES, Launches, buffers
from .plans import MAX_STATES, Plan, Tuning, plan_chunks


def _job(backend: Backend, settings: tuple[Plan, str], arrays: Arrays) -> Arrays:
    xp, (plan, wanted) = backend.xp, settings
    init, trans, table, seq_ends, which, uniforms = arrays
    logs, marks = xp.log(trans), mark_starts(seq_ends, plan.n_steps, plan.n_steps)
    inputs = {"table": table.T, "log_init": xp.log(init), "moves": trans, "log_moves": logs}
    inputs |= {"marks": marks, "seq_ends": seq_ends, "which": which, "uniforms": uniforms}
    if wanted not in (SCORES, ALPHA):
        inputs |= {"moves_into": trans.mT, "log_moves_into": logs.mT}
    inputs = {name: array for name, array in inputs.items() if array is not None}
    n_sequences = seq_ends.shape[0]
    room = buffers(plan, wanted, n_sequences, which is not None)
    names = [*inputs, *room]

    def launch(*pointers: Any) -> None:
        Launches(plan, wanted, dict(zip(names, pointers))).run(n_sequences)

    found = dict(zip(room, backend.launch(launch, [*room.values()], *inputs.values())))
    results = [found[name] for name in ("loglikelihoods", "marginals", "path") if name in found]
    if wanted != COUNTS:
        return tuple(results)

    log_weights = found["log_weights"]
    starts = xp.concat([0 * seq_ends[:1], seq_ends[:-1]])
    by_init = xp.sum(capped_exp(xp, backend.take(log_weights, starts)), axis=0)
    init_counts = xp.sum(backend.take(found["marginals"], starts), axis=0)
    if which is None:
        counts, by_trans = xp.unstack(xp.sum(found["sums"], axis=0))
    else:
        before = xp.where(marks[:-1, None] > 0, -np.inf, xp.roll(found["log_alpha"], 1, axis=0))
        pairs = before[:, :, None] + log_weights[:, None, :]
        counts, by_trans = xp.exp(pairs + backend.take(logs, which)), capped_exp(xp, pairs)
    return *results, init_counts, counts, by_init, by_trans


class TritonRecursions(DeviceRecursions):
    """Sparse and semi-Markov chains, and those of very many states, take the portable path."""

    is_opaque = True
    tuning: ClassVar[Tuning] = Tuning()

    def _launch(self, wanted: str, trellis: Trellis, uniforms: Array = None) -> Any:
        backend, n_steps = self.backend, trellis.n_steps
        chain = trellis.chain.whole(n_steps)
        which = np.arange(n_steps) if chain.which is None and chain.trans.ndim == 3 else chain.which
        plan = plan_chunks(n_steps, trellis.n_states, trellis.seq_ends, self.tuning)
        table = backend.floats(trellis.table(slice(0, n_steps)))
        others = (
            a if a is None else backend.asarray(a) for a in (trellis.seq_ends, which, uniforms)
        )
        return backend.compile(_job)(backend, (plan, wanted), (*chain[:2], table, *others))

    @staticmethod
    def _takes(trellis: Trellis) -> bool:
        return trellis.chain.pattern is None and trellis.n_states <= MAX_STATES

    def loglikelihoods(self, trellis: Trellis) -> Array:
        if not self._takes(trellis):
            return super().loglikelihoods(trellis)
        return self._launch(SCORES, trellis)[0]

    def filter(self, trellis: Trellis) -> Any:
        return (
            self._launch(ALPHA, trellis)[::-1] if self._takes(trellis) else super().filter(trellis)
        )

    def smooth(self, trellis: Trellis) -> Any:
        return (
            self._launch(GAMMA, trellis)[::-1] if self._takes(trellis) else super().smooth(trellis)
        )

    def decode(self, trellis: Trellis) -> Any:
        return (
            self._launch(BEST, trellis)[::-1] if self._takes(trellis) else super().decode(trellis)
        )

    def sample(self, trellis: Trellis, uniforms: Array) -> Any:
        if not self._takes(trellis):
            return super().sample(trellis, uniforms)
        return self._launch(RANDOM, trellis, uniforms)[::-1]

    def expect(self, trellis: Trellis, summarize: Summarize | None = None) -> Expectations:
        if not self._takes(trellis):
            return super().expect(trellis, summarize)
        return self.conclude(trellis, Expectations(*self._launch(COUNTS, trellis)), summarize)
