"""Runs Python in subprocesses."""

import os
import subprocess
import sys

from tests.support.paths import PROJECT_DIRECTORY

TIMEOUT_SECONDS = 300


def make_script_command(name, *arguments):
    """Returns the interpreter arguments that run a module of tests/support/scripts."""
    return ["-m", f"tests.support.scripts.{name}", *arguments]


def run_python_processes(*commands):
    """Runs one interpreter for each list of arguments, concurrently, and asserts that all exit with status 0."""
    options = {
        "env": os.environ | {"PYTHONPATH": str(PROJECT_DIRECTORY)},
        "cwd": PROJECT_DIRECTORY,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    processes = [subprocess.Popen([sys.executable, *map(str, command)], **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 0 for process in processes), "\n".join(outputs)
