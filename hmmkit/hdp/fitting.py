"""The public call: a posterior over the number of states, and a model of those in use."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.search import as_n_states
from ..analysis.starts import renumbered, require_values
from ..backend import Array
from ..data import Sequences, as_array, as_count
from ..distributions import Normal
from ..draws import as_numpy_generator
from ..errors import gathering_notices, notify
from ..fit import Fit
from ..learning import baum_welch
from ..memory import at_most, require_room
from ..models import HMM
from ..progress import Progress
from ..quoting import quote
from ..registry import public
from ..selection import resolve, running_on
from ..unobserved import observed
from .emissions import PRIORS
from .gibbs import Draw, Gibbs
from .merging import merged
from .warm_up import warm_up

MAX_SAMPLES, MAX_WARMUP = 10**6, 10**7
THINNING = 6  # sweeps for each sample that is kept
N_COPIES = 8  # of all the parameters, about, that a sweep holds at once


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HDPFit(Fit):
    """`hmm` has the states in use, largest first. The history is that of the samples."""

    n_states: int  # the likeliest number in use
    n_states_posterior: Array  # (max_states + 1,): the probability of each number
    state_samples: Array  # (n_samples, T), numbered as in `hmm`; other states come after those
    concentration: Array  # for each sample: how closely all rows of trans share their moves
    stickiness: Array  # for each sample: the prior's extra chance of staying


def _guess(gibbs: Gibbs, states: Array, used: Array) -> HMM:
    init, trans, parameters = gibbs.typical(states)
    init, trans = init[used], trans[np.ix_(used, used)]
    dists = [gibbs.prior.family(*own) for own in zip(*gibbs.prior.in_own_units(parameters))]
    rows = trans / trans.sum(axis=1, keepdims=True)
    return HMM(init / init.sum(), rows, [dists[k] for k in used])


@public
def fit_hdp_hmm(
    obs_seq: Any,
    max_states: int,
    family: type = Normal,
    *,
    seq_ends: Any = None,
    rng: Any = 0,
    n_samples: int = 80,
    n_warmup: int = 400,
    progress: bool | None = None,
) -> HDPFit:
    """Infer how many of `max_states` the data use, by Gibbs sampling of a sticky HDP-HMM.

    `family` is Normal, MvNormal, Poisson or Categorical. After `n_warmup` sweeps, every sixth is
    kept. The best with the likeliest number of states in use is refined by Baum-Welch into `.hmm`.
    """
    if family not in PRIORS:
        names = ", ".join(f"hk.{known.__name__}" for known in PRIORS)
        raise ValueError(
            f"family must be one of the classes {names}, not {quote(family)}. "
            "hk.compare_states takes any family, and an hk.Product of them for several columns."
        )
    max_states = as_n_states(max_states, "max_states")
    n_samples = at_most(as_count(n_samples, "n_samples", least=1), "n_samples", MAX_SAMPLES)
    n_warmup = at_most(as_count(n_warmup, "n_warmup"), "n_warmup", MAX_WARMUP)
    rng, obs = as_numpy_generator(rng), as_array(obs_seq, "obs_seq")
    output = resolve(obs)
    backend, data = output.host or output, Sequences(output, obs, None, seq_ends)
    require_values(data, obs_seq)
    require_room("The sampled paths", (n_samples, data.n_steps), "Lower n_samples.")

    bar = Progress("Gibbs", n_warmup + THINNING * n_samples, progress)
    with gathering_notices():
        with bar, backend.computing(), backend.untracked()():
            prior = PRIORS[family](data.values.astype(np.float64))
            shape = (N_COPIES, max_states, prior.n_parameters + max_states)
            require_room("The sampler's parameters", shape, "Lower max_states.")
            gibbs = Gibbs(backend, prior, data.seq_ends, max_states)

            def sweep(draw: Draw) -> Draw:
                draw = gibbs.sweep(rng, draw)
                bar.advance(draw.loglikelihood - prior.log_unit)
                return draw

            draw = warm_up(rng, gibbs, n_warmup, sweep)
            paths = np.empty((n_samples, data.n_steps), np.int64)
            history, strength, stickiness = np.empty((3, n_samples))
            counts = []
            best: dict[Any, tuple[float, Array]] = {}  # for each count, the path of most merit
            for k in range(n_samples):
                for _ in range(THINNING):
                    draw = sweep(draw)
                paths[k], history[k] = draw.states, draw.loglikelihood - prior.log_unit
                strength[k], stickiness[k] = draw.transitions[-2:]
                states, merit = merged(gibbs, draw.states)
                counts.append(count := np.count_nonzero(np.bincount(states)))
                if count not in best or merit > best[count][0]:
                    best[count] = merit, states
            posterior = np.bincount(counts, minlength=max_states + 1) / n_samples
            states = best[posterior.argmax()][1]
            seen = observed(data.values).any(axis=1) + 1e-9  # missing steps only break ties
            by_size = np.argsort(-np.bincount(states, seen, max_states), kind="stable")
            used = by_size[: posterior.argmax()]
            guess = _guess(gibbs, states, used)
        if len(used) == max_states > 1:
            notify(f"All {max_states} states are in use, so there may be more. Raise max_states.")
        with running_on(output):
            fit = baum_welch(guess, obs, seq_ends=seq_ends, max_iterations=1000, progress=False)

    numbered = np.argsort(by_size)[states]
    for path in paths:
        path[:] = renumbered(path, numbered, max_states)
    return HDPFit(
        fit.hmm,
        output.floats(history),
        fit.converged,
        fit.loglikelihood,
        guess=guess,
        n_states=len(used),
        n_states_posterior=output.floats(posterior),
        state_samples=output.asarray(paths),
        concentration=output.floats(strength * (1 - stickiness)),
        stickiness=output.floats(stickiness),
    )
