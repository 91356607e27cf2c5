"""The public calls on an accelerator, for which `fake_device.py` stands in."""

import subprocess
import sys
from pathlib import Path


def test_the_public_calls_on_a_fake_device():
    checks = Path(__file__).with_name("device_checks.py")
    options = ["-q", "--noconftest", "--tb=short", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, checks]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-2000:]
