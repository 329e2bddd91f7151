"""A checkpoint as the model of `baton eval`."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from baton.checkpoint.export.base import find_base
from baton.checkpoint.export.folder import find_source, layout_of, write_layout
from baton.checkpoint.storage import storage_path
from baton.config import Config
from baton.config.models import ADAPTER_CONFIG, adapter_keys, holds_checkpoints
from baton.errors import CheckpointError
from baton.runner.plan import output_dir

logger = logging.getLogger(__name__)


@contextmanager
def with_model_folder(config: Config, *, dry_run: bool) -> Iterator[Config]:
    """Export it for as long as this is entered, below `output_dir`, which workers can reach."""
    path, trust = config.model.path, config.model.trust_remote_code
    if config.command != "eval" or not holds_checkpoints(path):
        yield config
        return
    parent = None if dry_run else output_dir(config)
    with ExitStack() as stack:
        try:
            source = find_source(storage_path(path))
            if source.is_critic:
                raise CheckpointError(f"model.path is {path}, a critic. Name its checkpoint.")
            logger.info("Evaluating the checkpoint %s", source.place)
            # An adapter stays unmerged, as it was trained. Else the language model alone will do.
            is_lora = ADAPTER_CONFIG in source.description and bool(source.settings)
            reader = find_base(source, None, trust) if is_lora else None
            if reader:
                reader.hold()  # it fails if the base is not the run's
            layout = layout_of(source, reader, None, trust, adapter=bool(reader))
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="export-", dir=parent))
            is_whole = is_lora or not dry_run
            write_layout(layout if is_whole else replace(layout, shards={}), storage_path(name))
        except OSError as error:
            raise CheckpointError(
                f"Cannot export model.path={path} to {parent}: {error}."
            ) from None
        keys = {"model.path": name} | adapter_keys({"model.path": name})
        model = config.model.model_copy(update={k.partition(".")[2]: v for k, v in keys.items()})
        yield config.model_copy(update={"model": model})
