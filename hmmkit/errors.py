"""The error and the warning that callers may want to catch."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar


class ImpossibleDataError(ValueError):
    """The model gives the data a probability of zero."""


class FitWarning(RuntimeWarning):
    """A fit had to depart from plain maximum likelihood."""


class CollapseWarning(FitWarning):
    """A spread shrank to nothing and was held at a floor."""


Notices = dict[str, type[FitWarning]]
_gathered: ContextVar[Notices | None] = ContextVar("hmmkit_notices", default=None)


def notify(message: str, category: type[FitWarning] = FitWarning) -> None:
    gathered = _gathered.get()
    if gathered is None:
        warnings.warn(message, category, stacklevel=2)
    else:
        gathered[message] = category


@contextlib.contextmanager
def held_notices() -> Iterator[Notices]:
    """Keep the warnings of this block, and give none."""
    notices: Notices = {}
    token = _gathered.set(notices)
    try:
        yield notices
    finally:
        _gathered.reset(token)


@contextlib.contextmanager
def gathering_notices() -> Iterator[Notices]:
    """Hold back a fit's warnings, to give each once, at the end, and from the user's own line."""
    notices = _gathered.get()
    if notices is not None:  # a fit within a fit
        yield notices
        return
    with held_notices() as notices:
        yield notices
    for message, category in notices.items():
        warnings.warn(message, category, stacklevel=5)
