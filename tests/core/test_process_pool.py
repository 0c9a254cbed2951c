import os
import time
from importlib import import_module

import pytest

from casebench import CasebenchError
from casebench.core.process_pool import open_pool
from casebench.core.thread_pool import parallel_map

TASK_MODULE_SOURCE = """
import os, time
from casebench import CasebenchError

def attach_pid(batch):
    time.sleep(0.02)
    return batch, os.getpid()

def fail_in_subprocess(batch):
    [(parent_pid, failure_mode)] = batch
    time.sleep(0.02)
    if os.getpid() != parent_pid:
        if failure_mode == "exit":
            os._exit(9)
        raise CasebenchError("raised in the worker")
"""


@pytest.fixture
def task_module(tmp_path, monkeypatch):
    (tmp_path / "pool_tasks.py").write_text(TASK_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return import_module("pool_tasks")


def test_map_batches_uses_all_workers_and_preserves_order(task_module):
    updates = []
    with open_pool("pool_tasks", 23, 1, workers=3) as pool:
        results = list(
            pool.map_batches(
                task_module.attach_pid, range(23), 2, lambda *update: updates.append(update), "Task"
            )
        )
    assert [item for batch, _ in results for item in batch] == list(range(23))
    assert len({pid for _, pid in results}) == 3
    assert updates == [("Task", completed_count, 23) for completed_count in [*range(2, 23, 2), 23]]


@pytest.mark.parametrize(
    ("failure_mode", "expected_message"), [("raise", "raised in the worker"), ("exit", "fewer --workers")]
)
def test_worker_failure_raises_casebench_error(task_module, failure_mode, expected_message):
    items = [(os.getpid(), failure_mode)] * 6
    with (
        open_pool("pool_tasks", 6, 1, workers=2) as pool,
        pytest.raises(CasebenchError, match=expected_message),
    ):
        list(pool.map_batches(task_module.fail_in_subprocess, items, 1))


def test_parallel_map_consumes_items_lazily():
    counter = iter(range(10_000))
    results = parallel_map(time.sleep, (0 for _ in counter), 2)
    next(results)
    assert next(counter) < 20
