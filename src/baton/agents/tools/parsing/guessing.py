"""Find a model's format: have its chat template write a call, and see which format reads it."""

import json
from contextlib import suppress
from typing import Any

from baton.agents.tools.parsing.formats import FORMATS
from baton.agents.tools.schemas import tool_schema

_QUESTION = "baton asks"
_CALL = {"name": "baton_probe", "arguments": {"city": "Oslo"}}
_SCHEMA = tool_schema(
    "baton_probe",
    "A probe.",
    {"properties": {"city": {"type": "string", "description": "A city."}}},
)


def written_call(tokenizer: Any) -> str | None:
    """How the template writes the probe, from the question on. None if it writes no calls."""
    for arguments in (_CALL["arguments"], json.dumps(_CALL["arguments"])):
        function = _CALL | {"arguments": arguments}
        call = {"id": "probe0001", "type": "function", "function": function}
        messages = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        with suppress(Exception):  # a template is the model's own program, and may refuse this
            whole = tokenizer.apply_chat_template(messages, tools=[_SCHEMA], tokenize=False)
            turn = whole.rpartition(_QUESTION)[2]
            return turn if "Oslo" in turn else None
    return None


def format_of(turn: str, eos_token: str | None) -> str | None:
    # A sampled turn has neither the header before it nor the token that ends it.
    bare = turn.rpartition("<|end_header_id|>")[2].partition("<|eot_id|>")[0]
    bare = bare.rstrip().removesuffix(eos_token or "")
    for name, read in FORMATS.items():
        if read(bare, [_SCHEMA]).get("tool_calls") == [_CALL]:
            return name
    return None
