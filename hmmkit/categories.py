"""Text and categorical columns: symbols where they are observed, and indicators as controls."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .backend import Array
from .cells import among_numbers, among_words, is_text
from .memory import require_room
from .objects import is_absent
from .quoting import quote
from .reading import as_array

MAX_INDICATORS = 200  # for one control, unless its categories are given


class Piece(NamedTuple):
    """One column of one table."""

    name: str  # for messages
    values: Array
    declared: tuple[Any, ...] | None = None  # if it is categorical, those that its dtype lists

    @property
    def is_symbolic(self) -> bool:
        may_hold_text = self.values.dtype.kind in "OSTU"
        return self.declared is not None or (may_hold_text and any(map(is_text, self.values.flat)))

    @property
    def cells(self) -> list[Any]:
        return self.values.ravel().tolist()  # type: ignore[no-any-return]


def choose_categories(
    given: Any, observed: dict[Any, list[Piece]], controlling: dict[Any, list[Piece]]
) -> dict[Any, list[Any]]:
    """For each column that has them: those that are given, or else those that it holds."""
    used = observed | controlling
    symbolic = [label for label, pieces in used.items() if any(p.is_symbolic for p in pieces)]
    if given is None:
        given = {}
    elif not isinstance(given, Mapping):
        labels = [label for label in observed if label in symbolic] or observed
        given = dict.fromkeys(labels, given)
    orders = {}
    for label, order in given.items():
        if label not in used:
            raise ValueError(
                f"categories names {quote(label)}, but the columns are {quote([*used])}."
            )
        orders[label] = _as_order(order, f"The categories of {quote(label)}")
    for label in symbolic:
        if label not in orders:
            orders[label] = _find_order(used[label], label in controlling)
    return orders


def _as_order(given: Any, name: str) -> list[Any]:
    if is_text(given) or isinstance(given, set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list, not {quote(given)}.")
    order, seen = given.tolist() if hasattr(given, "tolist") else list(given), set()
    for category in order:
        if is_absent(category) or category in seen:
            raise ValueError(f"{name} have a repeat or a gap: {quote(category)}.")
        seen.add(category)
    return order


def _present(cells: Iterable[Any]) -> list[Any]:
    return [cell for cell in dict.fromkeys(cells) if not is_absent(cell)]


def _find_order(pieces: list[Piece], is_control: bool) -> list[Any]:
    declared = {piece.declared for piece in pieces}
    agreed = declared.pop() if len(declared) == 1 else None
    found = agreed or _present(c for p in pieces for c in (*(p.declared or ()), *p.cells))
    undeclared = [piece for piece in pieces if piece.declared is None]
    too_many = is_control and len(found) > MAX_INDICATORS
    # Numbers with one bad cell also have many distinct values, and that cell is the fault.
    if undeclared and (not too_many or among_numbers(found[:MAX_INDICATORS])):
        _check_text(undeclared)
    if too_many:
        raise ValueError(
            f"{pieces[0].name} has {len(found):,} categories, and as a control each would get a "
            f"column. The limit is {MAX_INDICATORS}. Group them, convert it to numbers, or list "
            "them all in `categories`."
        )
    return list(agreed or sorted(found, key=lambda cell: (is_text(cell), cell)))


def _check_text(pieces: list[Piece]) -> None:
    cells = [cell for piece in pieces for cell in piece.cells]
    if fault := among_numbers(cells) or among_words(_present(cells)):
        raise ValueError(
            f"{_locate(pieces, fault.cell)}, but {fault.reason}. {fault.remedy}. If it is a "
            "category, list them all in `categories`."
        )


def _locate(pieces: list[Piece], cell: Any) -> str:
    piece, k = next(
        (piece, k)
        for piece in pieces
        for k, one in enumerate(piece.cells)
        if not is_absent(one) and one == cell
    )
    return f"{piece.name} holds {quote(cell)} at row {np.unravel_index(k, piece.values.shape)[0]}"


def as_numbers(piece: Piece, order: list[Any] | None) -> Array:
    """Its own, or else the place of each cell in `order`, with NaN where one is missing."""
    if order is None:
        return as_array(piece.values, piece.name)
    symbols, cells = {category: k for k, category in enumerate(order)}, piece.cells
    for cell in _present(cells):
        if cell not in symbols:
            raise ValueError(f"{_locate([piece], cell)}, which is not among {quote(order)}.")
    if not cells:
        return np.empty(piece.values.shape, np.int64)
    return np.reshape([symbols.get(cell, np.nan) for cell in cells], piece.values.shape)


def as_indicators(
    columns: dict[Any, Array], orders: dict[Any, list[Any]], drop_first: bool, obs_dtype: Any
) -> tuple[Array, list[Any]]:
    """(T, K) controls and their names, from columns of which those in `orders` hold symbols."""
    parts: list[tuple[Any, Array, int | None]] = []
    for label, column in columns.items():
        if column.ndim > 1:
            raise ValueError(
                f"Beside categories, the control {quote(label)} needs one value a row."
            )
        if label not in orders:
            parts.append((label, column, None))
        for symbol, category in [*enumerate(orders.get(label, ()))][bool(drop_first) :]:
            parts.append((f"{label}={category}", column, symbol))
    if not parts:
        raise ValueError(f"The controls {quote([*columns])} have too few categories for a column.")
    # Zeros and ones have no say in the precision.
    dtypes = [obs_dtype, *(column.dtype for _, column, k in parts if k is None)]
    dtype = np.result_type(np.float32, *[d for d in dtypes if d.kind == "f"] or [np.float64])
    shape = len(parts[0][1]), len(parts)
    require_room("The indicators", shape, "Use fewer categories.", dtype.name)
    controls = np.empty(shape, dtype)
    for target, (_, column, k) in zip(controls.T, parts):
        target[:] = column if k is None else np.where(np.isnan(column), np.nan, column == k)
    return controls, [name for name, _, _ in parts]
