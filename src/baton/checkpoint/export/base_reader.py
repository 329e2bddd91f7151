"""Find a run's base, and read from it what a checkpoint does not hold."""

import logging
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from baton.checkpoint.export.base import Base
from baton.checkpoint.export.source import Source, Weight
from baton.checkpoint.export.tensor_file import TensorFile
from baton.checkpoint.shards import DTYPE_OF
from baton.config import ModelConfig
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError, ConfigError
from baton.model import ModelSource
from baton.model.files import ModelFiles, commit_of
from baton.model.fingerprint import fingerprint, sample_hash

logger = logging.getLogger(__name__)

NO_BASE = "none"
_FIX = "Put it back, or name its present place with `baton export --base`."
_ALONE = ("the trained language model", "the adapter")


class BaseReader:
    """It looks for the base only once something is read."""

    def __init__(self, base: Base) -> None:
        self.base = base
        self._open: dict[str, TensorFile] = {}
        self._untrained = load(base.untrained) if base.untrained else {}

    def hold(self) -> None:
        """Open a folder's weights now, so that a run can end well without that folder."""
        for file in () if self.base.commit else self.base.tensors:
            self._file(file)

    def weight(self, file: str, name: str) -> Weight:
        code, shape = self.base.tensors[file][name]
        return Weight(DTYPE_OF[code], torch.Size(shape), partial(self._read, file, name))

    def large_files(self) -> dict[str, Path]:
        """Whether they are still there shows when they are copied."""
        files = ModelFiles(self.base.path, self.base.commit)
        return {name: files.get(name) for name in self.base.large}

    @cached_property
    def files(self) -> ModelFiles:
        if not self.base.commit and not _has_weights(self.base):
            raise CheckpointError(
                f"The model that the run began with, {self.base.path}, is needed, but its weights "
                f"are gone or have changed. {_FIX} For a run without LoRA, --base {NO_BASE} gives "
                "the trained language model alone."
            )
        return ModelFiles(self.base.path, self.base.commit)

    def _file(self, file: str) -> TensorFile:
        if file not in self._open:
            try:
                self._open[file] = TensorFile(self.files.get(file))
            except SafetensorError as error:
                raise OSError(f"{file} of {self.base.path} is damaged: {error}") from error
        return self._open[file]

    def _read(self, file: str, name: str, dtype: torch.dtype) -> Tensor:
        if name in self._untrained:
            return self._untrained[name].to(dtype, copy=True)
        return self._file(file).read(name, dtype)


def find_base(source: Source, given: str | None, trust_remote_code: bool) -> BaseReader | None:
    """None, if it is no run's policy, or has to do without."""
    if given and not source.settings:
        raise CheckpointError(f"{source.place} is not of a baton run. Leave --base out.")
    if not source.settings or source.is_critic or given == NO_BASE:
        return None
    if not (base := Base.recorded(source)):
        return _unrecorded(source, given, trust_remote_code)
    if given:
        path, is_folder = base.path, Path(given).is_dir()
        place = str(Path(given).absolute()) if is_folder else given
        base = replace(base, path=place, commit=commit_of(given))
        if not _has_weights(base):
            raise CheckpointError(
                f"--base is {given}, which does not hold the weights that the run found at {path}."
            )
    return BaseReader(base)


def _unrecorded(source: Source, given: str | None, trust_remote_code: bool) -> BaseReader | None:
    """The checkpoint has the base's path and fingerprint alone."""
    path, wanted = source.settings["model.path"], source.settings["fingerprint.model"]
    try:
        if given and wanted == path:
            logger.warning("The run knew %s by name alone, so --base cannot be checked.", path)
        elif fingerprint(given or path) != wanted:
            raise ConfigError(f"The files at {given or path} are gone or have changed.")
        settings = ModelConfig(path=given or path, trust_remote_code=trust_remote_code)
        return BaseReader(Base.of(ModelSource.open(settings), source.files))
    except (ConfigError, OSError) as error:
        fix = "Add --trust-remote-code." if "trust_remote_code" in str(error) else f"{error} {_FIX}"
        text = f"The run began with the model at {path}, which cannot be read. {fix}"
        if given:
            raise CheckpointError(text) from None
        is_lora = ADAPTER_CONFIG in source.description
        logger.warning("%s Without it, there is %s alone.", text, _ALONE[is_lora])
        return None


def _has_weights(base: Base) -> bool:
    try:
        files = map(ModelFiles(base.path, base.commit).get, base.tensors)
        return sample_hash(files) == base.weights_hash
    except OSError:
        return False
