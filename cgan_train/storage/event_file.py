"""Writes TensorBoard events synchronously.

`SummaryWriter` writes from a background thread, where a full disk ends in a traceback that the caller cannot catch.
"""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]


class EventFile:
    def __init__(self, directory: Path, first_step: int) -> None:
        """Start a new file, which makes TensorBoard discard the events of older files from `first_step` on."""
        directory.mkdir(exist_ok=True)
        # TensorBoard reads files in name order. The name continues SummaryWriter's, which starts with the seconds.
        self._path = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.append(file_version="brain.Event:2")
        self.append(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def append(self, **event_fields: object) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **event_fields).SerializeToString())
