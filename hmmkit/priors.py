"""Priors on the transition matrix."""

from typing import Any

import numpy as np

from .backend import Array
from .domains import POSITIVE
from .formatting import show
from .registry import public, to_numpy
from .selection import resolve


def is_transition_prior(thing: Any) -> bool:
    return hasattr(thing, "mode") and hasattr(thing, "check")


class DirichletPrior:
    """Each row of `trans` is Dirichlet. `alpha` is one number, or a matrix shaped like `trans`.

    Baum-Welch then finds the posterior mode. Moves of probability zero stay at zero, and are left
    out of the log-density, where they would be infinite.
    """

    @public
    def __init__(self, alpha: Any) -> None:
        self.alpha = POSITIVE.accept(alpha, "DirichletPrior's alpha", extra_axes=2)

    def check(self, n_states: int) -> None:
        shape = tuple(np.shape(self.alpha))
        if shape not in ((), (n_states, n_states)):
            raise ValueError(
                f"trans_prior's alpha has shape {shape}, but it must be a number or have the shape "
                f"of trans, {(n_states, n_states)}."
            )
        POSITIVE.check(self.alpha, "trans_prior.alpha")

    def logdensityof(self, trans: Array) -> Array:
        backend = resolve(self, trans)
        xp, trans = backend.xp, backend.floats(trans)
        alpha = xp.broadcast_to(backend.floats(self.alpha), trans.shape)
        constant = xp.sum(backend.gammaln(xp.sum(alpha, axis=1))) - xp.sum(backend.gammaln(alpha))
        return constant + xp.sum((alpha - 1) * xp.log(xp.where(trans > 0, trans, 1.0)))

    def gradient(self, trans: Array) -> Array:
        """Of `logdensityof`, from a NumPy array."""
        return np.where(trans > 0, (to_numpy(self.alpha) - 1) / np.where(trans > 0, trans, 1), 0)

    def mode(self, counts: Array, trans: Array) -> Array:
        """The next `trans`, up to the sum of each row, from NumPy arrays."""
        return np.where(trans > 0, np.maximum(counts + (to_numpy(self.alpha) - 1), 0), 0)

    def __repr__(self) -> str:
        return show("DirichletPrior", {"alpha": self.alpha})
