"""The user's values in messages, which stay short however long those are."""

import reprlib
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 60, 100
_BRIEF.maxlist = _BRIEF.maxtuple = 10


def shorten(text: str, limit: int = 200) -> str:
    """Both ends of it, if it is too long."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def quote(value: Any) -> str:
    """Its repr, with most of a long text or collection left out."""
    return shorten(_BRIEF.repr(value))
