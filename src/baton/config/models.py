"""What can be said of a setting that names a model, without transformers."""

from pathlib import Path

from baton.errors import ConfigError


def is_local(path: str) -> bool:
    """Whether it cannot be a name on the Hub."""
    return Path(path).is_absolute() or path.startswith((".", "~"))


def check_model_folder(key: str, path: str) -> None:
    if is_local(path) and not (Path(path) / "config.json").exists():
        raise ConfigError(
            f"{key} is {path}, but there is no config.json there. Name a folder that "
            "save_pretrained wrote, or a model on the Hub. On a cluster, every node needs it "
            "at that path."
        )
