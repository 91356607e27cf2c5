"""A progress bar that appears only once a fit has run for a while."""

import sys
import time
from typing import Any, Self

DELAY_SECONDS = 1.0


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """`wanted` is True for always, False for never, and None for a terminal or a notebook."""

    def __init__(self, name: str, n_iterations: int, wanted: bool | None) -> None:
        self.name, self.n_iterations = name, n_iterations
        self.enabled = _is_watched() if wanted is None else wanted
        self.due = time.monotonic() + (0 if wanted else DELAY_SECONDS)
        self.done = 0
        self.bar: Any = None

    def advance(self, objective: float) -> None:
        if self.enabled and self.bar is None and time.monotonic() >= self.due:
            from tqdm import tqdm  # its text bar works in notebooks too, with no widgets

            self.bar = tqdm(desc=self.name, total=self.n_iterations, initial=self.done)
        self.done += 1
        if self.bar is not None:
            self.bar.set_postfix_str(f"log-likelihood {objective:.10g}", refresh=False)
            self.bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.bar is not None:
            self.bar.close()
