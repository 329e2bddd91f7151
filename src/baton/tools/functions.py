"""Python functions and classes as tools, with schemas and checks from their signatures."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from transformers.utils.chat_template_utils import parse_google_format_docstring

from baton.errors import AgentError, ConfigError, DataError, suggestion
from baton.records import Prompt
from baton.support.aio import Job, SerialThread
from baton.support.plugins import Parameters
from baton.tools import base
from baton.tools.base import Arguments, CallTool, ToolError, ToolResult, ToolSchema, ToolSource
from baton.tools.executor import Then, ToolExecutor
from baton.tools.images import kind_of_media

_HOOKS = ("reset", "close")
_MAX_PROBLEMS = 5
_FIELD = "baton_parameter_"  # pydantic keeps names such as `json` and `_id` for itself


def _shown(value: Any) -> str:
    """What `value` is, if it is meant for the model."""
    if isinstance(value, str):
        return value and "text"
    items = value if isinstance(value, list | tuple) else [value]
    return "an image" if "image" in map(kind_of_media, items) else ""


class FunctionSource(ToolSource):
    """A function as a tool. `read` makes the result from what it returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        origin: str,
        executor: ToolExecutor,
        read: Callable[[Any], ToolResult] = base.as_result,
        schema: ToolSchema | None = None,
    ) -> None:
        self._fn, self._executor, self._read = fn, executor, read
        self._signature = _Signature(fn, name, schema=schema)
        self.origin, self.schemas = origin, [self._signature.schema]

    async def call(self, name: str, arguments: Arguments) -> ToolResult:
        return await self._executor.call(self._signature.job(self._fn, arguments), self._read)


class ClassSource(ToolSource):
    """A class, or a `partial` of one, whose public methods are tools. Each episode has an instance.

    An instance's plain methods share one thread, as a database connection or a browser may require.
    """

    def __init__(self, make: Callable[..., Any], origin: str, executor: ToolExecutor) -> None:
        self._make, self.origin, self._executor = make, origin, executor
        kind: Any = make.func if isinstance(make, partial) else make
        self._signatures: dict[str, _Signature] = {}
        for name in dict.fromkeys(name for parent in kind.__mro__ for name in vars(parent)):
            raw = inspect.getattr_static(kind, name)
            is_public = not name.startswith("_") and name not in _HOOKS
            if is_public and inspect.isfunction(inspect.unwrap(raw)):
                skip = int(not isinstance(raw, staticmethod | classmethod))
                self._signatures[name] = _Signature(getattr(kind, name), name, skip=skip)
        if not self._signatures:
            raise ConfigError(
                f"tools.use has the class {origin}, which has no public method besides reset and "
                "close. Give it a method for each tool."
            )
        self.schemas = [signature.schema for signature in self._signatures.values()]
        self._wanted = {"__init__": Parameters.of(make)}
        if hasattr(kind, "reset"):
            self._wanted["reset"] = Parameters.of(kind.reset, skip=1)
        self.columns = tuple(n for p in self._wanted.values() for n in p.names if n not in p.fixed)

    def check(self, prompt: Prompt) -> None:
        for hook in self._wanted:
            self._given(hook, prompt)

    @asynccontextmanager
    async def open(self, prompt: Prompt) -> AsyncIterator[CallTool]:
        thread, made = SerialThread(), list[Any]()
        order = asyncio.Lock()  # calls change state, so they keep the model's order

        def make() -> None:  # from copies, since the episodes of a group have one row
            made.append(self._make(**self._copies("__init__", prompt)))

        def close() -> Any:
            return made[0].close() if made and hasattr(made[0], "close") else None

        async def run(job: Job, then: Then) -> Any:
            nonlocal thread
            try:
                return await self._executor.call(job, then, thread)
            except (ToolError, asyncio.CancelledError) as error:
                if not isinstance(error, ToolError) or error.kind == "timeouts":
                    thread.close()  # it may never come back, and `close` may be what frees it
                    thread = SerialThread()
                raise

        async def call(name: str, arguments: Arguments) -> ToolResult:
            async with order:
                job = self._signatures[name].job(getattr(made[0], name), arguments)
                return await run(job, base.as_result)

        try:
            with base.starting(self.origin, prompt):
                await self._executor.call(make, bool, thread, interrupt=False)
                if reset := getattr(made[0], "reset", None):
                    job = partial(reset, **self._copies("reset", prompt))
                    if kind := await run(job, _shown):
                        raise AgentError(
                            f"reset of {self.origin} returned {kind}, which the model would never "
                            "see. Put that in the row's prompt, and return None."
                        )
            yield call
        finally:  # in the thread's order, so it also closes one whose constructor is still running
            await self._executor.clean_up(close, f"close of {self.origin}", thread)

    def _copies(self, hook: str, prompt: Prompt) -> Arguments:
        return base.with_pixels(deepcopy(self._given(hook, prompt)), self._wanted[hook])

    def _given(self, hook: str, prompt: Prompt) -> Arguments:
        """The values of the row that `hook` names. An empty cell leaves a default as it is."""
        row = base.offered_by(prompt, wanted := self._wanted[hook])
        values = wanted.bind(row, any_case=True)
        if name := wanted.missing(values):
            raise DataError(
                f"{prompt.origin} has no column {name}, which {hook} of {self.origin} takes."
                f"{suggestion(name, row)} Add the column, or give the parameter a default."
            )
        empty = [n for n in wanted.names if n not in wanted.required and values.get(n) is None]
        return {n: value for n, value in values.items() if n not in (*empty, *wanted.fixed)}


