"""Ordered parallel map over a thread pool."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

MAX_WORKERS = 256
_PREFETCH_PER_WORKER = 4


def get_usable_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    return os.process_cpu_count() or 1


def choose_worker_count(item_count: int, min_items_per_worker: int) -> int:
    """Return one worker per `min_items_per_worker` items, between 1 and the usable CPU count."""
    return max(min(get_usable_cpu_count(), item_count // min_items_per_worker), 1)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Generator[Result]:
    """Yield `function(item)` for `items` in order, from `workers` threads. `items` is consumed lazily."""
    workers = workers or get_usable_cpu_count()
    executor = ThreadPoolExecutor(workers)
    try:
        yield from executor.map(function, items, buffersize=_PREFETCH_PER_WORKER * workers)
    finally:
        executor.shutdown(cancel_futures=True)
