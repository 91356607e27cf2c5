"""One JAX network, shared by both states, predicts a mean of y for each from x."""

import jax
import jax.numpy as jnp
import numpy as np

import hmmkit as hk


class NetworkOutput:
    def __init__(self, params, state):
        self.params, self.state = params, state

    def logdensityof(self, obs_seq):
        params, x, y = self.params, obs_seq[:, :1], obs_seq[:, 1]
        means = jnp.tanh(x * params["slopes"] + params["offsets"]) @ params["output"]
        return jax.scipy.stats.norm.logpdf(y, means[:, self.state], jnp.exp(params["log_sigma"]))


def build(params):
    dists = [NetworkOutput(params, state) for state in range(2)]
    return hk.HMM("stationary", jax.nn.softmax(params["logits"]), dists)


rng = np.random.default_rng(0)
states, x = np.arange(2000) // 25 % 2, rng.uniform(-2, 2, 2000)
y = np.where(states, np.sin(2 * x), x**2 - 1) + 0.2 * rng.normal(size=2000)
obs_seq, seq_ends = np.column_stack([x, y]), np.arange(100, 2001, 100)

start = {
    "slopes": rng.normal(size=16),
    "offsets": rng.normal(size=16),
    "output": rng.normal(size=(16, 2)) / 4,
    "log_sigma": 0.0,
    "logits": 2 * np.eye(2),
}
with hk.use_backend("jax"):
    fit = hk.fit_parameters(
        build, start, obs_seq, seq_ends=seq_ends, method="adam", batch_size=5, max_iterations=80
    )
    path = hk.to_numpy(hk.viterbi(fit.hmm, obs_seq, seq_ends=seq_ends).path)

accuracy = max((path == states).mean(), (path != states).mean())  # in either order
print(f"Viterbi recovers {accuracy:.1%} of the states.")
