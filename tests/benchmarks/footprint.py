"""Start-up times and peak memory, each in a fresh process.

python tests/benchmarks/footprint.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUICKSTART = Path(__file__).parents[2] / "docs" / "examples" / "quickstart.py"
IMPORT = "import time; t = time.perf_counter(); import hmmkit; print(time.perf_counter() - t)"
MEMORY = """
import resource, numpy as np, hmmkit as hk
trans = 0.9 * np.eye(16) + 0.1 / 16
hmm = hk.HMM(trans[0], trans, [hk.Normal(k, 1) for k in range(16)])
obs_seq = np.concatenate([hk.rand(k, hmm, 50_000).obs_seq for k in range(100)])
{call}
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def python(*arguments, **environment):
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return output, time.perf_counter() - start


def main():
    print(f"import hmmkit: {min(float(python('-c', IMPORT)[0]) for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as cache:
        for run in ("first", "second"):
            print(f"quickstart, {run} run: {python(QUICKSTART, NUMBA_CACHE_DIR=cache)[1]:.1f} s")
    print("peak memory of the process, with 5 million steps and 16 states:")
    for call in ("pass", "hk.logdensityof(hmm, obs_seq)", "hk.baum_welch(hmm, obs_seq)"):
        print(f"  {call:32}{float(python('-c', MEMORY.format(call=call))[0]):5.0f} MB")


if __name__ == "__main__":
    main()
