"""Every example in the documentation runs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

import hmmkit as hk

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_page_runs(page):
    exec("\n".join(CODE.findall(page.read_text())), {"__name__": "page"})
    for number in pyplot.get_fignums():
        pyplot.figure(number).draw_without_rendering()
    pyplot.close("all")


def test_the_quickstart_recovers_its_model():
    results = example("quickstart")
    assert [dist.mu for dist in results["fit"].hmm.dists] == pytest.approx([0, 3], abs=0.05)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_tutorial_runs_on_other_backends(backend):
    with hk.use_backend(backend):
        test_page_runs(ROOT / "docs" / "tutorial.md")


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_poisson_regression_recovers_its_coefficients(backend):
    with hk.use_backend(backend):
        results = example("poisson_regression")
    assert results["found"] == pytest.approx(results["truth"], abs=0.06)


@pytest.mark.parametrize("name", ["neural_torch", "neural_jax"])
def test_networks_learn_the_states(name):
    assert example(name)["accuracy"] > 0.95


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert not [name for name in hk.__all__ if not re.search(rf"\b{name}\b", text)]


def test_the_site_builds_with_every_public_name_in_its_reference(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    reference = (tmp_path / "reference" / "index.html").read_text()
    assert not [name for name in hk.__all__ if f'id="hmmkit.{name}' not in reference]


def test_the_architecture_page_names_every_module_and_no_other():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## The core")[1].split("\n\n")[1]
    named = {n for row in table.splitlines() for n in re.findall(r"`(\w+)`", row.split("|")[1])}
    found = [
        *(ROOT / "hmmkit").glob("[a-z]*.py"),
        *(p.parent for p in ROOT.glob("hmmkit/*/__init__.py")),
    ]
    assert named == {path.stem for path in found}
