"""Writes tests/data/states_format_N.npz for the current state format N.

Usage: python -m tests.support.scripts.write_stored_states
"""

import numpy as np

from jaxgd._solvers.checkpoint.serialization import FORMAT_VERSION
from tests.support.paths import DATA_DIRECTORY
from tests.support.resumable_runs import RUNNERS


def main():
    arrays = {}
    for name, run_segments in RUNNERS.items():
        arrays |= {f"{name}/{key}": value for key, value in run_segments(0, 1).state.items()}
        arrays[f"end of {name}"] = run_segments(0, 2).x
    np.savez_compressed(DATA_DIRECTORY / f"states_format_{FORMAT_VERSION}.npz", **arrays)


if __name__ == "__main__":
    main()
