"""The built-in distributions, with the names and parameters of Distributions.jl."""

from .categorical import Categorical, DiscreteNonParametric
from .compound import Product
from .family import Family
from .gamma import Gamma
from .location import Laplace, LocationScaleTDist, Uniform
from .mixtures import MixtureModel, ZeroInflated
from .mvnormal import MvNormal
from .normal import DiagNormal, IsoNormal, Normal
from .of_scipy import from_scipy
from .of_torch import from_torch
from .poisson import Poisson
from .positive import Chi, Chisq, Exponential, InverseGaussian, LogNormal, Weibull
from .proportions import Beta, Dirichlet
from .trials import Bernoulli, Binomial, Geometric, Multinomial, NegativeBinomial
from .vonmises import VonMises

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Chi",
    "Chisq",
    "DiagNormal",
    "Dirichlet",
    "DiscreteNonParametric",
    "Exponential",
    "Family",
    "Gamma",
    "Geometric",
    "InverseGaussian",
    "IsoNormal",
    "Laplace",
    "LocationScaleTDist",
    "LogNormal",
    "MixtureModel",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Product",
    "Uniform",
    "VonMises",
    "Weibull",
    "ZeroInflated",
    "from_scipy",
    "from_torch",
]
