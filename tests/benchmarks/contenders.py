"""Each library in its best form.

A contender maps a workload to `{call: (run, score)}`. Only `run()` is timed; `score(result)`
reads a total log-likelihood from what it returned, to show that all did the same job.
"""

import numpy as np
from workloads import EM_ITERATIONS, N_COORDINATES, N_SYMBOLS

import hmmkit as hk


def hmmkit_inputs(workload, backend):
    """The model, the observations as that backend's own array, and `seq_ends`."""
    family = {"normal": hk.Normal, "categorical": hk.Categorical, "mvnormal": hk.MvNormal}
    dists = [family[workload.family](*row) for row in zip(*workload.emissions.values())]
    hmm = hk.HMM(workload.init, workload.trans, dists)
    with hk.use_backend(backend):
        return hmm, hk.namespace().asarray(workload.concatenated), workload.lengths.cumsum()


def hmmkit_calls(workload, backend="numpy"):
    hmm, obs_seq, seq_ends = hmmkit_inputs(workload, backend)

    def inference(call):
        def run():
            result = call(hmm, obs_seq, seq_ends=seq_ends)
            return result if backend != "jax" else [array.block_until_ready() for array in result]

        return run, lambda result: result[1].sum()

    def fit():
        return hk.baum_welch(
            hmm, obs_seq, seq_ends=seq_ends, atol=0, max_iterations=EM_ITERATIONS, progress=False
        )

    return {
        "forward": inference(hk.forward),
        "viterbi": inference(hk.viterbi),
        "forward_backward": inference(hk.forward_backward),
        "baum_welch": (fit, lambda result: result[1][EM_ITERATIONS - 1]),
    }


def hmmlearn_calls(workload):
    from hmmlearn.hmm import CategoricalHMM, GaussianHMM

    n_states, emissions = len(workload.init), workload.emissions
    options = {"implementation": "scaling", "init_params": "", "tol": -np.inf}

    def build():
        if workload.family == "categorical":
            model = CategoricalHMM(n_states, n_features=N_SYMBOLS, n_iter=EM_ITERATIONS, **options)
            model.emissionprob_ = emissions["p"]
        else:
            full = workload.family == "mvnormal"
            kind = "full" if full else "diag"
            model = GaussianHMM(n_states, kind, covars_prior=0, n_iter=EM_ITERATIONS, **options)
            model.means_ = emissions["mu"].reshape(n_states, -1)
            model.covars_ = emissions["cov"] if full else emissions["sigma"][:, None] ** 2
        model.startprob_, model.transmat_ = workload.init, workload.trans
        return model

    model, lengths = build(), workload.lengths
    data = workload.concatenated.reshape(lengths.sum(), -1)
    return {
        "forward": (lambda: model.score(data, lengths), float),
        "viterbi": (lambda: model.decode(data, lengths), lambda result: result[0]),
        "forward_backward": (lambda: model.score_samples(data, lengths), lambda result: result[0]),
        "baum_welch": (lambda: build().fit(data, lengths), lambda fit: fit.monitor_.history[-1]),
    }


def dynamax_calls(workload):
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp

    model, params, props = _dynamax_model(workload)
    obs = jnp.asarray(workload.obs if workload.family == "mvnormal" else workload.obs[..., None])

    def compiled(function):
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(params, obs))

    def batched(method):
        return compiled(jax.vmap(method, in_axes=(None, 0)))

    def smoother(params, sequence):
        # Returning only these lets XLA drop the pairwise marginals, which nobody asked for.
        posterior = model.smoother(params, sequence)
        return posterior.smoothed_probs, posterior.marginal_loglik

    def filtered(params, sequence):
        posterior = model.filter(params, sequence)
        return posterior.filtered_probs, posterior.marginal_loglik

    def fit(params, obs):
        def iteration(carry, _):
            stats, logliks = jax.vmap(model.e_step, in_axes=(None, 0))(carry[0], obs)
            return model.m_step(carry[0], props, stats, carry[1]), logliks.sum()

        start = (params, model.initialize_m_step_state(params, props))
        return jax.lax.scan(iteration, start, length=EM_ITERATIONS)

    def joint(paths):
        return jax.vmap(model.log_prob, in_axes=(None, 0, 0))(params, paths, obs).sum()

    return {
        "forward": (batched(filtered), lambda result: result[1].sum()),
        "viterbi": (batched(model.most_likely_states), joint),
        "forward_backward": (batched(smoother), lambda result: result[1].sum()),
        "baum_welch": (compiled(fit), lambda result: result[1][-1]),
    }


