"""Baum-Welch: expectation-maximisation for hidden Markov models."""

import copy
import math
from contextlib import nullcontext
from numbers import Real
from typing import Any

import numpy as np

from . import tree
from .backend import Array
from .data import Sequences, as_count
from .distributions.floors import FLOOR, SpreadFloor
from .e_step import forward_backward_of
from .errors import CollapseWarning, ImpossibleDataError, gathering_notices
from .fit import Fit
from .gradient_fitting import fit_gradient, with_known_states
from .holding import Holding
from .models import AbstractHMM
from .models.abstract import check_model
from .models.stored import StoredHMM
from .optimization.restrictions import Restrictions
from .prepared import PreparedModel
from .problem import Problem, pose
from .progress import Progress
from .registry import public, to_numpy
from .selection import running_on
from .sparse import SparseMatrix, dense
from .trellis import Expectations


@public
def baum_welch(
    guess: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    state_seq: Any = None,
    fixed: Any = None,
    tied: Any = None,
    atol: float = 1e-5,
    max_iterations: int = 100,
    loglikelihood_increasing: bool = True,
    progress: bool | None = None,
) -> Fit:
    """Fit a copy of `guess` by maximum likelihood, or to the posterior mode if it has a prior.

    Each iteration scores the model, records the score and updates the model. The fit stops once
    the score gains less than `atol`, or after `max_iterations`. A fall beyond `atol` and rounding
    means a faulty `fit_`, and raises an error unless `loglikelihood_increasing` is false or a
    state has collapsed.

    `state_seq` gives the states that are known, with -1 for the others. `fixed` names parameters
    to hold, such as "init" or "trans[0, 1]", and `tied` those to keep equal, such as "sigma".
    Where there is no M-step for that, or the model has no `fit_`, `fit_gradient` does the fitting,
    in up to ten of its steps for each iteration allowed.
    `progress` shows a bar: by default after a second, in a terminal or a notebook.
    """
    max_iterations = as_count(max_iterations, "max_iterations")
    if not isinstance(atol, Real) or math.isnan(atol):
        raise ValueError(f"atol must be a number, not {atol!r}.")
    check_model(guess)
    restrictions = Restrictions(fixed, tied)
    holding = Holding(guess, restrictions) if restrictions else None
    if type(guess).fit_ is AbstractHMM.fit_ or (holding and not holding.is_exact):
        options = {"seq_ends": seq_ends, "max_duration": max_duration, "state_seq": state_seq}
        options |= {"max_iterations": 10 * max_iterations, "progress": progress}
        return fit_gradient(guess, obs_seq, control_seq, fixed=fixed, tied=tied, **options)
    guess = holding.guess if holding else guess
    posed = pose(guess, obs_seq, control_seq, seq_ends, max_duration)
    with_known_states(posed, state_seq)
    if not posed.has_values():
        raise TypeError(
            "baum_welch stops on the values that it finds, so it cannot be traced. Call it "
            "outside jit, grad and vmap."
        )
    data, backend, output = posed.data, posed.backend, posed.output
    history: list[float] = []
    converged = False

    bar = Progress("Baum-Welch", max_iterations, progress)
    with gathering_notices() as notices, bar, backend.computing():
        learner = _Learner(guess, data)
        for iteration in range(max_iterations):
            comparable = iteration > 0 and not learner.has_dropped_moves()
            history.append(learner.improve())
            if holding:
                learner.restart(holding.restored(learner.hmm))
            bar.advance(history[-1])
            if not comparable:
                continue
            gain = history[-1] - history[-2]
            # A floored covariance is ill-conditioned, which magnifies rounding.
            collapsed = CollapseWarning in notices.values()
            magnified = FLOOR**-2 if collapsed else 64
            rounding = magnified * learner.floor.eps * (abs(history[-1]) + data.n_steps)
            fell = gain < -(max(atol, 0) + rounding)
            if fell and loglikelihood_increasing and not collapsed:
                raise RuntimeError(
                    f"The log-likelihood decreased from {history[-2]:.10g} to {history[-1]:.10g} "
                    f"at iteration {iteration}. Check that each fit_ maximises its weighted "
                    "likelihood plus any log_prior, or pass loglikelihood_increasing=False."
                )
            if gain < atol:
                converged = not fell
                break
        loglikelihood = output.adopt(np.float64(learner.score()))
    hmm = learner.hmm if output is backend else output.adopt_all(learner.hmm)
    return Fit(
        hmm, output.floats(np.array(history)), converged, loglikelihood, None, guess, restrictions
    )


