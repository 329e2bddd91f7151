"""What a tensor of a model's files is called once transformers has loaded it."""

import re
from typing import NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal)\w*\.")


class Loaded(NamedTuple):
    """Equal for two names in files that stand for the same tensor."""

    name: str  # in the model's state dict
    part: tuple[str, ...] = ()  # which of its inputs, where a conversion makes it, as of experts


class LoadedNames:
    """It follows `from_pretrained`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._all = get_model_conversion_mapping(model)
        self._renamings = [each for each in self._all if isinstance(each, WeightRenaming)]
        self._converters = [each for each in self._all if isinstance(each, WeightConverter)]
        self._state, self._prefix = model.state_dict(), model.base_model_prefix

    def __call__(self, stored: str) -> Loaded | None:
        """None, if the model has no place for it."""
        name, pattern = rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self._state
        )
        if name in self._state:
            return Loaded(name, (pattern, *re.findall(r"\.\d+\.", stored)) if pattern else ())
        return Loaded(stored) if stored in self._state else None

    @property
    def used(self) -> list[WeightRenaming | WeightConverter]:
        """The conversions that the names so far needed."""
        return [each for each in self._all if each.was_used()]


def is_of_tower(name: str) -> bool:
    """Whether the weight is for images or sound, which training on text never reaches."""
    return bool(_TOWER.match(name))
