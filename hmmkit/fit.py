"""What the fitting calls return."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .backend import Array
from .errors import held_notices
from .formatting import show
from .optimization.parameters import Parameters, with_declared_floats
from .optimization.restrictions import Restrictions


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Unpacks and indexes as `hmm, loglikelihood_evolution`, as in Julia."""

    hmm: Any
    # The objective, log-prior included, from that of the guess on.
    loglikelihood_evolution: Array
    converged: bool  # false if the iterations ran out, or progress stalled short of a maximum
    loglikelihood: Array  # of `hmm`, without the prior
    params: Any = None  # from `fit_parameters`
    # Where it started. Its zeros, and what was fixed or tied, are no parameters of the fit.
    guess: Any = None
    restrictions: Restrictions = field(default_factory=Restrictions)
    probabilities: frozenset[int] = frozenset()  # its leaves that are so, though not declared

    @property
    def parameters(self) -> Parameters:
        with held_notices():
            start = self.hmm if self.guess is None else self.guess
            start = with_declared_floats(start) if self.params is None else start
        return Parameters(start, self.probabilities, self.restrictions)

    @property
    def n_parameters(self) -> int:
        """How many were free, for AIC and BIC. A row of N probabilities counts N - 1."""
        return int((~self.parameters.redundant).sum())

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
