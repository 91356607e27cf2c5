"""On a machine with an NVIDIA GPU: run conformance and the benchmark, and write a report.

python tests/benchmarks/gpu_report.py FOLDER [--only conformance|benchmark]
"""

import argparse
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Several processes share the device, and JAX would take most of its memory at once.
ENVIRONMENT = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Without the kernels every check would still pass, and the benchmark would time something else.
ENVIRONMENT["PYTHONWARNINGS"] = "error:The GPU kernels failed"
DESCRIBE = """
import jax, torch, triton
print(torch.cuda.get_device_name(), "with Torch", torch.__version__, "JAX", jax.__version__,
      "and Triton", triton.__version__)
"""


def run(folder, name, *arguments):
    """Its output goes to a file as it comes, so that a run which is cut short leaves something."""
    log = folder / f"{name}.txt"
    with log.open("w") as file:
        command = [sys.executable, "-u", *map(str, arguments)]
        code = subprocess.call(command, stdout=file, stderr=subprocess.STDOUT, env=ENVIRONMENT)
    return code, f"## {name}: {'FAILED' if code else 'passed'}\n\n```\n{log.read_text()}```\n"


def conformance(folder):
    def of(case):
        backend, precision, kernels, *more = case
        name = "-".join(["conformance", backend, precision, "kernels", kernels, *more])
        chosen = ["--backend", backend, "--device", "cuda", "--dtype", precision]
        more = ["--large", "--match", "large/"] if more else []
        more += ["--kernels", kernels, "--json", folder / f"{name}.json"]
        return run(folder, name, "-m", "hmmkit_conformance", *chosen, *more)

    both = list(itertools.product(["torch", "jax"], ["float64", "float32"]))
    ways = [["on"], ["on", "large"], ["off"]]
    with ThreadPoolExecutor(max(os.cpu_count() - 2, 1)) as pool:
        return list(pool.map(of, [(*pair, *way) for way in ways for pair in both]))


def benchmark(folder):
    return [run(folder, "benchmark", Path(__file__).with_name("compare.py"), "--gpu")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["conformance", "benchmark"])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = [run(options.folder, "machine", "-c", DESCRIBE)]
    for part in () if results[0][0] else (conformance, benchmark):
        results += part(options.folder) if options.only in (None, part.__name__) else []
    report = options.folder / "report.md"
    report.write_text("\n".join(["# hmmkit on a GPU\n", *(text for _, text in results)]))
    print(*(text.partition("\n")[0] for _, text in results), f"See {report}", sep="\n")
    return any(code for code, _ in results)


if __name__ == "__main__":
    sys.exit(main())
