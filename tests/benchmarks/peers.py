"""Other libraries, each in its best form. One that lacks a workload's model offers no calls."""

import logging

import numpy as np
from contenders import unscored
from workloads import EM_ITERATIONS

import hmmkit as hk


def family_of(hmm):
    """The name of the one family of a model with one dense matrix, and otherwise None."""
    plain = type(hmm) in (hk.HMM, hk.ControlledEmissionHMM) and type(hmm.trans) is np.ndarray
    if plain and not isinstance(hmm.init, str) and hmm.trans_prior is None:
        return type(hmm.dists[0]).__name__


def stacked(hmm, name):
    """A parameter with a row for each state, and for a mixture a column for each component."""

    def of(dist):
        own = hasattr(dist, name)
        return getattr(dist, name) if own else [getattr(one, name) for one in dist.components]

    return np.array([*map(of, hmm.dists)], dtype=hmm.trans.dtype)


def _hmmlearn_model(hmm, family):
    from hmmlearn import hmm as models

    def get(name):
        return stacked(hmm, name)

    def gaussian(kind, means, covars):
        options = {"covariance_type": kind, "covars_prior": 0}
        return models.GaussianHMM, options, {"means_": means, "covars_": covars}

    match family:
        case "Normal":
            return gaussian("diag", get("mu")[:, None], get("sigma")[:, None] ** 2)
        case "MvNormal":
            return gaussian("full", get("mu"), get("cov"))
        case "DiagNormal":
            return gaussian("diag", get("mu"), get("var"))
        case "IsoNormal":
            return gaussian("spherical", get("mu"), get("var"))
        case "Categorical" | "Bernoulli":
            p = get("p") if family == "Categorical" else np.c_[1 - get("p"), get("p")]
            return models.CategoricalHMM, {"n_features": p.shape[1]}, {"emissionprob_": p}
        case "Poisson":
            return models.PoissonHMM, {}, {"lambdas_": get("lam")[:, None]}
        case "Multinomial":
            options = {"n_trials": int(hmm.dists[0].n)}
            return models.MultinomialHMM, options, {"emissionprob_": get("p")}
        case "MixtureModel":
            given = {"means_": get("mu")[..., None], "covars_": get("sigma")[..., None] ** 2}
            return (
                models.GMMHMM,
                {"n_mix": get("prior").shape[1]},
                given | {"weights_": get("prior")},
            )


def hmmlearn_calls(workload):
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    hmm, lengths = workload.hmm, workload.lengths
    found = _hmmlearn_model(hmm, family_of(hmm))
    if found is None or np.isnan(workload.obs_seq).any():
        return {}
    kind, options, parameters = found
    options |= {"implementation": "scaling", "init_params": "", "tol": -np.inf}

    def build():
        model = kind(len(hmm), n_iter=EM_ITERATIONS, **options)
        for name, value in (parameters | {"startprob_": hmm.init, "transmat_": hmm.trans}).items():
            setattr(model, name, value.copy())
        return model

    model, data = build(), workload.obs_seq.reshape(lengths.sum(), -1)
    return {
        "logdensityof": (lambda: model.score(data, lengths), float),
        "forward": (lambda: model.score(data, lengths), float),
        "viterbi": (lambda: model.decode(data, lengths), lambda result: result[0]),
        "forward_backward": (lambda: model.score_samples(data, lengths), lambda result: result[0]),
        "baum_welch": (lambda: build().fit(data, lengths), lambda fit: fit.monitor_.history[-1]),
    }


