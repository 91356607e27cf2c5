"""Run the conformance suite. It exits with 1 if a check fails, or if what was asked is missing."""

import argparse
import sys
from pathlib import Path

from .check import GROUPS, PRECISIONS
from .suite import run_suite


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
    options = parser.parse_args(arguments)

    report = run_suite(
        options.backend,
        options.device,
        options.dtype or PRECISIONS,
        groups=options.group or GROUPS,
        kernels=(True, False) if options.kernels is None else (options.kernels == "on",),
        match=options.match,
        large=options.large,
        progress=sys.stderr.isatty(),
    )
    print(report)
    if options.json:
        options.json.write_text(report.to_json(), encoding="utf-8")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
