"""Results, as a table of check by configuration."""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass

from .check import Comparison

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"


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


def attempt(check: str, configuration: str, precision: str, run: Callable[..., None]) -> Result:
    comparison = Comparison(precision)
    try:
        run(comparison)
    except Exception as error:  # one broken call must not hide the other results
        comparison.failures.append(f"{type(error).__name__}: {error}")
    status = FAILED if comparison.failures else PASSED
    return Result(check, configuration, status, comparison.error, "; ".join(comparison.failures))


@dataclass(frozen=True, repr=False)
class Report:
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == FAILED]

    @property
    def passed(self) -> bool:
        """Whether something ran, and nothing failed."""
        return not self.failures and any(result.status == PASSED for result in self.results)

    def to_json(self) -> str:
        rows = [asdict(result) for result in self.results]
        for row in rows:
            row["error"] = "inf" if row["error"] == math.inf else row["error"]
        return json.dumps({"passed": self.passed, "results": rows}, indent=1)

    def _table(self) -> list[str]:
        ran = [result for result in self.results if result.status != NOT_RUN]
        columns = list(dict.fromkeys(result.configuration for result in ran))
        cells = {(result.check, result.configuration): result.cell for result in ran}
        words = [column.split() for column in columns]
        rows = [["", *line] for line in zip(*(w + [""] * (4 - len(w)) for w in words)) if any(line)]
        for check in dict.fromkeys(result.check for result in ran):
            rows.append([check, *(cells.get((check, column), "-") for column in columns)])
        first, *widths = (max(map(len, column)) for column in zip(*rows, [""] * (len(columns) + 1)))
        return [
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip()
            for row in rows
        ]

    def __repr__(self) -> str:
        lines = self._table()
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
        counts = Counter(result.status for result in self.results)
        totals = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, NOT_RUN))
        return "\n".join([*lines, "", totals])
