"""Transition matrices whose rows are broken sticks, and the concentration behind them.

Each piece broken off is a share Beta(1, concentration) of what is left, so a small concentration
puts the weight on the first few states. Every call takes leading batch axes.
"""

from .concentration import Estimate, fit_concentration
from .construction import add_diagonal, betas, transition_matrix, weights
from .density import logpdf

__all__ = [
    "Estimate",
    "add_diagonal",
    "betas",
    "fit_concentration",
    "logpdf",
    "transition_matrix",
    "weights",
]
