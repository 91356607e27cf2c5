"""Exact messages at chosen steps, for a chain whose form shows that it never forgets its start."""

import numpy as np

from hmmkit.backend import Array
from hmmkit.data import spans
from hmmkit.sparse import Pattern
from hmmkit.trellis import Chain, Trellis

from .graphs import graph_of
from .kernels import scouts
from .kernels.compiler import MAX
from .moves import FORWARD

MAX_STATES, MAX_MOVES_PER_STATE = 256, 10  # past these, lanes taken one by one are as fast


def pattern_to_scout(chain: Chain) -> Pattern | None:
    """That of a left-to-right, periodic or otherwise reducible chain, if it has few moves."""
    trans, pattern = chain.trans, chain.pattern
    if pattern is not None:
        remembers = (pattern.sources <= pattern.targets).all()
    elif trans is None or trans.ndim != 2 or len(trans) > MAX_STATES:
        return None
    else:
        pattern = graph = graph_of(chain)
        remembers = not graph.is_ergodic
    few = len(pattern.targets) <= MAX_MOVES_PER_STATE * pattern.n_states
    return pattern if remembers and few else None


def _in_parts(values: Array, arithmetic: str) -> Array:
    values = values.astype(np.float64)
    mantissas, powers = (values, np.log(values)) if arithmetic == MAX else np.frexp(values)
    return np.array([mantissas, np.where(values > 0, powers, -np.inf)])


def _links(chain: Chain, pattern: Pattern, arithmetic: str, direction: int) -> tuple[Array, ...]:
    key, forward = ("scout", arithmetic, direction), direction == FORWARD
    if key not in chain.derived:
        edges = pattern.incoming if forward else pattern.outgoing
        values = chain.trans if chain.pattern else chain.trans[pattern.sources, pattern.targets]
        both = values[edges.order], chain.init if forward else np.ones(pattern.n_states)
        chain.derived[key] = (*edges[:2], *(_in_parts(array, arithmetic) for array in both))
    return chain.derived[key]  # type: ignore[no-any-return]


def scout(
    trellis: Trellis, pattern: Pattern, arithmetic: str, direction: int, bounds: Array, marks: Array
) -> Array:
    """(marks, N) logarithms, for steps that ascend within the sequences between `bounds`."""
    links, n_states = _links(trellis.chain, pattern, arithmetic, direction), pattern.n_states
    first, restarts = int(bounds[0]), bounds if direction == FORWARD else bounds - 1
    state, found = np.zeros((4, n_states)), np.empty((len(marks), n_states))
    for span in spans(int(bounds[-1]) - first, max(2**15 // n_states, 16))[::direction]:
        start, stop = first + span.start, first + span.stop
        table = np.require(trellis.table(slice(start, stop)), np.float64, ["C", "W"])
        if stop - start < 4:
            table = np.pad(table, ((0, 0), (0, 4)))
        parts = np.empty((2 * n_states, table.shape[1] // 16 * 16 + 24))  # rows in other cache sets
        scouts.split(arithmetic)(table, parts)
        run = scouts.scout(arithmetic)
        run(parts, start, stop - start, restarts, marks, direction, *links, state, found)
    return found
