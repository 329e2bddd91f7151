"""Messages as gpt-oss's chat template takes them."""

from typing import Any

from baton.chat.messages import calls_of, text_of
from baton.errors import DataError
from baton.reasoning import THOUGHT_FIELDS, harmony_fields, harmony_parts, is_harmony
from baton.records import Message

CALL = "<|call|>"
_THEN_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"


def has_channels(tokenizer: Any) -> bool:
    """Whether its template writes an assistant's turn in harmony's channels."""
    return "<|channel|>final" in str(tokenizer.chat_template)


def in_fields(message: Message) -> Message:
    """A message that holds an answer as it was sampled, with the channels taken apart."""
    if message["role"] != "assistant" or not is_harmony(text := text_of(message)):
        return message
    parts = list(harmony_parts(text))
    is_answer = parts[-1].channel == "final" and not any(part.recipient for part in parts)
    return message | harmony_fields(text) if is_answer else message


def for_template(origin: str, message: Message) -> Message:
    """The template prints one call of a turn, and refuses content beside a call's reasoning."""
    if len(calls := calls_of(message)) > 1:
        raise DataError(
            f"{origin}: an assistant turn has {len(calls)} tool calls, but in gpt-oss's format a "
            "call ends the turn. Give each call a turn of its own, followed by its result."
        )
    if not (calls and message.get("thinking") and text_of(message)):
        return message
    both = f"{message['thinking']}{_THEN_PREAMBLE}{text_of(message)}"
    return message | dict.fromkeys(THOUGHT_FIELDS, both) | {"content": ""}
