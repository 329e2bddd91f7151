"""`data.prompt_template`: a prompt from a row's columns, by the user's Jinja."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.choices import LIST_KEYS, unpacked
from baton.data.rows import Row
from baton.data.text import read_text
from baton.errors import ConfigError, DataError, suggestion


class PromptTemplate:
    def __init__(self, setting: str) -> None:
        jinja = ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=is_jinja(setting),  # editors end a file with one
            finalize=_printed,
        )
        jinja.filters["fromjson"] = lambda v: json.loads(v) if isinstance(v, str) else v
        if not is_jinja(setting) and (found := re.search(r"\{(\w+)\}", setting)):
            raise ConfigError(
                f"data.prompt_template has {found[0]}, but it is Jinja: write {{{{ {found[1]} }}}}."
            )
        text = load_jinja(setting, "data.prompt_template")
        try:
            tree = jinja.parse(text)
            self._variables = jinja2.meta.find_undeclared_variables(tree)
            self._template = jinja.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"data.prompt_template is not valid Jinja at line {error.lineno} "
                f"({error.message}). Correct it, or put literal braces in "
                "{% raw %}...{% endraw %}."
            ) from None
        if not self._variables:
            raise ConfigError(
                "data.prompt_template names no column, so all prompts would be the same. Name one "
                "as in {{ question }}."
            )
        by_row = re.findall(r"""\brow(?:\.(\w+)|(?:\[|\.get\()\s*["']([^"']+))""", text)
        names = {*self._variables, *(a or b for a, b in by_row)}
        self.columns = frozenset(name.casefold() for name in names)

    def render(self, row: Row) -> str:
        columns = {
            name: unpacked(value) if name.casefold() in LIST_KEYS else value
            for name, value in row.columns.items()
        }
        any_case = {name.casefold(): value for name, value in columns.items()}
        named = {v: any_case[v.casefold()] for v in self._variables if v.casefold() in any_case}
        try:
            return self._template.render({"row": columns} | named | columns)
        except Exception as error:  # a template is a program, and may raise anything
            lacking = re.match(r"'(\w+)' is undefined", str(error))
            raise DataError(
                f"{row.origin}: data.prompt_template cannot be filled in: {error!s:.200}."
                f"{suggestion(lacking[1], columns) if lacking else ''} The row's columns are "
                f"{', '.join(columns):.400}. Change the template or the row."
            ) from None


def is_jinja(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


def load_jinja(setting: str, key: str) -> str:
    """`setting` is a template, or the path of one."""
    if is_jinja(setting):
        return setting
    try:
        return read_text(Path(setting).expanduser())
    except OSError as error:
        raise ConfigError(
            f"{key} is {setting!r}, which is not Jinja text and cannot be read as a file "
            f"({error.strerror}). Give the path of a Jinja file, or the template itself."
        ) from None


def _printed(value: Any) -> Any:
    """An empty cell prints as nothing, whichever way its file has stored it."""
    return "" if value is None or (isinstance(value, float) and value != value) else value
