"""Empty sequences, and the missing steps that end a sequence. Neither changes any result.

The functions take `xp`, since `seq_ends` and the marks of missing steps may be traced.
"""

from typing import Any

import numpy as np

from .backend import Array, Arrays, Backend
from .data import nonempty_ends
from .lanes import last_steps
from .logspace import log
from .recursions import Recursions
from .registry import namespace_of, peek
from .selection import default_backend, following
from .trellis import Steps, Trellis, columns_of


def running_count(xp: Any, mask: Array) -> Array:
    """(T + 1,): entry t counts the true entries before t."""
    counts = xp.cumulative_sum(xp.astype(mask, xp.int32))
    return xp.concat([0 * counts[:1], counts])


def _starts(xp: Any, seq_ends: Array) -> Array:
    return xp.concat([0 * seq_ends[:1], seq_ends[:-1]])


def sequence_limits(xp: Any, seq_ends: Array, steps: Array) -> Arrays:
    """For each of these steps, where its sequence starts and where it stops."""
    sequence = xp.searchsorted(seq_ends[:-1] + 0, xp.astype(steps, seq_ends.dtype), side="right")
    return xp.take(_starts(xp, seq_ends), sequence), xp.take(seq_ends, sequence)


def with_empty_sequences(scores: Array, seq_ends: Array) -> Array:
    """A score for each of `seq_ends`, from one for each or for each that is not empty."""
    xp, known = namespace_of(scores), isinstance(seq_ends, np.ndarray)
    if known and scores.shape[0] == len(seq_ends):
        return scores
    is_empty = seq_ends == _starts(namespace_of(seq_ends), seq_ends)
    if not known:
        return xp.where(is_empty & ~xp.isnan(scores), 0.0, scores)  # NaN marks invalid input
    places = np.where(is_empty, scores.shape[0], np.cumsum(~is_empty) - 1)
    padded = xp.concat([scores, xp.zeros_like(scores[:1])])
    return following(scores).take(padded, places)


def decode(recursions: Recursions, trellis: Trellis, absent: Array) -> tuple[Array, Array]:
    """Viterbi's path and score up to each sequence's last observation, and the likeliest way on.

    Decoded with the rest, padding would draw the path towards the states that are slowest to leave.
    """
    if absent is None:
        return recursions.decode(trellis)
    marks = peek(absent) if isinstance(trellis.seq_ends, np.ndarray) else None
    masks = recursions.backend if marks is None else default_backend()
    absent, ends = masks.asarrays(absent if marks is None else marks, trellis.seq_ends)
    if marks is None:  # both branches are traced, and may not share what a table keeps
        whole = trellis.table(slice(0, trellis.n_steps))
        trellis = trellis._replace(table=columns_of(masks, whole), any_order=True)
    return masks.if_any(  # type: ignore[no-any-return]
        masks.take(absent, last_steps(ends)),
        lambda: _decode_padded(masks, recursions, trellis, absent, ends),
        lambda: recursions.decode(trellis),
    )


def _decode_padded(
    masks: Backend, recursions: Recursions, trellis: Trellis, absent: Array, ends: Array
) -> Arrays:
    """Each sequence's padding is first decoded as a sequence of its own."""
    xp, take = masks.xp, masks.take
    # Where the absent steps are known, only those few are looked at.
    steps = np.flatnonzero(absent) if xp is np else masks.asarray(np.arange(trellis.n_steps))
    counts, stops = running_count(xp, absent), sequence_limits(xp, ends, steps)[1]
    padding = take(counts, stops) - take(counts, steps) == stops - steps
    if xp is np:
        tails, padding = steps[padding], np.zeros(trellis.n_steps, bool)
        padding[tails] = True
    padded = xp.astype(running_count(xp, padding), ends.dtype)
    cuts = ends - (take(padded, ends) - take(padded, _starts(xp, ends)))
    split = xp.reshape(xp.stack([cuts, ends], axis=1), (-1,))
    path, scores = recursions.decode(trellis._replace(seq_ends=nonempty_ends(split)))
    scores, chain = with_empty_sequences(scores, split)[::2], trellis.chain
    has_one_matrix = chain.stays is None and chain.stepwise is None and chain.trans.ndim < 3
    if recursions.backend.xp is np and has_one_matrix:
        return _with_tails(recursions, trellis, path, cuts), scores
    return _continued(recursions, trellis, path, padding), scores


def _with_tails(recursions: Recursions, trellis: Trellis, path: Array, cuts: Array) -> Array:
    """`_continued`, where only the last observed step and those after it need be run again."""
    ends, chain = trellis.seq_ends, trellis.chain
    has_both = (cuts > _starts(np, ends)) & (cuts < ends)
    if not has_both.any():
        return path
    lengths = (ends - cuts + 1)[has_both]
    stops = lengths.cumsum()
    steps = np.arange(stops[-1]) + (ends[has_both] - stops).repeat(lengths)
    padding = np.ones(len(steps), bool)
    padding[stops - lengths] = False
    chain = chain.with_arrays(np.full_like(chain.init, 1 / trellis.n_states), chain.trans)
    tails = trellis._replace(chain=chain, n_steps=len(steps), seq_ends=stops)
    path[steps] = _continued(recursions, tails, path[steps], padding)
    return path


def _continued(recursions: Recursions, trellis: Trellis, path: Array, padding: Array) -> Array:
    """The likeliest path that agrees with this one outside the padding."""
    backend, xp = recursions.backend, recursions.backend.xp
    states, free = backend.asarray(np.arange(trellis.n_states))[:, None], backend.asarray(padding)

    def table(steps: Steps) -> Array:
        steps = np.arange(steps.start, steps.stop) if isinstance(steps, slice) else steps
        allowed = backend.take(free, steps) | (backend.take(path, steps) == states)
        return log(xp, backend.floats(allowed))

    onward = recursions.decode(trellis._replace(table=table, any_order=True, step_size=1))[0]
    return xp.where(free, onward, path)
