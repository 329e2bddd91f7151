"""Let `from verl.tools.base_tool import BaseTool` work where verl is not installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SCHEMAS = (
    "OpenAIFunctionPropertySchema",
    "OpenAIFunctionParametersSchema",
    "OpenAIFunctionSchema",
    "OpenAIFunctionToolSchema",
    "ToolResponse",
)
_MODULES = {
    "verl": (),
    "verl.tools": (),
    "verl.tools.base_tool": ("BaseTool", "OpenAIFunctionToolSchema", "ToolResponse"),
    "verl.tools.schemas": _SCHEMAS,
    "verl.tools.function_tool": ("function_tool", "FunctionTool", "FUNCTION_TOOL_REGISTRY"),
    "verl.utils": (),
    "verl.utils.rollout_trace": ("rollout_trace_op",),
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        return ModuleSpec(name, self, is_package=not _MODULES[name])

    def exec_module(self, module: ModuleType) -> None:
        from baton.agents.tools.verl import api

        vars(module).update({name: getattr(api, name) for name in _MODULES[module.__name__]})


@contextmanager
def stand_ins() -> Iterator[None]:
    """Python asks this finder last, so a real verl wins. Nothing of it stays afterwards."""
    finder = _Finder()
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in _MODULES:
            if getattr(sys.modules.get(name), "__loader__", None) is finder:
                del sys.modules[name]
