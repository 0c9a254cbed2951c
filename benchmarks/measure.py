"""Time and memory measurements that the benchmarks share."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil
from threadpoolctl import threadpool_info

CASEBENCH = [sys.executable, "-m", "casebench"]


def measure_command(command: list, **popen_options) -> tuple[float, float]:
    """Run `command`. Return its wall time in seconds, and the peak total RSS of its processes in MB."""
    start = time.perf_counter()
    peak_bytes = 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **popen_options) as process:
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.1)
                break
            with suppress(psutil.NoSuchProcess):
                total_bytes = sum(member.memory_info().rss for member in (process, *process.children()))
                peak_bytes = max(peak_bytes, total_bytes)
    if status:
        sys.exit(f"{command} exited with status {status}.")
    return time.perf_counter() - start, peak_bytes / 1e6


def measure_best_times(jobs: dict[str, Callable], repeat_count: int) -> dict[str, float]:
    """Return each job's minimum wall time. The jobs are interleaved, so that all see the same load."""
    best_times = dict.fromkeys(jobs, np.inf)
    for _ in range(repeat_count):
        for name, job in jobs.items():
            time.sleep(0.3)  # BLAS threads spin after a matrix product, which would slow the next job
            start = time.perf_counter()
            job()
            best_times[name] = min(best_times[name], time.perf_counter() - start)
    return best_times


def get_peak_memory_gb() -> float:
    """Return the peak RSS of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def build_default_environment() -> dict[str, str]:
    """Return the environment variables without thread limits, as most users have them."""
    return {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}


def describe_machine() -> str:
    kernels = ", ".join(f"{pool['internal_api']} {pool.get('architecture')}" for pool in threadpool_info())
    return f"{len(os.sched_getaffinity(0))} cores, NumPy {np.__version__}, {kernels}"
