"""A turn or an error, as OpenAI's clients read it."""

import json
import time
from collections.abc import Iterator
from secrets import token_hex
from typing import Any

from aiohttp import web

from baton.agents.endpoint.messages import to_openai
from baton.agents.endpoint.request import ChatRequest
from baton.records import Reply, StopReason

Json = dict[str, Any]


def completion(reply: Reply, request: ChatRequest, model: str) -> web.Response:
    head: Json = {"id": f"chatcmpl-{token_hex(12)}", "created": int(time.time()), "model": model}
    message = to_openai(reply.message)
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
