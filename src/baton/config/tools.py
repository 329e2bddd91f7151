"""The tools that an agent's model may call."""

from typing import Any, Literal

from baton.config.fields import Count, CountOrZero, Function, Positive, Section, Text


class ToolsConfig(Section):
    """What the model may call. See [Tools](tools.md)."""

    use: Function | dict[str, Any] | list[Function | dict[str, Any]] | None = None
    """Functions, classes, verl's tool files or MCP servers: one, or a list."""
    format: Text = "auto"
    """How the model [writes a call](tools.md#formats)."""
    timeout_s: Positive = 60.0
    """For each call, and for starting or closing a tool."""
    max_calls: Count = 8
    """How many calls of one turn run."""
    max_result_chars: Count = 4000
    """How much of a result is kept."""
    truncate: Literal["left", "middle", "right"] = "middle"
    """The part of a longer result that is lost."""
    retries: CountOrZero = 3
    """Further tries after an [outage](tools.md#outages)."""
