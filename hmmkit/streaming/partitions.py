"""Data in parts, on disk or on a cluster. A call visits each, and adds up the results."""

import functools
import math
import mmap
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import Origin, Scan, as_array
from ..models import AbstractHMM
from ..objects import is_frame
from ..prepared import prepare
from ..problem import Problem, pose, read_controls, read_observations
from ..reading import is_lazy
from ..registry import peek, public, to_numpy
from ..selection import Choice, choice_of, choosing
from . import cluster
from .parts import Cuts, Part, as_part, is_empty, sliceable

PART_VALUES = 2**21  # of an array that is cut; a call holds a few copies of one part


class Partitions:
    """Sequences in several parts. It stands for `obs_seq` in `logdensityof` and `baum_welch`.

    A part is an `obs_seq`, a pair `(obs_seq, seq_ends)`, a result of `sequences`, or a dict of
    `obs_seq`, `control_seq` and `seq_ends`. If any is Dask's, delayed or a future, all are
    computed once and stay on the workers.
    """

    is_partitioned = True

    @public
    def __init__(self, parts: Iterable[Any]) -> None:
        if hasattr(parts, "shape") or is_frame(parts) or isinstance(parts, Mapping | str):
            raise TypeError(f"parts must be a list of parts, not one {type(parts).__name__}.")
        given = [list(part) if isinstance(part, Iterator) else part for part in parts]
        if not given:
            raise ValueError("parts is empty, but it needs a part with at least one step.")
        self._is_remote = any(map(cluster.holds_lazy, given))
        self._parts: Any = cluster.persist(given) if self._is_remote else given
        self._origins: list[Origin] | None = None  # if the parts were cut from one array

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return f"Partitions({len(self)} parts{' on Dask' * self._is_remote})"

    def _map(self, job: Callable[[int, Part, Origin], Any]) -> Iterable[Any]:
        """Its result for each part that has steps."""
        located = functools.partial(_located, job, self._origins)
        if self._is_remote:
            results: Iterable[Any] = cluster.map_parts(located, self._parts)
        else:
            results = (located(k, self._parts[k]) for k in range(len(self)))
        return (result for each in results for result in each)


def _located(job: Callable[..., Any], origins: list[Origin] | None, k: int, part: Any) -> list[Any]:
    """Messages count steps from the start of an array that was cut, or else name the part."""
    if origins:
        return [job(k, as_part(part), origins[k])]
    try:
        part = as_part(part)
        return [] if is_empty(*part) else [job(k, part, Origin())]
    except (ValueError, TypeError) as error:
        if len(error.args) == 1:
            error.args = (f"In parts[{k}]: {error}",)
        raise


def _cut(obs_seq: Any, control_seq: Any, seq_ends: Any) -> Partitions:
    obs_seq = sliceable(obs_seq, "obs_seq")
    arrays = obs_seq, sliceable(control_seq, "control_seq")
    if is_lazy(obs_seq):
        if math.isnan(obs_seq.shape[0]):
            raise ValueError("obs_seq has chunks of unknown size. Call its compute_chunk_sizes().")
        size = obs_seq.chunksize[0]
    else:
        size = PART_VALUES // sum(math.prod(a.shape[1:]) for a in arrays if a is not None)
    cuts = Cuts(*arrays, seq_ends, size)
    made = object.__new__(Partitions)
    made._is_remote, made._origins, made._parts = is_lazy(obs_seq), cuts.origins, cuts
    if made._is_remote:
        made._parts = cluster.persist(cuts[k]._asdict() for k in range(len(cuts)))
    return made


def _is_mapped(array: Array) -> bool:
    while type(array) in (np.ndarray, np.memmap):
        array = array.base
    return isinstance(array, mmap.mmap)


def as_partitions(obs_seq: Any, control_seq: Any, seq_ends: Any) -> Partitions | None:
    """None for data that are best taken whole."""
    if isinstance(obs_seq, np.ndarray):
        large = obs_seq.size > PART_VALUES and obs_seq.dtype.kind in "biuf"
        if large and _is_mapped(obs_seq) and seq_ends is not None and peek(seq_ends) is not None:
            return _cut(obs_seq, control_seq, seq_ends)
    elif isinstance(obs_seq, Partitions):
        if control_seq is not None or seq_ends is not None:
            raise TypeError("With Partitions, each part holds its own control_seq and seq_ends.")
        return obs_seq
    elif cluster.is_table(obs_seq):
        return _cut(obs_seq, control_seq, seq_ends)
    return None


def _describe(hmm: AbstractHMM, k: int, part: Part, origin: Origin) -> tuple[Any, ...]:
    """Its number and length, and its first observation and control, which show their types."""
    arrays = [a[:1] if type(a) in (np.ndarray, np.memmap) and a.ndim else a for a in part[:2]]
    controls = read_controls(arrays[1], hmm)
    obs = read_observations(hmm, arrays[0], controls)
    n_steps = len(obs if arrays[0] is part.obs_seq else part.obs_seq) if obs.ndim else 0
    return k, n_steps, *(a if a is None or not a.ndim else a[:1] for a in (obs, controls))


@dataclass
class _Visit:
    """All that travels to a part."""

    job: Callable[[Problem], Any]
    hmm: AbstractHMM
    max_duration: int | None
    choice: Choice
    is_remote: bool

    def __call__(self, k: int, part: Part, origin: Origin) -> Any:
        settings = self.choice.kind.chosen_for_block() if self.is_remote else nullcontext()
        with choosing(self.choice), settings:
            problem = pose(self.hmm, *part, self.max_duration, origin=origin)
            with problem.backend.computing():
                result = self.job(problem)
            return tree.map_leaves(to_numpy, result) if self.is_remote else result


def _scan_part(scan: Scan, starts: dict[int, int], backend: Choice, *located: Any) -> Any:
    k, part, origin = located
    values = to_numpy(as_array(part.obs_seq, "obs_seq"))
    if values.dtype.kind == "f":
        values = values.astype(backend.precision, copy=False)
    with np.errstate(all="ignore"):
        return scan(values, starts[k], origin)


class PartitionedData:
    """`Partitions` joined to one call. Like `Sequences`, it can be scanned, and run on a model."""

    def __init__(self, hmm: AbstractHMM, partitions: Partitions, max_duration: int | None) -> None:
        self.partitions, self.max_duration = partitions, max_duration
        described = [*partitions._map(functools.partial(_describe, hmm))]
        if not described:
            raise ValueError("Every part is empty, but the data need at least one step.")
        numbers, lengths, obs, controls = zip(*described)
        self.n_steps = sum(lengths)
        self.starts = dict(zip(numbers, np.cumsum([0, *lengths]).tolist()))
        self.control_seq = controls[0]  # enough to prepare a model with
        self.model = prepare(hmm, (obs[0], controls[0], *obs[1:], *controls[1:]))
        self.backend: Backend = self.model.backend
        self.choice = choice_of(self.model.output)

    @property
    def is_remote(self) -> bool:
        return self.partitions._is_remote

    def total(self, job: Callable[[Problem], Any], hmm: AbstractHMM) -> Any:
        """The sum of `job` over the parts, in their order, so that it is the same on each run."""
        visit = _Visit(job, hmm, self.max_duration, self.choice, self.is_remote)
        return functools.reduce(operator.add, self.partitions._map(visit))

    def scan(self, scan: Scan) -> Iterator[Any]:
        job = functools.partial(_scan_part, scan, self.starts, self.choice)
        return iter(self.partitions._map(job))
