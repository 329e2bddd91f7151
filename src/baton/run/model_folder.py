"""The models that a command writes: a run's `model/`, and a checkpoint's for `baton eval`."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from baton.checkpoint.export.base import find_base
from baton.checkpoint.export.folder import find_source, write_layout
from baton.checkpoint.export.layout import layout_of
from baton.checkpoint.series import WEIGHT_FILE
from baton.checkpoint.storage import storage_path
from baton.config import Config
from baton.config.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_keys, holds_checkpoints
from baton.errors import CheckpointError
from baton.model.files import sample_hash
from baton.run.folders import output_dir
from baton.tracking import RunFolder

logger = logging.getLogger(__name__)

_DRAFT = ".model.partial"
_HASHED_WHOLE_BYTES = 2**26
Hashes = dict[str, list[str]]  # of what baton has written under each name


@contextmanager
def replacing_model(run: RunFolder, described: Mapping[str, bytes]) -> Iterator[Path]:
    """Gives a folder to write to, and then moves its files to `model/`, beside the user's own.

    `described` are the model's small files, as in a checkpoint.
    """
    folder = run.path / "model"
    # It may be a link or a mount point, and files are renamed only within a file system.
    draft = (folder if folder.is_dir() else run.path) / _DRAFT
    for leftover in (folder / _DRAFT, run.path / _DRAFT):  # of a killed run
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        yield draft
        files = (path for path in draft.rglob("*") if path.is_file())
        new = {path.relative_to(draft).as_posix(): [_hash(path)] for path in files}
        if folder.is_dir():
            old = run.info.get("model_files") or _without_record(folder, described)
            # Both, so that after a kill either is known for baton's.
            run.note(model_files={n: old.get(n, []) + new.get(n, []) for n in old | new})
            _move(draft, folder, old, new)
        else:
            draft.rename(folder)
        run.note(model_files=new)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move(draft: Path, folder: Path, old: Hashes, new: Hashes) -> None:
    """Old weights go first and new ones come last, so that a mixture of both never loads."""
    for name in sorted(old, key=lambda name: not _holds_weights(name)):
        if (folder / name).is_file() and _hash(folder / name) in old[name]:
            (folder / name).unlink()
    for name in sorted(new, key=_holds_weights):
        target = folder / name
        if target.exists() and not (target.is_file() and _hash(target) in new[name]):
            if new[name] == old.get(name) and not _holds_weights(name):
                logger.info("%s stays as you have edited it.", target)
                continue
            names = (target.with_name(f"{target.name}.yours-{n}") for n in itertools.count(1))
            aside = target.rename(next(path for path in names if not path.exists()))
            logger.warning("%s was not as baton wrote it, so it is now %s.", target, aside.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(target)


def _without_record(folder: Path, described: Mapping[str, bytes]) -> Hashes:
    """What a baton that kept no record wrote: the weights, the adapter and the description."""
    found = [path.name for path in folder.glob("model*") if WEIGHT_FILE.fullmatch(path.name)]
    found += [f"adapter/{ADAPTER_CONFIG}", f"adapter/{ADAPTER_WEIGHTS}"]
    hashes = {name: [_hash(folder / name)] for name in found if (folder / name).is_file()}
    return hashes | {name: [xxh3_64_hexdigest(data)] for name, data in described.items()}


def _holds_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".index.json"))


def _hash(path: Path) -> str:
    if path.stat().st_size > _HASHED_WHOLE_BYTES:
        return sample_hash([path])
    return xxh3_64_hexdigest(path.read_bytes())


@contextmanager
def with_model_folder(config: Config, *, dry_run: bool) -> Iterator[Config]:
    """Export a checkpoint at `model.path` for as long as this is entered.

    It lies below `output_dir`, which workers can reach.
    """
    path, trust = config.model.path, config.model.trust_remote_code
    if config.trains or not holds_checkpoints(path):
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
        keys = {"model.path": name, "model.adapter": None} | adapter_keys({"model.path": name})
        if source.settings:  # an adapter may not load with the other value
            keys["model.train_tower"] = source.settings.get("model.train_tower", False)
        model = config.model.model_copy(update={k.partition(".")[2]: v for k, v in keys.items()})
        yield config.model_copy(update={"model": model})
