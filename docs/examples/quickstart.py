"""Simulate a two-state model, fit it from a rough guess, and decode the states."""

import hmmkit as hk

truth = hk.HMM(
    init=[0.5, 0.5],
    trans=[[0.95, 0.05], [0.10, 0.90]],
    dists=[hk.Normal(0.0, 1.0), hk.Normal(3.0, 0.5)],
)
state_seq, obs_seq = hk.rand(0, truth, 10_000)

guess = hk.HMM([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], [hk.Normal(-1, 2), hk.Normal(2, 2)])
fit = hk.baum_welch(guess, obs_seq)
print(fit)

path, _ = hk.viterbi(fit.hmm, obs_seq)
print(f"Viterbi recovers {(path == state_seq).mean():.1%} of the states.")
