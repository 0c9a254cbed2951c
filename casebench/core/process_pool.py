"""A process pool, for functions that hold the GIL too long for threads.

The workers are plain subprocesses. Unlike multiprocessing's, they need no fork, never re-import the user's
main module, and exit as soon as the parent process does, for any reason.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from queue import LifoQueue
from typing import Any, Protocol, Self

from casebench.core.errors import CasebenchError
from casebench.core.progress import Progress, ignore_progress
from casebench.core.thread_pool import MAX_WORKERS, choose_worker_count, parallel_map
from casebench.core.validation import check_int_range


class Pool(Protocol):
    """Workers that run picklable functions. Leaving the `with` block releases them."""

    size: int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the workers."""

    def wrap_function[Item, Result](self, function: Callable[[Item], Result]) -> Callable[[Item], Result]:
        """Return a thread-safe proxy that runs `function` on an idle worker."""

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result]:
        """Map `function`, which calls a `wrap_function` proxy, over `items` in local threads, in order."""

    def map_batches[Item, Result](
        self,
        function: Callable[[list[Item]], Result],
        items: Sequence[Item],
        batch_size: int,
        progress: Progress = ignore_progress,
        description: str = "",
    ) -> Generator[Result]:
        """Yield `function(batch)` for consecutive batches of `items`, in order, computed on the workers.

        `progress` receives `description` and the number of items completed.
        """
        starts = range(0, len(items), batch_size)
        batches = (list(items[start : start + batch_size]) for start in starts)
        with closing(parallel_map(self.wrap_function(function), batches, self.size)) as results:
            for start, result in zip(starts, results, strict=True):
                progress(description, min(start + batch_size, len(items)), len(items))
                yield result


class ProcessPool(Pool):
    """A pool of `size` processes, including this one. The subprocesses import `module` on startup."""

    def __init__(self, size: int, module: str) -> None:
        self.size = size
        self._workers = [_WorkerProcess(module) for _ in range(size - 1)]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def wrap_function[Item, Result](self, function: Callable[[Item], Result]) -> Callable[[Item], Result]:
        idle_runners: LifoQueue[Callable[[Item], Result]] = LifoQueue()
        for worker in self._workers:
            idle_runners.put(partial(worker.call_function, function))
        idle_runners.put(function)

        def run_on_idle_worker(item: Item) -> Result:
            runner = idle_runners.get()
            try:
                return runner(item)
            finally:
                idle_runners.put(runner)

        return run_on_idle_worker

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result]:
        # The extra threads keep every worker busy while other threads write files.
        return parallel_map(function, items, 2 * self.size - 1)


def open_pool(module: str, item_count: int, min_items_per_worker: int, workers: int | None = None) -> Pool:
    """Start a pool of `workers` processes that import `module` while the caller prepares its input.

    `workers` defaults to one per `min_items_per_worker` of `item_count`, up to the usable CPU count.
    """
    if workers is None:
        workers = choose_worker_count(item_count, min_items_per_worker)
    return ProcessPool(check_int_range("workers", workers, 1, MAX_WORKERS), module)


def run_in_subprocess[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """Return `function(item)` from a subprocess, so that a crash in native code raises CasebenchError."""
    with closing(_WorkerProcess(__name__)) as worker:
        return worker.call_function(function, item)


class _WorkerProcess:
    def __init__(self, module: str) -> None:
        self._cached_function: object = None
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # only the parent handles Ctrl-C
        )

    def call_function[Item, Result](self, function: Callable[[Item], Result], item: Item) -> Result:
        new_function = None if function is self._cached_function else function
        try:
            pickle.dump((new_function, item), self._process.stdin)
            self._process.stdin.flush()
            self._cached_function = function
            exception, result = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise CasebenchError(
                "A worker process died, possibly out of memory. Run the same command again with fewer "
                "--workers to resume."
            ) from error
        if exception is not None:
            raise exception
        return result

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


def _run_worker_loop(module: str) -> None:
    requests = sys.stdin.buffer
    responses = sys.stdout.buffer
    sys.stdout = sys.stderr
    import_module(module)
    function: Any = None
    response: tuple[Exception | None, object]
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent has exited
        while True:
            new_function, item = pickle.load(requests)
            function = new_function or function
            try:
                response = None, function(item)
            except Exception as error:
                response = error, None
            pickle.dump(response, responses)
            responses.flush()
    os._exit(0)


if __name__ == "__main__":
    _run_worker_loop(sys.argv[1])
