"""What a manager saves and loads, from verl's `checkpoint_config`."""

from collections.abc import Mapping
from typing import Any

from baton.errors import CheckpointError, suggestion

_DEFAULT = ("model", "optimizer", "extra")
_CHOICES = (*_DEFAULT, "hf_model")


class Settings:
    def __init__(self, config: Any) -> None:
        """`config` is None, a mapping, or an object with the keys as attributes."""
        self.checkpoint_config = config
        self.checkpoint_save_contents = _contents(config, "save_contents")
        self.checkpoint_load_contents = _contents(config, "load_contents")
        self.async_save = bool(_get(config, "async_save"))
        for key in config if isinstance(config, Mapping) else ():
            # verl's own configs have further keys, so only a near miss is a mistake.
            known = ("save_contents", "load_contents", "async_save")
            if key not in known and (hint := suggestion(key, known)):
                raise CheckpointError(f"checkpoint_config has the unknown key {key}.{hint}")

    should_save_model = property(lambda self: "model" in self.checkpoint_save_contents)
    should_save_optimizer = property(lambda self: "optimizer" in self.checkpoint_save_contents)
    should_save_extra = property(lambda self: "extra" in self.checkpoint_save_contents)
    should_save_hf_model = property(lambda self: "hf_model" in self.checkpoint_save_contents)
    should_load_model = property(lambda self: "model" in self.checkpoint_load_contents)
    should_load_optimizer = property(lambda self: "optimizer" in self.checkpoint_load_contents)
    should_load_extra = property(lambda self: "extra" in self.checkpoint_load_contents)
    should_load_hf_model = property(lambda self: "hf_model" in self.checkpoint_load_contents)


def _get(config: Any, key: str) -> Any:
    return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)


def _contents(config: Any, key: str) -> list[str]:
    given = _get(config, key)
    names = list(_DEFAULT if given is None else [given] if isinstance(given, str) else given)
    for name in names:
        if name not in _CHOICES:
            raise CheckpointError(
                f"{key} names {name!r}, which is none of {', '.join(_CHOICES)}."
                f"{suggestion(str(name), _CHOICES)}"
            )
    return names
