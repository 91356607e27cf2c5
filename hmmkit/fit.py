"""What the fitting calls return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .backend import Array
from .formatting import show


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Unpacks and indexes as `hmm, loglikelihood_evolution`, as in Julia."""

    hmm: Any
    # The objective, log-prior included, from that of the guess on.
    loglikelihood_evolution: Array
    converged: bool  # false if the iterations ran out, or progress stalled short of a maximum
    loglikelihood: Array  # of `hmm`, without the prior
    params: Any = None  # from `fit_parameters`

    def __iter__(self) -> Iterator[Any]:
        return iter((self.hmm, self.loglikelihood_evolution))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        fields = {
            "converged": self.converged,
            "iterations": self.loglikelihood_evolution.shape[0],
            "loglikelihood": round(float(self.loglikelihood), 6),
            "hmm": self.hmm,
        }
        return show("Fit", fields)
