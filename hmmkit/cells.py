"""Text in a column: whether it can stand for categories, and if not, which cell is at fault."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from .objects import is_absent
from .quoting import quote

# As people write them: 1,5 and 1,234.5 and 1 234, with a currency, a typeset minus or a percent.
_WRITTEN_NUMBER = re.compile(
    r"[-+\u2212$€£(]{0,2}\s?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[%$€£)]?"
)
# Not "-", "?" or " ", which are letters of ordinary alphabets.
_MARKS_OF_GAPS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null"}


class Fault(NamedTuple):
    cell: Any
    reason: str  # it follows "but"
    remedy: str


def is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _converts(value: Any) -> bool:
    try:
        float(value)
    except (ValueError, TypeError):
        return False
    return True


def _is_word(value: Any) -> bool:
    written = isinstance(value, str) and _WRITTEN_NUMBER.fullmatch(value.strip())
    return is_text(value) and not written and not _converts(value)


def among_numbers(cells: Iterable[Any]) -> Fault | None:
    """For a column with some text. None if it is all words."""
    counts = Counter(cells)
    distinct = [cell for cell in counts if not is_absent(cell)]
    words = [cell for cell in distinct if _is_word(cell)]
    if len(words) == len(distinct):
        return None
    # One mark for a gap may fill most of a column of numbers, so rows alone do not settle it.
    rows = [counts[word] for word in words if word not in _MARKS_OF_GAPS]
    n_numbers = sum(map(counts.__getitem__, distinct)) - sum(map(counts.__getitem__, words))
    if len(rows) >= len(distinct) - len(words) and sum(rows) > n_numbers:
        cell = next(cell for cell in distinct if not _is_word(cell))
        return Fault(cell, "its column is mostly words", "Correct it")
    if words:
        remedy = "Correct it, or if it is missing make it NaN, as read_csv's na_values does"
        return Fault(words[0], "that is text, and its column also has numbers", remedy)
    texts = [*filter(is_text, distinct)]
    if written := [cell for cell in texts if not _converts(cell)]:
        remedy = "Convert the column, as with read_csv's decimal and thousands"
        return Fault(written[0], "that is a formatted number, held as text", remedy)
    return Fault(texts[0], "that is a number held as text", "Convert the column to numbers")


def among_words(words: Iterable[Any]) -> Fault | None:
    """For distinct words: one that is unlikely to be meant as a category of its own."""
    words = sorted(words, key=len)
    for word in words:
        if word in _MARKS_OF_GAPS:
            return Fault(word, "that may mean a gap", "Make it None if it is missing")
    return among_twins(words)


def among_twins(words: Iterable[Any]) -> Fault | None:
    """For distinct words: one that reads the same as an earlier one."""
    by_core: dict[Any, Any] = {}
    for word in words:
        core = unicodedata.normalize("NFC", word.strip()) if isinstance(word, str) else word.strip()
        if core and (twin := by_core.setdefault(core, word)) != word:
            spaced = twin.strip() == word.strip()
            remedy = "Strip the spaces" if spaced else "Normalize the Unicode of its accents"
            return Fault(word, f"its column also has {quote(twin)}", remedy)
    return None
