"""The textbook recursion as a judge of any Markov model's results, on short data."""

from typing import Any

import numpy as np

import hmmkit as hk
from hmmkit.problem import pose
from hmmkit.sparse import SparseMatrix

from .check import Comparison, Values
from .oracles import Truth, step_by_step
from .probes import e_step

MAX_STEPS, MAX_MOVES = 20_000, 2**24  # it loops in Python, and holds a matrix for each step


def _truth(*inputs: Any) -> Truth | None:
    """From the log-densities of the configuration in use, so it judges the recursions alone."""
    problem = pose(*inputs)
    n_steps, n_states = problem.data.n_steps, problem.model.n_states
    if problem.model.semi_markov or n_steps > min(MAX_STEPS, MAX_MOVES // n_states**2):
        return None
    with problem.backend.computing():
        trellis = problem.trellis
        chain = trellis.chain.whole(n_steps)
        arrays = (chain.init, chain.trans, trellis.table(slice(0, n_steps)))
        init, trans, table = (hk.to_numpy(array).astype(np.float64) for array in arrays)
        if chain.pattern is not None:
            trans = SparseMatrix(chain.pattern, trans).to_scipy().toarray()
        if chain.which is not None:
            trans = trans[chain.which]
        return step_by_step(init, trans, table.T, trellis.seq_ends)


def audit(call: str, inputs: Any, found: Values, compare: Comparison) -> None:
    """Compare what `agreement.CALLS[call]` found. A gradient or a fit is judged by its E-step."""
    truth = _truth(*inputs)
    if truth is None:
        return
    expected: dict[str, Any]
    match call:
        case "logdensityof":
            expected = {"the total": truth.loglikelihoods.sum()}
        case "forward":
            expected = {"the marginals": truth.alpha, "logL": truth.loglikelihoods}
        case "forward_backward":
            expected = {"the marginals": truth.gamma, "logL": truth.loglikelihoods}
        case "viterbi":
            expected = {"logL": truth.best_scores, "the path's score": truth.best_scores.sum()}
        case _:
            hmm, obs_seq, control_seq, seq_ends = inputs
            fb = e_step(hmm, obs_seq, seq_ends, control_seq)
            found = {
                "gamma": (fb.gamma, "marginals"),
                "counts": (fb.transition_counts, "marginals"),
            }
            expected = {"gamma": truth.gamma, "counts": truth.counts}
    for name, (value, kind) in found.items():
        compare.close(name, value, expected[name], kind)