def dynamax_gradient(workload):
    import jax

    model, params, _ = _dynamax_model(workload)
    obs = jax.numpy.asarray(
        workload.obs if workload.family == "mvnormal" else workload.obs[..., None]
    )

    def total(params, obs):
        return jax.vmap(model.marginal_log_prob, in_axes=(None, 0))(params, obs).sum()

    both = jax.jit(jax.value_and_grad(total))
    return lambda: jax.block_until_ready(both(params, obs))


def _dynamax_model(workload):
    """The model with priors as flat as dynamax allows, so that its EM is maximum likelihood."""
    import jax.numpy as jnp
    from dynamax import hidden_markov_model as models

    n_states = len(workload.init)
    emissions = {name: jnp.asarray(value) for name, value in workload.emissions.items()}
    flat = {"initial_probs_concentration": 1 + 1e-9, "transition_matrix_concentration": 1 + 1e-9}
    if workload.family == "categorical":
        model = models.CategoricalHMM(
            n_states, 1, N_SYMBOLS, emission_prior_concentration=1 + 1e-9, **flat
        )
        given = {"emission_probs": emissions["p"][:, None]}
    elif workload.family == "mvnormal":
        model = models.GaussianHMM(n_states, N_COORDINATES, **flat)
        given = {"emission_means": emissions["mu"], "emission_covariances": emissions["cov"]}
    else:
        model = models.DiagonalGaussianHMM(n_states, 1, **flat)
        given = {
            "emission_means": emissions["mu"][:, None],
            "emission_scale_diags": emissions["sigma"][:, None],
        }
    chain = {
        "initial_probs": jnp.asarray(workload.init),
        "transition_matrix": jnp.asarray(workload.trans),
    }
    return model, *model.initialize(**chain, **given)


def pomegranate_calls(workload):
    """Without Baum-Welch: it also fits end probabilities, so that is another model."""
    import torch
    from pomegranate.distributions import Categorical, Normal
    from pomegranate.hmm import DenseHMM

    emissions = {name: torch.tensor(value) for name, value in workload.emissions.items()}
    if workload.family == "categorical":
        dists = [Categorical(p[None]) for p in emissions["p"]]
    elif workload.family == "mvnormal":
        dists = [*map(Normal, emissions["mu"], emissions["cov"])]
    else:
        pairs = zip(emissions["mu"][:, None], emissions["sigma"][:, None] ** 2)
        dists = [Normal(mu, var, covariance_type="diag") for mu, var in pairs]
    init, trans = torch.tensor(workload.init), torch.tensor(workload.trans)
    model = DenseHMM(dists, trans, init, torch.ones_like(init)).double()
    obs = torch.tensor(workload.obs if workload.family == "mvnormal" else workload.obs[..., None])

    def joint(paths):
        hmm, obs_seq, seq_ends = hmmkit_inputs(workload, "numpy")
        return hk.joint_logdensityof(hmm, obs_seq, paths.numpy().ravel(), seq_ends=seq_ends)

    def total(_):
        return model.log_probability(obs).sum()

    return {
        "forward": (lambda: model.forward(obs), lambda alpha: alpha[:, -1].logsumexp(1).sum()),
        "viterbi": (lambda: model.viterbi(obs), joint),
        "forward_backward": (lambda: model.predict_log_proba(obs), total),
    }


PEERS = {"hmmlearn": hmmlearn_calls, "dynamax": dynamax_calls, "pomegranate": pomegranate_calls}
