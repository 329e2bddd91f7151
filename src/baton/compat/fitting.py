"""What a translation cannot know without the model's and the run's files."""

import logging
from pathlib import Path

from baton.compat.megatron_model import as_megatron
from baton.compat.run import AXES
from baton.compat.translate import Translation
from baton.config import Config, ModelConfig
from baton.config.models import ADAPTER_CONFIG, holds_checkpoints, starting_adapter
from baton.data.columns import CONVERSATION_KEYS, PROMPT_KEYS, Columns
from baton.data.dataset_class import with_class_rows
from baton.data.images import RowImages
from baton.errors import ConfigError
from baton.model import ModelSource
from baton.model.lora import TowerNotAdapted
from baton.parallel.mesh import DP_ONLY
from baton.plan.models import Role, layouts, open_aux_model, parallel_of, spelt
from baton.plan.teachers import teacher_paths

logger = logging.getLogger(__name__)


def fitted(translation: Translation) -> Config:
    folder = translation.resumes_from
    if folder and (Path(folder).expanduser() / "latest_checkpointed_iteration.txt").exists():
        raise ConfigError(
            f"With trainer.val_only, verl would measure the checkpoint in {folder}. For that, "
            "give baton export the folder, and name its output as the model. Then, or to "
            "measure the model as it is, set trainer.resume_mode=disable."
        )
    config = translation.config()
    if config.trains or not holds_checkpoints(config.model.path):
        config = as_megatron(translation.megatron, config)
    _check_dropout(config)
    if translation.trains_tower and _has_images(config):
        config = _with_tower(config, is_certain=bool(translation.megatron.adapted))
    is_settled = translation.has_own_layout or parallel_of(config) == DP_ONLY
    return config if is_settled else _nearest_layout(config)


def _check_dropout(config: Config) -> None:
    folder = config.model.adapter
    adapter = starting_adapter("model.path", config.model.path, folder) if folder else None
    if adapter and adapter.dropout and config.trains:
        raise ConfigError(
            f"model.adapter has a lora_dropout of {adapter.dropout}, with which verl would train "
            f"it. baton has no dropout: set it to 0 in {adapter.folder / ADAPTER_CONFIG}."
        )


def _with_tower(config: Config, is_certain: bool) -> Config:
    """With peft's LoRA, verl trains it only if the adapter has some of its layers."""
    changed = config.changed({"model.train_tower": True})
    if config.model.lora_rank and not is_certain:
        source = ModelSource.open(changed.model)
        try:
            source.adapted_layers(source.skeleton())
        except TowerNotAdapted:
            return config
    return changed


def _has_images(config: Config) -> bool:
    """Rows are read up to the first with one, and only for a model that takes them."""
    if not config.data.train or (source := ModelSource.open(config.model)).processor.refusal:
        return False
    data = with_class_rows(config, source).data
    keys = CONVERSATION_KEYS if config.command == "sft" else PROMPT_KEYS
    rows = RowImages(data, Columns(data, keys), "data.train").read(data.train or [])
    return any(row.images or row.pictured for row in rows)


def _nearest_layout(config: Config) -> Config:
    """Megatron splits what baton cannot, such as fewer key-value heads than ranks."""
    skeletons = {"model.path": ModelSource.open(config.model).skeleton()}
    others: dict[Role, str | None] = {
        "critic": config.critic.path,
        "reference": config.algorithm.reference,
        **teacher_paths(config.algorithm),
    }
    trusts = config.model.trust_remote_code
    for role, path in others.items():
        if path:
            source = open_aux_model(role, ModelConfig(path=path, trust_remote_code=trusts))
            skeletons[source.key] = source.skeleton()
    wanted = parallel_of(config)
    # Tensor ranks that have no use may split the sequence, which spares as many activations.
    within = [
        each
        for each in layouts(skeletons, wanted.size)
        if each.tensor <= wanted.tensor and wanted.model_parallel % each.model_parallel == 0
        if wanted.expert % each.expert == 0
    ]
    best = max(within, key=lambda each: (each.size, each.tensor))
    if best != wanted:
        logger.warning(
            "The model cannot be split by %s, so the run has %s. The result is the same.",
            *map(spelt, (wanted, best)),
        )
    sizes = {key.removeprefix("cluster."): getattr(best, axis) for key, axis in AXES.items()}
    return config.model_copy(update={"cluster": config.cluster.model_copy(update=sizes)})
