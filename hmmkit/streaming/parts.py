"""Cutting data into parts that hold whole sequences."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array
from ..data import Origin, as_array, as_count, check_steps, read_seq_ends
from ..draws import as_generator
from ..objects import is_frame
from ..quoting import quote
from ..reading import columns_of, has_no_steps, is_categorical, is_lazy, refuse_categorical_control
from ..registry import public
from ..tables import JoinedSequences
from .cluster import unlabelled

ARGUMENTS = ("obs_seq", "control_seq", "seq_ends")


class Part(NamedTuple):
    obs_seq: Any
    control_seq: Any = None
    seq_ends: Any = None


def as_part(part: Any) -> Part:
    if isinstance(part, Part):
        return part
    if isinstance(part, JoinedSequences):
        return Part(part.obs_seq, part.control_seq, part.seq_ends)
    if isinstance(part, Mapping):
        if "obs_seq" not in part or part.keys() - ARGUMENTS:
            raise ValueError(
                f"Its keys are {quote([*part])}, but it needs obs_seq, and may have control_seq "
                "and seq_ends. For a dict of columns, use hk.sequences."
            )
        return Part(**part)
    if isinstance(part, tuple):
        if len(part) != 2:
            raise ValueError("A tuple must be (obs_seq, seq_ends). With controls, use a dict.")
        return Part(part[0], None, part[1])
    return Part(part)


def is_empty(obs_seq: Any, control_seq: Any, seq_ends: Any) -> bool:
    """Whether all three agree that there is no step."""
    return (
        has_no_steps(obs_seq)
        and (control_seq is None or has_no_steps(control_seq))
        and (seq_ends is None or not any(seq_ends))
    )


class Cuts:
    """Each part has as many whole sequences as fit in `size` steps, and at least one step.

    Nothing is read from the arrays, and nothing is kept for each sequence.
    """

    def __init__(self, obs_seq: Any, control_seq: Any, seq_ends: Any, size: int) -> None:
        self.arrays = obs_seq, control_seq
        check_steps(obs_seq, control_seq)
        self.seq_ends = ends = read_seq_ends(seq_ends, obs_seq.shape[0])
        self.origins = [Origin(0, 0)]
        while (last := self.origins[-1]).sequence < len(ends):
            first_end = ends[ends.searchsorted(ends.dtype.type(last.step), "right")]
            reach = ends.dtype.type(min(last.step + size, obs_seq.shape[0]))
            stop = int(ends.searchsorted(max(reach, first_end), "right"))
            self.origins.append(Origin(int(ends[stop - 1]), stop))

    def __len__(self) -> int:
        return len(self.origins) - 1

    def __getitem__(self, k: int) -> Part:
        first, stop = self.origins[k], self.origins[k + 1]
        obs_seq, control_seq = (a if a is None else a[first.step : stop.step] for a in self.arrays)
        ends = self.seq_ends[first.sequence : stop.sequence]
        return Part(obs_seq, control_seq, np.asarray(ends, np.int64) - first.step)


def sliceable(values: Any, name: str) -> Array:
    """Arrays stay as they are, so that those on disk or on a cluster are not read."""
    if values is None or type(values) in (np.ndarray, np.memmap):
        return values
    if not is_lazy(values):
        # Only the call that gets the slices knows whether its model takes categories.
        keeps_labels = name == "control_seq" and is_categorical(values)
        return getattr(values, "array", values) if keeps_labels else as_array(values, name)
    has_labels = is_frame(values) and values.ndim == 2  # Dask's series have `columns` too
    for label, column in columns_of(values) if has_labels else [(None, values)]:
        refuse_categorical_control(column, name if label is None else f"{name}[{quote(label)}]")
    return unlabelled(values)


@public
def batches(
    obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None, n_steps: int, rng: Any = None
) -> Iterator[dict[str, Any]]:
    """Runs of whole sequences, of at most `n_steps` unless one sequence alone is longer.

    Each is a dict of keyword arguments, as in `hk.viterbi(hmm, **batch)`, whose arrays are views.
    They come in order or, given a seed or a generator in `rng`, shuffled.
    """
    arrays = sliceable(obs_seq, "obs_seq"), sliceable(control_seq, "control_seq")
    cuts = Cuts(*arrays, seq_ends, as_count(n_steps, "n_steps", least=1))
    order = range(len(cuts)) if rng is None else np.argsort(as_generator(rng).random(len(cuts)))
    return (cuts[k]._asdict() for k in order)
