"""A real Dask scheduler and real workers, bound to 127.0.0.1 only."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers.rendering import read_directory_contents
from PIL import Image

import casebench

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

LOOPBACK_ARGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
RENDER_OPTIONS = {
    "variation": "all",
    "identities": 12,
    "poses": 2,
    "size": (32, 64),
    "labels": "parts",
    "realism": "all",
}
CONNECT_TIMEOUT_KEY = "distributed.comm.timeouts.connect"


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class SubprocessCluster(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self._start_process("scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]
        self.client = self.enter_context(distributed.Client(self.address, set_as_default=False))

    def add_workers(self, *thread_counts, **environment):
        expected_count = len(self.client.nthreads()) + len(thread_counts)
        args = ("worker", self.address, "--no-nanny", "--local-directory", self.directory, "--nthreads")
        workers = [self._start_process(*args, str(count), **environment) for count in thread_counts]
        wait_until(lambda: len(self.client.nthreads()) == expected_count)
        return workers

    def remove_worker(self, worker):
        expected_count = len(self.client.nthreads()) - 1
        worker.kill()
        wait_until(lambda: len(self.client.nthreads()) == expected_count)

    def _start_process(self, *args, **environment):
        command = [sys.executable, "-m", "dask", *args, *LOOPBACK_ARGS]
        process = subprocess.Popen(command, cwd=self.directory, env=os.environ | environment)
        self.enter_context(process)
        self.callback(process.kill)
        return process


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SubprocessCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.workers = cluster.add_workers(1, 2)
        yield cluster


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    casebench.render_smpl(directory, **RENDER_OPTIONS, workers=1)
    return read_directory_contents(directory)


def test_make_divmarket_with_relative_paths_matches_local_run(cluster, run_cli):
    casebench.render_smpl("source", train_identities=1, test_identities=5, views=3, poses=5, size=(64, 128))
    args = ("make-divmarket", "--market", "source", "--identities", 3, "--images", 30, "--out")
    assert run_cli(*args, "remote", "--scheduler", cluster.address).exit_code == 0
    assert run_cli(*args, "local").exit_code == 0
    assert read_directory_contents(Path("remote")) == read_directory_contents(Path("local"))


def test_steered_and_manifest_datasets_match_local_runs(cluster, run_cli):
    Path("textures").mkdir()
    Image.new("RGB", (8, 8), "red").save("textures/red.png")
    args = ("render-smpl", "--size", "16x32", "--textures", "textures")
    sampling_args = ("--identities", 2, "--views", 2, "--poses", 2, "--set", "time_of_day=dusk,night")
    for name, row_args in (("set", sampling_args), ("rows", ("--from-manifest", "set-local/manifest.csv"))):
        assert run_cli(*args, *row_args, "--out", f"{name}-local").exit_code == 0
        assert run_cli(*args, *row_args, "--out", name, "--scheduler", cluster.address).exit_code == 0
        assert read_directory_contents(Path(name)) == read_directory_contents(Path(f"{name}-local"))


def test_worker_with_different_source_code_is_rejected(cluster, tmp_path):
    site_directory = tmp_path / "site"
    output_directory = tmp_path / "dataset"
    package_directory = Path(casebench.__file__).parent
    shutil.copytree(package_directory, site_directory / "casebench", ignore=shutil.ignore_patterns("*.nb?"))
    with (site_directory / "casebench/render/camera.py").open("a") as file:
        file.write("MODIFIED = True\n")
    (mismatched_worker,) = cluster.add_workers(1, PYTHONPATH=str(site_directory))
    with pytest.raises(casebench.CasebenchError, match=r"has casebench .* could differ"):
        casebench.render_smpl(output_directory, **RENDER_OPTIONS, scheduler=cluster.address)
    assert not output_directory.exists()
    cluster.remove_worker(mismatched_worker)

    late_workers = []

    def add_late_worker(description, completed, total):
        if completed == 0:
            late_workers.extend(cluster.add_workers(4, PYTHONPATH=str(site_directory)))

    with pytest.raises(casebench.CasebenchError, match=r"has casebench .* could differ"):
        casebench.render_smpl(
            output_directory, **RENDER_OPTIONS, scheduler=cluster.address, progress=add_late_worker
        )
    cluster.remove_worker(*late_workers)


def test_killed_worker_does_not_change_output(cluster, expected_files, tmp_path):
    tasks_at_kill = []

    def kill_worker(description, completed, total):
        if completed and cluster.workers[1].poll() is None:
            tasks_at_kill.extend(task for tasks in cluster.client.processing().values() for task in tasks)
            cluster.workers[1].kill()
            cluster.workers[1].wait()

    casebench.render_smpl(tmp_path, **RENDER_OPTIONS, scheduler=cluster.address, progress=kill_worker)
    assert tasks_at_kill
    assert read_directory_contents(tmp_path) == expected_files


def test_loss_of_workers_or_scheduler_is_reported_and_run_resumes(cluster, expected_files, tmp_path):
    def render_and_kill(processes):
        def kill_processes(description, completed, total):
            if completed and description == "Making images":
                for process in processes:
                    process.kill()

        with dask.config.set({CONNECT_TIMEOUT_KEY: "2s"}):
            casebench.render_smpl(
                tmp_path, **RENDER_OPTIONS, scheduler=cluster.address, progress=kill_processes
            )

    for processes in (cluster.workers, []):  # workers lost during the run, then absent from its start
        with pytest.raises(casebench.CasebenchError, match="no workers for 2 seconds"):
            render_and_kill(processes)
    cluster.add_workers(1)
    cluster.client.close()
    with pytest.raises(casebench.CasebenchError, match="run the same command again"):
        render_and_kill([cluster.scheduler])
    assert casebench.render_smpl(tmp_path, **RENDER_OPTIONS).new_images < 144
    assert read_directory_contents(tmp_path) == expected_files


@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.1:{port}", "127.0.0.1:port", "zzz://127.0.0.1:{port}", " "]
)
def test_address_without_scheduler_is_reported(run_cli, address):
    with socket.socket() as unused_socket, dask.config.set({CONNECT_TIMEOUT_KEY: "0.5s"}):
        unused_socket.bind(("127.0.0.1", 0))
        result = run_cli("render-smpl", "--scheduler", address.format(port=unused_socket.getsockname()[1]))
    assert result.exit_code == 1
    assert "No Dask scheduler answers" in result.stderr
    assert not any(Path().iterdir())
