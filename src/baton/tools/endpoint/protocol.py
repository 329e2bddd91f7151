"""OpenAI's chat completions protocol: requests, messages, responses and errors.

`_from_openai` and `_to_openai` undo each other, so an episode recognises its own turn when a client
sends it back, and can go on from the sampled tokens.
"""

import json
import time
from collections.abc import Callable, Iterator
from secrets import token_hex
from typing import Annotated, Any, NamedTuple

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from baton.errors import AgentError
from baton.images import ImageRef
from baton.records import Message, Reply, StopReason

Json = dict[str, Any]
ReadImage = Callable[[str, str], ImageRef]  # from a data URL, and its place for errors

_ROLES = ("system", "user", "assistant", "tool")
_SDK_FIELDS = ("annotations", "parsed")  # what the client's own classes add to a reply
_FOR_THINKING = ("reasoning", "reasoning_content")  # where clients look for it
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"} | {
    f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")
}
# These concern a provider's billing, storage or speed, and never the reply.
_HARMLESS = {"metadata", "prediction", "safety_identifier", "service_tier", "store", "user"} | {
    f"prompt_cache_{part}" for part in ("key", "options", "retention")
}
_UNCONSTRAINED = (
    "the policy must sample freely to be trained. Ask for the form in the prompt, and check the "
    "reply in the agent"
)
# For each field: the values that are served besides null, then why no other is, and the fix.
_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "a request gives one turn. Send a request for each, or raise rollout.group_size"),
    "tool_choice": (("auto", "none"), "a call cannot be forced. Use auto, and ask in the prompt"),
    "response_format": (({"type": "text"}, {"type": "json_object"}), _UNCONSTRAINED),
    "logit_bias": (({},), _UNCONSTRAINED),
    "structured_outputs": ((), _UNCONSTRAINED),
    **{f"guided_{kind}": ((), _UNCONSTRAINED) for kind in ("choice", "grammar", "json", "regex")},
    "continue_final_message": ((False,), "each reply is a new turn. End with a user's message"),
    "top_logprobs": ((0,), "only the sampled token's log-probability is kept. Leave it out"),
    "functions": (([],), "it is the legacy form. Use tools"),
    "function_call": ((), "it is the legacy form. Use tools"),
    "modalities": ((["text"],), "the model writes only text. Leave it out"),
    "audio": ((), "the model writes only text. Leave it out"),
    "web_search_options": ((), "there are no hosted tools. Give the agent a function to search"),
}


class TurnRequest(NamedTuple):
    """All that decides a turn, in the order of the arguments of `complete`."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    max_tokens: int | None
    stop: tuple[str, ...]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """A request's body: what is served, what has no effect, and what is refused."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: list[str] | str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None

    @property
    def others(self) -> dict[str, Any]:
        return {k: v for k, v in (self.model_extra or {}).items() if v is not None}

    def ask(self, read: ReadImage) -> TurnRequest:
        """The turn that it asks for. Raises AgentError if that is not what the agent means."""
        for name, value in self.others.items():
            if name in _LIMITS and value not in _LIMITS[name][0]:
                raise AgentError(f"{name}={value!r:.80} cannot be served: {_LIMITS[name][1]}.")
        for index, tool in enumerate(self.tools or ()):
            match tool:
                case {"type": "function", "function": {"name": str()}}:
                    continue
            raise AgentError(
                f"tools[{index}] is not a function, the only kind of tool that is served. Give it "
                'as {"type": "function", "function": {"name": ..., "parameters": ...}}.'
            )
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return TurnRequest(
            [_from_openai(each, f"messages[{i}]", read) for i, each in enumerate(self.messages)],
            None if self.others.get("tool_choice") == "none" else self.tools or None,
            min(limits, default=None),
            tuple(filter(None, stop)),  # "" would end every turn before it starts
        )

    def caveats(self, model: str) -> Iterator[str]:
        """Where the reply may differ from what the agent expects. Call it after `ask`."""
        for name in self.others:
            if name in _SAMPLING:
                yield f"The agent's {name} has no effect: the run's config decides the sampling."
            elif name not in _HARMLESS and name not in _LIMITS:
                yield f"The agent's {name:.80} has no effect: the endpoint has no such setting."
        if self.model not in (None, model):
            yield (
                f"The agent asks for the model {self.model:.80}. The policy answers, and is "
                "trained on its answer. To reach another model, give the agent a second client."
            )
        if self.others.get("response_format") == {"type": "json_object"}:
            yield "The agent's response_format is not enforced: a reply may not be JSON."
        if any(tool["function"].get("strict") for tool in self.tools or ()):
            yield "The agent's strict tools are not enforced: a call may not fit its schema."
        if self.tools and self.parallel_tool_calls is False:
            yield "The agent's parallel_tool_calls is not enforced: a turn may make several calls."
        if self.logprobs:
            yield "The agent's logprobs name each token by its id, as token_id:N, not by its text."


def read_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "body"
        raise AgentError(f"The request's {where} is wrong. {first['msg']}.") from None


