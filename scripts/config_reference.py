"""Write the tables of keys in docs/config.md from the schema. `make docs` runs this."""

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from baton.config import Config
from baton.config.data_values import FromPython
from baton.config.loading import KEYS, SECTIONS
from baton.config.sections.values import Text

PAGE = Path(__file__).parents[1] / "docs/config.md"
MARK = "<!-- `make docs` writes the rest of this page from src/baton/config. -->\n"

_KINDS = {
    FromPython: "stream",
    int: "integer",
    float: "number",
    bool: "boolean",
    str: "text",
    dict: "mapping",
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def page() -> str:
    written, mark, _ = PAGE.read_text(encoding="utf-8").partition(MARK)
    if not mark:
        raise ValueError(f"{PAGE} has lost the line {MARK}")
    parts = [table(Config, "", [key for key in KEYS if "." not in key])]
    for name, section in SECTIONS.items():
        if not section.__doc__:
            raise ValueError(f"The section {name} has no docstring. Say what it is for.")
        parts += [f"### `{name}`", inspect.getdoc(section), table(section, f"{name}.")]
    return written + mark + "".join(f"\n{part}\n" for part in parts)


def table(section: type[BaseModel], prefix: str, names: Sequence[str] = ()) -> str:
    meanings = dict(_docstrings(section))
    rows = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for name in names or section.model_fields:
        field, key = section.model_fields[name], prefix + name
        meaning, _, worked_out = meanings.get(name, "").removesuffix(".").partition(". Default: ")
        if not meaning:
            raise ValueError(f"{key} has no description. Put a docstring below its field.")
        if worked_out and field.default is not None:
            raise ValueError(f"{key} has its default in the schema. Take it out of the docstring.")
        kind = _kind(field.annotation, field.metadata)
        rows.append(f"| `{key}` | {kind} | {worked_out or _default(field)} | {meaning} |")
    return "\n".join(rows)


def _docstrings(section: type) -> Iterator[tuple[str, str]]:
    """pydantic can read these too, but would then parse the source at every start."""
    for pair in pairwise(ast.parse(inspect.getsource(section)).body[0].body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, " ".join(text.split())


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required() or value is None:
        return "required" if field.is_required() else ""
    if isinstance(value, float):
        return re.sub(r"e-0", "e-", f"{value:g}")
    if isinstance(value, str):
        return f"`{value}`"
    return str(value) if type(value) is int else f"`{json.dumps(value)}`"


def _kind(annotation: Any, rules: Sequence[Any] = ()) -> str:
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _kind(parts[0], [*rules, *parts[1:]])
    if origin in (Union, UnionType):
        is_function = any(get_origin(part) is Callable for part in parts)
        left_out = (NoneType, Text) if is_function else (NoneType,)  # that text is its name
        kinds = [_kind(part) for part in parts if part not in left_out]
        return " or ".join(dict.fromkeys(kinds))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in parts)
    if origin is tuple:
        return f"pair, each {_kind(parts[0])}"
    if origin in (list, Callable):
        return "list" if origin is list else "function"
    rules = [each for rule in rules for each in getattr(rule, "metadata", [rule])]
    bounds = [
        f"{sign} {getattr(rule, name):,}"
        for rule in rules
        for name, sign in _BOUNDS.items()
        if hasattr(rule, name)
    ]
    return f"{_KINDS[origin]} {', '.join(bounds)}".strip().replace(f"{2**63:,}", "2⁶³")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
