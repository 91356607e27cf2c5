"""hmmkit's own objects, as the public calls that would build them."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import distributions, models, tree
from ..distributions import Family
from ..distributions.adapters import Adapter
from ..distributions.of_scipy import MULTIVARIATE, ScipyDistribution
from ..distributions.of_torch import TorchDistribution
from ..domains import COVARIANCE, EDITED_TOLERANCE, PROBABILITY_VECTOR, REAL
from ..priors import DirichletPrior
from ..registry import peek, to_numpy
from ..stick_breaking.prior import StickBreakingPrior
from ..streaming.online import OnlineFilter

_CLASSES = [
    *(getattr(distributions, name) for name in distributions.__all__),
    models.HMM,
    models.HSMM,
    models.PeriodicHMM,
    models.ControlledEmissionHMM,
    models.ControlBoundEmission,
    models.SoftmaxTransitions,
    models.LinearRegression,
    models.Autoregression,
    DirichletPrior,
    StickBreakingPrior,
    OnlineFilter,
]
CLASSES: dict[str, Any] = {
    **{c.__name__: c for c in _CLASSES if isinstance(c, type) and not inspect.isabstract(c)},
    "from_scipy": ScipyDistribution,
    "from_torch": TorchDistribution,
}
_NAMES = {cls: name for name, cls in CLASSES.items()}


def nearest_name(cls: type) -> str | None:
    """That of the built-in class which `cls` is, or extends."""
    return next((_NAMES[base] for base in cls.__mro__ if base in _NAMES), None)


def _parameter_names(cls: Any) -> list[str]:
    if issubclass(cls, Family):
        return list(cls.domains)
    return list(inspect.signature(cls.__init__).parameters)[1:]


def take_apart(name: str, node: Any, held: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters that `build` needs, and the attributes that it would not bring back."""
    if isinstance(node, OnlineFilter):
        return node.__getstate__(), {key: held[key] for key in held if not key.startswith("_")}
    if isinstance(node, Adapter):
        parameters = _adapter_parameters(node)
    else:
        names = _parameter_names(CLASSES[name])
        parameters = {key: held.get(key) for key in names}  # None for an option that was not set
        if any(key not in held and getattr(type(node), key, ()) is not None for key in names):
            raise ValueError(f"{name} needs the attributes {names}.")
    rebuilt = vars(build(name, parameters))
    if isinstance(node, Adapter):  # all that it holds follows from the parameters, but for this
        rebuilt = {key: held[key] for key in rebuilt} | {"discrete": rebuilt["discrete"]}
    others = {
        key: value
        for key, value in held.items()
        if key not in parameters and not (key in rebuilt and rebuilt[key] is value)
    }
    return parameters, others


def build(name: str, parameters: dict[str, Any]) -> Any:
    """Through the constructor, which validates."""
    if name not in CLASSES:
        raise ValueError(f"hmmkit has no {name!r}. A newer release may have.")
    cls = CLASSES[name]
    if issubclass(cls, Adapter):
        return (_from_scipy if cls is ScipyDistribution else _from_torch)(**parameters)
    if cls is OnlineFilter:
        resumed = object.__new__(cls)
        resumed.__setstate__(parameters)
        return resumed
    names = _parameter_names(cls)
    if parameters.keys() != set(names):
        raise ValueError(f"{name} has the parameters {names}, not {list(parameters)}.")
    given = {
        key: _without_drift(value) if _holds_probabilities(cls, key) else value
        for key, value in parameters.items()
    }
    made = cls(*map(given.get, names)) if issubclass(cls, Family) else cls(**given)
    for key, value in parameters.items():
        if value is None and getattr(made, key, None) is not None:  # it took a default
            raise ValueError(f"{name}'s {key} is None, but it needs a value.")
        # A constructor unwraps single numbers, which would lose their say in precision.
        is_single = isinstance(value, np.ndarray | np.generic) and value.ndim == 0
        if is_single or given[key] is not value:
            setattr(made, key, value)
    return made


def _holds_probabilities(cls: Any, key: str) -> bool:
    return bool(getattr(cls, "constraints", {}).get(key) == "probabilities")


def _without_drift(value: Any) -> Any:
    """Calls allow sums that constructors do not, such as those of float32 widened to float64."""
    rows = peek(value) if tree.is_array(value) else None
    if rows is None or rows.ndim == 0 or rows.dtype != np.float64:
        return value
    sums = rows.sum(axis=-1, keepdims=True)
    return rows / sums if (abs(sums - 1) <= EDITED_TOLERANCE).all() else value


# Adapters


def _adapter_parameters(adapter: Adapter) -> dict[str, Any]:
    name, maker = adapter._name, adapter._build.value
    if isinstance(adapter, ScipyDistribution):
        own, listed = getattr(maker, "__self__", maker), _scipy_family(name)
        is_listed = type(own) is type(listed) and all(
            getattr(own, end, None) == getattr(listed, end, None) for end in "ab"
        )
        options = {"fit": [key for key in adapter.parameters if key not in adapter.fixed]}
    else:
        is_listed, options = maker is _torch_family(name), {}
    if not is_listed:
        raise ValueError(f"this {name} cannot be rebuilt from its name and parameters.")
    return {"family": name, **options, **adapter.parameters}


def _scipy_family(name: str) -> Callable[..., Any]:
    from scipy import stats

    family: Any = vars(stats).get(name)
    if name not in MULTIVARIATE and not isinstance(family, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"{name!r} is not a family of scipy.stats that hmmkit can rebuild.")
    return family  # type: ignore[no-any-return]


def _torch_family(name: str) -> Callable[..., Any]:
    library = sys.modules.get("torch.distributions")
    if library is None:
        raise ValueError(f"its {name} comes from Torch, so `import torch` first.")
    family = vars(library).get(name)
    if not (isinstance(family, type) and issubclass(family, library.Distribution)):
        raise ValueError(f"{name!r} is not a family of torch.distributions.")
    return family


def _from_scipy(family: str, fit: list[str], **parameters: Any) -> Adapter:
    values = {key: to_numpy(value)[()] for key, value in parameters.items()}
    domains = {"real": REAL, "covariance": COVARIANCE, "probabilities": PROBABILITY_VECTOR}
    for key, constraint in MULTIVARIATE.get(family, {}).items():  # SciPy lets some faults pass
        if key in values and constraint in domains:
            domains[constraint].check(values[key], f"{family}'s {key}")
    return _holding(distributions.from_scipy(_scipy_family(family)(**values), fit), parameters)


def _from_torch(family: str, **parameters: Any) -> Adapter:
    cls = _torch_family(family)
    tensors = {key: TorchDistribution._tensor(value) for key, value in parameters.items()}
    return _holding(distributions.from_torch(cls(**tensors, validate_args=True)), parameters)


def _holding(adapter: Adapter, parameters: dict[str, Any]) -> Adapter:
    """With exactly these values, which its library may have cast or normalised."""
    if parameters.keys() != adapter.parameters.keys():
        raise ValueError(
            f"{adapter._name} has the parameters {list(adapter.parameters)}, not {[*parameters]}."
        )
    for key, value in parameters.items():
        setattr(adapter, key, value)
    return adapter
