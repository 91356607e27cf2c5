"""Each state predicts y from x with a small Torch network. Adam trains them with the chain."""

import numpy as np
import torch

import hmmkit as hk


class NeuralNormal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
        self.mean = torch.nn.Sequential(*layers)
        self.log_sigma = torch.nn.Parameter(torch.tensor(0.0))

    def logdensityof(self, obs_seq):
        x, y = obs_seq[:, :1], obs_seq[:, 1]
        return torch.distributions.Normal(self.mean(x)[:, 0], self.log_sigma.exp()).log_prob(y)


rng = np.random.default_rng(0)
states, x = np.arange(2000) // 25 % 2, rng.uniform(-2, 2, 2000)
y = np.where(states, np.sin(2 * x), x**2 - 1) + 0.2 * rng.normal(size=2000)
obs_seq = torch.tensor(np.column_stack([x, y]), dtype=torch.float32)
seq_ends = np.arange(100, 2001, 100)

torch.manual_seed(0)
guess = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [NeuralNormal(), NeuralNormal()])
fit = hk.fit_gradient(
    guess, obs_seq, seq_ends=seq_ends, method="adam", batch_size=5, max_iterations=80
)

matches = (hk.to_numpy(hk.viterbi(fit.hmm, obs_seq, seq_ends=seq_ends).path) == states).mean()
accuracy = max(matches, 1 - matches)  # the states may come out in either order
print(f"Viterbi recovers {accuracy:.1%} of the states.")
