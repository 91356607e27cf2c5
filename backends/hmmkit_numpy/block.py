"""One window of data laid out in lanes, and the kernels run on it."""

from collections import deque
from functools import cached_property

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Trellis

from .kernels import layout, marginals, messages, paths
from .kernels.compiler import LOG, SCALED, Mode
from .threads import N_THREADS

FORWARD, BACKWARD = 1, -1
MAX_KEPT_VALUES = 2**22
_spare_memory: deque[Array] = deque(maxlen=N_THREADS)  # fresh pages would cost more than the work


class Underflow(Exception):
    """Scaled probabilities may have lost mass, so the block must be redone in log space."""


def _log(probabilities: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


class Direction:
    """The chain as one sweep sees it, in one arithmetic."""

    def __init__(self, moves: Array, restart: Array, guess: Array, arithmetic: str) -> None:
        n_states = len(moves)
        # The sums run past the last state, and the backtrace wants one column of log(1) there.
        self.moves = self.log_moves = np.ones((n_states, n_states + 8))
        self.moves[:, :n_states] = moves
        self.restart, self.guess = restart, guess
        if arithmetic != SCALED:
            self.log_moves, self.restart, self.guess = _log(self.moves), _log(restart), _log(guess)


class Chain:
    """`init` and `trans` in the forms that kernels take, each made when first needed."""

    def __init__(self, trellis: Trellis) -> None:
        self.init = np.array(trellis.init, dtype=np.float64)
        self.trans = np.asarray(trellis.trans, dtype=np.float64)
        self._directions: dict[tuple[int, str], Direction] = {}

    def facing(self, direction: int, arithmetic: str) -> Direction:
        key = (direction, arithmetic)
        if key not in self._directions:
            if direction == FORWARD:
                made = Direction(self.trans, self.init, self._reachable, arithmetic)
            else:
                ones = np.ones(len(self.init))
                made = Direction(self.trans.T, ones, ones, arithmetic)
            self._directions[key] = made
        return self._directions[key]

    @property
    def log_guess(self) -> Array:
        return _log(self._reachable)

    @cached_property
    def _reachable(self) -> Array:
        """A guess that gave mass to a state that truly has none would never be forgotten."""
        reached = frontier = self.init > 0
        while not reached.all() and frontier.any():
            frontier = (self.trans[frontier] > 0).any(axis=0) & ~reached
            reached = reached | frontier
        return reached.astype(np.float64)


class Block:
    """Lanes of `length` steps from `lane_starts`, padded from the step `stop` on.

    Messages enter and leave as logarithms. Call `release` once the results have been copied out.
    """

    def __init__(
        self, trellis: Trellis, chain: Chain, mode: Mode, lane_starts: Array, length: int, stop: int
    ) -> None:
        self.chain, self.mode = chain, mode
        self.width = width = mode.width
        self.n_slots = n_slots = length * width
        self.max_rounds, self.forgets = width, True
        self.steps = np.empty(n_slots, dtype=np.int64)
        self._allocate(len(chain.init))
        layout.assign_slots(lane_starts, stop, trellis.seq_ends, self.steps, self.breaks)
        self.table = self._tabulate(trellis, int(lane_starts[0]), stop)
        messages.rescale(mode)(self.table, self.breaks, self.emissions, self.scores)

    def _allocate(self, n_states: int) -> None:
        n_slots, width = self.n_slots, self.width
        row = 8 * ((n_slots + width + 7) // 8 | 1)  # an odd number of cache lines
        size = (3 * n_states + 4) * row + (n_states + 8) * 2 * width
        try:
            memory = _spare_memory.pop()
        except IndexError:
            memory = ()
        if len(memory) < size:
            memory = np.empty(size + 8)
            memory = memory[-memory.ctypes.data % 64 // 8 :]
        self._memory = memory
        rows = memory[: (3 * n_states + 4) * row].reshape(-1, row)
        self.emissions = rows[4 : 4 + n_states]
        self.forward = rows[4 + n_states : 4 + 2 * n_states]
        self.backward = rows[4 + 2 * n_states :]
        self.breaks, self.scores = rows[0, : n_slots + width], rows[1, :n_slots]
        self.totals, self.spare = rows[2, :n_slots], rows[3]
        self.scratch = memory[rows.size : size].reshape(-1, 2 * width)

    def _tabulate(self, trellis: Trellis, start: int, stop: int) -> Array:
        if trellis.any_order:
            return np.ascontiguousarray(trellis.table(self.steps), dtype=np.float64)
        if stop - start <= self.n_slots:
            table, columns = trellis.table(slice(start, stop)), self.steps - start
        else:
            in_order, columns = np.unique(self.steps, return_inverse=True)
            table = trellis.table(in_order)
        return np.asarray(table, dtype=np.float64).take(columns, axis=1, mode="clip")

    def release(self) -> None:
        if len(self._memory) <= MAX_KEPT_VALUES:
            _spare_memory.append(self._memory)

    def sweep(self, direction: int, entry: Array | None) -> None:
        """Pass messages from `entry`, or with None from the end of a sequence."""
        chain = self.chain.facing(direction, self.mode.arithmetic)
        if entry is None:
            entry = chain.restart
        elif self.mode.arithmetic == SCALED:
            if np.any((entry > -np.inf) & (entry < np.log(messages.TRUSTED))):
                raise Underflow
            entry = np.exp(entry)
        forward = direction == FORWARD
        rounds = messages.sweep(self.mode)(
            *(self.table, self.emissions, self.breaks, chain.moves, chain.log_moves),
            *(chain.restart, chain.guess, entry, direction, self.max_rounds),
            self.forward if forward else self.backward,
            self.totals if forward else self.spare[: self.n_slots],
            self.scratch,
        )
        if rounds == messages.UNDERFLOW:
            raise Underflow
        self.forgets &= rounds < self.width

    def message(self, direction: int, slot: int) -> Array:
        stored = self.forward[:, slot] if direction == FORWARD else self.backward[:, slot + self.width]
        return _log(stored) if self.mode.arithmetic == SCALED else stored.copy()

    def loglikelihoods(self, start: int, stop: int, seq_ends: Array) -> Array:
        """What the steps from `start` to `stop` add to each sequence of `seq_ends`."""
        sums = np.empty(len(seq_ends))
        messages.score_steps(self.mode)(self.totals, self.scores)
        layout.sum_by_sequence(self.scores, self.width, start, stop, seq_ends, sums)
        return sums

    def filter(self) -> Array:
        marginals.filter_states(self.mode)(self.forward, self.emissions, self.totals)
        return self.forward

    def smooth(self) -> Array | None:
        """Leave alpha in `forward`, gamma in `backward` and the weights in `emissions`.

        In log space, return the moves that were too heavy for those tables.
        """
        tables = (self.forward, self.backward, self.emissions)
        if not marginals.smooth_states(self.mode)(*tables, self.totals):
            raise Underflow
        if self.mode.arithmetic != LOG:
            return None
        heavy = np.zeros_like(self.chain.trans, order="C")
        log_moves = self.chain.facing(FORWARD, LOG).log_moves
        marginals.leave_log_space(self.mode)(*tables, self.breaks, log_moves, heavy)
        return heavy

    def count(self) -> Array:
        """After `smooth`: the gradient for `trans`, the counts for `init`, and its gradient."""
        n_states = len(self.forward)
        sums = np.zeros((n_states + 2, n_states))
        marginals.count_starts(self.backward, self.emissions, self.breaks, self.width, sums[-2:])
        marginals.count_moves(self.forward, self.emissions, self.n_slots, self.width, sums)
        return sums

    def decode(self, last_state: int | None) -> None:
        """Leave in `spare` the best path, which ends in `last_state` if that is given."""
        if last_state is not None:
            others = np.arange(len(self.forward)) != last_state
            self.emissions[others, self.n_slots - 1] = -np.inf
        log_moves = self.chain.facing(FORWARD, self.mode.arithmetic).log_moves
        paths.backtrace(self.mode)(
            self.forward, self.emissions, self.breaks, log_moves, self.max_rounds, self.spare
        )

    def write(self, values: Array, first_slot: int, out: Array) -> None:
        layout.to_time_order(values, first_slot, self.n_slots, self.width, out)
