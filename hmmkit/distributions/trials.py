"""Counts of successes and failures in repeated trials.

Each is written as a ratio of Poisson probabilities, so that large counts cancel nothing.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend
from ..domains import COUNT, POSITIVE, POSITIVE_PROBABILITY, PROBABILITY, PROBABILITY_VECTOR, Domain
from ..logspace import log
from ..registry import to_numpy
from .categorical import Categorical
from .family import Family, Scalar, Tabulator, as_integers, equal_chances, refuse_vector, row_sums
from .fitting import Summed, Tallied, climb
from .floors import SpreadFloor
from .moments import Sums, per_weight
from .poisson import COUNT_RULE, Poisson, is_count, looked_up, poisson_logdensity, poisson_peak
from .special import digamma_gap


def _by_count(backend: Backend, logdensity: Callable[..., Array], *parameters: Array) -> Tabulator:
    """For `logdensity(backend, count, *parameters)`, which is worked out once for each count."""
    xp = backend.xp

    def table(count: Array, columns: Sequence[Array]) -> Array:
        whole = is_count(xp, count)
        return xp.where(whole, logdensity(backend, xp.where(whole, count, 0.0), *columns), -inf)

    if parameters[0].ndim > 1:
        return lambda obs, has_gaps: table(backend.floats(obs), parameters)
    return looked_up(
        backend,
        lambda count: table(count, [parameter[:, None] for parameter in parameters]),
        lambda count: table(count, [*map(backend.by_step, parameters)]),
    )


def _trials(backend: Backend, successes: Array, failures: Array, p: Array) -> Array:
    """The Binomial log-density, for counts that need not be whole."""
    n = successes + failures
    first, second = (
        poisson_logdensity(backend.xp, count, poisson_peak(backend, count), n * chance)
        for count, chance in ((successes, p), (failures, 1 - p))
    )
    return first + second - poisson_peak(backend, n)


def _slope(successes: Array, failures: Array, p: Array) -> Array:
    return per_weight(np, successes, p) - per_weight(np, failures, 1 - p)


def _log_complement(xp: Any, p: Array) -> Array:
    return xp.where(p == 1, -inf, xp.log1p(-xp.where(p == 1, 0.0, p)))


def _bernoulli(xp: Any, x: Array, log_p: Array, log_q: Array) -> Array:
    return xp.where(x == 1.0, log_p, xp.where(x == 0.0, log_q, -inf))


class Bernoulli(Scalar):
    """1 with probability `p`, and otherwise 0."""

    domains: ClassVar[dict[str, Domain]] = {"p": PROBABILITY}
    discrete = True
    p: Array

    def __init__(self, p: Any = 0.5) -> None:
        super().__init__(p)

    def tabulator(self, backend: Backend) -> Tabulator:
        constants = (log(backend.xp, self.p), _log_complement(backend.xp, self.p))
        return lambda obs, _: backend.tabulate(_bernoulli, [backend.floats(obs)], constants)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        return Binomial.of(1, self.p).statistics(backend, obs, weights, has_gaps)

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        return Binomial.of(1, self.p).maximizer(statistics, floor)[1:]

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return Binomial.of(1, self.p).gradient(statistics)[1:]

    def admits(self, values: Array) -> tuple[Array, str]:
        return (values == 0) | (values == 1), "it must be 0 or 1"

    def rand(self, rng: Any, n: int) -> Array:
        return (rng.random(n) < to_numpy(self.p)).astype(np.int64)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.bernoulli.cdf(x, self.p)

    def _mean_on(self, backend: Backend) -> Array:
        return self.p

    def _var_on(self, backend: Backend) -> Array:
        return self.p * (1 - self.p)


def _binomial(backend: Backend, count: Array, n: Array, p: Array) -> Array:
    return backend.xp.where(count > n, -inf, _trials(backend, count, abs(n - count), p))


class Binomial(Scalar):
    """The successes in `n` trials, each of probability `p`. Fitting leaves `n` as it is."""

    domains: ClassVar[dict[str, Domain]] = {"n": COUNT, "p": PROBABILITY}
    discrete = True
    n: Array
    p: Array

    def __init__(self, n: Any = 1, p: Any = 0.5) -> None:
        super().__init__(n, p)
        self.n = as_integers(self.n)

    def tabulator(self, backend: Backend) -> Tabulator:
        return _by_count(backend, _binomial, self.n, self.p)

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        """Successes and failures. Where failures are rare, a difference would lose them."""
        xp, centers = backend.xp, self.n * backend.floats(self.p > 1 - 1e-4)
        total, excess, _ = backend.power_sums(backend.floats(obs), weights, centers)
        counts = [centers * total + excess, (self.n - centers) * total - excess]
        return Sums(total, xp.stack(counts, axis=1))

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        share = per_weight(np, statistics.sums[:, 0], self.n * statistics.total)
        return self.n, np.where(self.n > 0, np.clip(share, 0, 1), self.p)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        successes, failures = statistics.sums.T
        return np.zeros_like(self.p), _slope(successes, failures, self.p)

    def admits(self, values: Array) -> tuple[Array, str]:
        n = to_numpy(self.n)
        return is_count(np, values) & (values <= n), f"it must be a whole number from 0 to n = {n}"

    def rand(self, rng: Any, n: int) -> Array:
        return rng.binomial(to_numpy(self.n).astype(np.int64), to_numpy(self.p), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.binom.cdf(x, self.n, self.p)

    def _mean_on(self, backend: Backend) -> Array:
        return self.n * self.p

    def _var_on(self, backend: Backend) -> Array:
        return self.n * self.p * (1 - self.p)


def _geometric(backend: Backend, count: Array, p: Array) -> Array:
    xp = backend.xp
    failures = count * _log_complement(xp, xp.where(p == 1, 0.0, p))
    return xp.where((p == 1) & (count > 0), -inf, xp.log(p) + failures)


class Geometric(Summed):
    """The failures before the first success, when a trial succeeds with probability `p`."""

    domains: ClassVar[dict[str, Domain]] = {"p": POSITIVE_PROBABILITY}
    discrete = True
    p: Array

    def __init__(self, p: Any = 0.5) -> None:
        super().__init__(p)

    def tabulator(self, backend: Backend) -> Tabulator:
        return _by_count(backend, _geometric, self.p)

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        return (1 / (1 + statistics.sums[:, 0] / statistics.total),)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return (_slope(statistics.total, statistics.sums[:, 0], self.p),)

    def admits(self, values: Array) -> tuple[Array, str]:
        return is_count(np, values), COUNT_RULE

    def rand(self, rng: Any, n: int) -> Array:
        return rng.geometric(to_numpy(self.p), n) - 1

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.nbinom.cdf(x, 1, self.p)

    def _mean_on(self, backend: Backend) -> Array:
        return (1 - self.p) / self.p

    def _var_on(self, backend: Backend) -> Array:
        return (1 - self.p) / self.p**2


def _negative_binomial(backend: Backend, count: Array, r: Array, p: Array) -> Array:
    return _trials(backend, r, count, p) - backend.xp.log1p(count / r)


class NegativeBinomial(Tallied):
    """The failures before success number `r`, when a trial succeeds with probability `p`."""

    domains: ClassVar[dict[str, Domain]] = {"r": POSITIVE, "p": POSITIVE_PROBABILITY}
    r: Array
    p: Array

    def __init__(self, r: Any = 1.0, p: Any = 0.5) -> None:
        super().__init__(r, p)

    def tabulator(self, backend: Backend) -> Tabulator:
        return _by_count(backend, _negative_binomial, self.r, self.p)

    def best(self, x: Array, shares: Array, floor: SpreadFloor) -> tuple[float, ...]:
        mean = shares @ x
        if mean < floor.eps**2:
            return self.r, 1.0

        def slope(r: float) -> Array:
            offsets = (x - mean) / (r + mean)
            logs = np.where(offsets > -0.5, np.log1p(offsets), np.log((r + x) / (r + mean)))
            return shares @ (logs - offsets + (digamma_gap(r) - digamma_gap(r + x)))

        # Data with no more spread than a Poisson's send r to infinity, and 1 - p into rounding.
        r = climb(slope, self.r, floor.eps**2, mean / np.sqrt(floor.eps))
        p = float(np.array(min(r / (r + mean), 1 - floor.eps), floor.data.backend.precision))
        return mean * p / (1 - p), p  # the mean survives the rounding of p

    def slopes(self, x: Array) -> tuple[Array, ...]:
        by_r = np.log1p(x / self.r) + digamma_gap(self.r) - digamma_gap(self.r + x)
        return by_r + np.log(self.p), _slope(self.r, x, self.p)

    def admits(self, values: Array) -> tuple[Array, str]:
        return is_count(np, values), COUNT_RULE

    def rand(self, rng: Any, n: int) -> Array:
        return rng.negative_binomial(to_numpy(self.r), to_numpy(self.p), n)

    def cumulative(self, stats: Any, x: Array) -> Array:
        return stats.nbinom.cdf(x, self.r, self.p)

    def _mean_on(self, backend: Backend) -> Array:
        return self.r * (1 - self.p) / self.p

    def _var_on(self, backend: Backend) -> Array:
        return self.r * (1 - self.p) / self.p**2


class Multinomial(Family):
    """How many of `n` trials give each outcome k, which has probability `p[k]`."""

    domains: ClassVar[dict[str, Domain]] = {"n": COUNT, "p": PROBABILITY_VECTOR}
    discrete = True
    n: Array
    p: Array

    def __init__(self, n: Any, p: Any) -> None:
        """As in Julia, `p` may be a number of equally likely outcomes."""
        super().__init__(n, equal_chances(p, "Multinomial's p"))
        refuse_vector(self, "n")
        self.n = as_integers(self.n)

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (self.p.shape[-1],)

    def tabulator(self, backend: Backend) -> Tabulator:
        xp, n = backend.xp, self.n
        outcomes = [Poisson.of(n * p).tabulator(backend) for p in xp.unstack(self.p, axis=1)]
        # Each p is a free variable in gradients, but a large n must not magnify their rounding.
        excess = xp.sum(self.p, axis=1) - 1
        rounding = xp.where(abs(excess) < 4 * xp.finfo(backend.dtype).eps, excess, 0.0)
        excess = excess - (backend.constant(rounding) if backend.differentiates else rounding)
        constant = (n * excess - poisson_peak(backend, n))[:, None]

        def tabulate(obs: Array, has_gaps: bool) -> Array:
            columns = backend.columns(obs)
            sums = row_sums(self, backend, columns, has_gaps)
            table = xp.where(sums == n[:, None], constant, sums - inf)  # NaN stays NaN
            return sum((one(x, False) for one, x in zip(outcomes, xp.unstack(columns))), table)

        return tabulate

    def statistics(self, backend: Backend, obs: Array, weights: Array, has_gaps: bool) -> Sums:
        columns = backend.columns(obs)
        row_sums(self, backend, columns, has_gaps)
        return Sums(backend.xp.sum(weights, axis=1), backend.inner_sums(weights, columns))

    def maximizer(self, statistics: Sums, floor: SpreadFloor) -> tuple[Array, ...]:
        (p,) = Categorical.of(self.p).maximizer(statistics, floor)
        return self.n, np.where(self.n[:, None] > 0, p, self.p)

    def gradient(self, statistics: Sums) -> tuple[Array, ...]:
        return np.zeros_like(self.n), *Categorical.of(self.p).gradient(statistics)

    def admits(self, values: Array) -> tuple[Array, str]:
        n, sums = to_numpy(self.n), values.sum(axis=-1, keepdims=True)
        inside = is_count(np, values) & ((sums == n) | np.isnan(sums))
        return inside, f"each row must hold whole numbers from 0 up that sum to n = {n}"

    def rand(self, rng: Any, n: int) -> Array:
        p = to_numpy(self.p).astype(np.float64)
        return rng.multinomial(int(to_numpy(self.n)), p / p.sum(), n)

    def _mean_on(self, backend: Backend) -> Array:
        return self.n * self.p

    def _var_on(self, backend: Backend) -> Array:
        return self.n * self.p * (1 - self.p)

    def _marginal(self, k: int) -> Any:
        return Binomial.of(self.n, self.p[k])
