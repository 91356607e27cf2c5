"""A chain whose form shows that it is slow to forget its start, run through windows in order.

Lanes would each have to wait for the one before, and its probabilities would soon underflow.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.sparse import Edges, Pattern
from hmmkit.trellis import Chain, Trellis

from .graphs import MAX_CACHED_STATES, graph_of, mixes_quickly
from .kernels import ordered
from .kernels.compiler import MAX, WIDE
from .memory import doubles, recycled
from .windows import Window

MAX_MOVES_PER_STATE = 10  # past this, lanes taken one by one are as fast
_NO_ROWS, _NO_UNIFORMS, _ZERO_AND_ONE = np.empty((0, 4)), np.empty(0), np.arange(2.0)


class _Grouped(NamedTuple):
    """Edges, four states at a time. The spare ones lead past the last of the chain's values."""

    starts: Array
    others: Array
    order: Array

    @classmethod
    def of(cls, edges: Edges) -> "_Grouped":
        n_states, n_edges = len(edges.starts) - 1, len(edges.order)
        states = np.arange(n_states).repeat(np.diff(edges.starts))
        leaves = edges.others != states
        degrees = np.bincount(states[leaves], minlength=n_states + -n_states % 4)
        ranks = np.where(leaves, leaves.cumsum() - (degrees.cumsum() - degrees)[states], 0)
        starts = np.append(0, (1 + degrees.reshape(-1, 4).max(axis=1)).cumsum())
        places = starts[states // 4] + ranks, states % 4
        others, order = np.zeros((starts[-1], 4), np.int64), np.full((starts[-1], 4), n_edges)
        others[places], order[places] = ordered.place_of(edges.others), edges.order
        return cls(starts, others, order)


class Route:
    """What the kernels need to know of a pattern, whatever its values.

    Those come as one list: the moves, a zero, a one, and `init`. Their powers follow.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, n_states, zero = pattern, pattern.n_states, len(pattern.targets)
        self.incoming, self.outgoing = map(_Grouped.of, (pattern.incoming, pattern.outgoing))
        states = np.arange(n_states + -n_states % 4).reshape(-1, 4)
        self.size = 2 * states.size  # of a row
        outer = np.where(states < n_states, [zero + 2 + states, zero + 1 + 0 * states], zero)
        mantissas = np.vstack([*outer, self.incoming.order, self.outgoing.order])
        self.order = np.hstack([mantissas, mantissas + zero + 2 + n_states])
        self.entries = pattern.sources * n_states + pattern.targets  # in a dense matrix
        self.places = np.argsort(self.outgoing.order, axis=None)[:zero]  # of each move's sums

    @functools.cached_property
    def one_by_one(self) -> Edges:
        """For a backtrace. A last group has a certain move from every state."""
        (starts, others, order), n_states = self.pattern.incoming, self.pattern.n_states
        return Edges(
            np.append(starts, starts[-1] + n_states),
            ordered.place_of(np.append(others, np.arange(n_states))),
            np.append(order, np.full(n_states, len(order) + 1)),
        )


@functools.lru_cache(16)
def _route(pattern: Pattern, is_dense: bool) -> Route | None:
    n_states, n_moves = pattern.n_states, len(pattern.targets)
    # Lanes would multiply by the zeros of a dense matrix, and many states overflow their cache.
    is_large = n_states**2 >= 32 * n_moves if is_dense else n_states >= 1000
    if not is_large and mixes_quickly(pattern):
        return None
    route = Route(pattern)
    n_edges = max(len(route.incoming.order), len(route.outgoing.order))
    return route if n_edges <= MAX_MOVES_PER_STATE * route.size // 8 else None


def route_of(chain: Chain) -> Route | None:
    """That of a left-to-right, periodic, banded or very large chain, if it has few moves."""
    trans, pattern = chain.trans, chain.pattern
    if pattern is None and (trans is None or trans.ndim != 2 or len(trans) > MAX_CACHED_STATES):
        return None
    graph = pattern or graph_of(chain)
    has_few = len(graph.targets) <= MAX_MOVES_PER_STATE * graph.n_states
    return _route(graph, pattern is None) if has_few else None


def _moves_of(chain: Chain, route: Route, arithmetic: str) -> tuple[Any, ...]:
    if (route, arithmetic) not in chain.derived:
        n_groups = route.size // 8
        values = chain.trans if chain.pattern else chain.trans.take(route.entries)
        values = np.concatenate([values, _ZERO_AND_ONE, chain.init])
        parts = np.array((values, np.log(values)) if arithmetic == MAX else np.frexp(values))
        np.putmask(parts[1], values == 0, -np.inf)
        rows = parts.take(route.order)
        middle = 2 * n_groups + len(route.incoming.order)
        chain.derived[route, arithmetic] = (
            parts,
            rows[: 2 * n_groups].reshape(2, -1),
            (*route.incoming[:2], rows[2 * n_groups : middle]),
            (*route.outgoing[:2], rows[middle:]),
        )
    return chain.derived[route, arithmetic]  # type: ignore[no-any-return]


class Track:
    """One window, once it has been run forwards from `before`, the row that the last one left."""

    def __init__(
        self,
        trellis: Trellis,
        route: Route,
        arithmetic: str,
        window: Window,
        bounds: Array,
        before: Array | None,
        keeps: bool,
    ) -> None:
        self.trellis, self.route, self.bounds = trellis, route, bounds - window.start
        self.steps = slice(window.start, window.stop - window.seam_after)
        self.values, self.outer, incoming, self.outgoing = _moves_of(
            trellis.chain, route, arithmetic
        )
        table = doubles(trellis.table(self.steps))
        n_steps = table.shape[1]
        if n_steps < WIDE:
            table = np.pad(table, ((0, 0), (0, WIDE)))
        padded = table.shape[1]
        memory = recycled(padded + (n_steps + 1 if keeps else 2), route.size)
        self.data, self.rows = (memory[:padded], np.empty(padded)), memory[padded:]
        ordered.split(arithmetic)(table, np.zeros((route.size, WIDE)), *self.data)
        if before is not None:
            self.rows[0] = before
        self.loglikelihoods = np.zeros(len(bounds) - 1)
        run = ordered.forward(arithmetic)
        run(*self.data, self.bounds, n_steps, incoming, self.outer, self.rows, self.loglikelihoods)
        self.handed_on = self.rows[n_steps % len(self.rows)].copy() if window.seam_after else None

    def filter(self, alpha: Array) -> None:
        ordered.filter_states(self.rows)
        ordered.write_marginals(self.rows, alpha)

    def smooth(self, after: Array | None, gamma: Array, counted: bool) -> tuple[Array, Any]:
        """What the window before needs as its `after`; if `counted`, also as in `Block.count`."""
        route, chain = self.route, self.trellis.chain
        n_states, n_rows = route.pattern.n_states, len(route.outgoing.order)
        ahead, firsts = np.empty((2, route.size)), np.zeros((2, route.size // 2))
        if after is not None:
            ahead[0] = after
        sloped = counted and self.trellis.wants_gradient
        counts = np.zeros((n_rows, 4)) if counted else _NO_ROWS
        slopes = np.zeros((n_rows, 4)) if sloped and chain.pattern else _NO_ROWS
        pairs = np.zeros((n_states, route.size // 2)) if sloped and not chain.pattern else _NO_ROWS
        ordered.smooth_states(
            *self.data,
            self.bounds,
            self.outgoing,
            self.outer,
            self.rows,
            ahead,
            firsts,
            counts,
            slopes,
            pairs,
        )
        ordered.write_marginals(self.rows, gamma)
        if not counted:
            return ahead[0], None
        moves, gradient = counts.take(route.places), None
        if chain.pattern:
            gradient = slopes.take(route.places) if sloped else None
        else:
            listed, moves = moves, np.zeros((n_states, n_states))
            moves.put(route.entries, listed)
            gradient = pairs[:, :n_states].T if sloped else None
        return ahead[0], (firsts[:, :n_states], moves, gradient)

    def decode(self, after: int | None, path: Array, uniforms: Array = _NO_UNIFORMS) -> int:
        """The best path, or one drawn with `uniforms`, that leads on to the state `after`."""
        starts, sources, order = self.route.one_by_one
        into = starts, sources, self.values.take(order, 1)
        ordered.backtrace(self.rows, self.bounds, into, uniforms, after or 0, path)
        return int(path[0])
