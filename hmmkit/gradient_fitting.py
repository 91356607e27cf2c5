"""Fitting a whole model at once, by the gradient of its log-likelihood plus its log-prior."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from . import tree
from .backend import Array
from .data import as_count
from .device_fitting import DevicePosterior, posterior_of, where_quicker
from .distributions.angles import check_radians
from .draws import as_generator
from .errors import gathering_notices
from .fit import Fit
from .known_states import read_known
from .memory import require_room
from .models import AbstractHMM
from .models.abstract import check_model
from .optimization.driver import Options, landscape_of, optimize
from .optimization.parameters import Parameters, as_floats, with_declared_floats
from .optimization.restrictions import Restrictions
from .posterior import Posterior
from .prepared import PreparedModel
from .problem import FOR_A_FIT, Problem, pose, read_controls
from .progress import Progress
from .registry import public, to_numpy
from .selection import resolve
from .unobserved import report_fitted_columns


@public
def fit_gradient(
    guess: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    state_seq: Any = None,
    fixed: Any = None,
    tied: Any = None,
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
    `state_seq`, `fixed` and `tied` are as in `baum_welch`.
    """
    options = Options(method, max_iterations, learning_rate).checked()
    check_model(guess)
    with gathering_notices():
        guess = _with_arrays(with_declared_floats(guess))
        problem = where_quicker(pose(guess, obs_seq, control_seq, seq_ends, max_duration))
        parameters = describe_model(guess, problem, Restrictions(fixed, tied))
        with_known_states(problem, state_seq)
        posterior = posterior_of(problem.model, parameters.build, parameters.free)
        fit = _fit(problem, parameters, posterior, options, batch_size, rng, progress)
        report_fitted_columns(problem.data, fit.hmm, obs_seq)
    return fit


@public
def fit_parameters(
    build: Callable[[Any], AbstractHMM],
    params: Any,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    state_seq: Any = None,
    fixed: Any = None,
    tied: Any = None,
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
    params, control_seq = as_floats(params), read_controls(control_seq)
    some_steps = obs_seq[:1] if isinstance(obs_seq, list | tuple) else obs_seq
    backend = resolve(params, some_steps, control_seq)
    parameters = Parameters(params, restrictions=Restrictions(fixed, tied))

    def model(*values: Array) -> AbstractHMM:
        return build(tree.map_leaves(backend.adopt, parameters.build(*values)))

    with gathering_notices():
        start = parameters.result(parameters.start, backend)
        problem = pose(build(start), obs_seq, control_seq, seq_ends, max_duration, backend=backend)
        with_known_states(problem, state_seq)
        posterior = Posterior(backend, model)
        fit = _fit(problem, parameters, posterior, options, batch_size, rng, progress)
        with backend.untracked()():
            fit = replace(fit, hmm=backend.adopt_all(build(fit.hmm)), params=fit.hmm)
        report_fitted_columns(problem.data, fit.hmm, obs_seq)
    return fit


def with_known_states(problem: Problem, state_seq: Any) -> None:
    problem.data.known_states = read_known(state_seq, problem.data.n_steps, problem.model.n_states)


def describe_model(hmm: AbstractHMM, problem: Problem, restrictions: Restrictions) -> Parameters:
    hmm = _with_arrays(with_declared_floats(hmm, to_fit=False))
    return Parameters(hmm, _undeclared_probabilities(hmm, problem), restrictions)


def _sums_to_one(values: Any) -> bool:
    array = to_numpy(values)
    return bool(array.ndim and array.size and array.min() >= 0 and np.allclose(array.sum(-1), 1))


def _with_arrays(guess: AbstractHMM) -> AbstractHMM:
    """Lists of probabilities as arrays, so that each can move as a whole."""
    made = copy.copy(guess)
    for name, value in tree.attributes(guess):
        if type(value) in (list, tuple) and tree.is_leaf(array := as_floats(value)):
            object.__setattr__(made, name, array if _sums_to_one(array) else value)
    return made


def _undeclared_probabilities(guess: AbstractHMM, problem: Problem) -> set[int]:
    """The leaves of a user's model that sum to 1, and that it cannot have otherwise."""
    if problem.model.ready_made:
        return set()
    (leaves, structure), found = tree.flatten(guess), set()
    for k, (leaf, pattern) in enumerate(zip(leaves, tree.patterns(structure))):
        if tree.is_float(leaf) and (pattern or _sums_to_one(leaf)):
            altered = tree.unflatten(structure, [*leaves[:k], leaf * 1.01, *leaves[k + 1 :]])
            try:
                with problem.backend.computing(), problem.backend.untracked()():
                    model = PreparedModel(problem.backend, altered, problem.data.control_seq)
                    trial = Problem(model, problem.data)
                    trial.recursions.loglikelihoods(trial.trellis)
            except ValueError:
                found.add(k)
    return found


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
    model = problem.model
    if not (model.built_in and backend.xp is np and model.families.streams):
        remedy = "Use baum_welch." if model.is_summarizable else "Fit a sample of the sequences."
        require_room(FOR_A_FIT, (data.n_steps, model.n_states), remedy, backend.precision)

    def batches() -> Iterator[tuple[Any, ...]]:
        if size >= n_sequences:
            yield ()
            return
        order = np.argsort(rng.random(n_sequences))
        for chosen in np.array_split(order, -(-n_sequences // size)):
            yield data.sample(chosen), len(chosen) / n_sequences

    bar = Progress(options.method.upper().replace("AUTO", "BFGS"), options.max_iterations, progress)
    copying = backend.copying_once if isinstance(posterior, DevicePosterior) else nullcontext
    with bar, backend.computing(), copying():
        emissions = model.emissions or model.emissions_under(data.controls_at(slice(0, 1)))
        check_radians(emissions.dists, data.values)
        start = parameters.values(parameters.start)
        if not np.isfinite(posterior.value(start, data)):
            with backend.untracked()():
                problem.check(problem.recursions.loglikelihoods(problem.trellis))
        landscape = landscape_of(
            parameters, *posterior.losses(data), backend.precision, data.n_steps
        )
        minimum = optimize(parameters, landscape, options, batches, lambda loss: bar.advance(-loss))
        loglikelihood = posterior.value(parameters.values(minimum.x), data, prior_weight=0.0)
    history = output.floats(-np.array(minimum.history))
    best = parameters.result(minimum.x, output)
    total, guess = output.adopt(np.float64(loglikelihood)), parameters.build(*start)
    origin = (guess, parameters.restrictions, parameters.probabilities)
    return Fit(best, history, minimum.converged, total, None, *origin)