def _dynamax_model(hmm, family):
    """With priors as flat as dynamax allows, so that its EM is maximum likelihood."""
    from dynamax import hidden_markov_model as models

    def get(name):
        return stacked(hmm, name)

    def made(kind, *sizes, **given):
        chain = {"initial_probs_concentration": flat, "transition_matrix_concentration": flat}
        model = kind(len(hmm), *sizes, **chain, **priors.get(family, {}))
        given = {f"emission_{name}": value for name, value in given.items()}
        return model, *model.initialize(
            initial_probs=hmm.init, transition_matrix=hmm.trans, **given
        )

    flat = 1 + 1e-9
    priors = {
        "Categorical": {"emission_prior_concentration": flat},
        "Bernoulli": {"emission_prior_concentration0": flat, "emission_prior_concentration1": flat},
        "Poisson": {"emission_prior_concentration": flat, "emission_prior_rate": 1e-9},
    }
    match family:
        case "Normal":
            means, scales = get("mu")[:, None], get("sigma")[:, None]
            return made(models.DiagonalGaussianHMM, 1, means=means, scale_diags=scales)
        case "MvNormal":
            size = get("mu").shape[1]
            return made(models.GaussianHMM, size, means=get("mu"), covariances=get("cov"))
        case "DiagNormal":
            size, scales = get("mu").shape[1], get("var") ** 0.5
            return made(models.DiagonalGaussianHMM, size, means=get("mu"), scale_diags=scales)
        case "IsoNormal":
            size, scales = get("mu").shape[1], get("var") ** 0.5
            return made(models.SphericalGaussianHMM, size, means=get("mu"), scales=scales)
        case "Categorical":
            return made(models.CategoricalHMM, 1, get("p").shape[1], probs=get("p")[:, None])
        case "Bernoulli":
            return made(models.BernoulliHMM, 1, probs=get("p")[:, None])
        case "Poisson":
            return made(models.PoissonHMM, 1, rates=get("lam")[:, None])
        case "Gamma":
            return made(models.GammaHMM, concentrations=get("alpha"), rates=1 / get("theta"))
        case "MixtureModel":
            given = {"means": get("mu")[..., None], "scale_diags": get("sigma")[..., None]}
            size = get("prior").shape[1]
            return made(models.DiagonalGaussianMixtureHMM, size, 1, weights=get("prior"), **given)
        case "LinearRegression":  # the first control is a column of ones
            coeffs, variances = get("coeffs")[:, None], get("sigma")[:, None, None] ** 2
            given = {"weights": coeffs[..., 1:], "biases": coeffs[..., 0], "covariances": variances}
            return made(models.LinearRegressionHMM, coeffs.shape[2] - 1, 1, **given)


def dynamax_calls(workload, parallel=False):
    """`parallel` takes its scans that are parallel in time, which are meant for a GPU."""
    import jax
    from dynamax import hidden_markov_model as inference

    hmm, is_double = workload.hmm, workload.obs_seq.dtype != np.float32
    if workload.is_ragged or np.isnan(workload.obs_seq).any():
        return {}
    with jax.enable_x64(is_double):
        found = _dynamax_model(hmm, family_of(hmm))
        if found is None:
            return {}
        model, params, props = found
        obs = workload.batched(workload.obs_seq)
        obs = obs.reshape(*obs.shape[:2], *model.emission_shape)
        controls = workload.control_seq
        inputs = None if controls is None else workload.batched(controls[:, 1:])
        path = hk.viterbi(hmm, workload.obs_seq, controls, seq_ends=workload.lengths.cumsum()).path
        params, *data, path = jax.device_put((params, obs, inputs, workload.batched(path)))
        key = jax.random.key(0)

    def compiled(function, *arrays):
        jitted = jax.jit(function)

        def run():
            with jax.enable_x64(is_double):
                return jax.block_until_ready(jitted(params, *arrays))

        return run

    def each(method):
        return lambda params, *arrays: jax.vmap(lambda *own: method(params, *own))(*arrays)

    def filtered(*arguments):
        scan = inference.parallel_hmm_filter if parallel else inference.hmm_filter
        posterior = scan(*model._inference_args(*arguments))
        return posterior.filtered_probs, posterior.marginal_loglik

    def smoothed(*arguments):
        # Returning only these lets XLA drop the pairwise marginals, which nobody asked for.
        scan = inference.parallel_hmm_smoother if parallel else inference.hmm_smoother
        posterior = scan(*model._inference_args(*arguments))
        return posterior.smoothed_probs, posterior.marginal_loglik

    def total(*arguments):
        return each(model.marginal_log_prob)(*arguments).sum()

    def fit(params, *data):
        def iteration(carry, _):
            stats, logliks = each(model.e_step)(carry[0], *data)
            return model.m_step(carry[0], props, stats, carry[1]), logliks.sum()

        start = (params, model.initialize_m_step_state(params, props))
        return jax.lax.scan(iteration, start, length=EM_ITERATIONS)

    def joint(paths):
        return compiled(each(model.log_prob), paths, *data)

    def by_sequence(result):
        return np.sum(result[1])

    def drawn(params, key, inputs):
        inputs = None if inputs is None else inputs.reshape(path.size, -1)
        return model.sample(params, key, path.size, inputs)

    def drawn_states(*arguments):
        return inference.hmm_posterior_sample(key, *model._inference_args(*arguments))

    calls = {
        "forward": (compiled(each(filtered), *data), by_sequence),
        "forward_backward": (compiled(each(smoothed), *data), by_sequence),
    }
    return (
        calls
        if parallel
        else calls
        | {
            "logdensityof": (compiled(total, *data), float),
            "viterbi": (
                compiled(each(model.most_likely_states), *data),
                lambda x: np.sum(joint(x)()),
            ),
            "baum_welch": (compiled(fit, *data), lambda result: np.asarray(result[1])[-1]),
            "gradient": (compiled(jax.value_and_grad(total), *data), lambda result: result[0]),
            "joint": (joint(path), np.sum),
            "rand": (compiled(drawn, key, data[1]), unscored),
            "sample_states": (compiled(each(drawn_states), *data), unscored),
        }
    )


