"""Running the checks on each configuration."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import hmmkit as hk
from hmmkit.problem import pose
from hmmkit.selection import resolve

from . import agreement, generated, hard, julia, optima, semi_markov, sticks, tutorial
from .check import GROUPS, PRECISIONS, Check
from .configurations import BackendName, Configuration, find_configurations
from .large import checks as large_checks
from .report import FAILED, NOT_RUN, Report, Result, attempt, conclude
from .textbook import audit
from .voting import poll
from .workers import in_workers

Job = tuple[int, Configuration]  # a check, by its place in `_catalogue()`

BATCH = 60  # checks for one process, on a backend that keeps a program for each shape it meets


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


@cache
def _catalogue() -> tuple[Check, ...]:
    return (*all_checks(), *large_checks())


def run_check(check: Check, configuration: Configuration) -> Result:
    with configuration.use():
        return attempt(check.title, str(configuration), configuration.precision, check.run)


def _run_job(job: Job) -> Result:
    return run_check(_catalogue()[job[0]], job[1])


def _lost_job(job: Job, reason: str) -> Result:
    return Result(_catalogue()[job[0]].title, str(job[1]), FAILED, reason=reason)


def _batches(jobs: list[Job]) -> Iterator[list[Job]]:
    """Checks of one case stay together, since they use the same programs. Slow batches go first."""
    by_name = sorted(jobs, key=lambda job: _catalogue()[job[0]].name)
    for configuration in sorted(dict.fromkeys(c for _, c in jobs), key=lambda c: c.kernels):
        own = [job for job in by_name if job[1] == configuration]
        with configuration.use():
            size = BATCH if resolve().compiles_by_shape else len(own)
        yield from (own[start : start + size] for start in range(0, len(own), size))


def _engines(configurations: Sequence[Configuration]) -> dict[str, list[str]]:
    engines: dict[str, list[str]] = {}
    for configuration in configurations:
        engines.setdefault(configuration.engine, []).append(str(configuration))
    return engines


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
    workers: int = 0,
) -> Report:
    """Run every check on these backends and devices, by default all that are present.

    `large` adds sequences of a million steps, which are meant for accelerators. With
    `workers`, that many fresh processes run at a time, which bounds the memory; a backend must then
    be given by name, or as a class that they can import. With none, all runs in this process.
    """
    from tqdm import tqdm

    configurations, results = find_configurations(backends, devices, precisions, kernels)
    results += [
        Result(g, "any", NOT_RUN, reason="not asked for") for g in GROUPS if g not in groups
    ]
    jobs = [
        (number, configuration)
        for number, check in enumerate(_catalogue() if large else all_checks())
        for configuration in configurations
        if check.group in groups and match in check.name
        if configuration.precision in check.precisions
    ]
    if match:
        results.append(Result("others", "any", NOT_RUN, reason=f"not named {match!r}"))
    portable = dict.fromkeys(_catalogue()[number] for number, c in jobs if not c.kernels)
    results += [Result(c.title, "any", NOT_RUN, reason=c.omitted) for c in portable if c.omitted]
    outcomes: Iterator[tuple[Job, Result]] = zip(jobs, map(_run_job, jobs))
    if workers:
        outcomes = in_workers(_run_job, [*_batches(jobs)], workers, _lost_job)
    interval = 0.1 if sys.stderr.isatty() else 30  # seconds; a log keeps every redrawing
    bar = tqdm(
        outcomes, "Checks", len(jobs), disable=not progress, mininterval=interval, smoothing=0
    )
    found = dict(bar)
    return Report(results + [found[job] for job in jobs], _engines(configurations))


def compare_backends(
    hmm: hk.AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> Report:
    """Run a model on every backend and device, with and without kernels, and name the odd one out.

    No configuration is taken as the truth. Where they disagree, the textbook recursion rules out
    those that it can, and the rest vote, with one vote for each engine.

    Parameters
    ----------
    hmm, obs_seq, control_seq, seq_ends
        As for `logdensityof`. Input that every configuration refuses raises, as it would there.

    Returns
    -------
    Report
        With a row for each call. It has `passed`, `engines` and `odd_ones_out`, and can be printed.

    Examples
    --------
    >>> hmm = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [hk.Normal(0, 1), hk.Normal(3, 1)])
    >>> compare_backends(hmm, [0.1, 2.9, 3.2]).odd_ones_out
    {}
    """
    inputs = agreement.Inputs(hmm, obs_seq, control_seq, seq_ends)
    precision = pose(*inputs).output.precision
    configurations, results = find_configurations(None, None, [precision], (True, False))
    for call, compute in agreement.CALLS.items():
        if call == "baum_welch" and type(hmm).fit_ is hk.AbstractHMM.fit_:
            results.append(Result(call, "any", NOT_RUN, reason="the model has no fit_"))
            continue
        verdict = poll(partial(compute, inputs), configurations, partial(audit, call, inputs))
        if len(verdict.raised) == len(configurations):
            raise verdict.raised[configurations[0]]
        results += [conclude(call, str(c), found) for c, found in verdict.comparisons.items()]
    return Report(results, _engines(configurations))
