"""Densities, distribution functions and means from SciPy alone, read off hmmkit's attributes."""

import numpy as np
from scipy import special, stats

import hmmkit as hk


class Logistic:
    """A user's class, with no fit_."""

    constraints = {"scale": "positive"}  # noqa: RUF012

    def __init__(self, mu, scale):
        self.mu, self.scale = mu, scale

    def logdensityof(self, obs_seq):
        xp, z = hk.namespace(obs_seq), (obs_seq - self.mu) / (2 * self.scale)
        return -2 * xp.logaddexp(z, -z) - xp.log(self.scale)

    def rand(self, rng, n):
        return rng.logistic(self.mu, self.scale, n)

    def cdf(self, obs_seq):
        return special.expit((hk.to_numpy(obs_seq) - float(self.mu)) / float(self.scale))

    def mean(self):
        return self.mu


class Scalar:
    def __init__(self, family, *shapes, **options):
        self.family, self.shapes, self.options = family, shapes, options

    def _call(self, name, *x):
        return getattr(self.family, name)(*x, *self.shapes, **self.options)

    def log_mass(self, x):
        return self._call("logpmf", x) if hasattr(self.family, "pmf") else np.full(x.shape, -np.inf)

    def logpdf(self, x):
        return self._call("logpmf" if hasattr(self.family, "pmf") else "logpdf", x)

    def cdf(self, x):
        return self._call("cdf", x)

    def mean(self):
        return self._call("mean")


class Angle(Scalar):
    def mean(self):
        """The resultant, as a complex number."""
        return (
            special.i1e(*self.shapes) / special.i0e(*self.shapes) * np.exp(1j * self.options["loc"])
        )


class Points:
    def __init__(self, support, p):
        self.support, self.p = np.asarray(support), np.asarray(p)

    def logpdf(self, x):
        return np.log((x[:, None] == self.support) @ self.p)

    log_mass = logpdf

    def cdf(self, x):
        return (x[:, None] >= self.support) @ self.p

    def mean(self):
        return self.support @ self.p


class Mixture:
    def __init__(self, parts, p):
        self.parts, self.p = parts, np.asarray(p)

    def _mixed(self, name, x):
        logs = [getattr(part, name)(x) + np.log(p) for part, p in zip(self.parts, self.p)]
        return np.logaddexp.reduce(logs)

    def log_mass(self, x):
        return self._mixed("log_mass", x)

    def logpdf(self, x):
        return np.where(self.log_mass(x) > -np.inf, self.log_mass(x), self._mixed("logpdf", x))

    def cdf(self, x):
        return sum(p * part.cdf(x) for part, p in zip(self.parts, self.p))

    def mean(self):
        return sum(p * part.mean() for part, p in zip(self.parts, self.p))


class Vector:
    """`columns` are its marginals. With no `joint`, they are independent."""

    def __init__(self, columns, joint=None):
        self.columns, self.joint = columns, joint

    def logpdf(self, x):
        if self.joint:
            return np.array([0 if np.isnan(row).all() else self.joint(row) for row in x])
        return sum(scores(part, column) for part, column in zip(self.columns, x.T))


def scores(reference, x):
    """Zero where a number is missing."""
    return reference.logpdf(x) if x.ndim > 1 else np.where(np.isnan(x), 0, reference.logpdf(x))


def columns(reference):
    return getattr(reference, "columns", [reference])


def normals(mu, cov):
    def joint(row):
        seen = ~np.isnan(row)
        block, deviations = cov[np.ix_(seen, seen)], (row - mu)[seen]
        spread = np.linalg.slogdet(2 * np.pi * block)[1]
        return -(spread + deviations @ np.linalg.solve(block, deviations)) / 2

    return Vector([Scalar(stats.norm, m, v**0.5) for m, v in zip(mu, cov.diagonal())], joint)


def dirichlet(alpha):
    constant = special.gammaln(alpha.sum()) - special.gammaln(alpha).sum()
    marginals = [Scalar(stats.beta, a, alpha.sum() - a) for a in alpha]
    return Vector(marginals, lambda row: constant + (alpha - 1) @ np.log(row))


def multinomial(n, p):
    def joint(row):
        return special.gammaln(n + 1) + (special.xlogy(row, p) - special.gammaln(row + 1)).sum()

    return Vector([Scalar(stats.binom, n, share) for share in p], joint)


REFERENCES = {
    hk.Normal: lambda d, u: Scalar(stats.norm, d.mu, d.sigma),
    hk.Laplace: lambda d, u: Scalar(stats.laplace, d.mu, d.theta),
    hk.LocationScaleTDist: lambda d, u: Scalar(stats.t, d.nu, d.mu, d.sigma),
    hk.VonMises: lambda d, u: Angle(stats.vonmises, d.kappa, loc=d.mu),
    hk.Uniform: lambda d, u: Scalar(stats.uniform, d.a, d.b - d.a),
    hk.Exponential: lambda d, u: Scalar(stats.expon, scale=d.theta),
    hk.Gamma: lambda d, u: Scalar(stats.gamma, d.alpha, scale=d.theta),
    hk.Weibull: lambda d, u: Scalar(stats.weibull_min, d.alpha, scale=d.theta),
    hk.Chisq: lambda d, u: Scalar(stats.chi2, d.nu),
    hk.Chi: lambda d, u: Scalar(stats.chi, d.nu),
    hk.LogNormal: lambda d, u: Scalar(stats.lognorm, d.sigma, scale=np.exp(d.mu)),
    hk.InverseGaussian: lambda d, u: Scalar(stats.invgauss, d.mu / d.lam, scale=d.lam),
    hk.Beta: lambda d, u: Scalar(stats.beta, d.alpha, d.beta),
    hk.Categorical: lambda d, u: Points(range(len(d.p)), d.p),
    hk.DiscreteNonParametric: lambda d, u: Points(d.support, d.p),
    hk.Bernoulli: lambda d, u: Scalar(stats.bernoulli, d.p),
    hk.Binomial: lambda d, u: Scalar(stats.binom, d.n, d.p),
    hk.Poisson: lambda d, u: Scalar(stats.poisson, d.lam),
    hk.Geometric: lambda d, u: Scalar(stats.geom, d.p, loc=-1),
    hk.NegativeBinomial: lambda d, u: Scalar(stats.nbinom, d.r, d.p),
    hk.MvNormal: lambda d, u: normals(d.mu, d.cov),
    hk.DiagNormal: lambda d, u: normals(d.mu, np.diag(d.var)),
    hk.IsoNormal: lambda d, u: normals(d.mu, d.var * np.eye(len(d.mu))),
    hk.Dirichlet: lambda d, u: dirichlet(d.alpha),
    hk.Multinomial: lambda d, u: multinomial(d.n, d.p),
    hk.MixtureModel: lambda d, u: Mixture([*map(reference_of, d.components)], d.prior),
    hk.ZeroInflated: lambda d, u: Mixture([Points([0], [1]), reference_of(d.dist)], [d.p, 1 - d.p]),
    hk.Product: lambda d, u: Vector([*map(reference_of, d.components)]),
    hk.LinearRegression: lambda d, u: Scalar(stats.norm, u @ d.coeffs, d.sigma),
    hk.Autoregression: lambda d, u: Scalar(stats.norm, d.intercept + u @ d.coeffs, d.sigma),
    Logistic: lambda d, u: Scalar(stats.logistic, d.mu, d.scale),
    type(hk.from_scipy(stats.gumbel_r())): lambda d, u: Scalar(stats.gumbel_r, d.loc, d.scale),
}


def reference_of(dist, controls=None):
    return REFERENCES[type(dist)](dist, controls)
