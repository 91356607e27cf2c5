"""Where a chain remembers its past, the GPU kernels redo that stretch and no other."""

from collections import Counter

import numpy as np
import pytest
from interpreted import InterpretedTorch, SmallChunks

import hmmkit as hk
from hmmkit_triton.kernels import messages, repairs
from hmmkit_triton.launches import COUNTS, buffers
from hmmkit_triton.plans import Tuning, plan_chunks

CHUNK, N_STEPS = 4, 120
STICKY = 0.97 * np.eye(3) + 0.01
LEFT_TO_RIGHT = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])


@pytest.fixture
def work(monkeypatch):
    """Counts the steps that the kernels take: from one entry, and from each state alone."""
    counts, advance = Counter(), messages.advance

    def counting(kind):
        def counted(*arguments):
            counts[kind] += int(arguments[7].handle.data.sum())
            counts[f"{kind} in turn"] += 1
            return advance(*arguments)

        return counted

    monkeypatch.setattr(messages, "advance", counting("swept"))
    monkeypatch.setattr(repairs, "advance", counting("transferred"))
    monkeypatch.setattr(SmallChunks, "tuning", Tuning(chunk=CHUNK, turns=1, run=3, warp=512))
    return counts


def revealing(trans, init=(1 / 3, 1 / 3, 1 / 3)):
    """Each symbol gives its state away, so only a gap is remembered. None emits the last."""
    return hk.HMM(init, trans, [hk.Categorical(row) for row in np.eye(3, 4)])


def symbols(*gaps):
    obs_seq = np.random.default_rng(0).integers(3, size=N_STEPS).astype(float)
    for start, stop in gaps:
        obs_seq[start:stop] = np.nan
    return obs_seq


def check_filter(hmm, obs_seq, **options):
    expected = hk.forward(hmm, obs_seq, **options)
    with hk.use_backend(InterpretedTorch):
        found = hk.forward(hmm, obs_seq, **options)
    assert found.alpha.numpy() == pytest.approx(expected.alpha, abs=1e-12)
    assert found.logL.numpy() == pytest.approx(expected.logL, rel=1e-12)


def test_short_gaps_go_in_order(work):
    check_filter(revealing(STICKY), symbols((20, 32), (80, 88)))
    assert work["transferred"] == 0
    assert work["swept"] < N_STEPS + 4 * 20


def test_a_long_gap_takes_transfers_for_its_own_chunks(work):
    check_filter(revealing(STICKY), symbols((40, 64), (100, 108)))
    assert 0 < work["transferred"] <= 3 * (24 + CHUNK)


def test_many_states_take_no_transfers(work, monkeypatch):
    monkeypatch.setattr(SmallChunks, "tuning", SmallChunks.tuning._replace(mixed_states=2))
    hmm = hk.HMM([1, 0, 0], LEFT_TO_RIGHT, [hk.Normal(k, 1) for k in range(3)])
    check_filter(hmm, np.linspace(0, 2, 30), seq_ends=[19, 30])
    assert work["transferred"] == 0
    assert work["swept"] < 3.5 * 30


def test_a_plan_for_many_states_holds_no_transfers():
    plan = plan_chunks(100_000, 1024, np.array([100_000]), Tuning())
    assert plan.repairs
    assert "transfers" not in buffers(plan, COUNTS, 1, by_step=False)


def test_a_chunk_that_only_seemed_to_forget_is_done_again(work):
    """Any guess soon gives way to state 0, which the true start rules out."""
    dists = [hk.Normal(0, 1), hk.Normal(30, 1), hk.Normal(30.01, 1)]
    check_filter(hk.HMM([0, 1, 0], LEFT_TO_RIGHT, dists), np.zeros(26))
    assert work["transferred"] == 0


def test_impossible_data_are_not_walked_through_in_order(work):
    obs_seq = symbols()
    obs_seq[9] = 3
    check_filter(revealing(STICKY), obs_seq, seq_ends=[110, 120], error_if_not_finite=False)
    assert work["swept in turn"] < N_STEPS / 4
