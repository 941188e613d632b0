"""Times jaxgd beside its peers, on JAX's default device."""

import argparse
import json
import os
import sys
from pathlib import Path

import jax

from benchmarks.runner import CaseResult, run_cases, select_cases


def plot_speedups(results: list[CaseResult], path: Path) -> None:
    from matplotlib.figure import Figure

    ranked = sorted((result["speedup"], result["case"]) for result in results if result["speedup"])
    figure = Figure(figsize=(9, 1 + len(ranked) / 5), layout="constrained")
    axes = figure.subplots()
    axes.barh([name for _, name in ranked], [speedup - 1 for speedup, _ in ranked], left=1)
    axes.set(xscale="log", xlabel="fastest peer's time / jaxgd's time")
    figure.savefig(path)


def parse_options() -> argparse.Namespace:
    job_count = min(max(1, (os.cpu_count() or 1) * 3 // 4), 12) if jax.default_backend() == "gpu" else 1
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases that match this regular expression")
    parser.add_argument("--seconds", type=float, default=0.1, help="time spent on each contender")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the size of the large cases")
    parser.add_argument("--quick", action="store_true", help="one small and one large case of each family")
    parser.add_argument(
        "--jobs", type=int, default=job_count, help="cases that compile in parallel; 0 runs all in this process"
    )
    parser.add_argument("--limit", type=float, help="timeout in seconds for each phase of a case: 600, or 120 if quick")
    parser.add_argument("--json", type=Path, help="write the results to this file, after each case")
    parser.add_argument("--plot", type=Path, help="plot the speedups to this file")
    options = parser.parse_args()
    options.limit = options.limit or (120 if options.quick else 600)
    if not select_cases(options):
        parser.error(f"no case matches {options.pattern!r}")
    return options


def has_failed(result: CaseResult) -> bool:
    own_rows = [row for row in result["contenders"] if row["contender"].startswith("jaxgd")]
    return "failure" in result or not all(row["is_accurate"] for row in own_rows)


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share the device
    options = parse_options()
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}. 'first' includes compilation.", flush=True)
    results = []
    for result in run_cases(options, select_cases(options)):
        results.append(result)
        if options.json:
            options.json.write_text(json.dumps({"jax": jax.__version__, "device": device, "cases": results}, indent=1))
    if options.plot:
        plot_speedups(results, options.plot)
    failed_cases = [result["case"] for result in results if has_failed(result)]
    if failed_cases:
        print("\nFailed, or jaxgd missed the accuracy:", "; ".join(failed_cases))
    return bool(failed_cases)


if __name__ == "__main__":
    sys.exit(main())
