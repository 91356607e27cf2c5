"""Stepwise EM: a fit that learns from each batch as it comes, and keeps none."""

from numbers import Real
from typing import Any

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..distributions import Poisson
from ..distributions.moments import Moments, Statistics
from ..e_step import Summary, require_summarizable, summarize
from ..errors import gathering_notices
from ..learner import Learner
from ..models import AbstractHMM
from ..models.abstract import check_model
from ..models.regression import RegressionEmissions
from ..optimization.parameters import constraints_of, with_declared_floats, with_scipy
from ..prepared import PreparedModel
from ..problem import pose
from ..quoting import quote
from ..registry import public, to_numpy
from ..selection import copied
from .parts import is_empty


def _lines_of(model: PreparedModel) -> Array:
    """(N, 1 + K): each state's intercept and coefficients. None unless they are regressions."""
    if not isinstance(model.emissions, RegressionEmissions):
        return None
    lines = [(getattr(dist, "intercept", 0.0), dist.coeffs) for dist in model.emissions.dists]
    return np.array([np.append(*map(to_numpy, line)) for line in lines], np.float64)


def _about_other_lines(summary: Summary, change: Array) -> Summary:
    """A regression's moments are of its residual and its controls, and the residual has changed."""
    ((total, means, scatter),) = summary.statistics
    basis = np.tile(np.eye(change.shape[1]), (len(change), 1, 1))
    basis[:, 0, 1:] = -change[:, 1:]
    means = np.matvec(basis, means)
    means[:, 0] -= change[:, 0]
    moments = Moments(total, means, basis @ scatter @ basis.mT)
    return summary._replace(statistics=Statistics([moments]))


class StepwiseEM:
    """Fits a copy of `guess` to a running average of the sufficient statistics of batches.

    Batch k, counting from 1, gets a share of `k ** -decay`. The fit converges for a `decay` above
    0.5 and up to 1, where all batches count alike. Below that it follows data that drift.
    """

    decay: float
    hmm: Any  # the fit so far
    n_batches: int
    n_steps: int
    _guessed: list[Array]

    @public
    def __init__(self, guess: AbstractHMM, *, decay: float = 0.6) -> None:
        check_model(guess)
        if not isinstance(decay, Real) or not 0 <= decay <= 1:
            raise ValueError(f"decay must be between 0 and 1, not {quote(decay)}.")
        self.decay = float(decay)
        self.hmm = copied(with_declared_floats(guess, to_fit=False))
        self.n_batches = self.n_steps = 0
        self._guessed = [np.array(to_numpy(leaf)) for leaf in tree.flatten(self.hmm)[0]]
        self._summary: Summary | None = None
        self._lines: Array = None  # of regressions: those that `_summary` has the residuals of

    @public
    def update(
        self,
        obs_seq: Any,
        control_seq: Any = None,
        *,
        seq_ends: Any = None,
        max_duration: int | None = None,
    ) -> float:
        """Learn from some whole sequences, and return their log-likelihood from before that.

        `hmm` becomes a new model. If there is an error, nothing changes.
        """
        if is_empty(obs_seq, control_seq, seq_ends):
            return 0.0
        posed = pose(self.hmm, obs_seq, control_seq, seq_ends, max_duration)
        require_summarizable(posed.model, "Stepwise EM")
        if not posed.has_values():
            raise TypeError("Stepwise EM cannot be traced. Call it outside jit, grad and vmap.")
        data, backend, k = posed.data, posed.backend, self.n_batches
        with gathering_notices(), backend.computing():
            learner = Learner(self.hmm, data)
            summary = batch = learner.run(summarize)
            lines = _lines_of(learner.model)
            if self._summary is not None:
                # The newest batch keeps its own weight, so a prior meets counts of the right size.
                kept = ((k + 1) ** self.decay - 1) / k**self.decay
                earlier = self._summary.discounted(kept)
                if lines is not None:
                    earlier = _about_other_lines(earlier, lines - self._lines)
                summary = earlier + batch
            learner.maximize(summary)
            hmm = self._with_room_for_surprises(
                learner.hmm, self.n_steps + data.n_steps, posed.output
            )
        self.hmm, self._summary, self._lines = hmm, summary, lines
        self.n_batches, self.n_steps = k + 1, self.n_steps + data.n_steps
        return float(batch.loglikelihood)

    def _with_room_for_surprises(self, hmm: Any, n_steps: int, output: Backend) -> Any:
        """What no batch has shown yet may be in the next, and EM could never bring it back.

        So a probability or a rate that reaches its limit keeps one step's worth of the guess.
        """
        leaves, structure = tree.flatten(hmm)
        described = zip(leaves, self._guessed, constraints_of(structure), tree.patterns(structure))
        for k, (leaf, guess, (constraint, holders), pattern) in enumerate(described):
            if constraint.startswith("probabilit") or issubclass(holders[-1], Poisson):
                value: Array = to_numpy(leaf)
                at_limit = (value == 0) | ((value == 1) & (constraint == "probability"))
                if (at_limit & (value != guess)).any():
                    value = np.where(at_limit, value + (guess - value) / (n_steps + 1), value)
                    if pattern:
                        value = value / pattern.row_sums(value)[pattern.sources]
                    elif constraint == "probabilities":
                        value = value / value.sum(axis=-1, keepdims=True)
                    leaves[k] = value[()]
        return with_scipy(output.adopt_all(tree.unflatten(structure, leaves)))

    def __repr__(self) -> str:
        return f"StepwiseEM(decay={self.decay}, n_batches={self.n_batches}, hmm={self.hmm!r})"
