"""Paths of states, drawn from their distribution given the data."""

from typing import Any

from .backend import Array
from .data import as_count
from .draws import as_generator
from .memory import require_room
from .models import AbstractHMM
from .problem import PATH, pose
from .recursions import Recursions
from .registry import public


@public
def sample_states(
    rng: Any,
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    n_samples: int | None = None,
) -> Array:
    """A path of states, (T,), drawn from its distribution given the data; or (n_samples, T)."""
    rng = as_generator(rng)
    n_paths = 1 if n_samples is None else as_count(n_samples, "n_samples", least=1)
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, keeps=PATH)
    backend, paths = problem.backend, []
    require_room("The paths", (n_paths, problem.data.n_steps), "Draw fewer at a time.")
    with backend.computing(), backend.untracked()():
        trellis, recursions = problem.trellis, problem.recursions
        if not problem.has_values():
            recursions = Recursions(backend).suiting(problem.model.semi_markov)
        for _ in range(n_paths):
            uniforms = rng.random(problem.data.n_steps)
            path, loglikelihoods = recursions.sample(trellis, uniforms)
            problem.check(loglikelihoods)
            paths.append(path)
        return problem.output.asarray(paths[0] if n_samples is None else backend.xp.stack(paths))
