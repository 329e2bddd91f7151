"""The config and tokenizer files that `from_pretrained` needs beside the weights."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from baton.checkpoint.parts import unwrapped


def describe(model: Any, processing_class: Any) -> dict[str, bytes]:
    """The files by name. A model that is not transformers' has none."""
    model = unwrapped(model)
    with tempfile.TemporaryDirectory(prefix="baton-description-") as name:
        folder = Path(name)
        if hasattr(getattr(model, "config", None), "save_pretrained"):
            config = copy.deepcopy(model.config)
            own = next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
            config.architectures = [own.__name__]
            if getattr(model, "_auto_class", None):
                from transformers.dynamic_module_utils import custom_object_save

                # It names the class of an instance, and the model's own may be FSDP's.
                custom_object_save(object.__new__(own), folder, config=config)
            config.save_pretrained(folder)
        # Its save_pretrained would refuse some settings that load, such as an unused temperature.
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")
        if processing_class is not None:
            processing_class.save_pretrained(folder)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
