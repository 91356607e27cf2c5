"""What is installed works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("hmmkit", "backends", "conformance")


def test_the_wheel_holds_everything_and_runs_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    packages = [source / "hmmkit", *source.glob("backends/*"), *source.glob("conformance/*")]
    expected = {f.relative_to(p.parent) for p in packages for f in p.rglob("*") if f.is_file()}

    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, source], check=True)
    assert expected <= {path.relative_to(site) for path in site.rglob("*")}

    script = (
        "import sys, hmmkit, hmmkit_numpy, hmmkit_conformance.__main__ as suite;"
        f"assert all(m.__file__.startswith({str(site)!r}) for m in (hmmkit, hmmkit_numpy, suite));"
        "sys.exit(suite.main(['--backend=numpy', '--kernels=off', '--match=hard/missing-steps']))"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
