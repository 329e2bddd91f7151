"""Read a run back from each tracker, through the tracker's own code."""

import html
import json
import re
import struct
from collections import defaultdict
from dataclasses import dataclass, field

import yaml


@dataclass
class Tracked:
    runs: set = field(default_factory=set)
    names: tuple = ()  # the project's and the run's
    config: dict = field(default_factory=dict)
    series: dict = field(default_factory=lambda: defaultdict(list))  # of (step, value), by metric
    samples: list = field(default_factory=list)
    status: object = None


def tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    def text(cell):
        return html.unescape(re.sub("</?pre>", "", cell.decode()))

    events = EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={"text": 0})
    found = Tracked(runs={events.Reload().path})
    for tag in events.Tags()["tensors"]:
        for event in events.Tensors(tag):
            value = make_ndarray(event.tensor_proto)
            if tag == "config":
                found.config = yaml.safe_load(text(value.item()))
            elif tag == "samples":
                head, *rows = (list(map(text, row)) for row in value)
                found.samples += [dict(zip(head, row, strict=True)) for row in rows]
            else:
                found.series[tag].append((event.step, value.item()))
    return found


def wandb(folder):
    found = Tracked()
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime):
        for record in _records(path):
            if record.HasField("run"):
                found.runs.add(record.run.run_id)
                found.names = record.run.project, record.run.display_name
                found.config = {i.key: json.loads(i.value_json) for i in record.run.config.update}
            elif record.HasField("exit"):
                found.status = record.exit.exit_code
            elif record.HasField("history"):
                items = record.history.item
                row = {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}
                for key, value in row.items():
                    found.series[key].append((row["step"], value))
                if "samples.path" in row:
                    table = json.loads((path.parent / "files" / row["samples.path"]).read_text())
                    found.samples += _rows(table)
    return found


def _records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may have several parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 2**15) in range(1, 7):
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(parts)
            parts = b""


def mlflow(project="baton"):
    from mlflow import MlflowClient
    from mlflow.artifacts import load_dict, load_text

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name(project).experiment_id])
    info, data = runs[0].info, runs[0].data
    found = Tracked({run.info.run_id for run in runs}, (project, info.run_name), status=info.status)
    found.config = yaml.safe_load(load_text(f"{info.artifact_uri}/config.yaml"))
    found.config["now"] = data.params | data.tags
    for key in data.metrics:
        history = sorted(client.get_metric_history(info.run_id, key), key=lambda m: m.timestamp)
        found.series[key] = [(metric.step, metric.value) for metric in history]
    for file in client.list_artifacts(info.run_id, "samples"):
        found.samples += _rows(load_dict(f"{info.artifact_uri}/{file.path}"))
    return found


def _rows(table):
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
