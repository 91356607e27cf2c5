"""One window of data laid out in lanes, and the kernels run on it."""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Steps, Trellis

from .kernels import layout, marginals, messages, paths, tables
from .kernels.compiler import LOG, SCALED, WIDE, Mode
from .memory import aligned, recycled
from .moves import FORWARD, kind_of
from .threads import N_THREADS

MAX_KEPT_VALUES = 2**22
LOG_TRUSTED = np.log(messages.TRUSTED)


class Underflow(Exception):
    """Scaled probabilities may have lost mass, so the block must be redone in log space."""


class Block:
    """Room for one window. `borrow` one, `load` it, and `release` it once the results are out.

    Messages enter and leave as logarithms.
    """

    # Fresh pages would cost more than the work done on them.
    spares: ClassVar[deque["Block"]] = deque(maxlen=N_THREADS)
    table: Array
    moves: Any

    def __init__(self, n_states: int, length: int, width: int, memory: Array = ()) -> None:
        self.shape, self.length, self.width = (n_states, length, width), length, width
        self.n_slots = n_slots = length * width
        row = 8 * ((n_slots + WIDE + 7) // 8 | 1)  # an odd number of cache lines
        size = (3 * n_states + 5) * row + (n_states + 12) * 2 * width
        if len(memory) < size:
            memory = aligned((size + size // 4,))
            memory.fill(0)
        self.memory = memory
        self.plan: object = None  # what `steps` and `breaks` describe
        rows = memory[: (3 * n_states + 5) * row].reshape(-1, row)
        self.emissions, self.forward, self.backward = rows[:-5].reshape(3, n_states, row)
        self.breaks, self.shifts = rows[-5, : n_slots + width], rows[-4, :n_slots]
        self.totals, self.spare = rows[-3, :n_slots], rows[-2, :n_slots]
        self.steps = rows[-1, :n_slots].view(np.int64)
        self.scratch = memory[rows.size : size].reshape(-1, 2 * width)

    @classmethod
    def borrow(cls, n_states: int, length: int, width: int) -> "Block":
        try:
            spare = cls.spares.pop()
        except IndexError:
            return cls(n_states, length, width)
        fits = spare.shape == (n_states, length, width)
        return spare if fits else cls(n_states, length, width, spare.memory)

    def release(self) -> None:
        self.table = self.moves = None
        if len(self.memory) <= MAX_KEPT_VALUES:
            self.spares.append(self)

    def load(self, trellis: Trellis, lane_starts: Array, stop: int, bounds: Array) -> None:
        """Tabulate the lanes that begin at `lane_starts`, padded from the step `stop` on."""
        plan = (lane_starts.tobytes(), stop, bounds.tobytes())
        if plan != self.plan:
            self.plan = None  # in case of an interrupt
            layout.assign_slots(lane_starts, stop, bounds, self.steps, self.breaks)
            self.plan = plan
        self.moves = kind_of(trellis.chain)(trellis.chain, self.steps)
        if trellis.any_order:
            self.table = np.ascontiguousarray(trellis.table(self.steps), dtype=np.float64)
        else:
            self.table = self._tabulate_in_order(trellis, int(lane_starts[0]), stop)

    def exactly(self, mode: Mode, work: Callable[..., Any], *arguments: Any) -> Any:
        """`work(self, *arguments)` in `mode`, and if that underflows, again in log space."""
        self.mode, self.max_rounds, self.forgets = mode, self.width, True
        messages.rescale(mode)(self.table, self.breaks, self.emissions, self.shifts)
        try:
            return work(self, *arguments)
        except Underflow:
            return self.exactly(Mode(LOG, mode.width), work, *arguments)

    def _tabulate_in_order(self, trellis: Trellis, start: int, stop: int) -> Array:
        in_order: Steps
        if stop - start <= self.n_slots:
            in_order, columns = slice(start, stop), self.steps - start
        else:
            in_order, columns = np.unique(self.steps, return_inverse=True)
        table = recycled(len(self.forward), self.n_slots)
        tables.take_columns(
            np.require(trellis.table(in_order), np.float64, ["C", "W"]), columns, table
        )
        return table

    def _from_logs(self, messages: Array) -> Array:
        if self.mode.arithmetic != SCALED:
            return messages
        if np.count_nonzero((messages > -np.inf) & (messages < LOG_TRUSTED)):
            raise Underflow
        return np.exp(messages)

    def sweep(self, direction: int, entry: Array | None, resume: bool = False) -> None:
        """Pass messages from `entry`, or with None from the end of a sequence.

        An `entry` with a row for each lane is exact for all, which then need no repair.
        """
        links, restart, guess = self.moves.facing(direction, self.mode.arithmetic)
        forward, max_rounds = direction == FORWARD, self.max_rounds
        stored = self.forward if forward else self.backward
        entry = restart if entry is None else self._from_logs(entry)
        if entry.ndim == 2:
            stored[:, 0 if forward else self.n_slots :][:, : self.width] = entry.T
            entry, resume, max_rounds = entry[0 if forward else -1], True, 1
        rounds = messages.sweep(self.mode, self.moves.kind)(
            self.table, self.emissions, self.breaks, links,
            restart, guess, entry, direction, max_rounds, resume,
            stored, self.totals if forward else self.spare, self.scratch,
        )  # fmt: skip
        if rounds == messages.UNDERFLOW:
            raise Underflow
        self.forgets &= rounds < self.width

    def message(self, direction: int, slot: int) -> Array:
        stored = (
            self.forward[:, slot] if direction == FORWARD else self.backward[:, slot + self.width]
        )
        return np.log(stored) if self.mode.arithmetic == SCALED else stored.copy()

    def loglikelihoods(self, n_sequences: int, shares_last: bool) -> Array:
        """What the block adds to each sequence that it touches."""
        if shares_last:
            self.shifts[-1], total = 0, self.totals[-1]
            self.totals[-1] = self.mode.arithmetic == SCALED
        sums = np.zeros(n_sequences)
        score = messages.score_sequences(self.mode)
        score(self.totals, self.shifts, self.breaks, self.scratch, sums)
        if shares_last:
            self.totals[-1] = total
        return sums

    def filter(self) -> Array:
        marginals.filter_states(self.mode)(self.forward, self.emissions, self.totals)
        return self.forward

    def smooth(self, counted: bool) -> Array | None:
        """Leave gamma in `backward`; if `counted`, alpha in `forward` and weights in `emissions`.

        In log space, return the moves that were too heavy for those tables.
        """
        three = (self.forward, self.backward, self.emissions)
        if not marginals.smooth_states(self.mode)(*three, self.totals, counted):
            raise Underflow
        if self.mode.arithmetic != LOG or not counted:
            return None
        heavy, (links, _, _) = self.moves.empty_sums(), self.moves.facing(FORWARD, LOG)
        marginals.leave_log_space(self.mode, self.moves.kind)(*three, self.breaks, links, heavy)
        return heavy

    def count(self, heavy: Array | None, steps: slice) -> Any:
        """After `smooth`: the counts and gradient for `init`, in two rows, then for `trans`."""
        firsts = np.zeros((2, len(self.forward)))
        marginals.count_starts(self.backward, self.emissions, self.breaks, self.width, firsts)
        tables = (self.forward, self.emissions, self.n_slots, self.width)
        return firsts, *self.moves.count(*tables, heavy=heavy, steps=steps)

    def decode(self, last_state: int | None) -> None:
        """Leave in `spare` a path, which ends in `last_state` if that is given.

        It is the best one, or where messages are sums, one drawn with the uniforms in `shifts`.
        """
        links, _, _ = self.moves.facing(FORWARD, self.mode.arithmetic)
        paths.backtrace(self.mode, self.moves.kind)(
            self.forward, self.emissions, self.breaks, links, self.shifts,
            -1 if last_state is None else last_state, self.max_rounds, self.spare, self.scratch,
        )  # fmt: skip

    def write(self, values: Array, first_slot: int, out: Array) -> None:
        if out.strides[0] < out.strides[1]:
            layout.write_rows(values, first_slot, self.length, self.width, out.T)
            return
        doubles = out if out.dtype == np.float64 else np.empty(out.shape)
        layout.write_marginals(values, first_slot, self.length, self.width, doubles)
        if doubles is not out:
            out[...] = doubles
