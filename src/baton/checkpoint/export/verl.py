"""The folder in which verl's FSDP back end saves one role, such as `global_step_N/actor`."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path

from baton.checkpoint.export import verl_pickle
from baton.checkpoint.export.source import CONFIG, Source, Weight
from baton.checkpoint.export.verl_shards import joined
from baton.checkpoint.places import LocalPlace, Place
from baton.errors import CheckpointError, DamagedCheckpointError

_RANK_FILE = re.compile(r"model_world_size_([1-9]\d*)_rank_\d+\.pt")
_LORA_META = "lora_train_meta.json"
_NOT_DESCRIPTION = (".pt", ".bin", ".safetensors", ".index.json", "fsdp_config.json", _LORA_META)


def open_role(place: Place) -> Source | None:
    """The verified model, or None if the folder is not verl's."""
    names = place.names()
    sizes = {int(match[1]) for name in names if (match := _RANK_FILE.fullmatch(name))}
    if not sizes:
        _explain_other_layouts(place, names)
        return None
    if not isinstance(place, LocalPlace):
        raise CheckpointError(
            f"{place} is a checkpoint of verl's, which baton reads only from a local folder. Copy "
            "it to one; its optim_* files are not needed."
        )
    if len(sizes) > 1:
        raise CheckpointError(
            f"{place} holds the files of saves by {' and '.join(map(str, sorted(sizes)))} ranks. "
            "Move away the model_world_size_* files that you do not want."
        )
    folder, size = Path(place.path), sizes.pop()
    paths = []
    for rank in range(size):
        paths.append(folder / f"model_world_size_{size}_rank_{rank}.pt")
        if not paths[-1].exists():
            raise DamagedCheckpointError(
                f"The checkpoint {place} lacks {paths[-1].name}. If the nodes saved to their own "
                f"disks, copy the files of all {size} ranks into this folder."
            )
    files = _description(folder)
    for path in paths:
        verl_pickle.verify(path)
    return Source(
        place=place,
        description=files,
        weights=_weights(paths),
        dtype="bfloat16",
        lora_scale=_lora_scale(folder),
    )


def _explain_other_layouts(place: Place, names: list[str]) -> None:
    for folder in (place / "huggingface", place / "model" / "huggingface"):
        if any(name.endswith(".safetensors") for name in folder.names()):
            raise CheckpointError(
                f"{place} holds no FSDP shards, but {folder} is a Hugging Face folder already. "
                "Give it to from_pretrained as it is."
            )
    if "dist_ckpt" in (*names, *(place / "model").names()):
        raise CheckpointError(
            f"{place} is a Megatron checkpoint, and of verl's baton reads only those of FSDP. "
            "Merge it with `python -m verl.model_merger merge --backend megatron`."
        )
    if "fsdp_config.json" in names or any("_world_size_" in name for name in names):
        raise DamagedCheckpointError(
            f"The checkpoint {place} holds no model_world_size_* files. Name one that was saved "
            "with model in save_contents."
        )


def _description(role: Path) -> dict[str, bytes]:
    # Some releases of verl put these files beside the shards.
    for folder in (role / "huggingface", role):
        if (folder / CONFIG).exists():
            paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
            return {
                path.relative_to(folder).as_posix(): path.read_bytes()
                for path in sorted(paths)
                if path.is_file() and not path.name.endswith(_NOT_DESCRIPTION)
            }
    raise DamagedCheckpointError(
        f"The checkpoint {role} lacks huggingface/{CONFIG}. Copy the config and tokenizer files of "
        "the model that the run began with into that folder."
    )


def _weights(paths: list[Path]) -> dict[str, Weight]:
    states, weights = [verl_pickle.load(path) for path in paths], {}
    for path, state in zip(paths, states, strict=True):
        if not isinstance(state, dict) or state.keys() != states[0].keys():
            raise CheckpointError(
                f"{path} is not a state dict of the same model as the other ranks' files. Copy "
                "all of them from one save."
            )
    for name in states[0]:
        try:
            weights[name] = joined([state[name] for state in states])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"Cannot join the shards of {name} in {paths[0].parent}: {error}. Check that the "
                "files are from one save, or merge them with `python -m verl.model_merger`."
            ) from error
    return weights


def _lora_scale(role: Path) -> Callable[[int], float] | None:
    for path in (role / _LORA_META, role / "lora_adapter" / "adapter_config.json"):
        if path.exists():
            try:
                settings = json.loads(path.read_bytes())
                alpha = float(settings["lora_alpha"])
            except (ValueError, KeyError, TypeError):
                raise CheckpointError(
                    f'{path} gives no lora_alpha. Write the run\'s there, as {{"lora_alpha": 32}}.'
                ) from None
            if alpha:  # verl writes 0 where it does not know
                is_stabilized = settings.get("use_rslora")
                return lambda rank: alpha / (math.sqrt(rank) if is_stabilized else rank)
    return None
