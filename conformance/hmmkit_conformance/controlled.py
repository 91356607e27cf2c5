"""Models and distributions under controls, written as a user would."""

from typing import Any, ClassVar

import hmmkit as hk


class SoftmaxRegression(hk.AbstractHMM):
    constraints: ClassVar[dict[str, str]] = {"init": "probabilities", "sigma": "positive"}
    init: Any
    trans_bias: Any
    trans_weights: Any
    mean_bias: Any
    mean_weights: Any
    sigma: Any

    def __init__(self, **arrays: Any) -> None:
        vars(self).update(arrays)

    def initialization(self) -> Any:
        return self.init

    def transition_matrix(self, control_seq: Any) -> Any:
        xp = hk.namespace(control_seq)
        weights = xp.exp(self.trans_bias + xp.tensordot(control_seq, self.trans_weights, axes=1))
        return weights / xp.sum(weights, axis=-1, keepdims=True)

    def obs_distributions(self, control_seq: Any) -> list[Any]:
        xp = hk.namespace(control_seq)
        means = self.mean_bias[:, None] + self.mean_weights @ control_seq.T
        return [*map(hk.Normal, xp.unstack(means), xp.unstack(self.sigma))]


class KnownNoise(hk.ControlledEmission):
    """A regression whose `sigma` is not fitted."""

    def __init__(self, coeffs: Any, sigma: Any) -> None:
        self.coeffs, self.sigma = coeffs, sigma

    def logdensityof(self, obs_seq: Any, control_seq: Any) -> Any:
        return hk.logdensityof(hk.Normal(0, self.sigma), obs_seq - control_seq @ self.coeffs)

    def fit_(self, obs_seq: Any, control_seq: Any, weights: Any) -> None:
        weighted = control_seq.T * weights
        self.coeffs = hk.namespace(obs_seq).linalg.solve(weighted @ control_seq, weighted @ obs_seq)


class Listed(hk.AbstractHMM):
    """Control t is the number of that step's matrix. With floats, each is asked for on its own."""

    def __init__(self, init: Any, matrices: Any, dists: list[Any]) -> None:
        self.init, self.matrices, self.dists = init, matrices, dists

    def initialization(self) -> Any:
        return self.init

    def transition_matrix(self, control_seq: Any) -> Any:
        xp = hk.namespace(control_seq)
        return xp.take(self.matrices, xp.astype(control_seq, xp.int64), axis=0)

    def obs_distributions(self, control_seq: Any) -> list[Any]:
        return self.dists
