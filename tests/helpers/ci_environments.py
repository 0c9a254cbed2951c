"""A pytest plugin that divides the suite between the two concurrent pytest processes of .ci/run.

The base environment runs the whole suite and appends each outcome to a log. The full environment collects
the whole suite and runs every test that the base environment did not. It fails if a test runs in neither,
unless the test requires a dataset that cannot be distributed.
"""

import json
import re
import time
from pathlib import Path

import pytest

POLL_INTERVAL_SECONDS = 0.2
RAN_IN_BASE = "ran in the base environment"
# These skip reasons name the environment variable or the directory of a research-only dataset.
EXTERNAL_DATA_PATTERN = re.compile(r"\bCASEBENCH_[A-Z]+|\.\./shared/")


def pytest_addoption(parser):
    parser.addoption("--write-outcomes", type=Path, help="the log that the base environment appends to")
    parser.addoption("--read-outcomes", type=Path, help="the same log; LOG.finished marks it as complete")


def pytest_configure(config):
    if path := config.getoption("--write-outcomes"):
        config.pluginmanager.register(BaseEnvironment(path))
    if path := config.getoption("--read-outcomes"):
        config.pluginmanager.register(FullEnvironment(path))


class BaseEnvironment:
    def __init__(self, log_path):
        self.log_path = log_path

    def pytest_collectreport(self, report):
        if report.skipped:
            self.append_outcome(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or (report.when == "setup" and not report.passed):
            self.append_outcome(report)

    def append_outcome(self, report):
        with self.log_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([report.nodeid, is_skipped(report)]) + "\n")


class FullEnvironment:
    def __init__(self, log_path):
        self.log_path = log_path
        self.skipped_in_base = {}  # node ID of a test or module -> whether it was skipped
        self.collected_ids = set()
        self.skip_reasons = {}

    def wait_for_base(self, is_ready):
        """Read the log until `is_ready()` is true or the base environment has finished."""
        while not is_ready():
            is_finished = Path(f"{self.log_path}.finished").exists()  # before the read, to miss no line
            if self.log_path.exists():
                *complete_lines, _ = self.log_path.read_text(encoding="utf-8").split("\n")
                self.skipped_in_base = dict(map(json.loads, complete_lines))
            if is_finished or is_ready():
                return
            time.sleep(POLL_INTERVAL_SECONDS)

    def has_base_outcome(self, item):
        return any(node.nodeid in self.skipped_in_base for node in item.listchain())

    def pytest_collectreport(self, report):
        self.collected_ids.add(report.nodeid)
        self.record_skip(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Start with the modules that the base environment skipped at import, which need no waiting."""
        self.collected_ids.update(item.nodeid for item in items)
        self.wait_for_base(lambda: any("::" in node_id for node_id in self.skipped_in_base))
        items.sort(key=lambda item: not self.has_base_outcome(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.wait_for_base(lambda: self.has_base_outcome(item))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if not self.skipped_in_base.get(item.nodeid, True):
            pytest.skip(RAN_IN_BASE)

    def pytest_runtest_logreport(self, report):
        self.record_skip(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        if self.has_run_in_base(report):
            return RAN_IN_BASE, "-", "BASE"
        return None

    def has_run_in_base(self, report):
        return report.skipped and self.skipped_in_base.get(report.nodeid) is False

    def record_skip(self, report):
        if is_skipped(report) and not self.has_run_in_base(report):
            self.skip_reasons[report.nodeid] = report.longrepr[-1]

    def find_unexecuted_tests(self):
        """Return the skip reasons, by node ID, of tests that ran in neither environment but could."""
        reasons = dict(self.skip_reasons)
        for node_id, was_skipped in self.skipped_in_base.items():
            if was_skipped and node_id not in self.collected_ids:
                reasons[node_id] = "not collected in the full environment"
        return {node_id: text for node_id, text in reasons.items() if not EXTERNAL_DATA_PATTERN.search(text)}

    def pytest_sessionfinish(self, session):
        self.wait_for_base(lambda: False)
        if self.find_unexecuted_tests():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for node_id, reason in self.find_unexecuted_tests().items():
            terminalreporter.write_line(f"FAILED {node_id} ran in neither environment: {reason}", red=True)


def is_skipped(report):
    """Return whether `report` is a skip. Pytest also gives an expected failure the outcome `skipped`."""
    return report.skipped and not hasattr(report, "wasxfail")
