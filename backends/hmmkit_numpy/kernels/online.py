"""The online filter; see `hmmkit.streaming.belief`."""

from math import exp, inf, log

from hmmkit.backend import Array

from .compiler import kernel
from .messages import TRUSTED


@kernel
def advance(
    starts: Array,
    sources: Array,
    chances: Array,
    table: Array,
    totals: Array,
    filtered: Array,
    recent: Array,
    out: Array,
    room: Array,
) -> int:
    """`room` has two places for each state and one for each move."""
    (n_steps, n_states), lag, alpha, log_alpha = out.shape, len(recent), filtered[0], filtered[1]
    joint, spare, flows = room[:n_states], room[n_states : 2 * n_states], room[2 * n_states :]
    for t in range(n_steps):
        step, row, shift, top = int(totals[0]), chances[t if len(chances) > 1 else 0], -inf, -inf
        for j in range(n_states):
            if not table[j, t] < inf:
                return t
            shift = max(shift, table[j, t])
        for j in range(n_states):
            predicted = log_alpha[j]
            if step:
                mass, scale = 0.0, 0.0
                for e in range(starts[j], starts[j + 1]):
                    flows[e] = alpha[sources[e]] * row[e]
                    mass += flows[e]
                if mass < TRUSTED:
                    mass, scale = 0.0, -inf
                    for e in range(starts[j], starts[j + 1]):
                        flows[e] = log_alpha[sources[e]] + log(row[e]) if row[e] > 0 else -inf
                        scale = max(scale, flows[e])
                    for e in range(starts[j], starts[j + 1]):
                        flows[e] = exp(flows[e] - scale) if flows[e] > -inf else 0.0
                        mass += flows[e]
                predicted, spare[j] = scale + log(mass), 1 / mass if mass > 0 else 0.0
            joint[j] = predicted + (table[j, t] - shift)
            top = max(top, joint[j])
        if shift == -inf or top == -inf:
            return t

        mass = 0.0
        for j in range(n_states):
            alpha[j] = exp(joint[j] - top)
            mass += alpha[j]
            for e in range(starts[j], starts[j + 1] if step and lag else 0):
                recent[step % lag, e] = flows[e] * spare[j]
        total = top + log(mass)
        for j in range(n_states):
            out[t, j] = alpha[j] = alpha[j] / mass
            log_alpha[j] = joint[j] - total
        term = shift + total - totals[2]
        added = totals[1] + term
        totals[0], totals[1], totals[2] = step + 1, added, (added - totals[1]) - term

        for back in range(lag if step >= lag else 0):
            given = recent[(step - back) % lag]
            for j in range(n_states):
                spare[j], out[t, j] = out[t, j], 0.0
            for j in range(n_states):
                for e in range(starts[j], starts[j + 1]):
                    out[t, sources[e]] += given[e] * spare[j]
    return int(n_steps)
