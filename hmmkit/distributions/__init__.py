"""The built-in distributions, with the names and parameters of Distributions.jl."""

from .categorical import Categorical
from .family import Family
from .gamma import Gamma
from .mvnormal import MvNormal
from .normal import DiagNormal, Normal
from .poisson import Poisson

__all__ = ["Categorical", "DiagNormal", "Family", "Gamma", "MvNormal", "Normal", "Poisson"]
