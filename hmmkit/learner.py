"""The working copy of a model in a fit by EM, and one iteration on it."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from . import tree
from .backend import Array
from .data import Sequences
from .distributions.compound import Compound
from .distributions.floors import SpreadFloor
from .domains import unchecked
from .e_step import Summary, forward_backward_of, score, summarize, tallying
from .errors import ImpossibleDataError
from .models import AbstractHMM
from .models.logit_fit import MoveRegression
from .models.stored import StoredHMM
from .prepared import PreparedModel, is_own
from .problem import Problem
from .registry import to_numpy
from .selection import default_backend, running_on
from .sparse import SparseMatrix, dense
from .stays import fit_durations_
from .streaming.partitions import PartitionedData


def _apart(dists: Any) -> Any:
    """Copied one by one, a distribution listed for several states becomes several."""
    if type(dists) is list:
        return [*map(_apart, dists)]
    dist = copy.deepcopy(dists)
    if isinstance(dist, Compound):
        dist.separate_(set())
    return dist


def working_copy(guess: Any) -> Any:
    names = ("dists", "dur_dists") if isinstance(guess, StoredHMM) else ()
    lists = (vars(guess).get(name, []) for name in names)
    return copy.deepcopy(guess, {id(dists): _apart(dists) for dists in lists})


class Learner:
    def __init__(self, guess: AbstractHMM, data: Sequences | PartitionedData) -> None:
        self.data, self.backend, self.floor = data, data.backend, SpreadFloor(data)
        if not self.backend.on_cpu and is_own(guess):
            # The M-step is small, so the model stays on the host and is sent for each E-step.
            host = default_backend(self.backend.precision, self.backend.kernels)
            on_host = self.backend.gather(guess)
            if PreparedModel(host, on_host, data.control_seq).travels_whole:
                self.backend, guess = host, on_host
        self.sends_model = self.backend is not data.backend
        self.previous_trans: Array = None
        self.regression: MoveRegression | None = None
        with unchecked():  # the guess has been posed already
            self._start_from(working_copy(tree.map_leaves(self.backend.detached, guess)))

    def iterating(self) -> AbstractContextManager[Any]:
        """Surrounds the iterations, so that what they share goes to the device once."""
        return self.data.backend.copying_once() if self.sends_model else nullcontext()

    def _prepare(self, hmm: AbstractHMM) -> PreparedModel:
        with self.backend.untracked()():
            return PreparedModel(self.backend, hmm, self.data.control_seq)

    def _start_from(self, hmm: AbstractHMM) -> None:
        self.hmm: Any = hmm
        self.model = self._prepare(hmm)

    def restart(self, hmm: AbstractHMM) -> None:
        self._start_from(tree.map_leaves(self.backend.detached, hmm))

    def has_dropped_moves(self) -> bool:
        """Under a prior below 1, a move that reaches zero takes its term out of the objective."""
        return self.previous_trans is not None and bool(self._dropped().any())

    def _dropped(self) -> Array:
        return (self.previous_trans > 0) & (to_numpy(dense(self.hmm.trans)) == 0)

    def run(self, job: Callable[[Problem], Any]) -> Any:
        data, model = self.data, self.model
        try:
            with data.backend.untracked()():
                if not isinstance(data, Sequences):
                    return data.total(job, self.hmm)
                return job(Problem(model.on(data.backend) if self.sends_model else model, data))
        except ImpossibleDataError:
            if not self.has_dropped_moves():
                raise
        # The prior removed every route to some step, so those moves stay as they were.
        kept = np.where(self._dropped(), self.previous_trans, 0)
        kept += to_numpy(dense(self.hmm.trans)) * (1 - kept.sum(axis=1, keepdims=True))
        self.hmm.trans, pattern = self.backend.asarray(kept), self.model.chain.pattern
        if pattern is not None:
            values = kept[pattern.sources, pattern.targets]
            self.hmm.trans = SparseMatrix(pattern, values).to_scipy()
        self._start_from(self.hmm)
        return self.run(job)

    def score(self) -> float:
        return float(self.run(score))

    def _objective(self, loglikelihood: float) -> float:
        objective = loglikelihood + float(to_numpy(self.model.log_prior()))
        if not math.isfinite(objective):
            raise ValueError(f"log_prior returned {objective - loglikelihood}; it must be finite.")
        if getattr(self.hmm, "trans_prior", None) is not None:
            self.previous_trans = np.array(to_numpy(dense(self.hmm.trans)))
        return objective

    def improve(self) -> float:
        """Update the model, and return its objective from before."""
        if not (self.model.is_summarizable or self.sends_model):
            return self._improve_by_fit_()
        summary = self.run(summarize)
        objective = self._objective(float(summary.loglikelihood))
        self.maximize(summary)
        return objective

    def maximize(self, summary: Summary) -> None:
        hmm, model, backend, chain = self.hmm, self.model, self.backend, self.model.chain
        hmm.fit_chain_(backend, summary.init_counts, summary.transition_counts)
        model.families.update(summary.statistics, self.floor)
        if model.semi_markov:
            with running_on(backend), backend.untracked()():
                fit_durations_(backend, hmm.dur_dists, summary.duration_counts)
        if model.semi_markov or not model.families.updates_itself:
            self._start_from(hmm)
        else:
            trans = backend.asarray(hmm.trans.data) if chain.pattern else hmm.trans
            model.chain = chain.with_arrays(backend.floats(hmm.initialization()), trans)

    def _expect(self, problem: Problem) -> Any:
        """Softmax transitions are tallied on the way, which saves their `fit_` a second E-step."""
        trellis = problem.trellis._replace(wants_gradient=False)
        if problem.model.ready_made and problem.model.chain.trans is None:
            self.regression = self.regression or self.hmm.trans.regression(problem.data)
            trellis = tallying(problem.backend, trellis, self.regression.tally)
        expected = problem.recursions.expect(trellis)
        loglikelihood = problem.total(expected.loglikelihoods)
        if self.regression:
            self.regression.sums = expected.transition_counts
            expected = expected._replace(transition_counts=self.regression.sums[0])
        return problem, trellis.chain, expected, loglikelihood

    def _improve_by_fit_(self) -> float:
        problem, chain, expected, loglikelihood = self.run(self._expect)
        objective = self._objective(loglikelihood)
        hmm, model, data = self.hmm, self.model, problem.data
        simple = model.ready_made and (model.is_plain or self.regression)
        before = hmm if simple else copy.deepcopy(hmm)  # `fit_` may read xi after editing

        def again() -> Problem:
            return Problem(self._prepare(before), data)

        with self.backend.untracked()():
            fb = forward_backward_of(problem, chain, expected, again)
            fb._regression = self.regression
        with running_on(self.backend) if model.ready_made else nullcontext():
            hmm.fit_(fb, *(data.select(a, slice(None)) for a in data.arrays), data.seq_ends)
        self.restart(hmm)
        return objective
