"""What a model is, and those that come ready-made."""

from ..lags import lagged
from .abstract import (
    AbstractHMM,
    AbstractHSMM,
    ForwardBackward,
    duration_distributions,
    initialization,
    obs_distributions,
    transition_matrix,
)
from .controlled import ControlBoundEmission, ControlledEmission, ControlledEmissionHMM
from .periodic import PeriodicHMM
from .regression import Autoregression, LinearRegression
from .semi_markov import HSMM
from .softmax import SoftmaxTransitions
from .stored import HMM

__all__ = [
    "HMM",
    "HSMM",
    "AbstractHMM",
    "AbstractHSMM",
    "Autoregression",
    "ControlBoundEmission",
    "ControlledEmission",
    "ControlledEmissionHMM",
    "ForwardBackward",
    "LinearRegression",
    "PeriodicHMM",
    "SoftmaxTransitions",
    "duration_distributions",
    "initialization",
    "lagged",
    "obs_distributions",
    "transition_matrix",
]
