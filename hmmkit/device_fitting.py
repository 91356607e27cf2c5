"""Fits on an accelerator, with at most one transfer each way for each evaluation."""

from collections.abc import Callable, Sequence

import numpy as np

from .backend import Array
from .data import Sequences
from .domains import unchecked
from .models import AbstractHMM
from .on_device import host_is_quicker
from .posterior import Posterior
from .prepared import PreparedModel, is_built_in
from .problem import Problem
from .registry import to_numpy
from .selection import default_backend
from .transforms import table_gradients


def where_quicker(problem: Problem) -> Problem:
    """On the host, if each E-step would go there anyway. Then the data are copied only once."""
    backend, model, data = problem.backend, problem.model, problem.data
    special = model.semi_markov or model.chain.pattern is not None
    if backend.on_cpu or not (special and backend.kernels and model.travels_whole):
        return problem
    with backend.computing(), backend.untracked()():
        if not host_is_quicker(problem.trellis, wants_path=False):
            return problem
    host = default_backend(backend.precision)
    here = PreparedModel(host, backend.gather(model.hmm), data.control_seq, model.output)
    return Problem(here, data.like(host, *data.arrays, data.all_ends))


class DevicePosterior(Posterior):
    """For hmmkit's own models, which the host can check without asking the device."""

    def _checked(self, arrays: Sequence[Array], data: Sequences) -> PreparedModel:
        host = default_backend(data.backend.precision, data.backend.kernels)
        return PreparedModel(host, self.build(*arrays), data.control_seq)

    def value(self, arrays: Sequence[Array], data: Sequences, prior_weight: float = 1.0) -> float:
        model = self._checked(arrays, data)
        with data.backend.untracked()():
            problem = Problem(model.on(data.backend), data)
            total = to_numpy(problem.recursions.loglikelihoods(problem.trellis)).sum(dtype=float)
        return float(total + prior_weight * to_numpy(model.log_prior()))

    def with_gradient(
        self, arrays: Sequence[Array], data: Sequences, prior_weight: float = 1.0
    ) -> tuple[float, list[Array]]:
        if is_built_in(self.build(*arrays)):  # their gradients follow from the E-step's sums
            return super().with_gradient(arrays, data, prior_weight)
        self._checked(arrays, data)
        with unchecked():
            chain, outputs, pull = self._linearize(arrays, data)
            recursions, tables = self._on_fastest(chain, outputs, data)
            total, *weights = table_gradients(recursions, chain, tables, data.n_steps)
        slopes, (total, prior) = data.backend.pull_and_gather(
            pull, (*weights, np.array(prior_weight)), (total, outputs[-1])
        )
        value = float(total) + (prior_weight * float(prior) if prior_weight else 0.0)
        return value, slopes if np.isfinite(value) else [np.zeros(np.shape(a)) for a in arrays]


def posterior_of(
    model: PreparedModel, build: Callable[..., AbstractHMM], direct: Sequence[int]
) -> Posterior:
    """For models of the same form as this one, whose leaves `direct` are varied."""
    backend = model.backend
    on_device = not backend.on_cpu and backend.differentiates and model.travels_whole
    return (DevicePosterior if on_device else Posterior)(backend, build, direct)
