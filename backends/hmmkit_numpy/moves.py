"""A chain's moves, as the kernels of one block read them and count them."""

from typing import Any

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Chain

from .graphs import graph_of
from .kernels import links, marginals
from .kernels.compiler import MAX, NARROW, SCALED
from .kernels.links import DENSE, SPARSE, STEPWISE, Links
from .memory import aligned, recycled

FORWARD, BACKWARD = 1, -1


class DenseMoves:
    kind = DENSE

    def __init__(self, chain: Chain, steps: Array) -> None:
        """`steps` gives that of each slot."""
        self.chain, self.derived, self.n_states = chain, chain.derived, len(chain.init)

    def facing(self, direction: int, arithmetic: str) -> tuple[Any, Array, Array]:
        """The links, the message that starts a sequence, and a guess at any other."""
        made: Any = self.derived.get((direction, arithmetic))
        if made is None:
            messages = np.empty((2, self.n_states))
            messages.fill(1.0)
            if direction == FORWARD:
                messages[0] = self.chain.init
                if np.count_nonzero(self.chain.init) < self.n_states:
                    messages[1] = self._reachable()
            messages = messages if arithmetic == SCALED else np.log(messages)
            made = tuple(self._links(direction, arithmetic)), messages[0], messages[1]
            self.derived[direction, arithmetic] = made
        return made  # type: ignore[no-any-return]

    def _links(self, direction: int, arithmetic: str) -> Links:
        n_states = self.n_states
        # The sums run past the last state, and the backtrace wants a column of ones there.
        rows = np.empty((n_states, n_states // 8 * 8 + 8))
        rows.fill(1.0)
        rows[:, :n_states] = self.chain.trans if direction == FORWARD else self.chain.trans.T
        moves = rows if arithmetic == SCALED else np.log(rows)
        summed = moves if arithmetic == MAX else rows
        graph = graph_of(self.chain)
        starts, sources, _ = graph.incoming if direction == FORWARD else graph.outgoing
        if n_states < 8:
            return Links(moves, summed[None], starts, sources)
        panels = aligned((summed.shape[1] // 8, n_states, 8))
        panels[...] = summed.reshape(n_states, -1, 8).swapaxes(0, 1)
        return Links(moves, panels, starts, sources)

    def _allowed(self) -> Array:
        return self.chain.trans > 0

    def _reachable(self) -> Array:
        """A guess that gave mass to a state that truly has none would never be forgotten."""
        reached = frontier = self.chain.init > 0
        allowed = self._allowed()
        while frontier.any() and not reached.all():
            frontier = allowed[frontier].any(axis=0) & ~reached
            reached = reached | frontier
        return reached

    def empty_sums(self) -> Array:
        return np.zeros((self.n_states, self.n_states))

    def _sum(self, alpha: Array, weights: Array, n_slots: int, width: int) -> Array:
        sums = self.empty_sums()
        marginals.count_moves(alpha, weights, n_slots, width, False, sums)
        return sums

    def _like_trans(self, sums: Array) -> Array:
        return sums

    def count(self, *tables: Any, heavy: Array | None, steps: slice) -> tuple[Any, Array]:
        """The counts and the gradient, given alpha and the weights. `heavy` is from log space."""
        trans, gradient = self.chain.trans, self._like_trans(self._sum(*tables))
        counts = np.multiply(trans, gradient, out=recycled(1, trans.size).reshape(trans.shape))
        if heavy is not None:
            heavy = self._like_trans(heavy)
            counts += np.where(trans > 0, heavy, 0)
            gradient = gradient + heavy / np.where(trans > 0, trans, 1)
        return counts, gradient


class SparseMoves(DenseMoves):
    kind = SPARSE

    def __init__(self, chain: Chain, steps: Array) -> None:
        super().__init__(chain, steps)
        assert chain.pattern is not None
        self.pattern = chain.pattern

    def _links(self, direction: int, arithmetic: str) -> Links:
        edges = self.pattern.incoming if direction == FORWARD else self.pattern.outgoing
        values = self.chain.trans[None, edges.order].astype(np.float64, order="C")
        moves = values if arithmetic == SCALED else np.log(values)
        return Links(moves, moves if arithmetic == MAX else values, edges.starts, edges.others)

    def _reachable(self) -> Array:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        allowed, shape = self.chain.trans > 0, (self.n_states,) * 2
        ends = (self.pattern.sources[allowed], self.pattern.targets[allowed])
        graph = csr_array((np.ones(allowed.sum()), np.array(ends, dtype=np.int32)), shape)
        return dijkstra(graph, indices=np.flatnonzero(self.chain.init), min_only=True) < np.inf

    def empty_sums(self) -> Array:
        return np.zeros((1, len(self.chain.trans)))

    def _sum(self, alpha: Array, weights: Array, n_slots: int, width: int) -> Array:
        sums = self.empty_sums()
        links.count_sparse(alpha, weights, n_slots, self.facing(FORWARD, SCALED)[0], sums)
        return sums

    def _like_trans(self, sums: Array) -> Array:
        by_rows = np.empty(sums.shape[1])
        by_rows[self.pattern.incoming.order] = sums[0]
        return by_rows


class FewMoves(DenseMoves):
    """A few matrices, which take turns."""

    kind = STEPWISE

    def __init__(self, chain: Chain, steps: Array) -> None:
        super().__init__(chain, steps)
        self.row_length = self.n_states // 8 * 8 + 8
        self._choose(chain.which.take(steps))

    def _choose(self, matrices: Array) -> None:
        following = matrices[1 : NARROW + 1]  # after a lane's last step comes the next lane's first
        self.which = np.concatenate([matrices, following]) * float(self.n_states)

    def facing(self, direction: int, arithmetic: str) -> tuple[Any, Array, Array]:
        shared, restart, guess = super().facing(direction, arithmetic)
        return (*shared[:4], self.which), restart, guess

    def _links(self, direction: int, arithmetic: str) -> Links:
        matrices = self.chain.trans if direction == FORWARD else self.chain.trans.mT
        matrices = np.require(matrices, np.float64, "W")

        def arranged(logarithmic: bool) -> Array:
            rows = recycled(len(matrices) * self.n_states, self.row_length)
            links.arrange(matrices, logarithmic, rows)
            return rows

        moves = arranged(arithmetic != SCALED)
        return Links(moves, moves if arithmetic in (SCALED, MAX) else arranged(False))

    def _allowed(self) -> Array:
        return self.chain.trans.any(axis=0)

    def empty_sums(self) -> Array:
        sums = recycled(len(self.chain.trans) * self.n_states + 1, self.row_length)
        sums.fill(0.0)
        return sums

    def _sum(self, alpha: Array, weights: Array, n_slots: int, width: int) -> Array:
        sums = self.empty_sums()
        links.count_stepwise(alpha, weights, self.which, sums)
        return sums

    def _like_trans(self, sums: Array) -> Array:
        return sums[:-1, : self.n_states].reshape(self.chain.trans.shape)


class StepwiseMoves(FewMoves):
    """A matrix for each step of the block, which no other block shares."""

    def __init__(self, chain: Chain, steps: Array) -> None:
        assert chain.stepwise is not None
        self.tally = chain.stepwise.tally
        first, last = steps.min(), steps.max()
        if last - first < len(steps):
            distinct, which = np.arange(first, last + 1), steps - first
        else:
            distinct, which = np.unique(steps, return_inverse=True)
        own = Chain(chain.init, chain.stepwise.matrices(distinct), {}, which=which)
        super().__init__(own, np.arange(len(steps)))

    def _reachable(self) -> Array:
        return np.ones(self.n_states)

    def count(self, *tables: Any, heavy: Array | None, steps: slice) -> tuple[Any, Array]:
        """The move into a block's first step belongs to the block before."""
        counts, gradient = super().count(*tables, heavy=heavy, steps=steps)
        if len(counts) == 1 and steps.start > 0:
            return None, None
        first = int(steps.start > 0)
        numbers = np.arange(steps.start + first, steps.start + len(counts))
        return self.tally(numbers, counts[first:], gradient[first:]), None


def kind_of(chain: Chain) -> type[DenseMoves]:
    if chain.stepwise is not None:
        return StepwiseMoves
    return SparseMoves if chain.pattern else DenseMoves if chain.which is None else FewMoves
