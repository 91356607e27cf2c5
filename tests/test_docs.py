"""Every example in the documentation runs."""

import re
import runpy
from pathlib import Path

import pytest

import hmmkit as hk

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_page_runs(page):
    exec("\n".join(CODE.findall(page.read_text())), {"__name__": "page"})


def test_the_quickstart_recovers_its_model():
    results = runpy.run_path(str(ROOT / "docs" / "examples" / "quickstart.py"))
    assert [dist.mu for dist in results["fit"].hmm.dists] == pytest.approx([0, 3], abs=0.05)


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert not [name for name in hk.__all__ if not re.search(rf"\b{name}\b", text)]
