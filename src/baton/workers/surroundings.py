"""Give a worker the driver's folder, import path and variables, and elsewhere copies of files."""

import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import invalidate_caches
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple, Self

from baton.controller.worker import GROUP_VARIABLES
from baton.device import ACCELERATORS
from baton.errors import ConfigError
from baton.support.callables import COPIES
from baton.support.reaper import Reaper
from baton.workers.user_needs import UserNeeds

_MOST_DATA_BYTES = 32 * 2**20
_OF_RANKS = {*GROUP_VARIABLES, "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
_OF_PROCESS = re.compile(
    "|".join([r"RAY_\w*|\w*_VISIBLE_DEVICES", *(kind.visible_devices for kind in ACCELERATORS)])
)
_OF_MACHINE = re.compile(
    r"(LD|DYLD|SSH|XDG|SLURM|KUBERNETES|CONDA|GLOO|[NH]CCL|SSL)_\w*|\w*_(HOME|CACHE|PROXY|proxy)"
    r"|PYTHON\w*|PATH|HOME|HOSTNAME|USER|LOGNAME|SHELL|(OLD)?PWD|TMPDIR|VIRTUAL_ENV|_"
)


class _File(NamedTuple):
    real: Path  # without links
    content: bytes
    mode: int
    is_code: bool  # then a node's own must be the same. Data may be written to


@dataclass(frozen=True, slots=True, kw_only=True)
class Surroundings:
    """It holds secrets, so it travels only as an argument of a call, which Ray shows nowhere."""

    is_drivers_node: bool
    folder: Path
    import_path: Sequence[Path]
    variables: Mapping[str, str] = field(repr=False)
    files: Mapping[Path, _File] = field(default_factory=dict, repr=False)
    fixed: Sequence[Path] = ()  # files that a node must have itself
    packages: Sequence[str] = ()  # the same
    graders: Mapping[str, str | None] = field(default_factory=dict)  # with their versions

    @classmethod
    def on_drivers_node(cls) -> Self:
        return cls(
            is_drivers_node=True,
            folder=Path.cwd(),
            import_path=[Path(entry).absolute() for entry in sys.path],
            variables=_variables(),
        )

    @classmethod
    def elsewhere(cls, needs: UserNeeds) -> Self:
        """Of the variables, those that the code names, or that bear an imported package's name."""
        files, fixed, room = {}, needs.fixed - needs.code, _MOST_DATA_BYTES
        for path in (*sorted(needs.code), *sorted(needs.data - needs.code)):
            with suppress(OSError):  # loading it says what is wrong
                status, is_code = path.stat(), path in needs.code
                if is_code or status.st_size <= room:
                    files[path] = _File(path.resolve(), path.read_bytes(), status.st_mode, is_code)
                    room -= 0 if is_code else status.st_size
                else:
                    fixed.add(path)
        prefixes = tuple(f"{name.upper()}_" for name in needs.packages - sys.stdlib_module_names)
        variables = {
            name: value
            for name, value in _variables().items()
            if (name in needs.words or name.startswith(prefixes))
            and not _OF_MACHINE.fullmatch(name)
        }
        entries = [Path(entry).absolute() for entry in sys.path]
        # A package that is installed as editable may have its folder on no path.
        tops = [path.parents[1] for path in files if path.name == "__init__.py"]
        entries += [folder for folder in tops if folder / "__init__.py" not in files]
        return cls(
            is_drivers_node=False,
            folder=Path.cwd(),
            import_path=[e for e in entries if any(path.is_relative_to(e) for path in files)],
            variables=variables,
            files=files,
            fixed=sorted(fixed),
            packages=sorted(filter(_is_importable, needs.packages)),
            graders={name: _version(name) for name in sorted(needs.graders) if _version(name)},
        )

    def enter(self, stack: ExitStack) -> None:
        """Change this process for good. Copies last until `stack` is closed or the process dies."""
        unwanted = _OF_RANKS | ({*_variables()} if self.is_drivers_node else set())
        # Ray has given it one thread, and the driver may have all the cores.
        for name in unwanted - {*self.variables, "OMP_NUM_THREADS"}:
            os.environ.pop(name, None)
        os.environ.update(self.variables)
        if missing := next((path for path in self.fixed if not path.exists()), None):
            raise ConfigError(
                f"Your reward, agent or tool names the file {missing}, which this node lacks. A "
                f"data file is copied only by a relative path, and up to {_MOST_DATA_BYTES >> 20} "
                "MiB in all."
            )
        stale = [path for path, file in self.files.items() if not _is_there(path, file)]
        folder, entries = self.folder, list(self.import_path)
        if stale:
            root = self._copied(stack)
            if not folder.is_dir() or any(path.is_relative_to(folder) for path in stale):
                (folder := _within(root, folder)).mkdir(parents=True, exist_ok=True)
            copied = (e for e in entries if any(path.is_relative_to(e) for path in stale))
            entries = [*(_within(root, entry) for entry in copied), *entries]
        if folder.is_dir():
            os.chdir(folder)
        sys.path[:] = dict.fromkeys([*map(str, entries), *sys.path])
        invalidate_caches()

    def check_packages(self) -> None:
        """An import inside a reward would fail only at its calls, which get the lowest score."""
        if missing := [name for name in self.packages if not _is_importable(name)]:
            raise ConfigError(
                f"Your reward, agent or tool imports {', '.join(missing)}, which this node lacks."
            )
        for name, wanted in self.graders.items():
            if (found := _version(name)) != wanted:
                raise ConfigError(
                    f"The reward uses {name}, of which the driver has {wanted} and this node "
                    f"{found or 'none'}. Install the same on both."
                )

    def _copied(self, stack: ExitStack) -> Path:
        """A private folder in which each file lies at its path on the driver's node."""
        root = Path(tempfile.mkdtemp(prefix="baton-files-")).resolve()
        stack.callback(Reaper(root).close)
        links = {path: path for path in self.fixed}
        for path, file in self.files.items():
            if not file.is_code and path.exists():
                links[path] = path
                continue
            (copy := _within(root, file.real)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.content)
            copy.chmod(0o600 | file.mode & 0o100)
            links[path] = copy
        for path, target in links.items():
            if not (link := _within(root, path)).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        os.environ[COPIES] = str(root)
        return root


def _variables() -> dict[str, str]:
    return {n: v for n, v in os.environ.items() if not (n in _OF_RANKS or _OF_PROCESS.fullmatch(n))}


def _is_importable(package: str) -> bool:
    with suppress(ImportError, ValueError):
        return any(finder.find_spec(package, None) for finder in sys.meta_path)
    return False


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def _within(root: Path, path: Path) -> Path:
    return root.joinpath(*path.parts[1:])


def _is_there(path: Path, file: _File) -> bool:
    with suppress(OSError):
        return path.read_bytes() == file.content if file.is_code else path.exists()
    return False
