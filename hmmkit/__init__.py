"""Hidden Markov models, with the protocol of HiddenMarkovModels.jl, on swappable backends."""

from . import plot, stick_breaking
from .analysis.choosing import compare_states
from .analysis.prediction import dwell_times, forecast, pseudo_residuals
from .analysis.search import fit_hmm
from .analysis.summary import summary
from .backend import Backend
from .chains import markov_sequence, stationary_distribution
from .data import seq_limits
from .data_slopes import data_gradients
from .distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Chi,
    Chisq,
    DiagNormal,
    Dirichlet,
    DiscreteNonParametric,
    Exponential,
    Family,
    Gamma,
    Geometric,
    InverseGaussian,
    IsoNormal,
    Laplace,
    LocationScaleTDist,
    LogNormal,
    MixtureModel,
    Multinomial,
    MvNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    Product,
    Uniform,
    VonMises,
    Weibull,
    ZeroInflated,
    from_scipy,
    from_torch,
)
from .distributions.describing import mean, std, var
from .errors import CollapseWarning, FitWarning, ImpossibleDataError
from .fit import Fit
from .gradient_fitting import fit_gradient, fit_parameters
from .gradients import logdensity_and_gradient
from .hdp.fitting import HDPFit, fit_hdp_hmm
from .inference import forward, forward_backward, viterbi
from .joint import joint_logdensityof
from .learning import baum_welch
from .models import (
    HMM,
    HSMM,
    AbstractHMM,
    AbstractHSMM,
    Autoregression,
    ControlBoundEmission,
    ControlledEmission,
    ControlledEmissionHMM,
    ForwardBackward,
    LinearRegression,
    PeriodicHMM,
    SoftmaxTransitions,
    duration_distributions,
    initialization,
    lagged,
    obs_distributions,
    transition_matrix,
)
from .objects import OneAtATime
from .optimization.driver import minimize
from .posterior_paths import sample_states
from .priors import DirichletPrior
from .problem import valid_hmm
from .protocol import fit_, logdensityof, rand
from .registry import available_backends, to_numpy
from .sampling import rand_prob_vec, rand_trans_mat
from .saving import load, register, save
from .selection import namespace, set_backend, use_backend
from .stable_rng import StableRNG
from .stick_breaking.prior import StickBreakingPrior
from .streaming.online import OnlineFilter
from .streaming.partitions import Partitions
from .streaming.parts import batches
from .streaming.stepwise import StepwiseEM
from .tables import sequences

__version__ = "0.4.0"

__all__ = [
    "HMM",
    "HSMM",
    "AbstractHMM",
    "AbstractHSMM",
    "Autoregression",
    "Backend",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Chi",
    "Chisq",
    "CollapseWarning",
    "ControlBoundEmission",
    "ControlledEmission",
    "ControlledEmissionHMM",
    "DiagNormal",
    "Dirichlet",
    "DirichletPrior",
    "DiscreteNonParametric",
    "Exponential",
    "Family",
    "Fit",
    "FitWarning",
    "ForwardBackward",
    "Gamma",
    "Geometric",
    "HDPFit",
    "ImpossibleDataError",
    "InverseGaussian",
    "IsoNormal",
    "Laplace",
    "LinearRegression",
    "LocationScaleTDist",
    "LogNormal",
    "MixtureModel",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Normal",
    "OneAtATime",
    "OnlineFilter",
    "Partitions",
    "PeriodicHMM",
    "Poisson",
    "Product",
    "SoftmaxTransitions",
    "StableRNG",
    "StepwiseEM",
    "StickBreakingPrior",
    "Uniform",
    "VonMises",
    "Weibull",
    "ZeroInflated",
    "available_backends",
    "batches",
    "baum_welch",
    "compare_states",
    "data_gradients",
    "duration_distributions",
    "dwell_times",
    "fit_",
    "fit_gradient",
    "fit_hdp_hmm",
    "fit_hmm",
    "fit_parameters",
    "forecast",
    "forward",
    "forward_backward",
    "from_scipy",
    "from_torch",
    "initialization",
    "joint_logdensityof",
    "lagged",
    "load",
    "logdensity_and_gradient",
    "logdensityof",
    "markov_sequence",
    "mean",
    "minimize",
    "namespace",
    "obs_distributions",
    "plot",
    "pseudo_residuals",
    "rand",
    "rand_prob_vec",
    "rand_trans_mat",
    "register",
    "sample_states",
    "save",
    "seq_limits",
    "sequences",
    "set_backend",
    "stationary_distribution",
    "std",
    "stick_breaking",
    "summary",
    "to_numpy",
    "transition_matrix",
    "use_backend",
    "valid_hmm",
    "var",
    "viterbi",
]
