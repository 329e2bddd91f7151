"""A function's schema, and the check of a call's arguments, both from its signature."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from transformers.utils.chat_template_utils import parse_google_format_docstring

from baton.errors import ConfigError
from baton.tools.base import Arguments, Failure, Schema, tool_schema
from baton.tools.results import describe

_P = inspect.Parameter
_MAX_PROBLEMS = 5
_FIELD = "baton_parameter_"


class Signature:
    def __init__(
        self, fn: Callable[..., Any], name: str, *, skip: int = 0, schema: Schema | None = None
    ) -> None:
        """`skip` is 1 to leave out a method's `self`. A given `schema` is shown as it is."""
        self.name = name
        inner: Any = fn
        while isinstance(inner, partial):
            inner = inner.func
        fixed = fn.keywords if isinstance(fn, partial) else {}
        doc = inspect.getdoc(inner) or ""
        if not inspect.isroutine(inner):
            inner = inner.__call__
            doc = doc or (inspect.getdoc(inner) if inspect.ismethod(inner) else "") or ""
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ConfigError(f"The tool {name} is a generator. Make it return its result.")
        try:
            every = list(inspect.signature(fn).parameters.values())[skip:]
            self._parameters = [
                p
                for p in every
                if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD) and p.name not in fixed
            ]
            is_open = any(p.kind is _P.VAR_KEYWORD for p in every)
            # Only these, since the return type may be imported for type checkers alone.
            written = {
                p.name: p.annotation for p in self._parameters if p.annotation is not _P.empty
            }
            names = getattr(inspect.unwrap(inner), "__globals__", {})
            holder = SimpleNamespace(__annotations__=written)
            hints = get_type_hints(holder, names, include_extras=True)
            # Under aliases, since pydantic keeps names such as `json` and `_id` for itself.
            fields: dict[str, Any] = {
                f"{_FIELD}{n}": _field(p, hints.get(p.name, Any))
                for n, p in enumerate(self._parameters)
            }
            config = ConfigDict(
                extra="allow" if is_open else "forbid",
                coerce_numbers_to_str=True,
                arbitrary_types_allowed=True,
            )
            self._model = create_model(name, __config__=config, **fields)
            self.schema = schema or _schema(name, doc, self._model.model_json_schema())
        except Exception as error:
            raise ConfigError(
                f"The signature of the tool {name} gives no JSON schema: "
                f"{describe(error).splitlines()[0]:.200}\nGive its parameters types that JSON can "
                "hold, such as str, int, float, bool, list, dict or a pydantic model."
            ) from error

    def call(self, fn: Callable[..., Any], arguments: Arguments) -> Any:
        """Call `fn` with `arguments`, each converted to its parameter's type."""
        try:
            values = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
                for problem in error.errors()[:_MAX_PROBLEMS]
            ]
            text = f"wrong arguments for {self.name}. {'; '.join(problems)}."
            raise Failure("bad_arguments", text) from None
        args, kwargs = [], dict(values.model_extra or {})
        for n, parameter in enumerate(self._parameters):
            value = getattr(values, f"{_FIELD}{n}")
            if parameter.kind is _P.POSITIONAL_ONLY:
                args.append(value)
            elif f"{_FIELD}{n}" in values.model_fields_set or isinstance(
                parameter.default, FieldInfo
            ):
                kwargs[parameter.name] = value
        return fn(*args, **kwargs)

    def job(self, fn: Callable[..., Any], arguments: Arguments) -> Callable[[], Any]:
        """`call`, as a function that is async if `fn` is, and so needs no thread."""

        async def job() -> Any:
            return await self.call(fn, arguments)

        return job if inspect.iscoroutinefunction(fn) else partial(self.call, fn, arguments)


def _field(parameter: inspect.Parameter, hint: Any) -> tuple[Any, Any]:
    default = parameter.default
    if default is None:  # `limit: int = None` is common, and a model may well pass null
        with suppress(TypeError):
            hint = hint | None
    if isinstance(default, FieldInfo):
        return Annotated[hint, default], Field(alias=parameter.name)
    return hint, Field(... if default is _P.empty else default, alias=parameter.name)


def _schema(name: str, doc: str, parameters: dict[str, Any]) -> Schema:
    description, notes, _ = parse_google_format_docstring(doc)
    schema = tool_schema(name, description, parameters)
    for key, shown in schema["function"]["parameters"]["properties"].items():
        if key in (notes or {}):
            shown["description"] = notes[key]
    return schema
