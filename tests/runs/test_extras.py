"""The command that a message gives for a missing extra."""

import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import baton

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_nothing_tells_anyone_to_fetch_baton_by_name():
    files = [
        *Path(baton.__file__).parent.rglob("*.py"),
        *ROOT.glob("docs/*.md"),
        ROOT / "README.md",
    ]
    by_name = re.compile(r"baton(-rl)?\[|install\W+baton")
    assert not [path.name for path in files if by_name.search(path.read_text())]


@pytest.mark.parametrize("extra", EXTRAS)
def test_command_names_the_extras_requirements(extra):
    from baton.support.plugins import extra_command

    words = shlex.split(extra_command(extra))
    named = words[max(words.index("install"), words.index(sys.executable)) + 1 :]
    assert set(map(Requirement, named)) == set(map(Requirement, EXTRAS[extra]))


@pytest.mark.slow
def test_printed_command_installs_into_the_environment_that_printed_it(tmp_path, monkeypatch):
    """The index is a folder with two empty wheels: baton's metadata, and the extra's package."""

    def wheel(name, version, *lines):
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as archive:
            head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            archive.writestr(f"{info}/METADATA", "\n".join([*head, *lines, ""]))
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr(f"{info}/RECORD", "")

    wheel("nixl", "1.5")
    wheel("baton_rl", "0.1", "Provides-Extra: nixl", "Requires-Dist: nixl>=1.5; extra == 'nixl'")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(baton.__file__).parents[1]))
    python = (venv := tmp_path / "my venv") / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([python, "-m", "pip", "install", *tmp_path.glob("baton*.whl")], check=True)
    program = "from baton.support.plugins import extra_command; print(extra_command('nixl'))"
    subprocess.run(subprocess.check_output([python, "-c", program]), shell=True, check=True)
    assert list(venv.glob("lib/*/site-packages/nixl-1.5.dist-info"))
