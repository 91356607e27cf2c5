"""What is installed works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("hmmkit", "backends", "conformance")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A copy of the source, and the folder that its wheel is installed in."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, source], check=True)
    return source, site


def run_from(site, script, folder, **variables):
    check = f"import hmmkit_numpy; assert hmmkit_numpy.__file__.startswith({str(site)!r})\n"
    environment = os.environ | {"PYTHONPATH": str(site)} | variables
    subprocess.run([sys.executable, "-c", check + script], env=environment, cwd=folder, check=True)


def test_the_wheel_holds_everything_and_runs_elsewhere(installed, tmp_path):
    source, site = installed
    packages = [source / "hmmkit", *source.glob("backends/*"), *source.glob("conformance/*")]
    expected = {f.relative_to(p.parent) for p in packages for f in p.rglob("*") if f.is_file()}
    assert expected <= {path.relative_to(site) for path in site.rglob("*")}

    script = (
        "import sys, hmmkit, hmmkit_conformance.__main__ as suite;"
        f"assert all(m.__file__.startswith({str(site)!r}) for m in (hmmkit, suite));"
        "sys.exit(suite.main(['--backend=numpy', '--kernels=off', '--match=hard/missing-steps']))"
    )
    run_from(site, script, tmp_path)


def test_running_leaves_only_bytecode_in_the_install(installed, tmp_path):
    """Anything else would outlive an uninstall, and its folder would hide the next install."""

    def files():
        return {path for path in site.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    site = installed[1]
    before = files()
    script = "import hmmkit as hk; hk.logdensityof(hk.Normal(), hk.rand(0, hk.Normal(), 99));"
    script += "hk.stationary_distribution([[0.9, 0.1], [0.2, 0.8]])"
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "NUMBA_CACHE_DIR": ""}
    run_from(site, script, tmp_path, **home)
    assert files() == before
    kernels = {path.name.rpartition("_")[0] for path in tmp_path.rglob("hmmkit/*.nbc")}
    assert kernels >= {"tabulate", "eliminate"}  # a formula, and a kernel of the package
