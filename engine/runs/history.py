"""history.csv and TensorBoard events."""

import time
from pathlib import Path
from typing import Any

import pandas as pd

from engine import storage
from engine.runs.checkpoints import Record


class EpochLog:
    """Written from the checkpoint's record, so that resuming neither loses nor repeats a row."""

    def __init__(self, folder: Path, events: bool) -> None:
        self._folder, self._events, self._written = folder, events, 0

    def write(self, record: Record) -> None:
        if len(record.history) > self._written:
            storage.write_csv(self._folder / "history.csv", pd.DataFrame(record.history))
            if self._events:
                self._write_events(record.history[self._written :])
            self._written = len(record.history)

    def _write_events(self, rows: list[dict[str, Any]]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        # One file that only grows while this job runs, which is what TensorBoard follows.
        path = self._folder / "tensorboard" / "events.out.tfevents.patchjet"
        path.parent.mkdir(exist_ok=True)
        events = [Event(file_version="brain.Event:2")] if not self._written else []
        for row in rows:
            scores = {k: v for k, v in row.items() if k != "epoch" and v is not None}
            summary = {"value": [{"tag": k, "simple_value": v} for k, v in scores.items()]}
            events.append(Event(wall_time=time.time(), step=row["epoch"], summary=summary))
        if not self._written:
            self._writer = RecordWriter(str(path))
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()
