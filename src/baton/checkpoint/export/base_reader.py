"""Find a run's base, and read from it what a checkpoint does not hold."""

import logging
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from baton.checkpoint.export.base import Base, TensorFile
from baton.checkpoint.export.source import Source, Weight
from baton.checkpoint.shards import DTYPES
from baton.config import ModelConfig
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError, ConfigError
from baton.model import ModelSource
from baton.model.files import ModelFiles
from baton.model.fingerprint import fingerprint

logger = logging.getLogger(__name__)

_BY_CODE = {code: dtype for dtype, code in DTYPES.items()}
_FIX = "Put it back, or name its present place with `baton export --base`."


class BaseReader:
    """It looks for the base only once something is read."""

    def __init__(self, base: Base) -> None:
        self.base = base
        self._open: dict[str, TensorFile] = {}

    def hold(self) -> None:
        """Open a folder's weights now, so that a run can end well without that folder."""
        for file in () if self.base.commit else self.base.tensors:
            self._file(file)

    def weight(self, file: str, name: str) -> Weight:
        code, shape = self.base.tensors[file][name]
        return Weight(_BY_CODE[code], torch.Size(shape), partial(self._read, file, name))

    def path(self, name: str) -> Path:
        return self._files.get(name)

    @cached_property
    def _files(self) -> ModelFiles:
        base = self.base
        if not base.commit and not _holds(base.path, base.fingerprint):
            raise CheckpointError(
                f"The export needs more of the model that the run began with, {base.path}, whose "
                f"files are gone or have changed. {_FIX}"
            )
        return ModelFiles(base.path, base.commit)

    def _file(self, file: str) -> TensorFile:
        if file not in self._open:
            try:
                self._open[file] = TensorFile(self.path(file))
            except SafetensorError as error:
                raise OSError(f"{file} of {self.base.path} is damaged: {error}") from error
        return self._open[file]

    def _read(self, file: str, name: str, dtype: torch.dtype) -> Tensor:
        return self._file(file).read(name, dtype)


def find_base(
    source: Source, given: str | None, trust_remote_code: bool, *, is_needed: bool = True
) -> BaseReader | None:
    """None, if it is no run's model, or if the checkpoint has to do without."""
    if not source.settings or source.is_critic:
        if given:
            raise CheckpointError(f"{source.place} is not of a baton run. Leave --base out.")
        return None
    recorded, is_lora = Base.recorded(source), ADAPTER_CONFIG in source.description
    if recorded and not given:
        return BaseReader(recorded)
    path = recorded.path if recorded else source.settings["model.path"]
    wanted = recorded.fingerprint if recorded else source.settings["fingerprint.model"]
    # A name on the Hub says nothing of the files, so a copy of those is taken on trust.
    if given and wanted != path and not _holds(given, wanted):
        raise CheckpointError(
            f"--base is {given}, which does not hold the files that the run found at {path}."
        )
    try:
        if not given and not _holds(path, wanted):
            raise ConfigError("Its files are gone or have changed.")
        settings = ModelConfig(path=given or path, trust_remote_code=trust_remote_code)
        found = Base.of(ModelSource.open(settings))
    except (ConfigError, OSError) as error:
        text = f"The run began with the model at {path}, which cannot be read. {error} {_FIX}"
        if given or (is_lora and is_needed):
            raise CheckpointError(text) from None
        logger.warning("%s Without it, the export is of the language model alone.", text)
        return None
    return BaseReader(replace(found, stop_ids=recorded.stop_ids) if recorded else found)


def _holds(path: str, wanted: str) -> bool:
    try:
        return fingerprint(path) == wanted
    except (OSError, ConfigError):
        return False
