"""Weights & Biases. Its own variables choose the server, the entity and offline mode."""

import os
from pathlib import Path
from typing import Any

import wandb

from baton.tracking.backends import Ending, LogEntry, Opened, RunInfo


class Client:
    """The `Tracker` for Weights & Biases."""

    def open(self, run: RunInfo, next_step: int) -> Opened:
        self._run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or run.id,
            resume="allow",
            project=run.project or os.environ.get("WANDB_PROJECT") or "baton",
            name=run.name or os.environ.get("WANDB_NAME") or Path(run.folder).name,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            config=run.config,
            allow_val_change=True,
            # All these would describe this helper process, and a Git remote may hold a token.
            settings=wandb.Settings(
                console="off", disable_git=True, save_code=False, x_disable_meta=True
            ),
        )
        # wandb's own step cannot go back, as a run does after a kill.
        self._run.define_metric("*", step_metric="step")
        if self._run.offline:
            return Opened(str(Path(self._run.dir).parent), existed=None)
        return Opened(self._run.url, existed=self._run.resumed)

    def log(self, entry: LogEntry) -> None:
        row: dict[str, Any] = {"step": entry.step, **entry.metrics}
        if entry.samples:
            data = [list(sample.values()) for sample in entry.samples]
            row["samples"] = wandb.Table(columns=list(entry.samples[0]), data=data)
        self._run.log(row, step=max(entry.step, self._run.step), commit=True)

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending != "finished"))
        wandb.teardown()
