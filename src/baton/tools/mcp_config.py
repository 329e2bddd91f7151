"""The config of an MCP server, as an `mcpServers` file or an item of `tools.use` gives it."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from pydantic import AliasChoices, Field, ValidationError

from baton.config.sections.values import Section, Text
from baton.errors import ConfigError, suggestion
from baton.support.secrets import hide_known, is_secret

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_FOR_PEOPLE = ("description", "autoApprove", "alwaysAllow")  # what chat programs show or ask


class McpConfig(Section):
    """How to start or reach one server."""

    command: Text | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    cwd: Text | None = None
    url: Text | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    tools: list[Text] | None = Field(None, min_length=1)
    type: (
        Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp"] | None
    ) = Field(None, validation_alias=AliasChoices("type", "transport"))
    disabled: bool = False

    @property
    def label(self) -> str:
        """Its name in messages. It shows `${NAME}`, never the variable's value."""
        return f"the MCP server {self.url or ' '.join([self.command or '', *self.args])}"

    def hidden(self, text: str) -> str:
        """`text` without the values of the entry's variables."""
        names = [name for name, _ in _VARIABLE.findall(self.model_dump_json())]
        return hide_known(text, *(os.environ.get(name, "") for name in names))


def filled(text: str) -> str:
    """`text` with the environment's value for each `${NAME}` or `${NAME:-default}`."""

    def fill(match: re.Match[str]) -> str:
        value = os.environ.get(match[1]) or match[2]
        if value is None:
            raise ConfigError(f"An MCP server reads {match[1]}, which is not set. Export it.")
        return value

    return _VARIABLE.sub(fill, text)


def read_server(held: Any, where: str) -> McpConfig:
    if not isinstance(held, Mapping):
        raise ConfigError(f"{where} is no mapping. Give it a command or a url.")
    try:
        server = McpConfig.model_validate({k: v for k, v in held.items() if k not in _FOR_PEOPLE})
    except ValidationError as error:  # without the value, which may be a secret
        problem, known = error.errors()[0], list(McpConfig.model_fields)
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise ConfigError(
                f"{where} has the unknown key {key}.{suggestion(key, known)} "
                f"The keys are {', '.join(known)}."
            ) from None
        raise ConfigError(f"{where}: {key}: {problem['msg']}.") from None
    if server.disabled:
        return server
    if bool(server.command) == bool(server.url):
        raise ConfigError(f"{where} needs either a command or a url. Give one of them.")
    for key in ("args", "env", "cwd") if server.url else ("headers",):
        if getattr(server, key):
            kind = "url" if server.url else "command"
            raise ConfigError(f"{where} has {key}, which a {kind} does not use. Remove it.")
    _refuse_secrets(server, where)
    return server


def _refuse_secrets(server: McpConfig, where: str) -> None:
    """A config is copied into the run folder and its checkpoints, and gets shared."""
    try:
        url = urlsplit(_VARIABLE.sub("${NAME}", server.url or ""))
    except ValueError as error:
        raise ConfigError(f"{where} has a url that cannot be read: {error}. Correct it.") from None
    options = [arg.partition("=")[::2] for arg in server.args if re.match(r"--[^=]*=", arg)]
    options += [pair for pair in pairwise(server.args) if re.fullmatch(r"--[\w-]+", pair[0])]
    pairs = [*server.env.items(), *server.headers.items(), *options, *parse_qsl(url.query)]
    for name, value in [*pairs, ("password", url.password or "")]:
        if is_secret(name, value) and not _VARIABLE.search(value):
            raise ConfigError(
                f"{where} gives {name} as plain text. Put the secret in an environment variable, "
                "and write ${NAME} in its place."
            )
