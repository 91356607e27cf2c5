"""All the checks."""

from functools import cache

from . import generated, hard, julia
from .check import Check


@cache
def all_checks() -> tuple[Check, ...]:
    return (*julia.checks(), *hard.checks(), *generated.checks())
