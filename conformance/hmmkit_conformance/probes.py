"""Finding out what the public calls do not return."""

import copy
from typing import Any

import hmmkit as hk
from hmmkit.prepared import is_own
from hmmkit.selection import resolve
from hmmkit.sparse import dense


def e_step(hmm: Any, obs_seq: Any, seq_ends: Any, control_seq: Any = None) -> hk.ForwardBackward:
    """What a subclass's `fit_` is given."""
    seen = []
    recorder = copy.copy(hmm)
    methods = {"fit_": lambda self, fb, *data: seen.append(fb)}
    recorder.__class__ = type("Recorder", (type(hmm),), methods)
    hk.baum_welch(recorder, obs_seq, control_seq, seq_ends=seq_ends, max_iterations=1)
    found: hk.ForwardBackward = seen[0]
    found.transition_counts = dense(found.transition_counts)
    return found


def gradient_kind(hmm: Any) -> str:
    """The tolerance for this model's gradient: exact, unless differences are needed for it."""
    backend = resolve(hmm)
    on_numpy = (backend.host or backend).name == "numpy"
    return "fit" if is_own(hmm) and (on_numpy or backend.differentiates) else "differences"
