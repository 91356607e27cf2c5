"""What the wrappers of other libraries' distributions share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .. import tree
from ..backend import Array, Backend
from ..data import as_array
from ..domains import require
from ..errors import notify
from ..formatting import show
from ..optimization.driver import fit_by_gradient
from ..pickling import PicklesExactly
from ..registry import peek, register, to_numpy
from ..selection import resolve
from ..stable_rng import StableRNG, warn_not_julias
from .angles import check_radians
from .describing import Described


class Adapter(Described, PicklesExactly, ABC):
    """Holds a foreign distribution's parameters, sorted by constraint, and rebuilds it from them.

    Each parameter can be read as an attribute, under the name that its library gives it.
    """

    constraints: ClassVar[dict[str, str]] = {
        "real": "real",
        "positive": "positive",
        "probability": "probability",
        "probabilities": "probabilities",
        "covariance": "covariance",
        "fixed": "constant",
    }
    groups_its_parameters: ClassVar[bool] = True  # so those groups are no part of their names
    step_shape: tuple[int, ...]
    discrete: bool

    def __init__(
        self, name: str, build: Callable[..., Any], parameters: dict[str, tuple[str, Any]]
    ) -> None:
        """`parameters` gives each one's key in `constraints`, and its value."""
        register(type(self))
        self._name, self._build, self._order = name, tree.Opaque(build), tuple(parameters)
        for kind in self.constraints:
            setattr(self, kind, {key: v for key, (own, v) in parameters.items() if own == kind})

    @property
    def parameters(self) -> dict[str, Any]:
        merged = {key: v for kind in self.constraints for key, v in getattr(self, kind).items()}
        return {key: merged[key] for key in self._order}

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_order", ()):
            return self.parameters[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        held = (kind for kind in self.constraints if name in vars(self).get(kind, ()))
        if kind := next(held, None):
            name, value = kind, vars(self)[kind] | {name: value}
        super().__setattr__(name, value)

    @abstractmethod
    def _fitting_backend(self) -> Backend:
        """The one whose arrays the library can differentiate, or take differences of."""

    @abstractmethod
    def logdensityof(self, obs_seq: Any) -> Array: ...

    def fit_(self, obs_seq: Any, weights: Any = None) -> None:
        """Climb the weighted likelihood, from the present parameters."""
        if not self._order:
            raise TypeError(
                f"{self._name} can be scored and sampled, but not fitted: hmmkit cannot rebuild it "
                "from parameters. Use a built-in distribution, or write one with a method fit_."
            )
        if len(self.fixed) == len(self._order):
            notify(f"Every parameter of {self._name} is fixed, so it was not fitted.")
            return
        given, backend = resolve(self, obs_seq), self._fitting_backend()
        obs = to_numpy(as_array(obs_seq, "obs_seq"))
        check_radians([self], obs)
        weights = np.ones(len(obs)) if weights is None else to_numpy(weights)
        counted = (weights > 0) & ~np.isnan(obs).reshape(len(obs), -1).all(axis=1)
        working = tree.map_leaves(lambda leaf: backend.adopt(to_numpy(leaf).copy()), self)
        possible = np.ones(len(obs), dtype=bool)
        possible[counted] = np.isfinite(to_numpy(working.logdensityof(obs[counted])))
        rule = f"{self._name} must start with a density there that is positive and finite"
        require(possible, obs, "obs_seq", rule)
        shares = weights[counted] / weights[counted].mean()
        fit_by_gradient(backend, working, backend.asarray(obs[counted]), backend.floats(shares))
        for kind in self.constraints.keys() - {"fixed"}:
            setattr(self, kind, tree.map_leaves(given.detached, getattr(working, kind)))

    @abstractmethod
    def _built_in(self) -> Any:
        """The same distribution as one of hmmkit's, where its library leaves out some function."""

    @property
    def _is_angle(self) -> Array:
        return np.full(self.step_shape, self._name.lower() == "vonmises")

    def _seed_from(self, rng: Any) -> int:
        if isinstance(rng, StableRNG):
            warn_not_julias(f"{self._name} from another library")
        return int(rng.integers(2**62))

    def _refuse_gaps(self, gaps: Array) -> None:
        if (marks := peek(gaps)) is not None and marks.any():
            raise ValueError(
                f"obs_seq has a step that is partly NaN, but {self._name} needs every coordinate. "
                "Make the whole step NaN, or use hk.MvNormal or hk.Product, which leave gaps out."
            )

    def __repr__(self) -> str:
        return show(self._name, self.parameters)


class Always:
    """Stands in for the constructor of an object that cannot be rebuilt."""

    def __init__(self, dist: Any) -> None:
        self.dist = dist

    def __call__(self, **options: Any) -> Any:
        return self.dist
