"""The textbook recursion as a judge of any Markov model's results, on short data."""

from typing import Any

import numpy as np

import hmmkit as hk
from hmmkit.problem import Problem, pose
from hmmkit.sparse import SparseMatrix

from .check import Comparison, Values
from .oracles import best_before_padding, step_by_step
from .probes import e_step

MAX_STEPS, MAX_MOVES = 20_000, 2**24  # it loops in Python, and holds a matrix for each step


def _arrays(problem: Problem) -> tuple[Any, Any, Any]:
    """From the configuration in use, so that the oracle judges its recursions alone."""
    n_steps = problem.data.n_steps
    with problem.backend.computing():
        trellis = problem.trellis
        chain = trellis.chain.whole(n_steps)
        arrays = (chain.init, chain.trans, trellis.table(slice(0, n_steps)))
        init, trans, table = (hk.to_numpy(array).astype(np.float64) for array in arrays)
    if chain.pattern is not None:
        trans = SparseMatrix(chain.pattern, trans).to_scipy().toarray()
    return init, trans if chain.which is None else trans[chain.which], table.T


def audit(call: str, inputs: Any, found: Values, compare: Comparison) -> None:
    """Compare what `agreement.CALLS[call]` found. A gradient or a fit is judged by its E-step."""
    problem = pose(*inputs)
    data, n_states = problem.data, problem.model.n_states
    if problem.model.semi_markov or data.n_steps > min(MAX_STEPS, MAX_MOVES // n_states**2):
        return
    expected: dict[str, Any]
    if call == "viterbi":
        absent = np.zeros(data.n_steps, bool) if data.absent is None else hk.to_numpy(data.absent)
        best, continued = best_before_padding(*_arrays(problem), data.all_ends, absent)
        expected = {"logL": best, "the path's score": continued.sum()}
    else:
        truth = step_by_step(*_arrays(problem), data.seq_ends)
        scores = np.zeros(len(data.all_ends))
        scores[np.diff(data.all_ends, prepend=0) > 0] = truth.loglikelihoods
        marginals = truth.alpha if call == "forward" else truth.gamma
        expected = {"the total": scores.sum(), "logL": scores, "the marginals": marginals}
        expected["the counts"] = truth.counts
    if call in ("logdensity_and_gradient", "baum_welch"):
        fb = e_step(inputs.hmm, inputs.obs_seq, inputs.seq_ends, inputs.control_seq)
        found = {"the marginals": (fb.gamma, "marginals")}
        found["the counts"] = fb.transition_counts, "marginals"
    for name, (value, kind) in found.items():
        compare.close(name, value, expected[name], kind)
