"""The checks that any backend must pass, and two that users can run on their own work."""

from .distribution import check_distribution
from .report import Report
from .suite import compare_backends, run_suite

__all__ = ["Report", "check_distribution", "compare_backends", "run_suite"]
