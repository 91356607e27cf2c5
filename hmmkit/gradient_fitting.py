"""Fitting a whole model at once, by the gradient of its log-likelihood plus its log-prior."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import tree
from .backend import Array
from .data import as_array, as_count
from .errors import gathering_notices
from .fit import Fit
from .models import AbstractHMM
from .optimization.driver import Options, optimize
from .optimization.parameters import Parameters, as_floats, with_declared_floats
from .posterior import Posterior
from .prepared import check_model
from .problem import Problem, pose
from .progress import Progress
from .registry import public
from .sampling import as_generator
from .selection import resolve


@public
def fit_gradient(
    guess: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    method: str = "auto",
    max_iterations: int = 1000,
    learning_rate: float = 0.05,
    batch_size: int | None = None,
    rng: Any = 0,
    progress: bool | None = None,
) -> Fit:
    """Fit every free parameter of a copy of `guess`. Constraints hold, and exact zeros stay zero.

    `method` is "bfgs", "lbfgs", "adam", or "auto" for the first or second by size. Adam takes a
    `learning_rate`, and with `batch_size` steps on that many sequences at a time, drawn by `rng`.
    """
    options = Options(method, max_iterations, learning_rate).checked()
    check_model(guess)
    with gathering_notices():
        guess = with_declared_floats(guess)
        problem = pose(guess, obs_seq, control_seq, seq_ends)
        parameters = Parameters(guess)
        posterior = Posterior(problem.backend, parameters.build, parameters.free)
        return _fit(problem, parameters, posterior, options, batch_size, rng, progress)


@public
def fit_parameters(
    build: Callable[[Any], AbstractHMM],
    params: Any,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    method: str = "auto",
    max_iterations: int = 1000,
    learning_rate: float = 0.05,
    batch_size: int | None = None,
    rng: Any = 0,
    progress: bool | None = None,
) -> Fit:
    """Fit `build(params)`, where `params` is an array or a dict of them, and any values will do.

    A step at which `build` raises a `ValueError`, or the data are impossible, is backed out of.
    The options are those of `fit_gradient`, and the fit has the best `.params`.
    """
    options = Options(method, max_iterations, learning_rate).checked()
    params, obs_seq = as_floats(params), as_array(obs_seq, "obs_seq")
    backend = resolve(params, obs_seq, control_seq if tree.is_leaf(control_seq) else None)
    parameters = Parameters(params)

    def model(*values: Array) -> AbstractHMM:
        return build(tree.map_leaves(backend.adopt, parameters.build(*values)))

    with gathering_notices():
        start = parameters.result(parameters.start, backend)
        problem = pose(build(start), obs_seq, control_seq, seq_ends, backend=backend)
        posterior = Posterior(backend, model)
        fit = _fit(problem, parameters, posterior, options, batch_size, rng, progress)
    with backend.untracked()():
        return replace(fit, hmm=backend.adopt_all(build(fit.hmm)), params=fit.hmm)


def _fit(
    problem: Problem,
    parameters: Parameters,
    posterior: Posterior,
    options: Options,
    batch_size: int | None,
    rng: Any,
    progress: bool | None,
) -> Fit:
    """A fit whose `hmm` is the object that `parameters` describe."""
    data, backend, output = problem.data, problem.backend, problem.output
    if batch_size is not None and options.method != "adam":
        raise ValueError('batch_size is for method="adam"; the other methods need all the data.')
    n_sequences, rng = len(data.seq_ends), as_generator(rng)
    size = n_sequences if batch_size is None else as_count(batch_size, "batch_size", least=1)

    def batches() -> Iterator[tuple[Any, ...]]:
        if size >= n_sequences:
            yield ()
            return
        order = np.argsort(rng.random(n_sequences))
        for chosen in np.array_split(order, -(-n_sequences // size)):
            yield data.sample(chosen), len(chosen) / n_sequences

    def with_gradient(values: Sequence[Array], batch: Any = data, share: float = 1.0) -> Any:
        value, gradients = posterior.with_gradient(values, batch, prior_weight=share)
        return -value, [-gradient for gradient in gradients]

    bar = Progress(options.method.upper().replace("AUTO", "BFGS"), options.max_iterations, progress)
    with bar, backend.computing():
        start = parameters.values(parameters.start)
        if not np.isfinite(posterior.value(start, data)):
            with backend.untracked()():
                problem.check(problem.recursions.loglikelihoods(problem.trellis))
        minimum = optimize(
            parameters,
            lambda values: -posterior.value(values, data),
            with_gradient,
            backend.precision,
            options,
            data.n_steps,
            batches,
            lambda value: bar.advance(-value),
        )
        loglikelihood = posterior.value(parameters.values(minimum.x), data, prior_weight=0.0)
    history = output.floats(-np.array(minimum.history))
    best = parameters.result(minimum.x, output)
    return Fit(best, history, minimum.converged, output.adopt(np.float64(loglikelihood)))
