"""Special functions in forms that keep their digits for large arguments."""

import math
from typing import Any

from ..backend import Array, Backend

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


def log_gamma_peak(backend: Backend, a: Array) -> Array:
    """a log a - a - log gamma(a), for a > 0: the log-density at 1 of a Gamma of mean 1."""
    xp = backend.xp
    is_large = a > 15
    small, large = xp.where(is_large, 1.0, a), xp.where(is_large, a, 15.0)
    series: Any = 0.0
    for coefficient in reversed(_STIRLING):
        series = series / (large * large) + coefficient
    by_series = 0.5 * xp.log(large / (2 * math.pi)) - series / large
    return xp.where(is_large, by_series, small * xp.log(small) - small - backend.gammaln(small))
