"""Stick-breaking as a prior on the transition matrix."""

from typing import Any

import numpy as np

from ..backend import Array
from ..domains import NONNEGATIVE, POSITIVE
from ..formatting import show
from ..registry import public, to_numpy
from ..selection import resolve
from .construction import break_sticks, tails


def _pieces(xp: Any, trans: Array) -> tuple[Array, Array]:
    """Marks the entries that are broken off a row's stick, and the one that is its remainder."""
    allowed = trans > 0
    n_left = tails(xp, xp.astype(allowed, trans.dtype))
    return allowed & (n_left > 1), allowed & (n_left == 1)


class StickBreakingPrior:
    """Each row of `trans` is a broken stick, which favours moves into the first few states.

    `stickiness` counts as that many more stays in each state. The density is that of the logits
    of the shares, up to a constant, so it is bounded for any `concentration`. Moves of probability
    zero stay at zero, and the stick is broken among the others.
    """

    @public
    def __init__(self, concentration: Any, stickiness: Any = 0.0) -> None:
        self.concentration = POSITIVE.accept(concentration, "StickBreakingPrior's concentration")
        stickiness = 0.0 if stickiness is None else stickiness
        self.stickiness = NONNEGATIVE.accept(stickiness, "StickBreakingPrior's stickiness")

    def check(self, n_states: int) -> None:
        POSITIVE.check(self.concentration, "trans_prior.concentration")
        NONNEGATIVE.check(self.stickiness, "trans_prior.stickiness")

    def logdensityof(self, trans: Array) -> Array:
        backend = resolve(self, trans)
        xp, trans = backend.xp, backend.floats(trans)
        broken, last = _pieces(xp, trans)
        log_trans = xp.log(xp.where(trans > 0, trans, 1.0))
        log_shares = log_trans - xp.log(xp.where(broken, tails(xp, trans), 1.0))
        return (
            xp.sum(xp.where(broken, log_shares, 0.0))
            + backend.floats(self.concentration) * xp.sum(xp.where(last, log_trans, 0.0))
            + backend.floats(self.stickiness) * xp.sum(xp.linalg.diagonal(log_trans))
        )

    def _pseudocounts(self, broken: Array, last: Array) -> Array:
        """The concentration acts as moves into the remainder."""
        stays = to_numpy(self.stickiness) * np.eye(len(last)) * (broken | last)
        return to_numpy(self.concentration) * last + stays

    def gradient(self, trans: Array) -> Array:
        """Of `logdensityof`, from a NumPy array."""
        broken, last = _pieces(np, trans)
        through_tails = np.cumsum(broken / np.where(broken, tails(np, trans), 1), axis=1)
        powers = broken + self._pseudocounts(broken, last)
        return powers / np.where(trans > 0, trans, 1) - through_tails

    def mode(self, counts: Array, trans: Array) -> Array:
        """The next `trans`, from NumPy arrays."""
        broken, last = _pieces(np, trans)
        counts = counts + self._pseudocounts(broken, last)
        taken, passed = (counts + broken)[:, :-1], tails(np, counts)[:, 1:]
        total = np.where(taken + passed > 0, taken + passed, 1)
        rows = break_sticks(np, taken / total, passed / total, normalize=False)
        # Libraries differ on subnormal numbers, whose logarithms would count here.
        return np.where(rows > np.finfo(np.result_type(trans, 1.0)).tiny, rows, 0)

    def __repr__(self) -> str:
        return show("StickBreakingPrior", vars(self))