def _apart(dists: Any) -> Any:
    """Copied one by one, a distribution listed for several states becomes several."""
    return [*map(_apart, dists)] if type(dists) is list else copy.deepcopy(dists)


class _Learner:
    """The working copy of a model, and one iteration on it."""

    def __init__(self, guess: AbstractHMM, data: Sequences) -> None:
        self.data, self.backend, self.floor = data, data.backend, SpreadFloor(data)
        adopted: Any = tree.map_leaves(self.backend.detached, guess)
        lists = (
            [vars(adopted).get(name, []) for name in ("dists", "dur_dists")]
            if isinstance(adopted, StoredHMM)
            else []
        )
        self.hmm: Any = copy.deepcopy(adopted, {id(dists): _apart(dists) for dists in lists})
        self.previous_trans: Array = None
        self.problem = self._pose(self.hmm)

    def _pose(self, hmm: AbstractHMM) -> Problem:
        with self.backend.untracked()():
            return Problem(PreparedModel(self.backend, hmm, self.data.control_seq), self.data)

    def restart(self, hmm: AbstractHMM) -> None:
        self.hmm = tree.map_leaves(self.backend.detached, hmm)
        self.problem = self._pose(self.hmm)

    def has_dropped_moves(self) -> bool:
        """Under a prior below 1, a move that reaches zero takes its term out of the objective."""
        return self.previous_trans is not None and bool(self._dropped().any())

    def _dropped(self) -> Array:
        return (self.previous_trans > 0) & (to_numpy(dense(self.hmm.trans)) == 0)

    def _run(self, recursion: Any) -> tuple[Problem, Any, float]:
        problem = self.problem
        with self.backend.untracked()():
            result = recursion(problem)
        loglikelihoods = result.loglikelihoods if isinstance(result, Expectations) else result
        try:
            problem.check(loglikelihoods)
        except ImpossibleDataError:
            if not self.has_dropped_moves():
                raise
            # The prior removed every route to some step, so those moves stay as they were.
            kept = np.where(self._dropped(), self.previous_trans, 0)
            kept += to_numpy(dense(self.hmm.trans)) * (1 - kept.sum(axis=1, keepdims=True))
            self.hmm.trans, pattern = self.backend.asarray(kept), problem.model.chain.pattern
            if pattern is not None:
                self.hmm.trans = SparseMatrix(
                    pattern, kept[pattern.sources, pattern.targets]
                ).to_scipy()
            self.problem = self._pose(self.hmm)
            return self._run(recursion)
        return problem, result, float(np.add.reduce(to_numpy(loglikelihoods), 0, np.float64))

    def score(self) -> float:
        return self._run(lambda problem: problem.recursions.loglikelihoods(problem.trellis))[2]

    def _expect(self, problem: Problem) -> Expectations:
        model, trellis = problem.model, problem.trellis
        self.chain = trellis.chain
        closed = model.ready_made and (model.is_plain or model.period)
        streams = closed and model.emissions is not None and model.emissions.streams
        return problem.recursions.expect(trellis, problem.summarize if streams else None)

    def improve(self) -> float:
        """Update the model, and return its objective from before."""
        hmm, data, backend = self.hmm, self.data, self.backend
        problem, expected, loglikelihood = self._run(self._expect)
        objective = loglikelihood + float(to_numpy(problem.model.log_prior()))
        if not math.isfinite(objective):
            raise ValueError(f"log_prior returned {objective - loglikelihood}; it must be finite.")
        if getattr(hmm, "trans_prior", None) is not None:
            self.previous_trans = np.array(to_numpy(dense(hmm.trans)))

        if expected.gamma is None:
            hmm.fit_chain_(backend, expected.init_counts, expected.transition_counts)
            chain = problem.model.chain
            trans = backend.asarray(hmm.trans.data) if chain.pattern else hmm.trans
            problem.model.chain = chain.with_arrays(backend.floats(hmm.initialization()), trans)
            problem.model.families.update(expected.statistics, self.floor)
        else:
            simple = problem.model.ready_made and problem.model.is_plain
            before = hmm if simple else copy.deepcopy(hmm)  # `fit_` may read xi after editing
            with backend.untracked()():
                fb = forward_backward_of(problem, self.chain, expected, lambda: self._pose(before))
            with running_on(backend) if problem.model.ready_made else nullcontext():
                hmm.fit_(fb, *(data.select(a, slice(None)) for a in data.arrays), data.seq_ends)
            self.restart(hmm)
        return objective
