"""The mean, the variance and the standard deviation of any distribution."""

from typing import Any

import numpy as np

from ..backend import Array, Backend
from ..registry import public
from ..selection import resolve


class Described:
    """Gives `mean`, `var` and `std` to a class that can work the first two out on a backend."""

    def _mean_on(self, backend: Backend) -> Array:
        raise _lacks(self, "mean")

    def _var_on(self, backend: Backend) -> Array:
        raise _lacks(self, "var")

    def _for_moments(self, backend: Backend) -> Any:
        """The object that is asked for them."""
        return self

    def _require_inherited_density(self, name: str) -> None:
        """Raise if what is about to be computed does not follow from the density."""

    def mean(self) -> Array:
        """The mean of a draw. See `hmmkit.mean`."""
        return _described(self, "mean")

    def var(self) -> Array:
        """The variance of a draw. See `hmmkit.var`."""
        return _described(self, "var")

    def std(self) -> Array:
        """The standard deviation of a draw. See `hmmkit.std`."""
        return var(self) ** 0.5


def _lacks(dist: Any, name: str) -> TypeError:
    return TypeError(f"{type(dist).__name__} has no method {name}().")


@public
def _described(dist: Described, name: str) -> Array:
    backend = resolve(dist)
    with backend.computing():
        dist._require_inherited_density(name)
        ready = dist._for_moments(backend)
        value = ready._mean_on(backend) if name == "mean" else ready._var_on(backend)
        value = backend.floats(value) + 0.0  # a copy, so that no edit of it reaches a parameter
    return value[()] if backend.xp is np else value


def marginal(dist: Any, k: int) -> Any:
    """The distribution of one coordinate of a vector."""
    if not hasattr(dist, "_marginal"):
        raise TypeError(f"{type(dist).__name__} has no distribution for a single coordinate.")
    return dist._marginal(k)


def _ask(dist: Any, name: str, control_seq: Any) -> Array:
    method = getattr(dist, name, None)
    if callable(method):
        return method() if control_seq is None else method(control_seq)
    if isinstance(dist, Described):  # a parameter has taken the name
        return getattr(Described, name)(dist)
    if name == "std" and callable(getattr(dist, "var", None)):
        return var(dist, control_seq) ** 0.5
    raise _lacks(dist, name)


def mean(dist: Any, control_seq: Any = None) -> Array:
    """The mean of a draw from a distribution. That of an angle is its mean direction.

    Parameters
    ----------
    dist
        A built-in distribution, or any with a method `mean`.
    control_seq
        The controls of T steps, for a distribution that takes controls.

    Returns
    -------
    array
        A number, or (D,) for vectors, with a first axis of T where the parameters vary by step.
        It is NaN where there is no mean. Derivatives flow back to the parameters.

    Examples
    --------
    >>> import hmmkit as hk
    >>> float(hk.mean(hk.Gamma(2, 3)))
    6.0
    """
    return _ask(dist, "mean", control_seq)


def var(dist: Any, control_seq: Any = None) -> Array:
    """The variance of a draw from a distribution. That of an angle is circular, from 0 to 1.

    Parameters
    ----------
    dist
        A built-in distribution, or any with a method `var`.
    control_seq
        The controls of T steps, for a distribution that takes controls.

    Returns
    -------
    array
        Shaped like the mean, so vectors get one for each coordinate. It is infinite where the
        tails are too heavy, and NaN where there is no mean.

    Examples
    --------
    >>> import hmmkit as hk
    >>> hk.var(hk.IsoNormal([0, 1], 4)).tolist()
    [4.0, 4.0]
    """
    return _ask(dist, "var", control_seq)


def std(dist: Any, control_seq: Any = None) -> Array:
    """The standard deviation of a draw from a distribution: the square root of `var`.

    Parameters
    ----------
    dist
        A built-in distribution, or any with a method `std` or `var`.
    control_seq
        The controls of T steps, for a distribution that takes controls.

    Returns
    -------
    array
        Shaped like the mean.

    Examples
    --------
    >>> import hmmkit as hk
    >>> float(hk.std(hk.Poisson(4)))
    2.0
    """
    return _ask(dist, "std", control_seq)
