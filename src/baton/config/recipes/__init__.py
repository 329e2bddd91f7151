"""The recipes that ship with baton: the settings of a known algorithm, under its name."""

from pathlib import Path
from typing import Any

from baton.config import yaml_io
from baton.errors import ConfigError, suggestion

_FOLDER = Path(__file__).parent
RECIPES = sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def read_recipe(name: object) -> dict[str, Any]:
    if name not in RECIPES:
        nearest = suggestion(str(name).lower().replace("++", "_plus_plus"), RECIPES)
        raise ConfigError(
            f"recipe is {name}, which is none of baton's.{nearest} Choose from "
            f"{', '.join(RECIPES)}."
        )
    return yaml_io.parse((_FOLDER / f"{name}.yaml").read_bytes(), f"The recipe {name}")
