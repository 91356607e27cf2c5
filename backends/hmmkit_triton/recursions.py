"""The GPU kernels behind the interface of the portable recursions."""

from typing import Any, ClassVar

import numpy as np

from hmmkit.backend import Arrays, Backend
from hmmkit.lanes import mark_starts
from hmmkit.logspace import capped_exp
from hmmkit.on_device import DeviceRecursions
from hmmkit.trellis import Expectations, Trellis

from .launches import ALPHA, BEST, COUNTS, GAMMA, RANDOM, SCORES, Launches, buffers
from .plans import MAX_STATES, Plan, Tuning, plan_chunks

WANTED = {
    "loglikelihoods": SCORES,
    "filter": ALPHA,
    "smooth": GAMMA,
    "decode": BEST,
    "sample": RANDOM,
    "expect": COUNTS,
}


class LaunchError(RuntimeError):
    """A kernel did not compile or start, as opposed to a fault in the model or a lack of memory."""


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
        try:
            Launches(plan, wanted, dict(zip(names, pointers))).run(n_sequences)
        except Exception as error:
            raise LaunchError(f"{type(error).__name__}: {error}") from error

    found = dict(zip(room, backend.launch(launch, [*room.values()], *inputs.values())))
    results = [found[name] for name in ("loglikelihoods", "marginals", "path") if name in found]
    if wanted != COUNTS:
        return tuple(results)

    log_weights = found["log_weights"]
    starts = xp.concat([0 * seq_ends[:1], seq_ends[:-1]])
    filled, starts = (starts < seq_ends)[:, None], xp.where(starts < seq_ends, starts, 0)
    firsts = capped_exp(xp, backend.take(log_weights, starts)), backend.take(results[1], starts)
    by_init, init_counts = (xp.sum(xp.where(filled, rows, 0.0), axis=0) for rows in firsts)
    if which is None:
        counts, by_trans = xp.unstack(xp.sum(found["sums"], axis=0))
    else:
        before = xp.where(marks[:-1, None] > 0, -np.inf, xp.roll(found["log_alpha"], 1, axis=0))
        pairs = before[:, :, None] + log_weights[:, None, :]
        counts, by_trans = xp.exp(pairs + backend.take(logs, which)), capped_exp(xp, pairs)
    return *results, init_counts, counts, by_init, by_trans


class TritonRecursions(DeviceRecursions):
    """The kernels take dense Markov chains of up to `MAX_STATES` states."""

    tuning: ClassVar[Tuning] = Tuning()

    def plan(self, trellis: Trellis) -> Plan:
        return plan_chunks(trellis.n_steps, trellis.n_states, trellis.seq_ends, self.tuning)

    def run(self, call: str, trellis: Trellis, *arguments: Any) -> Any:
        chain = trellis.chain
        if chain.pattern is not None or chain.stays is not None or trellis.n_states > MAX_STATES:
            return super().run(call, trellis, *arguments)
        return self.launch(call, trellis, self.plan(trellis), *arguments)

    def launch(self, call: str, trellis: Trellis, plan: Plan, *arguments: Any) -> Any:
        backend, n_steps = self.backend, trellis.n_steps
        chain = trellis.chain.whole(n_steps)
        which = np.arange(n_steps) if chain.which is None and chain.trans.ndim == 3 else chain.which
        uniforms = arguments[0] if call == "sample" else None
        table = backend.floats(trellis.table(slice(0, n_steps)))
        others = (
            a if a is None else backend.asarray(a) for a in (trellis.seq_ends, which, uniforms)
        )
        found = backend.compile(_job)(backend, (plan, WANTED[call]), (*chain[:2], table, *others))
        if call == "expect":
            return self.conclude(trellis, Expectations(*found), *arguments)
        return found[0] if call == "loglikelihoods" else found[::-1]
