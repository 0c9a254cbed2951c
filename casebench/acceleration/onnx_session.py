"""onnxruntime sessions on the CPU."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from casebench.core.thread_pool import get_usable_cpu_count

TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
LOG_LEVEL_FATAL = 4


def open_session(source: Path | bytes, thread_count: int | None = None) -> Any:
    """Return a CPU inference session for `source`, with onnxruntime's telemetry disabled."""
    with ExitStack() as stack:
        if TELEMETRY_VARIABLE not in os.environ:
            os.environ[TELEMETRY_VARIABLE] = "1"  # read on import
            stack.callback(os.environ.pop, TELEMETRY_VARIABLE, None)
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = thread_count or get_usable_cpu_count()
        session_options.log_severity_level = LOG_LEVEL_FATAL
        # Between runs, spinning threads would take cores from PyTorch and from image decoding.
        session_options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(source, session_options, ["CPUExecutionProvider"])
