"""Runs the contenders of one benchmark in turn, checks their results, and prints their times."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

ACCELERATOR_SCALE = 32  # an input must be this many times larger than a CPU's to keep an accelerator busy
_ROUND_COUNT = 3  # the contenders are timed in turn, so that a burst of noise affects all of them


@dataclass
class Call:
    """A prepared contender, which is timed as `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    note: str = ""


@dataclass
class Benchmark:
    """One task and the contenders that perform it.

    Attributes:
        contenders: Maps a name to a function that prepares its call. jaxgd's names start with "jaxgd", and the first
            contender is the one whose speedup is reported.
        compute_error: Returns the error of a contender's output.
        tolerance: The largest error that counts as accurate.
        repeat_count: The number of repetitions in one call, by which its time is divided.
        excluded: Contenders that are shown, but are not peers for the speedup.
        baseline: A contender that does different work, so that its output is not checked.
        is_cold: Each call times itself, once: `function(timeout)` returns seconds and an output.
    """

    contenders: dict[str, Callable[[], Call]]
    compute_error: Callable[[Any], Any]
    tolerance: float
    repeat_count: int = 1
    excluded: tuple[str, ...] = ()
    baseline: str | None = None
    is_cold: bool = False


@dataclass
class Measurement:
    contender: str
    note: str = ""
    first_seconds: float | None = None
    warm_seconds: float | None = None
    error: float | None = None
    is_accurate: bool = False
    scratch_bytes: int | None = None
    call: Call | None = None


@dataclass
class Case:
    name: str
    build: Callable[[], Benchmark]
    float64: bool = False
    quick: bool = False  # one small and one large case of each family


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def get_device_scale() -> int:
    return 1 if is_cpu() else ACCELERATOR_SCALE


def select_size[Size](cpu: Size, accelerator: Size) -> Size:
    return cpu if is_cpu() else accelerator


def make_jitted_call(function: Callable[..., Any], *arguments: Any, note: str = "") -> Call:
    return Call(jax.jit(lambda *inputs: function(*inputs)), arguments, note)


def time_call(call: Call) -> tuple[float, Any]:
    start_time = time.perf_counter()
    output = jax.block_until_ready(call.function(*call.arguments))
    return time.perf_counter() - start_time, output


def _run_first_call(benchmark: Benchmark, name: str, call: Call) -> Measurement:
    jax.clear_caches()
    start_time = time.perf_counter()
    scratch_bytes = None
    if isinstance(call.function, jax.stages.Wrapped):
        call = Call(call.function.lower(*call.arguments).compile(), call.arguments, call.note)
        scratch_bytes = call.function.memory_analysis().temp_size_in_bytes
    _, output = time_call(call)
    first_seconds = time.perf_counter() - start_time
    error = 0.0 if name == benchmark.baseline else float(benchmark.compute_error(output))
    return Measurement(
        contender=name,
        note=call.note,
        first_seconds=first_seconds,
        error=error,
        is_accurate=error <= benchmark.tolerance,
        scratch_bytes=scratch_bytes,
        call=call,
    )


def prepare_contenders(benchmark: Benchmark) -> list[Measurement]:
    """Compiles each contender, checks its output, and leaves it warm."""
    measurements = []
    for name, make_call in benchmark.contenders.items():
        try:
            call = make_call()
        except ModuleNotFoundError as error:
            measurements.append(Measurement(name, note=f"skipped: {error.name} is not installed"))
            continue
        if benchmark.is_cold:
            measurements.append(Measurement(name, note=call.note, call=call))
        else:
            measurements.append(_run_first_call(benchmark, name, call))

    # Clearing the caches for a later contender discards an eager contender's executables.
    for measurement in measurements:
        if measurement.is_accurate and not isinstance(measurement.call.function, jax.stages.Compiled):
            time_call(measurement.call)
    return measurements


def measure_speedup(
    benchmark: Benchmark, measurements: list[Measurement], seconds: float, timeout: float
) -> float | None:
    """Fills in the times, and returns the fastest accurate peer's time divided by the first contender's."""
    prepared = [measurement for measurement in measurements if measurement.call]
    if benchmark.is_cold:
        _measure_cold(benchmark, prepared, timeout)
    else:
        _measure_warm(benchmark, prepared, seconds)

    def get_seconds(measurement: Measurement) -> float:
        return measurement.first_seconds if benchmark.is_cold else measurement.warm_seconds

    peer_seconds = [
        get_seconds(measurement)
        for measurement in measurements
        if measurement.is_accurate and not measurement.contender.startswith(("jaxgd", *benchmark.excluded))
    ]
    if not peer_seconds or not measurements[0].is_accurate:
        return None
    return min(peer_seconds) / get_seconds(measurements[0])


def _measure_cold(benchmark: Benchmark, measurements: list[Measurement], timeout: float) -> None:
    deadline = time.monotonic() + 0.9 * timeout  # so that a child process ends before this one is killed
    for measurement in measurements:
        measurement.first_seconds, output = measurement.call.function(deadline - time.monotonic())
        measurement.error = float(benchmark.compute_error(output))
        measurement.is_accurate = measurement.error <= benchmark.tolerance


def _measure_warm(benchmark: Benchmark, measurements: list[Measurement], seconds: float) -> None:
    """Records each contender's least time. A slow or inaccurate one is called once."""
    samples: dict[str, list[float]] = {measurement.contender: [] for measurement in measurements}
    for _ in range(_ROUND_COUNT):
        for measurement in measurements:
            deadline = time.perf_counter() + seconds / _ROUND_COUNT
            times = samples[measurement.contender]
            if not times or (measurement.is_accurate and sum(times) < 1):
                times.append(time_call(measurement.call)[0])
            while measurement.is_accurate and time.perf_counter() + min(times) < deadline:
                times.append(time_call(measurement.call)[0])
            measurement.warm_seconds = min(times) / benchmark.repeat_count


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def print_report(name: str, measurements: Iterable[Measurement], speedup: float | None) -> None:
    print(f"\n{name}" + (f": {speedup:.2f}x the fastest peer" if speedup else ""))
    for measurement in measurements:
        if measurement.first_seconds is None:
            print(f"  {measurement.contender:26}{measurement.note}", flush=True)
            continue
        memory = "-" if measurement.scratch_bytes is None else f"{measurement.scratch_bytes / 1e6:.2f} MB"
        flag = "" if measurement.is_accurate else " MISSED"
        print(
            f"  {measurement.contender:26}first {format_duration(measurement.first_seconds):>8}  "
            f"warm {format_duration(measurement.warm_seconds):>8}  scratch {memory:>9}  "
            f"error {measurement.error:8.1e}{flag}  {measurement.note}",
            flush=True,
        )
