"""The suite under pytest: `pytest --pyargs hmmkit_conformance -k torch`."""

import pytest

from .check import PRECISIONS, Check
from .configurations import Configuration, find_configurations
from .report import PASSED
from .suite import all_checks, run_check

CASES = [
    pytest.param(
        check, configuration, id=f"{configuration} {check.group} {check.name}".replace(" ", "-")
    )
    for configuration in find_configurations(None, None, PRECISIONS, (True, False))[0]
    for check in all_checks()
    if configuration.precision in check.precisions
]


@pytest.mark.parametrize(("check", "configuration"), CASES)
def test_conformance(check: Check, configuration: Configuration) -> None:
    result = run_check(check, configuration)
    assert result.status == PASSED, result.reason
