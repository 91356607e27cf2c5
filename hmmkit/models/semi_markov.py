"""The ordinary semi-Markov model."""

from collections.abc import Sequence
from typing import Any, ClassVar

from array_api_compat import device

from ..backend import Array, Backend
from ..data import as_array, as_count
from ..domains import stacked_if_mixed
from ..emissions import Emissions
from ..registry import namespace_of, owner, peek, public, register
from ..selection import resolve
from ..sparse import dense
from ..stays import check_changes, check_counts, diagonal_rounding, fit_durations_
from .abstract import AbstractHSMM, ForwardBackward, check_dists
from .softmax import SoftmaxTransitions
from .stored import StoredHMM


def _without_rounding(trans: Any) -> Any:
    """A copy with exact zeros, if the diagonal holds rounding of either sign. Fits keep those."""
    if isinstance(trans, SoftmaxTransitions):
        return trans
    try:
        matrix = as_array(stacked_if_mixed(dense(trans)), "trans")
    except (TypeError, ValueError):  # the check of any model's transitions says it better
        return trans
    values = peek(matrix)
    if values is None or values.shape != values.shape[:1] * 2 or values.ndim != 2:
        return trans
    diagonal = values.diagonal()
    if not diagonal.any() or not abs(diagonal).max() <= diagonal_rounding(diagonal):
        return trans
    xp = namespace_of(matrix)
    stays = xp.eye(len(values), dtype=xp.bool, device=device(matrix))
    cleaned = xp.where(stays, 0.0, matrix)
    if hasattr(trans, "tocsr"):
        return type(trans)(cleaned)
    # Lists set no precision.
    return cleaned.tolist() if isinstance(trans, list | tuple) and not owner(matrix) else cleaned


class HSMM(StoredHMM, AbstractHSMM):
    """A stay in state i lasts one step more than a draw from `dur_dists[i]`. Then the chain moves
    by `trans`, whose diagonal is zero.

    Results are exact unless `max_duration` leaves out the stays that are longer.
    """

    constraints: ClassVar[dict[str, str]] = StoredHMM.constraints | {"max_duration": "constant"}

    @public
    def __init__(
        self,
        init: Any,
        trans: Any,
        dists: Sequence[Any],
        dur_dists: Sequence[Any],
        *,
        max_duration: int | None = None,
    ) -> None:
        if isinstance(init, str):
            raise ValueError(
                "The init of an HSMM must be probabilities, of its first stay's state."
            )
        super().__init__(init, _without_rounding(trans), dists)
        if not isinstance(trans, SoftmaxTransitions):
            check_changes(dense(self.trans))
        self.dur_dists = check_dists(dur_dists, len(self.dists), "dur_dists")
        check_counts(self.dur_dists)
        for dist in self.dur_dists:
            register(type(dist))
        if max_duration is not None:
            self.max_duration = as_count(max_duration, "max_duration", least=1)

    def duration_distributions(self, control_seq: Array = None) -> Sequence[Any]:
        return self.dur_dists

    def distributions(self) -> list[Any]:
        return [*self.dists, *self.dur_dists]

    def join_emissions(self, backend: Backend, n_states: int) -> Emissions:
        return Emissions(backend, check_dists(self.dists, n_states))

    def fit_(
        self, fb: ForwardBackward, obs_seq: Array, control_seq: Array, seq_ends: Array
    ) -> None:
        super().fit_(fb, obs_seq, control_seq, seq_ends)
        fit_durations_(resolve(fb.gamma), self.dur_dists, fb._stay_counts)