def pomegranate_calls(workload):
    """Without Baum-Welch: it also fits end probabilities, so that is another model."""
    import torch
    from pomegranate.distributions import Categorical, Normal
    from pomegranate.hmm import DenseHMM

    hmm, family = workload.hmm, family_of(workload.hmm)
    if workload.lengths[0] > 10_000:  # it makes a Python call for each step, and takes minutes
        return {}

    def get(name):
        return torch.tensor(stacked(hmm, name))

    if family == "Categorical":
        dists = [Categorical(p[None]) for p in get("p")]
    elif family == "MvNormal":
        dists = [*map(Normal, get("mu"), get("cov"))]
    else:
        pairs = zip(get("mu")[:, None], get("sigma")[:, None] ** 2)
        dists = [Normal(mu, var, covariance_type="diag") for mu, var in pairs]
    init, trans = torch.tensor(hmm.init), torch.tensor(hmm.trans)
    model = DenseHMM(dists, trans, init, torch.ones_like(init)).double()
    obs = torch.tensor(workload.batched(workload.obs_seq.reshape(len(workload.obs_seq), -1)))

    def joint(paths):
        states, seq_ends = paths.numpy().ravel(), workload.lengths.cumsum()
        return hk.joint_logdensityof(hmm, workload.obs_seq, states, seq_ends=seq_ends)

    def total(_):
        return model.log_probability(obs).sum()

    return {
        "forward": (lambda: model.forward(obs), lambda alpha: alpha[:, -1].logsumexp(1).sum()),
        "viterbi": (lambda: model.viterbi(obs), joint),
        "forward_backward": (lambda: model.predict_log_proba(obs), total),
    }


PEERS = {
    "hmmlearn": hmmlearn_calls,
    "dynamax": dynamax_calls,
    "pomegranate": pomegranate_calls,
    "dynamax-scan": lambda workload: dynamax_calls(workload, parallel=True),
}


def agrees(peer, call, score, expected, precision=1e-8):
    """dynamax's M-step has a weak prior that stays on; pomegranate rounds densities to float32."""
    tolerance = {"dynamax": 1e-3 * (call == "baum_welch"), "pomegranate": 1e-5}.get(peer, 0)
    unscored_call = np.isnan(score) and np.isnan(expected)
    return unscored_call or abs(score - expected) <= max(tolerance, precision) * abs(expected)
