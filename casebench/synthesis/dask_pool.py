"""A `Pool` backed by a Dask cluster.

Workers only compute, as local worker processes do. A lost worker therefore leaves no partial file, and Dask
reschedules its tasks.
"""

import hashlib
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

from casebench.core.errors import CasebenchError, summarize_exception
from casebench.core.process_pool import Pool, open_pool
from casebench.core.validation import require_extras

PIXEL_PACKAGES = ("core", "datasets", "geometry", "people", "recolour", "render", "synthesis")
MAX_PENDING_TASKS = 1024
PENDING_TASKS_PER_THREAD = 3
MAX_CACHED_FUNCTIONS = 4
ENVIRONMENT_HINT = "Start the scheduler and every worker from the same environment as this command."
RESUME_HINT = "Then run the same command again to resume."

_function_cache: dict[str, Callable] = {}  # on a worker: the functions that it has received, by digest


def open_local_or_dask_pool(
    workers: int | None, scheduler: str | None, module: str, item_count: int, min_items_per_worker: int
) -> Pool:
    """Connect to the Dask cluster at `scheduler`, or return `open_pool(...)` if it is None."""
    if scheduler is None:
        return open_pool(module, item_count, min_items_per_worker, workers)
    if workers is not None:
        raise CasebenchError("--scheduler uses every worker of the cluster. Omit --workers (workers=None).")
    return DaskPool(scheduler)


class DaskPool(Pool):
    """Workers may join and leave. With no workers, the pool waits for Dask's connection timeout."""

    def __init__(self, address: str) -> None:
        require_extras("cluster")
        import dask.utils
        from distributed import Client

        self.size = 0
        self._address = address
        self._versions = _get_versions()
        self._connect_timeout = dask.utils.parse_timedelta(
            dask.config.get("distributed.comm.timeouts.connect")
        )
        self._last_poll_time = 0.0
        try:
            if not address.strip():  # Dask would discover another cluster, or start one
                raise ValueError("the address is empty")
            self._client: Any = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise CasebenchError(
                f"No Dask scheduler answers at {address!r} ({summarize_exception(error)}). Set --scheduler "
                "to the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
            ) from error
        try:
            self._poll_thread_count()
            with self._translate_errors():
                versions_by_worker = self._client.run(_get_versions, on_error="return")
            for worker_address, worker_versions in versions_by_worker.items():
                _check_versions(self._versions, worker_versions, worker_address)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result]:
        # Executor.map has a fixed buffer size, and this one must follow the size of the cluster.
        executor = ThreadPoolExecutor(MAX_PENDING_TASKS)
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                while len(pending) > min(
                    PENDING_TASKS_PER_THREAD * self._poll_thread_count(), MAX_PENDING_TASKS
                ):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)

    def wrap_function[Item, Result](self, function: Callable[[Item], Result]) -> Callable[[Item], Result]:
        # The function may hold a large body model, so each worker receives it once, on a cache miss.
        pickled_function = pickle.dumps(function)
        function_key = hashlib.sha256(pickled_function).hexdigest()
        function_future = self._client.submit(bytes, pickled_function, key=f"work-{function_key}")

        def run_on_cluster(item: Item) -> Result:
            task = (_run_task, self._versions, function_key, pickle.dumps(item))
            with self._translate_errors():
                result = self._wait_for_result(self._client.submit(*task, pure=False))
                if isinstance(result, _CacheMiss):
                    retry = self._client.submit(
                        *task,
                        function_future,
                        pure=False,
                        workers=[result.worker_address],
                        allow_other_workers=True,
                    )
                    result = self._wait_for_result(retry)
            return pickle.loads(result)

        return run_on_cluster

    def _wait_for_result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=1)
            except TimeoutError:
                if future.status == "error":
                    raise
                self._poll_thread_count()

    def _poll_thread_count(self) -> int:
        """Return the cluster's thread count, refreshed at most once a second. Block while it is 0."""
        deadline = time.monotonic() + self._connect_timeout
        while time.monotonic() > self._last_poll_time + 1:
            with self._translate_errors():
                thread_count = sum(self._client.nthreads(callback_timeout=self._connect_timeout).values())
            if thread_count:
                self.size = thread_count
                self._last_poll_time = time.monotonic()
            elif time.monotonic() > deadline:
                raise CasebenchError(
                    f"The cluster at {self._address} has had no workers for {self._connect_timeout:g} "
                    f"seconds. Start some with `dask worker {self._address}`. {RESUME_HINT}"
                )
            else:
                time.sleep(0.25)
        return self.size

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except CasebenchError:
            raise
        except Exception as error:  # a lost scheduler, or a task that kills its workers, raises many types
            raise CasebenchError(
                f"The cluster at {self._address} failed ({summarize_exception(error)}). See the logs of its "
                f"scheduler and workers. {ENVIRONMENT_HINT} {RESUME_HINT}"
            ) from error


class _CacheMiss(NamedTuple):
    worker_address: str


def _run_task(
    client_versions: dict[str, str],
    function_key: str,
    pickled_item: bytes,
    pickled_function: bytes | None = None,
) -> bytes | _CacheMiss:
    """On a worker, apply the function cached under `function_key` to `pickled_item`."""
    from distributed import get_worker
    from threadpoolctl import threadpool_limits

    worker_address = get_worker().address
    _check_versions(client_versions, _get_versions(), worker_address)  # the worker may have joined late
    function = _function_cache.get(function_key)
    if function is None:
        if pickled_function is None:
            return _CacheMiss(worker_address)
        function = pickle.loads(pickled_function)
        _function_cache[function_key] = function
        for stale_key in list(_function_cache)[:-MAX_CACHED_FUNCTIONS]:
            _function_cache.pop(stale_key, None)
        threadpool_limits(1)  # the same floating-point summation order as in a local run
    try:
        return pickle.dumps(function(pickle.loads(pickled_item)))
    except (CasebenchError, OSError) as error:
        raise CasebenchError(
            f"On the worker at {worker_address}, which must see the same files at the same paths: {error}"
        ) from error


@cache
def _get_versions() -> dict[str, str]:
    """Return the versions of all software that affects pixel values.

    casebench's includes a digest of its source, because two checkouts can share a version number.
    """
    from importlib.metadata import version

    import cv2

    hasher = hashlib.sha256()
    package_directories = [files("casebench") / package for package in PIXEL_PACKAGES]
    for directory in [*package_directories, files("casebench_assets")]:
        for content in _read_package_files(directory):
            hasher.update(content)
    return {
        "casebench": f"{version('casebench')} (code {hasher.hexdigest()[:12]})",
        "OpenCV": cv2.__version__,
        **{name: version(name) for name in ("numpy", "numba", "scipy", "pillow")},
    }


def _read_package_files(directory: Traversable) -> Iterator[bytes]:
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _read_package_files(entry)
        elif entry.name.endswith((".py", ".npz", ".onnx")):
            yield entry.read_bytes()


def _check_versions(
    expected: dict[str, str], actual: dict[str, str] | Exception, worker_address: str
) -> None:
    if isinstance(actual, Exception):
        raise CasebenchError(
            f"The worker at {worker_address} cannot import this casebench ({summarize_exception(actual)}). "
            f"{ENVIRONMENT_HINT}"
        )
    for name, expected_version in expected.items():
        if actual.get(name) != expected_version:
            raise CasebenchError(
                f"The worker at {worker_address} has {name} {actual.get(name)} and this command has "
                f"{expected_version}, so their images could differ. {ENVIRONMENT_HINT}"
            )
