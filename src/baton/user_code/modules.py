"""Find the files of modules without importing them, and tell the user's from libraries."""

import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path


def find_in(module: str, folders: Iterable[Path]) -> list[Path]:
    """The files that importing it runs: those of its packages, and last its own."""
    parts = module.split(".")
    for folder in folders:
        stems = [folder.joinpath(*parts[: n + 1]) for n in range(len(parts))]
        for path in (stems[-1] / "__init__.py", Path(f"{stems[-1]}.py")):
            if path.is_file():
                packages = (stem / "__init__.py" for stem in stems[:-1])
                return [*filter(Path.is_file, packages), path]
    return []


def homes(module: str) -> list[Path]:
    """The folders that this process would import it from."""
    for finder in sys.meta_path:
        with suppress(Exception):  # finders are anyone's
            if spec := finder.find_spec(module.partition(".")[0], None):
                places = spec.submodule_search_locations or [spec.origin or ""]
                return [Path(place).parent for place in places if Path(place).is_absolute()]
    return [Path.cwd()]


@cache
def is_library(folder: Path) -> bool:
    """Whether what lies in or below it was installed, and is not edited."""
    usual = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    if any(folder.resolve().is_relative_to(Path(home).resolve()) for home in usual):
        return True
    return any(top_folder(folder).glob("*.dist-info"))


def top_folder(folder: Path) -> Path:
    """The one above the package that it is in."""
    return next(each for each in (folder, *folder.parents) if not (each / "__init__.py").exists())


def own_file(module: object) -> Path | None:
    """Of a module that is the user's."""
    file = Path(getattr(module, "__file__", None) or "")
    is_batons = getattr(module, "__name__", "").partition(".")[0] == "baton"
    return None if is_batons or file.suffix != ".py" or is_library(file.parent) else file
