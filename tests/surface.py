"""What users may rely on, read from the code as lines of text, one for each thing."""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import injection
import typer

import baton
from baton import BatonError
from baton.agents import Chat
from baton.controller import DataProtoFuture, Worker

HANDED = injection.handed_classes()
NOT_CONSTRUCTED = (*HANDED, Chat, DataProtoFuture, baton.Rollout)
# These also serve the built-in loops, so only the members that this page names are public.
AS_DOCUMENTED = (baton.Session, baton.Rollout)
SESSION_PAGE = Path(__file__).parents[1] / "docs/session.md"
LEAST = {"model.path": "owner/model", "data.train": "rows.jsonl", "reward.function": "exact"}


def python():
    root, classes = Path(baton.__file__).parent, {cls: cls.__name__ for cls in HANDED}
    for file in root.rglob("*.py"):
        if re.search(r"^__all__\b", file.read_text(encoding="utf-8"), re.MULTILINE):
            parts = file.relative_to(root.parent).with_suffix("").parts
            module = import_module(".".join(parts).removesuffix(".__init__"))
            for name in module.__all__:
                value = getattr(module, name)
                yield f"name {module.__name__}.{name}{_signature(value)}"
                if inspect.isclass(value):
                    classes[value] = value.__name__ if value.__name__ in module.__all__ else name
    for cls, name in classes.items():
        yield from (f"member {name}{member}" for member in _members(cls))
    declaring = Worker._register_dispatch_collect_info  # verl's workers call it
    yield f"member Worker.{declaring.__name__}{_signature(declaring)}"


def _members(cls):
    """From the source, which also shows what `__init__` sets, and not what a test has added."""
    names = set()
    for base in (base for base in cls.__mro__ if base.__module__.startswith("baton")):
        if base is BatonError is not cls:
            yield " is a BatonError"
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for node in tree.body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            names |= {getattr(each, "id", getattr(each, "name", "_")) for each in targets}
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
    if cls in AS_DOCUMENTED:
        shown = re.findall(r"`(?:session\.|Rollout\.)?(\w+)[`(]", SESSION_PAGE.read_text("utf-8"))
        names &= {"__enter__", *shown, *(f"{name}_async" for name in shown)}
    for name in names:
        is_protocol = name in ("__enter__", "__getitem__", "__len__")
        if is_protocol or not name.startswith(("_", "sync_")):
            value = getattr(cls, name, None)
            text = f" = {value.value!r}" if isinstance(value, Enum) else ""
            yield f".{name}{_signature(value) if inspect.isroutine(value) else text}"


def _signature(value):
    is_plain_class = inspect.isclass(value) and (
        issubclass(value, Enum | Exception) or value in NOT_CONSTRUCTED
    )
    if is_plain_class:
        return ""
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in inspect.signature(value).parameters.values()
        if each.name not in ("self", "_ray_trace_ctx")  # Ray adds it to an actor's methods
    ]
    return " async" * inspect.iscoroutinefunction(value) + str(inspect.Signature(parameters))


def _shown(default):
    return ... if default is dataclasses._HAS_DEFAULT_FACTORY else default


def commands():
    group = typer.main.get_command(injection.command_app())
    for name, command in {"": group, **group.commands}.items():
        start = f"command baton {name}".rstrip()
        yield start
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{start} argument {n}: {each.metavar}" for n, each in enumerate(arguments, 1))
        for option in (each for each in command.params if each not in arguments):
            yield from (f"{start} {flag}{' VALUE' * (not option.is_flag)}" for flag in option.opts)


def keys():
    load_config, named = injection.loaded_config, injection.built_in_names()
    for key, field in injection.config_fields().items():
        yield f"key {key} = {'required' if field.is_required() else json.dumps(field.default)}"
        yield from (f"choice {key} {each}" for each in _choices(field.annotation))
    usual = _settings(load_config(LEAST))
    bringing = [
        *(("train", f"recipe={name}") for name in named["recipe"]),
        *(("train", f"algorithm.loss={name}") for name in named["algorithm.loss"]),
        ("train", "algorithm.kl_in=reward"),
        *((command, "model.lora_rank=1") for command in ("train", "sft")),
    ]
    for command, override in bringing:
        for key, value in _settings(load_config(LEAST, [override], command)).items():
            if value != usual[key] and not override.startswith(f"{key}=") and key not in LEAST:
                yield f"default with {command} {override}: {key} = {json.dumps(value)}"
    yield f"default with sft: optim.lr = {load_config(LEAST, command='sft').optim.lr}"


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _settings(config):
    sections = {name: each for name, each in config.model_dump().items() if isinstance(each, dict)}
    return {f"{name}.{key}": each[key] for name, each in sections.items() for key in each}


def built_ins():
    for key, names in injection.built_in_names().items():
        yield from (f"choice {key} {name}" for name in names)
    offered = injection.offered_arguments()
    own_keys = (key for key in injection.config_fields() if key.startswith("algorithm."))
    given = {*offered["an advantage"], *offered["a loss"], "picked", "generator"}
    given |= {key.removeprefix("algorithm.") for key in own_keys}
    for kind, name, function in injection.built_in_formulas():
        for each in inspect.signature(function).parameters.values():
            if each.name not in given:
                default = "" if each.default is each.empty else f" = {each.default!r}"
                yield f"option of the {kind} {name}: {each.name}{default}"
    yield from (f"warning {name}" for name in injection.warning_names())


def arguments():
    for user, names in injection.offered_arguments().items():
        yield from (f"argument of {user}: {name}" for name in names)
