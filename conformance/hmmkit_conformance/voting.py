"""Telling which configurations are wrong when they disagree, with none taken as the truth."""

from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import hmmkit as hk
from hmmkit.selection import resolve

from .check import Comparison, Values
from .configurations import Configuration, engine_of, find_configurations
from .report import CPU_KERNELS, PORTABLE, describe

Compute = Callable[[], Values]  # in the configuration that is in use
Audit = Callable[[Values, Comparison], None]  # compares those values with an oracle's
Group = list[Configuration]

ON_KERNELS, ON_PORTABLE = (Configuration("numpy", "cpu", "float64", k) for k in (True, False))


class Verdict(NamedTuple):
    agreed: Values | None  # the answer that won, if any did
    comparisons: dict[Configuration, Comparison]
    raised: dict[Configuration, Exception]


def _answer(compute: Compute, configuration: Configuration) -> Values:
    with configuration.use():
        return {name: (hk.to_numpy(value), kind) for name, (value, kind) in compute().items()}


def _compared(found: Values, expected: Values, precision: str) -> Comparison:
    comparison = Comparison(precision)
    comparison.all_close(found, expected)
    return comparison


def _groups(answers: dict[Configuration, Values]) -> list[Group]:
    groups: list[Group] = []
    for column, answer in answers.items():
        for group in groups:
            if not _compared(answer, answers[group[0]], column.precision).failures:
                group.append(column)
                break
        else:
            groups.append([column])
    return groups


def _is_refuted(audit: Audit, column: Configuration, answer: Values) -> bool:
    comparison = Comparison(column.precision)
    try:
        with column.use():
            audit(answer, comparison)
    except Exception:  # the answer is there to be judged, so the vote must still be held
        return False
    return bool(comparison.failures)


def _majority(groups: list[Group]) -> Group | None:
    """Each engine has one vote, which its columns share."""
    sizes = Counter(column.engine for group in groups for column in group)
    for group in groups:
        if 2 * sum(Fraction(1, sizes[column.engine]) for column in group) > len(sizes):
            return group
    return None


def _grounds(column: Configuration, winners: Group, is_refuted: bool) -> str:
    engines = [*dict.fromkeys(winner.engine for winner in winners)]
    against = f"against {', '.join(engines)}"
    if is_refuted:
        return f"{against}, and the textbook recursion"
    if not column.engine.startswith(PORTABLE) and all(e.startswith(PORTABLE) for e in engines):
        return f"{against}; these run one source, and a fault in it would look the same"
    return against


def poll(compute: Compute, columns: Sequence[Configuration], audit: Audit | None = None) -> Verdict:
    """Group the columns by their answers. The oracle rules groups out, and the rest vote."""
    answers, raised = {}, {}
    comparisons = {column: Comparison(column.precision) for column in columns}
    for column in columns:
        try:
            answers[column] = _answer(compute, column)
        except Exception as error:
            raised[column] = error
            comparisons[column].failures.append(describe(error))

    groups = standing = _groups(answers)
    if audit and len(groups) > 1:
        sound = [g for g in groups if not all(_is_refuted(audit, c, answers[c]) for c in g)]
        standing = sound or groups
    winners = _majority(standing)
    for group in groups:
        rivals = winners or next(other for other in standing if other is not group)
        for column in group:
            comparison = comparisons[column]
            comparison.all_close(answers[column], answers[rivals[0]])
            if group is not winners:
                grounds = _grounds(column, rivals, group not in standing)
                is_open = winners is None and group in standing
                difference = "; ".join(comparison.failures) or "it differs"
                comparison.failures = [f"{'no majority: ' * is_open}{difference} ({grounds})"]
    return Verdict(answers[winners[0]] if winners else None, comparisons, raised)


def _settle(compute: Compute, audit: Audit | None) -> Values:
    """What NumPy's two engines agree on in float64, or else what wins among all backends."""
    verdict = poll(compute, [ON_KERNELS, ON_PORTABLE], audit)
    if verdict.agreed is None:
        everywhere = find_configurations(None, None, ["float64"], (True, False))[0]
        verdict = poll(compute, everywhere, audit)
    if verdict.agreed is None:
        failures = (
            f"[{c}] {'; '.join(found.failures)}" for c, found in verdict.comparisons.items()
        )
        raise RuntimeError(f"There is no reference to compare with. {' '.join(failures)}")
    return verdict.agreed


def cross_check(
    compute: Compute, compare: Comparison, audit: Audit | None = None, found: Values | None = None
) -> None:
    """Check the configuration in use against an engine of NumPy's that is not its own.

    If they differ, either may be wrong, so others are asked. `found` is by default `compute()`.
    """
    found = compute() if found is None else found
    other = ON_PORTABLE if engine_of(resolve()) == CPU_KERNELS else ON_KERNELS
    expected = poll(compute, [other]).agreed
    if expected is None or _compared(found, expected, compare.precision).failures:
        expected = _settle(compute, audit)
    compare.all_close(found, expected)