class _Signature:
    """A function's schema, and the conversion of a call's arguments to its parameters' types."""

    def __init__(
        self, fn: Callable[..., Any], name: str, *, skip: int = 0, schema: ToolSchema | None = None
    ) -> None:
        """`skip` is 1 to leave out a method's `self`. A given `schema` is shown as it is."""
        self._name = name
        inner: Any = fn
        while isinstance(inner, partial):
            inner = inner.func
        doc = inspect.getdoc(inner) or ""
        if not inspect.isroutine(inner):
            inner = inner.__call__
            doc = doc or (inspect.getdoc(inner) if inspect.ismethod(inner) else "") or ""
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ConfigError(f"The tool {name} is a generator. Make it return its result.")
        try:
            wanted, every = Parameters.of(fn, skip), inspect.signature(fn).parameters
            own = [every[each] for each in wanted.names if each not in wanted.fixed]
            self._parameters = {f"{_FIELD}{n}": p for n, p in enumerate(own)}
            # Only these, since the return type may be imported for type checkers alone.
            written = {p.name: p.annotation for p in own if p.annotation is not p.empty}
            names = getattr(inspect.unwrap(inner), "__globals__", {})
            holder = SimpleNamespace(__annotations__=written)
            hints = get_type_hints(holder, names, include_extras=True)
            fields = {key: _field(p, hints.get(p.name, Any)) for key, p in self._parameters.items()}
            config = ConfigDict(
                extra="allow" if wanted.takes_any else "forbid",
                coerce_numbers_to_str=True,
                arbitrary_types_allowed=True,
            )
            self._model = create_model(name, __config__=config, **fields)
            self.schema = schema or _schema(name, doc, self._model.model_json_schema())
        except Exception as error:
            raise ConfigError(
                f"The signature of the tool {name} gives no JSON schema: "
                f"{base.describe(error).splitlines()[0]:.200}\nGive its parameters types that JSON "
                "can hold, such as str, int, float, bool, list, dict or a pydantic model."
            ) from error

    def job(self, fn: Callable[..., Any], arguments: Arguments) -> Job:
        """The call of `fn`, as a function that is async if `fn` is, and so needs no thread."""

        async def job() -> Any:
            return await self._call(fn, arguments)

        return job if inspect.iscoroutinefunction(fn) else partial(self._call, fn, arguments)

    def _call(self, fn: Callable[..., Any], arguments: Arguments) -> Any:
        try:
            values = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
            text = f"wrong arguments for {self._name}. {'; '.join(problems[:_MAX_PROBLEMS])}."
            raise ToolError("bad_arguments", text) from None
        args, kwargs = [], dict(values.model_extra or {})
        for key, parameter in self._parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(getattr(values, key))
            elif key in values.model_fields_set or isinstance(parameter.default, FieldInfo):
                kwargs[parameter.name] = getattr(values, key)
        return fn(*args, **kwargs)


def _field(parameter: inspect.Parameter, hint: Any) -> Any:
    default = parameter.default
    if default is None:  # `limit: int = None` is common, and a model may well pass null
        with suppress(TypeError):
            hint = hint | None
    if isinstance(default, FieldInfo):
        return Annotated[hint, default], Field(alias=parameter.name)
    return hint, Field(... if default is parameter.empty else default, alias=parameter.name)


def _schema(name: str, doc: str, parameters: dict[str, Any]) -> ToolSchema:
    description, notes, _ = parse_google_format_docstring(doc)
    schema = base.tool_schema(name, description, parameters)
    for key, shown in schema["function"]["parameters"]["properties"].items():
        if key in (notes or {}):
            shown["description"] = notes[key]
    return schema
