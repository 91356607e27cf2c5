"""Run the conformance suite. It exits with 1 if a check fails, or if what was asked is missing."""

import argparse
import os
import sys
from pathlib import Path

from .check import GROUPS, PRECISIONS
from .suite import run_suite
from .workers import default_count


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hmmkit_conformance", description=__doc__)
    each = "repeat it for several; by default, all"
    parser.add_argument("--backend", action="append", metavar="NAME", help=f"{each} installed")
    parser.add_argument("--device", action="append", metavar="DEV", help=f"{each} present")
    parser.add_argument("--dtype", action="append", choices=PRECISIONS, help=each)
    parser.add_argument("--group", action="append", choices=GROUPS, help=each)
    parser.add_argument("--kernels", choices=("on", "off"), help="by default, both")
    parser.add_argument("--match", default="", metavar="TEXT", help="only checks so named")
    parser.add_argument("--large", action="store_true", help="also a million steps, for a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")
    parser.add_argument(
        "--workers",
        type=int,
        default=default_count(),
        metavar="N",
        help="processes at a time; by default %(default)s, and with 0 all runs in this one",
    )
    options = parser.parse_args(arguments)
    if options.workers < 0:
        parser.error(f"--workers must be 0 or more, not {options.workers}")
    # Otherwise the first process to see a GPU takes most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    report = run_suite(
        options.backend,
        options.device,
        options.dtype or PRECISIONS,
        groups=options.group or GROUPS,
        kernels=(True, False) if options.kernels is None else (options.kernels == "on",),
        match=options.match,
        large=options.large,
        progress=True,
        workers=options.workers,
    )
    print(report)
    if options.json:
        options.json.write_text(report.to_json(), encoding="utf-8")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
