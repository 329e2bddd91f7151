"""TensorBoard's event files, in the run folder."""

import html
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from baton.config import yaml_io
from baton.tracking.backends import Ending, LogEntry, Opened, RunInfo


class Client:
    """The `Tracker` for TensorBoard."""

    def open(self, run: RunInfo, next_step: int) -> Opened:
        folder = Path(run.folder, "tensorboard")
        earlier = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
        if f"{int(time.time()):010d}" in earlier:  # files are read in the order of their names
            time.sleep(1)
        self._writer = EventFileWriter(str(folder))
        self._write(next_step, session_log=SessionLog(status=SessionLog.START))  # hides later ones
        self._write(next_step, summary=text_pb("config", _verbatim(yaml_io.dump(run.config))))
        return Opened(str(folder), existed=None if earlier else False)

    def log(self, entry: LogEntry) -> None:
        values = [Summary.Value(tag=tag, simple_value=v) for tag, v in entry.metrics.items()]
        if entry.samples:
            rows = [[_verbatim(cell) for cell in sample.values()] for sample in entry.samples]
            values += text_pb("samples", [list(entry.samples[0]), *rows]).value
        self._write(entry.step, summary=Summary(value=values))

    def close(self, ending: Ending) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _verbatim(value: object) -> str:
    """TensorBoard reads text as Markdown, but for a block of HTML."""
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return f"<pre>{html.escape(text, quote=False)}</pre>"
