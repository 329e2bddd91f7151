"""Tell from an agent's code, before any weights load, that it rewards turns or has roles."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

_CALLS = {
    f"{handle}.{method}" for handle in ("chat", "endpoint") for method in ("reward", "as_role")
}


def credit_call(function: Callable[..., Any]) -> str | None:
    """The first such call in the function's own text. Its episodes show any that is elsewhere."""
    while isinstance(function, partial):
        function = function.func
    own = function if inspect.isroutine(function) else type(function).__call__
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(own)))
    except (OSError, TypeError, SyntaxError):
        return None
    called = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return next((name for name in called if name in _CALLS), None)
