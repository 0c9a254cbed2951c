"""TensorBoard event files of a run."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FILE_NAME_FORMAT = "events.out.tfevents.{:06}.casebench"  # TensorBoard reads a run's files in name order
FILE_NAME_GLOB = f"events.out.tfevents.{'[0-9]' * 6}.casebench"
FLUSH_INTERVAL = 5.0  # seconds


def list_event_files(directory: Path) -> list[Path]:
    """Return the event files that `open_event_log` wrote in `directory`, oldest first."""
    return sorted(directory.glob(FILE_NAME_GLOB))


class EventLog:
    """Writes scalars to one event file. The first failure is reported to `warn`, and disables the log.

    It uses tensorboardX's synchronous RecordWriter. SummaryWriter writes in a thread, which a full disk
    terminates, and the caller then blocks forever on that thread's queue.
    """

    def __init__(self, directory: Path, completed_step_count: int, warn: Callable[[str], None]) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._directory = directory
        self._warn = warn
        self._writer: Any = None
        self._flush_time = time.monotonic()
        with self._disable_on_error():
            indices = [int(path.name.split(".")[-2]) for path in list_event_files(directory)]
            path = directory / FILE_NAME_FORMAT.format(max(indices, default=0) + 1)
            self._writer = RecordWriter(str(path.absolute()))  # it would parse a relative "s3:..." as a URL
        self._write_event(file_version="brain.Event:2")
        # TensorBoard discards the earlier files' events from this step on: those after the checkpoint.
        self._write_event(step=completed_step_count + 1, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Record `scalars` by tag, such as "loss/triplet", at the one-based `step`."""
        values = [{"tag": tag, "simple_value": float(value)} for tag, value in scalars.items()]
        self._write_event(step=step, summary={"value": values})
        if time.monotonic() - self._flush_time >= FLUSH_INTERVAL:
            self.flush()

    def flush(self) -> None:
        """Write the buffered events. Call this before a checkpoint, so that a resumed curve has no gap."""
        self._flush_time = time.monotonic()
        if self._writer:
            with self._disable_on_error():
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with self._disable_on_error():
                self._writer.close()
            self._writer = None

    def _write_event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self._writer:
            with self._disable_on_error():
                self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._writer:
                with suppress(OSError):
                    self._writer.close()
            self._writer = None
            self._warn(
                f"Cannot write TensorBoard events in {self._directory}: {error.strerror}. Training continues "
                "without them."
            )


@contextmanager
def open_event_log(
    directory: Path, completed_step_count: int, warn: Callable[[str], None]
) -> Iterator[EventLog]:
    """Yield a log in a new event file, which supersedes any stored events after `completed_step_count`."""
    event_log = EventLog(directory, completed_step_count, warn)
    try:
        yield event_log
    finally:
        event_log.close()
