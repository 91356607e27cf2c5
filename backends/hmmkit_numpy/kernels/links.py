"""The three ways in which kernels hold a chain's moves.

`moves` is in a sweep's arithmetic, and `panels` is what its sums read.

DENSE     `moves[i, j]`, with a last column of ones; `panels[j // 8, i]` has eight columns of it.
          `starts` and `sources` list the moves that are allowed, as for SPARSE.
STEPWISE  The same for many matrices, one below another. That into a slot begins at `which[slot]`.
SPARSE    The moves into j are `moves[0, starts[j] : starts[j + 1]]`, from those `sources`.
"""

from typing import Any, NamedTuple

from hmmkit.backend import Array

from .compiler import NARROW, kernel, within
from .elementary import log
from .simd import gather, load, load_column, splat, store, sum_lanes

DENSE, STEPWISE, SPARSE = "dense", "stepwise", "sparse"


class Links(NamedTuple):
    moves: Array
    panels: Array
    starts: Array = None
    sources: Array = None
    which: Array = None  # floats, to be read as vectors


@within
def _every_state(links: Any, j: int, n_states: int) -> range:
    return range(n_states)


@within
def _entries(links: Any, j: int, n_states: int) -> range:
    return range(links[2][j], links[2][j + 1])


@within
def _dense_move(links: Any, edge: int, j: int, slot: int) -> Any:
    return edge, links[0][edge, j]


@within
def _allowed_move(links: Any, edge: int, j: int, slot: int) -> Any:
    return links[3][edge], links[0][links[3][edge], j]


@within
def _stepwise_move(links: Any, edge: int, j: int, slot: int) -> Any:
    places = load(NARROW, links[4], 0, slot) * float(links[0].shape[1]) + float(j)
    return edge, gather(links[0], edge, places)


@within
def _sparse_move(links: Any, edge: int, j: int, slot: int) -> Any:
    return links[3][edge], links[0][0, edge]


@within
def _add_dense(links: Any, edge: int, j: int, slot: int, flow: Any, sums: Array) -> None:
    sums[edge, j] += sum_lanes(flow)


@within
def _add_stepwise(links: Any, edge: int, j: int, slot: int, flow: Any, sums: Array) -> None:
    store(sums, len(sums) - 1, 0, flow)  # a spare row
    for lane in range(NARROW):
        sums[int(links[4][slot + lane]) + edge, j] += sums[len(sums) - 1, lane]


@within
def _add_sparse(links: Any, edge: int, j: int, slot: int, flow: Any, sums: Array) -> None:
    sums[0, edge] += sum_lanes(flow)


# The edges into a state; an edge's source and value; and adding to sums shaped like `moves`.
ACCESS = {
    DENSE: (_every_state, _dense_move, _add_dense),
    STEPWISE: (_every_state, _stepwise_move, _add_stepwise),
    SPARSE: (_entries, _sparse_move, _add_sparse),
}
# The first two again, where moves that cannot happen may be passed over.
ALLOWED = {kind: access[:2] for kind, access in ACCESS.items()} | {DENSE: (_entries, _allowed_move)}


@kernel
def arrange(matrices: Array, logarithmic: bool, rows: Array) -> None:
    """Lay `(M, N, N)` matrices out as `STEPWISE`."""
    n_states = matrices.shape[1]
    for m in range(len(matrices)):
        for i in range(n_states):
            row = m * n_states + i
            store(rows, row, rows.shape[1] - 8, splat(8, 1.0))
            for j in range(n_states):
                rows[row, j] = matrices[m, i, j]
        for row in range(m * n_states, (m + logarithmic) * n_states):
            for j in range(0, rows.shape[1], 8):
                store(rows, row, j, log(load(8, rows, row, j)))


@kernel
def count_stepwise(alpha: Array, weights: Array, which: Array, sums: Array) -> None:
    """Add each slot's alpha times the next step's weights to the sums for that step's matrix.

    It reads up to seven rows past those of `weights`, into columns of `sums` that are spare.
    """
    n_states = len(alpha)
    for j in range(0, n_states, 8):
        for slot in range(len(which) - NARROW):
            first, after = int(which[slot + NARROW]), load_column(8, weights, j, slot + NARROW)
            for i in range(n_states):
                before = load_column(1, alpha, i, slot)
                store(sums, first + i, j, load(8, sums, first + i, j) + after * sum_lanes(before))


@kernel
def count_sparse(alpha: Array, weights: Array, n_slots: int, links: Any, sums: Array) -> None:
    starts, sources = links[2], links[3]
    for j in range(len(alpha)):
        for edge in range(starts[j], starts[j + 1]):
            total = splat(NARROW, 0.0)
            for slot in range(0, n_slots, NARROW):
                after = load(NARROW, weights, j, slot + NARROW)
                total += load(NARROW, alpha, sources[edge], slot) * after
            sums[0, edge] = sum_lanes(total)
