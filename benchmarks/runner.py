"""Runs the selected cases, each in its own process."""

import argparse
import multiprocessing
import re
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax

from benchmarks import (
    bandwidth,
    constraints,
    defaults,
    derivatives,
    first_call,
    least_squares,
    nonsmooth,
    paths,
    projections,
    quadratic_programs,
    solvers,
    stochastic,
    targets,
    training,
)
from benchmarks.harness import Case, measure_speedup, prepare_contenders, print_report

SUITES = [
    targets,
    defaults,
    projections,
    quadratic_programs,
    bandwidth,
    training,
    stochastic,
    solvers,
    nonsmooth,
    constraints,
    paths,
    derivatives,
    least_squares,
    first_call,
]
CaseResult = dict[str, Any]


def select_cases(options: argparse.Namespace) -> list[Case]:
    cases = (case for suite in SUITES for case in suite.list_cases(options.scale))
    return [case for case in cases if re.search(options.pattern, case.name) and (case.quick or not options.quick)]


def run_phases(case: Case, options: argparse.Namespace) -> Iterator[CaseResult | None]:
    """Yields None when every contender is compiled, and then the result."""
    with jax.enable_x64(case.float64), warnings.catch_warnings(action="ignore"):  # peers warn of small step limits
        benchmark = case.build()
        measurements = prepare_contenders(benchmark)
        yield None
        speedup = measure_speedup(benchmark, measurements, options.seconds, options.limit)
    print_report(case.name, measurements, speedup)
    contenders = [{key: value for key, value in vars(item).items() if key != "call"} for item in measurements]
    yield {"case": case.name, "speedup": speedup, "contenders": contenders}


def serve_case(options: argparse.Namespace, index: int, connection: Connection) -> None:
    for message in run_phases(select_cases(options)[index], options):
        connection.send(message)
        connection.recv()


class Worker:
    """A process for one case, which can be killed even inside the compiler or a kernel."""

    def __init__(self, options: argparse.Namespace, index: int, name: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=serve_case, args=(options, index, child_connection), daemon=True)
        self.process.start()
        child_connection.close()
        self.name = name
        self.timeout = options.limit
        self.deadline = time.monotonic() + self.timeout

    def wait_for_phase(self, phase: str) -> CaseResult | None:
        """Returns None if the case goes on. After a result or a failure, the process is killed."""
        try:
            if self.connection.poll(max(0, self.deadline - time.monotonic())):
                result = self.connection.recv()
            else:
                result = self._report_failure(phase, f"timeout after {self.timeout:g} s")
        except (EOFError, ConnectionError):
            result = self._report_failure(phase, "its process failed")
        if result:
            self.process.kill()
            self.process.join(self.timeout)
        return result

    def measure_case(self) -> CaseResult | None:
        self.deadline = time.monotonic() + self.timeout
        try:
            self.connection.send(None)
        except ConnectionError:
            return self._report_failure("time", "its process failed")
        return self.wait_for_phase("time")

    def _report_failure(self, phase: str, cause: str) -> CaseResult:
        print(f"\n{self.name}: FAILED to {phase}: {cause}", flush=True)
        return {"case": self.name, "speedup": None, "contenders": [], "failure": cause}


def run_cases(options: argparse.Namespace, cases: list[Case]) -> Iterator[Any]:
    """Yields each case's result. `options.jobs` cases compile in parallel, and then each is timed alone."""
    if not options.jobs:
        yield from (list(run_phases(case, options))[-1] for case in cases)
        return
    for start in range(0, len(cases), options.jobs):
        indices = range(start, min(start + options.jobs, len(cases)))
        workers = [Worker(options, index, cases[index].name) for index in indices]
        prepared = []
        for worker in workers:
            failure = worker.wait_for_phase("prepare")
            if failure:
                yield failure
            else:
                prepared.append(worker)
        yield from (worker.measure_case() for worker in prepared)
