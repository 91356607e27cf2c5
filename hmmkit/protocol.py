"""The three verbs, `logdensityof`, `rand` and `fit_`, for distributions and for models."""

from typing import Any

import numpy as np

from . import tree
from .backend import Array
from .chains import as_matrices
from .data import Sequences, Stretch, as_array, as_count
from .distributions import Family
from .distributions.compound import Compound, Group
from .distributions.floors import SpreadFloor
from .domains import NONNEGATIVE
from .draws import as_generator, draw
from .emissions import Emissions, compounds, inherits
from .errors import gathering_notices
from .inference import total_loglikelihood
from .lags import MissingControls, may_lack_controls
from .memory import require_room
from .models import AbstractHMM, ControlBoundEmission, ControlledEmission
from .models.abstract import check_model
from .models.controlled import bind, fit_controlled_
from .models.regression import Regression
from .objects import as_objects, takes_objects
from .priors import is_transition_prior
from .problem import pose
from .registry import owner, public
from .sampling import sample_model
from .selection import resolve
from .stack import Stack
from .streaming.partitions import PartitionedData, as_partitions
from .unobserved import report_weighted_columns


@public
def logdensityof(
    hmm: Any,
    obs_seq: Any = None,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
) -> Array:
    """For a model: the log-likelihood over all sequences, or with no data its log-prior.

    Impossible data score -inf. For a distribution: the log-density of each step.
    """
    if not isinstance(hmm, AbstractHMM) and hasattr(hmm, "logdensityof"):
        if is_transition_prior(hmm):
            return hmm.logdensityof(as_matrices(obs_seq))
        if inherits(hmm, "logdensityof") or compounds(hmm, "logdensityof"):
            return stacked_logdensityof(hmm, obs_seq)
        return _score_steps(hmm, obs_seq, stacked=False, control_seq=control_seq)
    if obs_seq is None:
        check_model(hmm)
        backend = resolve(hmm)
        return backend.adopt(backend.floats(tree.map_leaves(backend.adopt, hmm).log_prior()))
    if partitions := as_partitions(obs_seq, control_seq, seq_ends):
        return _total_over(PartitionedData(hmm, partitions, max_duration), hmm)
    return total_loglikelihood(pose(hmm, obs_seq, control_seq, seq_ends, max_duration))


def _total_over(data: PartitionedData, hmm: AbstractHMM) -> Array:
    output = data.model.output
    if data.is_remote and output.is_traced(*tree.arrays(hmm)):
        raise TypeError("Derivatives cannot follow a model to Dask's workers. Detach it first.")
    return output.adopt(data.total(total_loglikelihood, hmm))


@public
def rand(rng: Any, hmm: Any, T: Any = None) -> Any:
    """For a model: `(state_seq, obs_seq)` of `T` steps, or of one step for each control in `T`.

    A semi-Markov model adds `duration_seq`. For a distribution: `T` draws, or a single one.
    `rng` is a seed, a NumPy generator or a `StableRNG`.
    """
    rng = as_generator(rng)
    if isinstance(hmm, AbstractHMM):
        return sample_model(rng, hmm, T)
    if np.ndim(T) > 0:
        hmm, T = bind(hmm, T), len(T)
    elif isinstance(hmm, ControlledEmission | Regression):
        raise TypeError(f"{type(hmm).__name__} draws once for each control. Pass a control_seq.")
    count = 1 if T is None else as_count(T, "n")
    require_room("The draws", (count, *getattr(hmm, "step_shape", ())), "Draw fewer at a time.")
    draws = draw(rng, hmm, count, type(hmm).__name__)
    if draws.dtype == object:
        return draws[0] if T is None else draws.tolist()
    backend = resolve(hmm)
    return backend.adopt(draws[0]) if T is None else backend.asarray(draws)


@public
def fit_(
    dist: Any, obs_seq: Any, *arrays: Any, control_seq: Any = None, weights: Any = None
) -> None:
    """Fit a distribution in place to weighted observations. Missing steps are left out.

    After `obs_seq` come `weights`, or for a controlled distribution `control_seq, weights`.
    One with no `fit_` of its own is fitted by gradient ascent.
    """
    if len(arrays) > 1:
        control_seq, weights = arrays
    elif arrays and control_seq is None and isinstance(dist, ControlledEmission | Regression):
        (control_seq,) = arrays
    elif arrays:
        (weights,) = arrays
    if inherits(dist, "fit_"):
        return stacked_fit_(dist, obs_seq, weights)
    dist, control_seq = _unbound(dist, obs_seq, control_seq)
    data, weights = read_weighted(dist, obs_seq, weights, control_seq)
    _adopt_(data, dist)
    with gathering_notices(), data.backend.computing():
        if control_seq is None:
            Emissions(data.backend, [dist], named=False).fit_(data, weights[:, None])
        else:
            fit_controlled_([dist], data, weights[:, None], named=False)


