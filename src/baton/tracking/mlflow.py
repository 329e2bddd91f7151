"""MLflow. Its own variables choose the store and give the credentials."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from baton.config import yaml_io
from baton.tracking.backends import Ending, LogEntry, Opened, RunInfo

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_ID_TAG = "baton.run_id"
_TABLE = "samples.json"
_NAME_CHARS, _VALUE_CHARS = 250, 5000


class Client:
    """The `Tracker` for MLflow."""

    def open(self, run: RunInfo, next_step: int) -> Opened:
        self._client = client = MlflowClient()
        project = run.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "baton"
        experiment, name = self._experiment(project), run.name or Path(run.folder).name
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'", max_results=1)
        held = found[0] if found else client.create_run(experiment, tags={_ID_TAG: run.id})
        self._id = held.info.run_id
        client.update_run(self._id, status="RUNNING", name=name)
        self._write_config(run.config, held.data.params, held.data.tags)
        return Opened(f"{client.tracking_uri}, as {project}/{name}", existed=bool(found))

    def log(self, entry: LogEntry) -> None:
        client, now_ms = self._client, int(time.time() * 1000)
        if entry.samples:  # first, since writing a file again does no harm
            rows = [list(sample.values()) for sample in entry.samples]
            # Not log_table, which downloads all earlier rows each time.
            for path in (f"samples/step_{entry.step}.json", _TABLE):
                client.log_dict(self._id, {"columns": list(entry.samples[0]), "data": rows}, path)
            tables = json.dumps([{"path": _TABLE, "type": "table"}])
            client.set_tag(self._id, "mlflow.loggedArtifacts", tables)
        metrics = [Metric(_name(key), v, now_ms, entry.step) for key, v in entry.metrics.items()]
        client.log_batch(self._id, metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _experiment(self, name: str) -> str:
        if found := self._client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # another run of a sweep may have come first
            if found := self._client.get_experiment_by_name(name):
                return str(found.experiment_id)
            raise

    def _write_config(
        self, config: dict[str, Any], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        """A parameter cannot change, so a resumed run's other value becomes a tag."""
        flat: dict[str, Any] = {}
        for name, section in config.items():
            inner = section.items() if isinstance(section, dict) else ()
            flat |= {f"{name}.{key}": value for key, value in inner} or {name: section}
        texts = {
            key: (value if isinstance(value, str) else json.dumps(value))[:_VALUE_CHARS]
            for key, value in flat.items()
        }
        new = [Param(key, text) for key, text in texts.items() if key not in params]
        changed = [
            RunTag(key, text)
            for key, text in texts.items()
            if tags.get(key, params.get(key, text)) != text
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)
        self._client.log_text(self._id, yaml_io.dump(config), "config.yaml")


def _name(key: str) -> str:
    """MLflow takes few signs, and only what is a normal relative path."""
    plain = re.sub(r"[^/\w.\- :]", "_", key.replace("@", "_at_"))[:_NAME_CHARS]
    return "/".join(part for part in plain.split("/") if part.strip("."))
