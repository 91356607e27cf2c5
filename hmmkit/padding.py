"""Empty sequences, and the missing steps that end a sequence. Neither changes any result.

The functions take `xp`, since `seq_ends` and the marks of missing steps may be traced.
"""

from typing import Any

import numpy as np

from .backend import Array, Arrays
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


def sequence_limits(xp: Any, seq_ends: Array, n_steps: int) -> Arrays:
    """For each step, where its sequence starts and where it stops."""
    if xp is np:
        starts = _starts(np, seq_ends)
        return starts.repeat(seq_ends - starts), seq_ends.repeat(seq_ends - starts)
    steps = running_count(xp, xp.broadcast_to(seq_ends[:1] >= 0, (n_steps,)))[:-1]
    sequence = xp.searchsorted(seq_ends[:-1], xp.astype(steps, seq_ends.dtype), side="right")
    return xp.take(_starts(xp, seq_ends), sequence), xp.take(seq_ends, sequence)


def is_padding(xp: Any, absent: Array, stops: Array) -> Array:
    """Whether nothing is observed from each step to the end of its sequence."""
    observed = running_count(xp, ~absent)
    return observed[:-1] == xp.take(observed, stops)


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
        lambda: _decode_padded(masks.xp, recursions, trellis, absent, ends),
        lambda: recursions.decode(trellis),
    )


def _decode_padded(
    xp: Any, recursions: Recursions, trellis: Trellis, absent: Array, ends: Array
) -> Arrays:
    """Each sequence's padding is first decoded as a sequence of its own."""
    padding = is_padding(xp, absent, sequence_limits(xp, ends, trellis.n_steps)[1])
    padded = xp.astype(running_count(xp, padding), ends.dtype)
    cuts = ends - (xp.take(padded, ends) - xp.take(padded, _starts(xp, ends)))
    split = xp.reshape(xp.stack([cuts, ends], axis=1), (-1,))
    path, scores = recursions.decode(trellis._replace(seq_ends=nonempty_ends(split)))
    return _continued(recursions, trellis, path, padding), with_empty_sequences(scores, split)[::2]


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
