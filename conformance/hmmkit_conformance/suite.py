"""Running the checks on each configuration."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import hmmkit as hk
from hmmkit.problem import pose

from . import agreement, generated, hard, julia, optima, semi_markov, sticks, tutorial
from .check import GROUPS, PRECISIONS, Check
from .configurations import BackendName, Configuration, find_configurations
from .large import checks as large_checks
from .report import NOT_RUN, Report, Result, attempt


@cache
def all_checks() -> tuple[Check, ...]:
    checks = (
        *julia.checks(),
        *hard.checks(),
        *generated.checks(),
        *agreement.checks(),
        *tutorial.checks(),
        *optima.checks(),
        *semi_markov.checks(),
        *sticks.checks(),
    )
    return tuple(sorted(checks, key=lambda check: GROUPS.index(check.group)))


def run_check(check: Check, configuration: Configuration) -> Result:
    name = f"{check.group} {check.name}"
    with configuration.use():
        return attempt(name, str(configuration), configuration.precision, check.run)


def run_suite(
    backends: Sequence[BackendName] | None = None,
    devices: Sequence[str] | None = None,
    precisions: Sequence[str] = PRECISIONS,
    *,
    groups: Sequence[str] = GROUPS,
    kernels: Sequence[bool] = (True, False),
    match: str = "",
    large: bool = False,
    progress: bool = False,
) -> Report:
    """Run every check on these backends and devices, by default all that are present.

    `large` adds sequences of a million steps, which are meant for accelerators.
    """
    from tqdm import tqdm

    configurations, results = find_configurations(backends, devices, precisions, kernels)
    results += [
        Result(g, "any", NOT_RUN, reason="not asked for") for g in GROUPS if g not in groups
    ]
    jobs = [
        (check, configuration)
        for check in (*all_checks(), *(large_checks() if large else ()))
        for configuration in configurations
        if check.group in groups and match in check.name
        if configuration.precision in check.precisions
    ]
    if match:
        results.append(Result("others", "any", NOT_RUN, reason=f"not named {match!r}"))
    return Report(results + [run_check(*job) for job in tqdm(jobs, disable=not progress)])


def compare_backends(
    hmm: hk.AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Report:
    """Run a model on every backend and device, with and without kernels, and report differences.

    The reference is what a plain call gives. Bad input raises, as it would there.
    """
    problem = agreement.Inputs(hmm, obs_seq, control_seq, seq_ends)
    precision = pose(*problem).output.precision
    configurations, results = find_configurations(None, None, [precision], (True, False))

    def compare(call: str, reference: Any) -> Iterator[Result]:
        for configuration in configurations:
            with configuration.use():
                run = partial(agreement.compare_call, call, problem, reference)
                yield attempt(call, str(configuration), precision, run)

    for call, compute in agreement.CALLS.items():
        if call == "baum_welch" and type(hmm).fit_ is hk.AbstractHMM.fit_:
            results.append(Result(call, "any", NOT_RUN, reason="the model has no fit_"))
        else:
            results += compare(call, compute(problem))
    return Report(results)
