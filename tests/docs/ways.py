"""What can be done with an example. Each way works in the present folder."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import injection
import pytest
import typer
import yaml
from typer.testing import CliRunner


def command(*arguments):
    """It must succeed. A run that it makes is removed, or the next example would resume it."""
    before = set(Path("runs").glob("*/"))
    done = CliRunner().invoke(injection.command_app(), list(arguments), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert not re.search(r"no effect|rewards failed", done.output), done.output
    for made in set(Path("runs").glob("*/")) - before:
        shutil.rmtree(made)
    return done.output


def run(example, *more, **names):
    """As it is written, with `more` arguments for a command, or `names` for a script."""
    assert not re.search(r"://|address", example.text), "It would reach out. Give it a way."
    if example.file:
        Path(example.file).write_text(example.text)
    elif example.kind == "command":
        command(*example.arguments, *more)
    elif example.kind == "yaml":
        command("train", saved(example), *more)
    else:
        assert example.kind == "python", "Give it a way."
        last = ast.parse(example.text).body[-1]
        assert not hasattr(last, "decorator_list"), "Nothing calls it. Name its file, and use that."
        with redirect_stdout(StringIO()) as printed:
            runpy.run_path(saved(example), names, "__main__")
        return printed.getvalue()


def in_own_process(example):
    done = subprocess.run([sys.executable, saved(example)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def load(example):
    """All but the run: a command's arguments and config are read, and code is compiled."""
    if example.kind == "python":
        compile(example.text, str(example), "exec")
        return
    name, *arguments = example.arguments
    if name in ("train", "sft", "dpo", "eval", "verl"):
        with pytest.MonkeyPatch.context() as patch:
            launches = injection.record_launches(patch)
            command(name, *arguments)
        assert len(launches) == 1
    else:
        subcommand(name).make_context(name, arguments)


def usage(example):
    """A synopsis names only options that the command has."""
    options = {option for each in subcommand(example.arguments[0]).params for option in each.opts}
    assert set(re.findall(r"--[\w-]+", example.text)) <= options


def subcommand(name):
    return typer.main.get_command(injection.command_app()).commands[name]


def saved(example):
    path = Path({"python": "example.py", "json": "example.jsonl"}.get(example.kind, "example.yaml"))
    path.write_text(example.text)
    return str(path)


def over_run_yaml(settings):
    """A whole config, from a part of one."""
    whole = yaml.safe_load(Path("run.yaml").read_text()) | settings
    Path("example.yaml").write_text(yaml.safe_dump(whole))
    return "example.yaml"
