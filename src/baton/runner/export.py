"""Export the workers' policy to the run folder, through the exporter that checkpoints take."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.checkpoint.export.base import BaseReader, BaseRecord
from baton.checkpoint.export.folder import layout_of, write_layout
from baton.checkpoint.export.source import ExportSource, LazyTensor
from baton.checkpoint.storage import storage_path
from baton.controller import WorkerGroup
from baton.errors import CheckpointError, ConfigError, TrainingError
from baton.runner.model_folder import replacing_model
from baton.runner.state import Contents
from baton.tracking import RunFolder


class Exporter:
    """It reads the workers and not the last checkpoint, which may be remote or may have failed."""

    def __init__(
        self, group: WorkerGroup, contents: Contents, folder: RunFolder, settings: Mapping[str, Any]
    ) -> None:
        self._group, self._folder = group, folder
        weights = {
            name: LazyTensor(dtype, shape, partial(self._read, name))
            for name, dtype, shape in contents.weights.values()
        }
        self._source = ExportSource(
            place=storage_path(folder.path),
            description=contents.description,
            weights={name: weights[first] for name, (first, *_) in contents.weights.items()},
            settings=settings,
        )
        base = BaseRecord.recorded(self._source)
        assert base is not None
        reader = BaseReader(base)
        # Now, so that nothing is trained that cannot be written.
        try:
            reader.hold()
            self._layout = layout_of(
                self._source, reader, None, settings["model.trust_remote_code"]
            )
        except OSError as error:
            raise ConfigError(f"Cannot read all of model.path={base.path}: {error}.") from None

    def export(self) -> None:
        try:
            with replacing_model(self._folder, self._source.files) as draft:
                write_layout(self._layout, storage_path(draft))
        except (OSError, CheckpointError) as error:
            saved = self._folder.info["saved_step"]
            raise TrainingError(
                f"Cannot write the model to {self._folder.path / 'model'}: {error}\nOnce that is "
                f"mended, the same command goes on after step {saved}, the last that is saved."
            ) from error

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._group.read_weight(name, dtype)[0]
