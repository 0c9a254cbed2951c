"""Helpers that run the CLI in a subprocess, for fault injection tests.

CASEBENCH_KILLS sets how many times each command is killed.
"""

import os
import signal
import subprocess
import sys

import pytest

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's prlimit and setpriv")
KILL_COUNT = int(os.environ.get("CASEBENCH_KILLS", 1))
# Without the dac_override capability, file permissions apply to root too.
UNPRIVILEGED_PREFIX = (
    ["setpriv", "--bounding-set=-dac_override"] if sys.platform == "linux" and not os.getuid() else []
)


def start_cli(*args, prefix=()):
    command = [*prefix, sys.executable, "-m", "casebench", *args]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for_error(process):
    """Return the standard error of `process`, which must exit with status 1 and no traceback."""
    stderr = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in stderr
    return stderr


def kill_and_check_stderr(process, attempt):
    """Send SIGKILL, SIGTERM or SIGINT, cycling with `attempt`, and assert that no traceback follows."""
    process.send_signal([signal.SIGKILL, signal.SIGTERM, signal.SIGINT][attempt % 3])
    stderr = process.communicate()[1]
    # Python reports and ignores a KeyboardInterrupt that is raised in a finalizer.
    assert stderr.count("Traceback") <= stderr.count("Exception ignored")


def run_twice_concurrently(*args):
    """Return the (exit status, standard error) pairs of two concurrent runs, lowest status first."""
    outcomes = []
    for process in [start_cli(*args), start_cli(*args)]:
        stderr = process.communicate()[1]
        outcomes.append((process.returncode, stderr))
    return sorted(outcomes)
