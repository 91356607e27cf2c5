"""Reaching, through the public protocol, what only a model's `fit_` gets to see."""

from typing import Any

import hmmkit as hk


def e_step(hmm: hk.HMM, obs_seq: Any, seq_ends: Any) -> hk.ForwardBackward:
    seen = []

    class Recorder(hk.HMM):
        def fit_(self, fb: hk.ForwardBackward, *data: Any) -> None:
            seen.append(fb)

    recorder = Recorder(hmm.init, hmm.trans, hmm.dists)
    hk.baum_welch(recorder, obs_seq, seq_ends=seq_ends, max_iterations=1)
    return seen[0]