def _from_openai(sent: dict[str, Any], where: str, read: ReadImage) -> Message:
    """Normalise a client's message. `where` names it in errors."""
    message = {k: v for k, v in sent.items() if v is not None and k not in _SDK_FIELDS}
    for name in _FOR_THINKING:
        if message.get(name) == message.get("thinking"):
            message.pop(name, None)
    role = message["role"] = "system" if sent.get("role") == "developer" else sent.get("role")
    if role == "function" or "function_call" in message:
        raise AgentError(f"{where} is a legacy function call. Use tool_calls and the role tool.")
    if role not in _ROLES:
        raise AgentError(f"{where} has the role {role!r:.80}. Use one of {', '.join(_ROLES)}.")
    if "audio" in message:
        raise AgentError(f"{where} has audio, which the endpoint does not take. Send text.")
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        raise AgentError(f"{where} is a tool's result. Give it the tool_call_id of its call.")
    message["content"] = _content(message.get("content", ""), f"{where}.content", read)
    if role == "assistant" and not isinstance(message["content"], str):
        raise AgentError(f"{where} is the assistant's, but has an image. Move it to a user's.")
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list):
            raise AgentError(f"{where}.tool_calls must be a list, in an assistant's message.")
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message


def _to_openai(message: Message) -> dict[str, Any]:
    """The assistant's message as a response holds it."""
    sent = dict(message)
    if thought := message.get("thinking"):
        sent = dict.fromkeys(_FOR_THINKING, thought) | sent
    if calls := sent.pop("tool_calls", None):
        sent["content"] = sent["content"] or None
        sent["tool_calls"] = [{**call, "function": _as_text(call["function"])} for call in calls]
    return sent


def _content(content: Any, where: str, read: ReadImage) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise AgentError(f"{where} must be a string or a list of parts.")
    parts: list[Json] = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
                parts.append({"type": "image", "image": read(url, f"{where}[{index}]")})
            case {"type": "image_url" | "image"}:
                raise AgentError(
                    f'{where}[{index}] must be {{"type": "image_url", "image_url": {{"url": '
                    '"data:image/png;base64,..."}}.'
                )
            case {"type": str(kind)} if kind != "text":
                raise AgentError(
                    f"{where}[{index}] is of type {kind:.80}, which the endpoint does not take. "
                    "Send text and image_url parts alone."
                )
            case _:
                raise AgentError(f'{where}[{index}] must be {{"type": "text", "text": "..."}}.')
    return parts if any("image" in part for part in parts) else "".join(p["text"] for p in parts)


def _call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"id": str(id_), "function": {"name": str(name), "arguments": str() | dict() as args}}:
            function = {"name": name, "arguments": _parsed(args) if isinstance(args, str) else args}
            return {"id": id_, "type": "function", "function": function}
    raise AgentError(f"{where} needs an id, and a function with a name and arguments as JSON text.")


def _parsed(text: str) -> dict[str, Any] | str:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def _as_text(function: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function["arguments"], str):
        return function
    text = json.dumps(function["arguments"], ensure_ascii=False)
    # A model can write half of a surrogate pair, which a client can send back only as an escape.
    return {**function, "arguments": text.encode(errors="backslashreplace").decode()}


def completion(reply: Reply, request: ChatRequest, model: str) -> web.Response:
    """The response for a turn, whole or as a stream."""
    head: Json = {"id": f"chatcmpl-{token_hex(12)}", "created": int(time.time()), "model": model}
    message = _to_openai(reply.message)
    ending = {
        "logprobs": _logprobs(reply) if request.logprobs else None,
        "finish_reason": _finish_reason(reply),
    }
    usage = {
        "prompt_tokens": reply.context_tokens,
        "completion_tokens": len(reply.token_ids),
        "total_tokens": reply.context_tokens + len(reply.token_ids),
    }
    if not request.stream:
        head["object"] = "chat.completion"
        choices = [{"index": 0, "message": message, **ending}]
        return web.json_response(head | {"choices": choices, "usage": usage})

    head["object"] = "chat.completion.chunk"
    parts: list[Json] = [{"delta": delta, "finish_reason": None} for delta in _deltas(message)]
    chunks = [head | {"choices": [{"index": 0, **p}]} for p in [*parts, {"delta": {}, **ending}]]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append(head | {"choices": [], "usage": usage})
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return web.Response(text=events, content_type="text/event-stream")


def models(model: str) -> web.Response:
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "baton"}
    return web.json_response({"object": "list", "data": [entry]})


def error(status: int, message: str) -> web.Response:
    body = {
        "message": message,
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": None,
        "code": "invalid_api_key" if status == 401 else None,
    }
    # Asking again mends none of these, and the client would otherwise repeat a 500.
    return web.json_response({"error": body}, status=status, headers={"x-should-retry": "false"})


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    if texts := {k: v for k, v in message.items() if v and k not in ("role", "tool_calls")}:
        yield texts
    for index, call in enumerate(message.get("tool_calls", ())):
        # Clients expect a call's name first, and its arguments in the chunks that follow.
        function = call["function"]
        yield {"tool_calls": [{**call, "index": index, "function": {**function, "arguments": ""}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": function["arguments"]}}]}


def _finish_reason(reply: Reply) -> str:
    if reply.stop_reason in (StopReason.LENGTH, StopReason.TURNS):
        return "length"
    return "tool_calls" if reply.message.get("tool_calls") else "stop"


def _logprobs(reply: Reply) -> Json:
    content: list[Json] = [
        {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}
