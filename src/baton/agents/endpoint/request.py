"""Reads a chat request: what is served, what has no effect, and what is refused."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from baton.agents.endpoint.messages import from_openai
from baton.errors import AgentError
from baton.records import Message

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


class Ask(NamedTuple):
    """All that decides a turn, in the order of the arguments of `complete`."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    max_tokens: int | None
    stop: tuple[str, ...]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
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

    def ask(self) -> Ask:
        """Raises AgentError if serving the request would change what the agent means by it."""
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
        return Ask(
            [from_openai(message, f"messages[{i}]") for i, message in enumerate(self.messages)],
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
