"""Checks and times jaxgd on JAX's default device. Each step runs in its own process, with a timeout.

It installs nothing, so that it also runs from a checkout on a machine without network access.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

WORKER_COUNT = str(os.cpu_count() or 1)
TARGET_PATTERN = "^default|^qp|^least squares|^target (epoch|project)|layers, (row norms|a spectral ball)"

# The arguments of the Python interpreter for each step, in the order in which the steps run.
STEPS = {
    "batches": ["-m", "benchmarks", "^target batch", "--limit", "120"],
    "quick": ["-m", "benchmarks", "--quick"],
    "demo": ["-m", "jaxgd"],
    "targets": ["-m", "benchmarks", TARGET_PATTERN, "--limit", "180", "--jobs", WORKER_COUNT],
    "tests": ["-m", "pytest", "-q", "-n", WORKER_COUNT, "--tb=short"],
}


def run_step(name: str, output_directory: Path, timeout: float) -> str:
    """Runs one step with its output in `<name>.log`, and returns its outcome."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    with (output_directory / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *STEPS[name]],
            cwd=Path(__file__).parents[1],
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_check", description=__doc__)
    parser.add_argument("output_directory", type=Path, help="receives one log file for each step")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS), help="by default, all")
    parser.add_argument("--timeout", type=float, default=1800, help="in seconds, for each step")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for name in options.steps:
        start_time = time.monotonic()
        outcomes.append(run_step(name, options.output_directory, options.timeout))
        print(f"{name}: {outcomes[-1]} in {time.monotonic() - start_time:.0f} s", flush=True)
    return any(outcome != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
