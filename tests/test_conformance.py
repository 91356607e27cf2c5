import pytest
from conftest import ROUTES

import hmmkit as hk
from hmmkit_conformance.check import Comparison
from hmmkit_conformance.suite import all_checks


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("check", "precision"),
    [
        pytest.param(check, precision, id=f"{check.group}-{check.name}-{precision}")
        for check in all_checks()
        for precision in check.precisions
        if not check.missing
    ],
)
def test_check_passes(route, check, precision):
    name, kernels = ROUTES[route]
    comparison = Comparison(precision)
    with hk.use_backend(name, dtype=precision, kernels=kernels):
        check.run(comparison)
    assert not comparison.failures
