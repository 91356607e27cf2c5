"""Models as readable JSON. docs/saving.md states the format, which later releases must open."""

from .classes import register
from .files import load, save

__all__ = ["load", "register", "save"]