def _unbound(dist: Any, obs_seq: Any, control_seq: Any) -> tuple[Any, Array]:
    """A distribution, apart from any controls that it needs."""
    if isinstance(dist, ControlBoundEmission):
        shape = _read_steps(dist, obs_seq).shape
        return dist.dist, dist.controls_for(shape[0]) if shape else dist.controls_for(1)[0, ...]
    if control_seq is None and isinstance(dist, ControlledEmission | Regression):
        raise TypeError(f"{type(dist).__name__} needs controls. Pass them as control_seq.")
    return dist, None if control_seq is None else as_array(control_seq, "control_seq")


def _adopt_(data: Sequences, dist: Any) -> None:
    if hasattr(dist, "__dict__"):
        vars(dist).update(vars(tree.map_leaves(data.backend.adopt, dist)))


@public
def compound_fit_(dist: Compound, obs_seq: Any, weights: Any) -> None:
    data, weights = read_weighted(dist, obs_seq, weights)
    _adopt_(data, dist)
    with gathering_notices(), data.backend.computing():
        emissions = Emissions(data.backend, [dist], named=False, stacked=True)
        (group,) = emissions.groups
        assert isinstance(group, Group)
        emissions.fit_compounds_(group, data, weights[:, None])


@public
def stacked_logdensityof(dist: Family | Compound, obs_seq: Any) -> Array:
    return _score_steps(dist, obs_seq, stacked=True)


def _read_steps(dist: Any, obs_seq: Any) -> Array:
    as_it_is = takes_objects(dist) and not owner(obs_seq)
    return as_objects(obs_seq) if as_it_is else as_array(obs_seq, "obs_seq")


def _without_missing_controls(dist: Any, data: Sequences) -> Sequences:
    """A distribution is not told where sequences start, so any missing control may be a lag."""
    if not may_lack_controls(data):
        return data

    def table(stretch: Stretch) -> Array:
        return Emissions(data.backend, [bind(dist, stretch.controls)], named=False).table(stretch)

    missing = MissingControls(data)
    return missing.for_emissions(None if isinstance(dist, Regression) else table, missing.steps)


def _score_steps(dist: Any, obs_seq: Any, stacked: bool, control_seq: Any = None) -> Array:
    dist, controls = _unbound(dist, obs_seq, control_seq)
    obs = _read_steps(dist, obs_seq)
    backend = resolve(dist, obs, controls)
    step_shape = getattr(dist, "step_shape", ()) if controls is None else ()
    single = obs.ndim == 0 or tuple(obs.shape) == step_shape
    if obs.shape[:1] == (0,):
        return backend.asarray(np.empty(0))
    if single:
        obs, controls = obs[None, ...], None if controls is None else controls[None, ...]
    data = _without_missing_controls(dist, Sequences(backend, obs, controls))
    with backend.computing():
        dist = dist if controls is None else bind(dist, data.controls_at(slice(None)))
        emissions = Emissions(backend, [dist], named=False, stacked=stacked)
        values = backend.floats(emissions.table(data.whole)[0, :])
        if stacked:
            emissions.check_support(data)
    return values[0] if single and values.shape[0] == 1 else values


@public
def stacked_fit_(dist: Family, obs_seq: Any, weights: Any) -> None:
    data, weights = read_weighted(dist, obs_seq, weights)
    with data.backend.computing():
        stack = Stack(data.backend, [dist], [None])
        if stack.varies_by_step:
            raise ValueError(f"{type(dist).__name__} has a parameter per step, so it has no fit_.")
        dist.check_fittable(data, weights)
        stack.update(stack.statistics(data.whole, weights[None, :]), SpreadFloor(data))


def read_weighted(
    dist: Any, obs_seq: Any, weights: Any, controls: Array = None
) -> tuple[Sequences, Array]:
    obs = _read_steps(dist, obs_seq)
    weights = None if weights is None else as_array(weights, "weights")
    data = Sequences(resolve(dist, obs, weights, controls), obs, controls)
    weights = data.backend.floats(np.ones(data.n_steps) if weights is None else weights)
    weights = weights[:, 0] if tuple(weights.shape[1:]) == (1,) else weights
    if tuple(weights.shape) != (data.n_steps,):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but obs_seq has {data.n_steps} steps."
        )
    NONNEGATIVE.check(weights, "weights")
    report_weighted_columns(data, weights, obs_seq)
    return _without_missing_controls(dist, data), weights
