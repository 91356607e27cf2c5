"""From a table, or a list of sequences, to the arrays that every call takes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .backend import Array
from .formatting import show
from .objects import is_absent, is_frame
from .reading import as_array, as_held, columns_of, is_series
from .registry import owner, public, to_numpy


@dataclass(frozen=True, eq=False, repr=False)
class JoinedSequences:
    """What `sequences` returns. It unpacks as `obs_seq, seq_ends`."""

    obs_seq: Array
    seq_ends: Array
    control_seq: Array  # None without controls
    categories: dict[Any, list[Any]]  # for each column of symbols, what 0, 1, ... stand for
    ids: Array  # one for each sequence
    rows: Array  # for each step, its position in the table

    def __iter__(self) -> Iterator[Array]:
        return iter((self.obs_seq, self.seq_ends))

    def in_row_order(self, per_step: Any) -> Array:
        """A result with one entry for each step, such as a path, in the order of the table."""
        values = to_numpy(per_step)
        if values.shape[:1] != self.rows.shape:
            raise ValueError(
                f"per_step has shape {values.shape}, but it needs an entry for each of the "
                f"{len(self.rows)} steps."
            )
        return values[np.argsort(self.rows)]

    def __repr__(self) -> str:
        fields = {name: value for name, value in vars(self).items() if name != "rows"}
        return show(type(self).__name__, fields)


class _Piece(NamedTuple):
    """One column of one table."""

    name: str  # for messages
    values: Array
    declared: tuple[Any, ...] | None = None  # the categories that its dtype lists

    @property
    def is_symbolic(self) -> bool:
        may_hold_text = self.values.dtype.kind in "OSTU"
        return self.declared is not None or (
            may_hold_text and any(isinstance(value, str | bytes) for value in self.values.flat)
        )


_Columns = dict[Any, list[_Piece]]  # by label, with a piece for each table


@public
def sequences(
    data: Any, columns: Any = None, *, by: Any = None, controls: Any = None, categories: Any = None
) -> JoinedSequences:
    """Join a list of sequences, or split a frame, Series or dict of columns `by` its ids.

    `columns` names what is observed; by default, all but `by` and `controls`. Those two are names
    of columns, or the values themselves, row by row. Text and categorical columns become symbols
    from 0. Pass an earlier result's `categories` to number new data in the same way.
    """
    if isinstance(data, Iterator):
        data = list(data)
    several = isinstance(data, list | tuple) and by is None
    table = _read(data, "data", several)
    lengths = _lengths(table)
    if by is None:
        ids, rows, seq_ends = np.arange(len(lengths)), np.arange(sum(lengths)), np.cumsum(lengths)
    else:
        (id_piece,) = _select(table, by)[by] if _is_single(by) else [_piece(by, "by")]
        ids, rows, seq_ends = _group(id_piece, lengths[0])

    controlling = _read_controls(controls, table, several)
    if columns is None:
        unused = (label for label in table if label not in controlling)
        observed = {k: table[k] for k in unused if not (_is_single(by) and k == by)}
    else:
        observed = _select(table, columns)
    if not observed:
        raise ValueError("No column of data is left to observe. Name one in `columns`.")
    used = observed | controlling
    orders = _choose_categories(categories, observed, used)

    def joined(chosen: _Columns, asked: Any) -> Array:
        arrays = [
            np.concatenate([_numbers(piece, orders.get(label)) for piece in pieces])
            for label, pieces in chosen.items()
        ]
        as_vectors = len(arrays) > 1 or _are_labels(asked, table)
        return (np.stack(arrays, axis=1) if as_vectors else arrays[0])[rows]

    control_seq = joined(controlling, controls) if controlling else None
    return JoinedSequences(joined(observed, columns), seq_ends, control_seq, orders, ids, rows)


# Columns


def _is_single(value: Any) -> bool:
    return isinstance(value, str | bytes) or not (isinstance(value, Iterable) or owner(value))


def _are_labels(asked: Any, table: _Columns) -> bool:
    if not isinstance(asked, list | tuple) or not all(map(_is_single, asked)):
        return False
    is_text = all(isinstance(label, str) for label in asked)
    return len(set(asked)) == len(asked) and (is_text or set(asked) <= table.keys())


def _piece(values: Any, name: str) -> _Piece:
    if _is_single(values):
        raise TypeError(
            f"{name} is {values!r}, but it must be a sequence of steps. Put a single sequence in a "
            "list, and split a string into letters with list(text)."
        )
    dtype: Any = getattr(values, "dtype", None)
    declares = type(dtype).__name__ in ("CategoricalDtype", "Enum")  # pandas's and polars's
    held = list(values) if isinstance(values, Iterator) else values
    array = to_numpy(held) if owner(held) else as_held(held, name)
    return _Piece(name, array, tuple(dtype.categories) if declares else None)


def _pieces(table: Any, name: str) -> dict[Any, _Piece]:
    if is_frame(table) or isinstance(table, Mapping):
        labelled = columns_of(table)
        if len(dict(labelled)) < len(labelled):
            raise ValueError(f"{name} has two columns of one name. Rename or drop one.")
        return {label: _piece(values, f"{name}[{label!r}]") for label, values in labelled}
    whole = _piece(table, name)
    if whole.values.ndim == 1:
        return {0: whole}
    if whole.values.ndim == 0:
        raise TypeError(f"{name} must be a sequence of steps, not {type(table).__name__}.")
    by_column = enumerate(np.unstack(whole.values, axis=1))
    return {k: _Piece(f"{name}[:, {k}]", values) for k, values in by_column}


def _read(data: Any, name: str, several: bool) -> _Columns:
    named = {f"{name}[{k}]": one for k, one in enumerate(data)} if several else {name: data}
    tables = {where: _pieces(one, where) for where, one in named.items()}
    first = next(iter(tables.values()), {})
    for where, table in tables.items():
        if not all(len(piece.values) for piece in table.values()):
            raise ValueError(f"{where} is empty, but a sequence needs at least one step.")
        if table.keys() != first.keys():
            raise ValueError(
                f"{where} has the columns {list(table)}, but {name}[0] has {list(first)}."
            )
    if not first:
        raise ValueError(f"{name} is empty.")
    columns = {label: [table[label] for table in tables.values()] for label in first}
    names = {one.name if is_series(one) else None for one in named.values()}
    label = names.pop() if len(names) == 1 else None
    return {label: columns[0]} if label and len(columns) == 1 else columns


def _lengths(table: _Columns) -> list[int]:
    first, *others = table.values()
    for pieces in others:
        for piece, model in zip(pieces, first, strict=True):
            if len(piece.values) != len(model.values):
                raise ValueError(
                    f"{piece.name} has {len(piece.values)} rows, but {model.name} has "
                    f"{len(model.values)}."
                )
    return [len(piece.values) for piece in first]


def _select(table: _Columns, asked: Any) -> _Columns:
    labels = [asked] if _is_single(asked) else list(asked)
    for label in labels:
        if label not in table:
            raise ValueError(f"data has no column {label!r}. Its columns are {list(table)}.")
    return {label: table[label] for label in labels}


def _read_controls(controls: Any, table: _Columns, several: bool) -> _Columns:
    if controls is None:
        return {}
    if _is_single(controls) or _are_labels(controls, table):
        return _select(table, controls)
    given = _read(controls, "controls", several)
    if _lengths(given) != _lengths(table):
        raise ValueError(
            f"controls has the lengths {_lengths(given)}, but data has {_lengths(table)}."
        )
    return {f"controls[{label!r}]": pieces for label, pieces in given.items()}


# Ids


def _group(ids: _Piece, n_rows: int) -> tuple[Array, Array, Array]:
    """The ids in order of first appearance, the rows in order of id, and `seq_ends`."""
    values = ids.values
    if values.shape != (n_rows,):
        raise ValueError(
            f"by must be one column's name, or an id for each of the {n_rows} rows, but its shape "
            f"is {values.shape}."
        )
    numbers: dict[Any, int] = {}
    which = np.array([numbers.setdefault(value, len(numbers)) for value in values.tolist()])
    for value, number in numbers.items():
        if is_absent(value) or value != value:  # the latter for NaT
            raise ValueError(
                f"{ids.name} is missing at row {np.argmax(which == number)}, but every row needs "
                "an id. Fill it in, or drop the row."
            )
    rows, lengths = np.argsort(which, kind="stable"), np.bincount(which)
    seq_ends = lengths.cumsum()
    return values[rows[seq_ends - lengths]], rows, seq_ends


# Symbols


def _choose_categories(given: Any, observed: _Columns, used: _Columns) -> dict[Any, list[Any]]:
    symbolic = [label for label, pieces in used.items() if any(p.is_symbolic for p in pieces)]
    if given is None:
        given = {}
    elif not isinstance(given, Mapping):
        labels = [label for label in observed if label in symbolic] or observed
        given = dict.fromkeys(labels, given)
    orders = {}
    for label, order in given.items():
        if label not in used:
            raise ValueError(f"categories names {label!r}, but the columns are {list(used)}.")
        if _is_single(order) or isinstance(order, set | frozenset):
            raise TypeError(f"The categories of {label!r} must be a list, not {order!r}.")
        orders[label] = order = order.tolist() if isinstance(order, np.ndarray) else list(order)
        if len(set(order)) < len(order) or any(map(is_absent, order)):
            raise ValueError(f"The categories of {label!r} have a repeat or a gap: {order}.")
    return orders | {label: _find_order(used[label]) for label in symbolic if label not in orders}


def _find_order(pieces: list[_Piece]) -> list[Any]:
    declared = {piece.declared for piece in pieces}
    if len(declared) == 1 and (order := declared.pop()) is not None:
        return list(order)
    found: set[Any] = set()
    for piece in pieces:
        present = [v for v in dict.fromkeys(piece.values.ravel().tolist()) if not is_absent(v)]
        for value in present if piece.declared is None else ():
            if not isinstance(value, str | bytes) or _reads_as_number(value):
                raise ValueError(
                    f"{piece.name} is text, but holds {value!r}, so it is ambiguous. Convert the "
                    "column to numbers, or list its symbols in `categories`."
                )
        found.update(present, piece.declared or ())
    return sorted(found)


def _reads_as_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _numbers(piece: _Piece, order: list[Any] | None) -> Array:
    if order is None:
        return as_array(piece.values, piece.name)
    symbols = {category: k for k, category in enumerate(order)}
    values = piece.values.ravel().tolist()
    for value in dict.fromkeys(values):
        if value not in symbols and not is_absent(value):
            raise ValueError(f"{piece.name} holds {value!r}, which is not among {order}.")
    return np.reshape([symbols.get(value, np.nan) for value in values], piece.values.shape)
