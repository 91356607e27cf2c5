"""The file around a model: its version, its layout, and how it reaches the disk."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..models.abstract import check_model
from ..quoting import shorten
from ..registry import public
from ..streaming.online import OnlineFilter
from .classes import UserClasses
from .decoding import Decoder
from .encoding import Encoder, ListNode
from .writing import write

FORMAT = 1
WIDTH = 100


@public
def save(hmm: Any, path: str | os.PathLike[str]) -> None:
    """Write a model, distribution or online filter as JSON. If that fails, the old file stays."""
    model = Encoder().encode(_checked(hmm), "hmm")
    text = _lay_out({"hmmkit_format": FORMAT, "model": model}) + "\n"
    # Lone surrogates, which UTF-8 lacks, become JSON's own escapes.
    write(Path(path), text.encode("utf-8", "backslashreplace"))


@public
def load(path: str | os.PathLike[str], classes: Iterable[type] = ()) -> Any:
    """What `save` wrote, with NumPy parameters. Nothing that the file names is imported.

    Classes of your own must be among `classes`, or have been given to `hk.register`.
    """
    decoder, content = Decoder(UserClasses(classes)), Path(path).read_bytes()
    try:
        return _checked(decoder.decode(_model_in(content), "hmm"))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"Cannot load {path}: {shorten(str(error), 500)}") from error


def _checked(hmm: Any) -> Any:
    if not hasattr(hmm, "logdensityof") and not isinstance(hmm, OnlineFilter):
        check_model(hmm)
    return hmm


def _model_in(content: bytes) -> Any:
    try:
        document = json.loads(content)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not text in UTF-8, UTF-16 or UTF-32 ({error}). If an editor changed its "
            "encoding, save it again as UTF-8."
        ) from None
    except ValueError as error:
        raise ValueError(
            f"it is not complete JSON, so it was cut off, or not written by hk.save ({error})."
        ) from None
    version = document.get("hmmkit_format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError('it has no "hmmkit_format" number, so it was not written by hk.save.')
    if version > FORMAT:
        raise ValueError(
            f"it has format {version}, which is newer than this release's {FORMAT}. Upgrade hmmkit."
        )
    if not isinstance(document.get("model"), dict):
        raise ValueError('it has no "model".')
    return document["model"]


def _lay_out(node: Any, indent: str = "") -> str:
    """One line for what fits, and for each row of numbers."""
    if isinstance(node, ListNode) and "id" not in node:
        node = node["list"]
    is_dict, inner = isinstance(node, dict), indent + " "
    if is_dict:
        items = [f"{_lay_out(key)}: {_lay_out(value, inner)}" for key, value in node.items()]
    elif isinstance(node, list) and any(isinstance(item, list | dict) for item in node):
        items = [_lay_out(item, inner) for item in node]
    else:
        return json.dumps(node, ensure_ascii=False, allow_nan=False)
    opening, closing = "{}" if is_dict else "[]"
    line = opening + ", ".join(items) + closing
    if len(indent + line) <= WIDTH and "\n" not in line:
        return line
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"
