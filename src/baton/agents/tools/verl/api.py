"""The names that verl's tools import, for a machine without verl. They behave as its do."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, Field
from transformers.utils import get_json_schema


# verl drops every other key of a schema, `items` among them. So do these, and prompts stay equal.
class OpenAIFunctionPropertySchema(BaseModel):
    type: str | list[str]
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(BaseModel):
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = Field(default_factory=list)


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(
        type="object", properties={}
    )
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    tool_schema: Any = None

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no tool_schema, and get_openai_tool_schema gives none")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no execute")

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


class FunctionTool(NamedTuple):
    name: str
    fn: Callable[..., Any]
    tool_schema: OpenAIFunctionToolSchema


# By module too, since one process may load several runs' files.
FUNCTION_TOOL_REGISTRY: dict[tuple[str, str, str], FunctionTool] = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        called = name if isinstance(name, str) else fn.__name__
        shown = schema
        if shown is None:
            shown = get_json_schema(fn)
            shown["function"]["name"] = called
        entry = FunctionTool(called, fn, OpenAIFunctionToolSchema.model_validate(shown))
        FUNCTION_TOOL_REGISTRY[fn.__module__, fn.__qualname__, called] = entry
        return fn

    return register(name) if callable(name) else register


def rollout_trace_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn
