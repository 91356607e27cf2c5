"""Results, as a table of check by configuration."""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from .check import Comparison

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
CPU_KERNELS, GPU_KERNELS, PORTABLE = "CPU kernels", "GPU kernels", "portable recursions"


@dataclass(frozen=True)
class Result:
    check: str
    configuration: str
    status: str
    error: float | None = None  # the largest |difference| / max(1, |value|), where one was taken
    reason: str = ""

    @property
    def cell(self) -> str:
        if self.status != PASSED:
            return "FAILED" if self.status == FAILED else "-"
        return "ok" if self.error is None else f"{self.error:.0e}" if self.error else "0"


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def conclude(check: str, configuration: str, comparison: Comparison) -> Result:
    status = FAILED if comparison.failures else PASSED
    return Result(check, configuration, status, comparison.error, "; ".join(comparison.failures))


def attempt(check: str, configuration: str, precision: str, run: Callable[..., None]) -> Result:
    comparison = Comparison(precision)
    try:
        run(comparison)
    except Exception as error:  # one broken call must not hide the other results
        comparison.failures.append(describe(error))
    return conclude(check, configuration, comparison)


@dataclass(frozen=True, repr=False)
class Report:
    """The results of some checks. Printed, it is a table of check by configuration.

    Attributes
    ----------
    results : list
        One for each check and configuration, with a `status`, an `error` and a `reason`.
    engines : dict
        For each engine, such as "CPU kernels", the configurations that run it. Configurations
        that share an engine agree trivially.
    """

    results: list[Result]
    engines: dict[str, list[str]] = field(default_factory=dict)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == FAILED]

    @property
    def passed(self) -> bool:
        """Whether something ran, and nothing failed."""
        return not self.failures and any(result.status == PASSED for result in self.results)

    @property
    def odd_ones_out(self) -> dict[str, list[str]]:
        """For each check that fails somewhere, the engines or lone configurations that fail it.

        The list is empty if no configuration passes, since then none can be singled out.
        """
        outcomes: dict[str, dict[str, str]] = {}
        for result in self.results:
            outcomes.setdefault(result.check, {})[result.configuration] = result.status
        odd: dict[str, list[str]] = {}
        for check, statuses in outcomes.items():
            for engine, columns in self.engines.items():
                own = [statuses.get(column) for column in columns]
                if FAILED not in own:
                    continue
                failing = [column for column, status in zip(columns, own) if status == FAILED]
                odd.setdefault(check, [])
                if PASSED in statuses.values():
                    odd[check] += failing if PASSED in own else [engine]
        return odd

    def to_json(self) -> str:
        rows = [asdict(result) for result in self.results]
        for row in rows:
            row["error"] = "inf" if row["error"] == math.inf else row["error"]
        shared = {"engines": self.engines, "odd_ones_out": self.odd_ones_out}
        return json.dumps({"passed": self.passed, **shared, "results": rows}, indent=1)

    def _table(self) -> list[str]:
        ran = [result for result in self.results if result.status != NOT_RUN]
        columns = list(dict.fromkeys(result.configuration for result in ran))
        cells = {(result.check, result.configuration): result.cell for result in ran}
        words = [column.split() for column in columns]
        rows = [["", *line] for line in zip(*(w + [""] * (4 - len(w)) for w in words)) if any(line)]
        numbers = {c: f"[{k}]" for k, own in enumerate(self.engines.values(), 1) for c in own}
        if numbers and columns:
            rows.append(["engine", *(numbers.get(column, "") for column in columns)])
        for check in dict.fromkeys(result.check for result in ran):
            rows.append([check, *(cells.get((check, column), "-") for column in columns)])
        first, *widths = (max(map(len, column)) for column in zip(*rows, [""] * (len(columns) + 1)))
        return [
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip()
            for row in rows
        ]

    def _legend(self) -> list[str]:
        if not self.engines:
            return []
        lines = ["", "Engines (columns that share one do not check each other):"]
        lines += [f"  [{k}] {engine}" for k, engine in enumerate(self.engines, 1)]
        if sum(engine.startswith(PORTABLE) for engine in self.engines) > 1:
            lines.append(f"  The {PORTABLE} are one source, run on each library.")
        if GPU_KERNELS in self.engines:
            lines.append(f"  The {GPU_KERNELS} leave sparse and semi-Markov chains to the others.")
        return lines

    def __repr__(self) -> str:
        lines = self._table() + self._legend()
        skipped: dict[str, dict[str, None]] = {}
        for result in self.results:
            if result.status == NOT_RUN:
                skipped.setdefault(result.reason, {})[result.check.split()[-1]] = None
        if skipped:
            lines += ["", "Not run:"]
            lines += [f"  {', '.join(checks)}: {reason}" for reason, checks in skipped.items()]
        if self.failures:
            lines += ["", "Failed:"]
            lines += [f"  {r.check} [{r.configuration}]: {r.reason}" for r in self.failures]
        if odd := self.odd_ones_out:
            nobody = "none can be named, since no column passes"
            lines += ["", "Odd one out:"]
            lines += [f"  {check}: {', '.join(names) or nobody}" for check, names in odd.items()]
        counts = Counter(result.status for result in self.results)
        totals = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, NOT_RUN))
        return "\n".join([*lines, "", totals])
