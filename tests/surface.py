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

import typer

import baton
from baton.agents import Chat
from baton.agents import registry as roster
from baton.agents.registry import Agent
from baton.algorithms.advantages import ADVANTAGES
from baton.algorithms.losses import LOSSES, PICKERS
from baton.cli.commands import app
from baton.compat import scorers
from baton.config import Config, load_config
from baton.config.loading import KEYS, RECIPES, SECTIONS
from baton.controller import DataProtoFuture, Worker
from baton.controller.proto import DataProtoItem
from baton.errors import BatonError
from baton.learner.objective import LOSS_ARGUMENTS
from baton.loops.advantages import ADVANTAGE_ARGUMENTS
from baton.records import Prompt, Reply, Request
from baton.rewards.arguments import row_arguments
from baton.rewards.builtin import BUILTIN_REWARDS
from baton.rewards.calls import LoadedReward
from baton.rewards.judge import Rubric
from baton.sampler import engines
from baton.sampler.interface import EngineSettings, InferenceEngine
from baton.sync import config as sync
from baton.tools import formats, parser
from baton.tools.endpoint.server import Endpoint
from baton.tracking import health
from baton.tracking.trackers import choice, function

# Users' code is given these, or implements them, and neither imports nor constructs them.
HANDED = (DataProtoItem, Endpoint, EngineSettings, InferenceEngine, Reply, Request)
NOT_CONSTRUCTED = (*HANDED, Chat, DataProtoFuture)
LEAST = {"model.path": "owner/model", "data.train": "rows.jsonl", "reward.function": "exact"}


def python():
    root, classes = Path(baton.__file__).parent, dict.fromkeys(HANDED)
    for file in root.rglob("*.py"):
        if re.search(r"^__all__\b", file.read_text(encoding="utf-8"), re.MULTILINE):
            parts = file.relative_to(root.parent).with_suffix("").parts
            module = import_module(".".join(parts).removesuffix(".__init__"))
            for name in module.__all__:
                value = getattr(module, name)
                yield f"name {module.__name__}.{name}{_signature(value)}"
                classes |= {value: None} if inspect.isclass(value) else {}
    for cls in classes:
        yield from (f"member {cls.__name__}{member}" for member in _members(cls))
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
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        start = f"command baton {name}".rstrip()
        yield start
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{start} argument {n}: {each.metavar}" for n, each in enumerate(arguments, 1))
        for option in (each for each in command.params if each not in arguments):
            yield from (f"{start} {flag}{' VALUE' * (not option.is_flag)}" for flag in option.opts)


def keys():
    for key in KEYS:
        section, _, name = key.rpartition(".")
        field = SECTIONS.get(section, Config).model_fields[name]
        yield f"key {key} = {'required' if field.is_required() else json.dumps(field.default)}"
        yield from (f"choice {key} {each}" for each in _choices(field.annotation))
    usual = _settings(load_config(LEAST))
    bringing = [
        *(("train", f"recipe={name}") for name in RECIPES),
        *(("train", f"algorithm.loss={name}") for name in LOSSES),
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
    nested = config.model_dump()
    return {f"{name}.{key}": value for name in SECTIONS for key, value in nested[name].items()}


def built_ins():
    named = {
        "recipe": RECIPES,
        "reward.function": [*BUILTIN_REWARDS, scorers.BUILT_IN],
        "algorithm.advantage": ADVANTAGES,
        "algorithm.loss": LOSSES,
        "rollout.agent": roster._BUILT_IN,
        "rollout.engine": ["native", *engines._PACKAGES],
        "tools.format": formats.FORMATS,
        "sync.backend": sync._ENGINES,
        "sync.engine_kwargs.BACKEND": sync._COMMON_OPTIONS,
        "tracking.backends": choice.BUILTINS,
    }
    for key, names in named.items():
        yield from (f"choice {key} {name}" for name in names)
    given = {*ADVANTAGE_ARGUMENTS, *LOSS_ARGUMENTS, *SECTIONS["algorithm"].model_fields}
    for key, functions in (("advantage", ADVANTAGES), ("loss", LOSSES)):
        for name, own in functions.items():
            for part in filter(None, (own, PICKERS.get(own))):
                for each in inspect.signature(part).parameters.values():
                    if each.name not in (*given, "picked", "generator"):
                        default = "" if each.default is each.empty else f" = {each.default!r}"
                        yield f"option of the {key} {name}: {each.name}{default}"
    yield from (f"warning {name}" for name in health._CHECKS)


def arguments():
    """Where there is no table of them, the error for an unknown one lists them."""
    row = Prompt(0, "a row", "Say 1.", (1,), answer="1")

    def of_reward(reward):
        return _on_offer(lambda: row_arguments(LoadedReward(reward, {}).signature, row, ()))

    offered = {
        "a reward": of_reward(lambda unknown: 0),
        "verl's reward": of_reward(lambda solution_str, unknown: 0),
        "TRL's reward": of_reward(lambda completions, unknown: 0),
        "an agent": _on_offer(lambda: Agent(lambda endpoint, unknown: 0, "own").check(row)),
        "judge.prompt": _on_offer(lambda: Rubric("{{ unknown }}").question(row, [])),
        "an advantage": ADVANTAGE_ARGUMENTS,
        "a loss": LOSS_ARGUMENTS,
        "a tool format": parser._GIVEN,
        "a tracker": function.OFFERED,
    }
    for user, names in offered.items():
        yield from (f"argument of {user}: {name}" for name in names)


def _on_offer(call):
    try:
        call()
    except BatonError as error:
        return re.search(r"(?:offer are:|offers) ([\w, ]+)\.", str(error))[1].split(", ")
    raise AssertionError("An unknown argument was accepted.")
