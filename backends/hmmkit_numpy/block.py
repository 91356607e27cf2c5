"""One window of data laid out in lanes, and the kernels run on it."""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Steps, Trellis

from .kernels import layout, marginals, messages, paths, tables
from .kernels.compiler import LOG, SCALED, WIDE, Mode
from .memory import aligned, doubles, recycled
from .moves import FORWARD, kind_of
from .threads import N_THREADS
from .windows import Lanes

MAX_KEPT_VALUES = 2**22
LOG_TRUSTED = np.log(messages.TRUSTED)


class Underflow(Exception):
    """Scaled probabilities may have lost mass, so the block must be redone in log space."""


class Block:
    """Room for one window. Messages enter and leave as logarithms."""

    # Fresh pages would cost more than the work done on them.
    spares: ClassVar[deque["Block"]] = deque(maxlen=N_THREADS)
    table: Array
    moves: Any
    mode: Mode
    max_rounds: int
    forgets: bool

    def __init__(self, n_states: int, length: int, width: int, memory: Array = ()) -> None:
        self.shape, self.length, self.width = (n_states, length, width), length, width
        self.n_slots = n_slots = length * width
        row = 8 * ((n_slots + WIDE + 7) // 8 | 1)  # an odd number of cache lines
        size = (3 * n_states + 5) * row + (n_states + 12) * 2 * width
        if len(memory) < size:
            memory = aligned((size + size // 4,))
            memory.fill(0)
        self.memory = memory
        self.lanes: Lanes | None = None  # what `steps` and `breaks` describe
        rows = memory[: (3 * n_states + 5) * row].reshape(-1, row)
        self.emissions, self.forward, self.backward = rows[:-5].reshape(3, n_states, row)
        self.breaks, self.shifts = rows[-5, : n_slots + width], rows[-4, :n_slots]
        self.totals, self.spare = rows[-3, :n_slots], rows[-2, :n_slots]
        self.steps = rows[-1, :n_slots].view(np.int64)
        self.scratch = memory[rows.size : size].reshape(-1, 2 * width)

    @classmethod
    def run(
        cls, trellis: Trellis, lanes: Lanes, mode: Mode, work: Callable[..., Any], *arguments: Any
    ) -> Any:
        """`work(block, *arguments)` in `mode`, and if that underflows, again in log space."""
        chain = trellis.chain
        shape = len(chain.init), lanes.length, mode.width
        try:
            block = cls.spares.pop()
        except IndexError:
            block = cls(*shape)
        if block.shape != shape:
            block = cls(*shape, block.memory)
        if block.lanes is not lanes:
            layout.assign_slots(lanes.starts, lanes.stop, lanes.bounds, block.steps, block.breaks)
            block.lanes = lanes
        block.moves = kind_of(chain)(chain, block.steps)
        if trellis.any_order:
            block.table = np.ascontiguousarray(trellis.table(block.steps), np.float64)
        else:
            block.table = block._tabulate_in_order(trellis, int(lanes.starts[0]), lanes.stop)
        while True:
            block.mode, block.max_rounds, block.forgets = mode, mode.width, True
            messages.rescale(mode)(block.table, block.breaks, block.emissions, block.shifts)
            try:
                result = work(block, *arguments)
                break
            except Underflow:
                mode = Mode(LOG, mode.width)
        block.table = block.moves = None
        if len(block.memory) <= MAX_KEPT_VALUES:
            cls.spares.append(block)
        return result

    def _tabulate_in_order(self, trellis: Trellis, start: int, stop: int) -> Array:
        in_order: Steps
        if stop - start <= self.n_slots:
            in_order, columns = slice(start, stop), self.steps - start
        else:
            in_order, columns = np.unique(self.steps, return_inverse=True)
        table = recycled(len(self.forward), self.n_slots)
        tables.take_columns(doubles(trellis.table(in_order)), columns, table)
        return table

    def _from_logs(self, messages: Array) -> Array:
        if self.mode.arithmetic != SCALED:
            return messages
        if np.count_nonzero((messages > -np.inf) & (messages < LOG_TRUSTED)):
            raise Underflow
        return np.exp(messages)

    def sweep(self, direction: int, entry: Array | None, resume: bool = False) -> None:
        """Pass messages from `entry`, or with None from the end of a sequence."""
        moves, forward = self.moves, direction == FORWARD
        links, restart, guess = moves.facing(direction, self.mode.arithmetic)
        rounds = messages.sweep(self.mode, moves.kind)(
            self.table, self.emissions, self.breaks, links,
            restart, guess, restart if entry is None else self._from_logs(entry),
            direction, self.max_rounds, resume,
            self.forward if forward else self.backward,
            self.totals if forward else self.spare, self.scratch,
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
        else:
            layout.write_marginals(values, first_slot, self.length, self.width, out)
