"""Finding out what the public calls do not return."""

from typing import Any

import hmmkit as hk
from hmmkit.prepared import is_built_in
from hmmkit.selection import resolve


def e_step(hmm: hk.HMM, obs_seq: Any, seq_ends: Any) -> hk.ForwardBackward:
    seen = []

    class Recorder(hk.HMM):
        def fit_(self, fb: hk.ForwardBackward, *data: Any) -> None:
            seen.append(fb)

    recorder = Recorder(hmm.init, hmm.trans, hmm.dists)
    hk.baum_welch(recorder, obs_seq, seq_ends=seq_ends, max_iterations=1)
    return seen[0]


def gradient_kind(hmm: Any) -> str:
    """The tolerance for this model's gradient: exact, unless differences are needed for it."""
    backend = resolve(hmm)
    on_numpy = (backend.host or backend).name == "numpy"
    return "fit" if is_built_in(hmm) and (on_numpy or backend.differentiates) else "differences"
