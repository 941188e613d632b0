"""Continues each run that is stored in DIRECTORY/states, and writes the final iterates to DIRECTORY/solutions.npz.

Usage: python -m tests.support.scripts.resume DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from tests.support.resumable_runs import SOLVER_RUNNERS


def main():
    directory = Path(sys.argv[1])
    states = ocp.StandardCheckpointer().restore(directory / "states")
    solutions = {name: run_segments(1, 1, state=states[name]).x for name, run_segments in SOLVER_RUNNERS.items()}
    np.savez(directory / "solutions.npz", **solutions)


if __name__ == "__main__":
    main()
