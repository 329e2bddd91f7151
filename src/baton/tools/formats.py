"""The formats in which models write tool calls. Each reads a turn into a message's fields."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from baton.reasoning import harmony_fields, harmony_parts
from baton.records import Message
from baton.tools.base import ToolSchema

# A call that cannot be read is a call to this name, with the arguments `text` and `error`. It so
# passes through chat templates, JSON and an OpenAI client like any other.
MALFORMED = "malformed_call"
_MAX_DEPTH = 32  # templates and pydantic recurse into arguments
_GEMMA_QUOTE = '<|"|>'
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_BEFORE_JSON = re.compile(
    r"(?:[\w.:-]*(?:(?:\[CALL_ID\]\w*)?\[ARGS\]|<\|tool_call_argument_begin\|>"
    rf"|{_DEEPSEEK.format('sep')}(?:[\w.-]+\s*```json)?))?\s*(?=\[?\{{)"
)
_JSON_WORDS = {"true": True, "false": False, "null": None}

ToolCall = dict[str, Any]  # {"name": str, "arguments": dict}, and "id" if the model writes one
Schemas = Sequence[ToolSchema]
# Reads what stands between a call's marks, or raises ValueError with its reason.
_Body = Callable[[str, Schemas], list[ToolCall]]


def printable(text: str) -> str:
    """Replace lone surrogates, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()


def malformed(text: str, error: str) -> ToolCall:
    """The call that stands for `text`, which could not be read."""
    return {"name": MALFORMED, "arguments": {"text": printable(text), "error": printable(error)}}


def checked(call: Any, text: str) -> ToolCall:
    """Return `call`, which was read from `text`, with a name and arguments that JSON can hold."""
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = call["function"]
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str) or not call["name"]:
        return malformed(text, 'it has no "name"')
    if "arguments" not in call and set(call) - {"name", "type", "id"}:
        return malformed(text, 'it has no "arguments"')
    arguments = call.get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str):  # as OpenAI's API gives them
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return malformed(text, "its arguments are not valid JSON")
    if not isinstance(arguments, dict):
        return malformed(text, "its arguments are not a JSON object")
    if _is_deeper(arguments, _MAX_DEPTH):
        return malformed(text, "its arguments are nested too deeply")
    clean = {"name": call["name"], "arguments": arguments}
    try:  # which also makes a copy, so that a tool cannot change the conversation
        return json.loads(json.dumps(clean, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError):
        return malformed(text, "it holds a value that is not valid JSON")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None


def _named(name: str, arguments: str) -> ToolCall:
    return {"name": name.strip(), "arguments": _from_json(arguments)}


def _listed(body: str, schemas: Schemas) -> list[ToolCall]:
    if not (isinstance(calls := _from_json(body), list) and calls):
        raise ValueError("it is not a list of calls")
    return calls


def _mistral(body: str, schemas: Schemas) -> list[ToolCall]:
    """`name[ARGS]{}`, in some versions with an id between them, and in the first a JSON list."""
    if body.lstrip().startswith("["):
        return _listed(body, schemas)
    head, found, arguments = body.partition("[ARGS]")
    if not found:
        raise ValueError("it has no [ARGS]")
    name, _, own_id = head.partition("[CALL_ID]")
    return [_named(name, arguments) | {"id": own_id}]


def _kimi(body: str, schemas: Schemas) -> list[ToolCall]:
    """The id names the function, and a result is known by it."""
    form = r"\s*((?:functions\.)?([^\s<]+):\d+)\s*<\|tool_call_argument_begin\|>(.*)"
    if not (match := re.fullmatch(form, body, re.DOTALL)):
        raise ValueError("it does not begin with an id like functions.name:0")
    return [_named(match[2], match[3]) | {"id": match[1]}]


def _deepseek(body: str, schemas: Schemas) -> list[ToolCall]:
    """V3.1 has a mark between name and arguments. V3 and R1 have both after it, with a fence."""
    name, found, arguments = body.partition(_DEEPSEEK.format("sep"))
    if not found:
        raise ValueError("it has no mark after the name")
    fenced = re.fullmatch(r"([^\s`]+)\s*```json(.*)```\s*", arguments, re.DOTALL)
    return [_named(fenced[1], fenced[2]) if fenced else _named(name, arguments)]


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id])


def _pythonic(body: str, schemas: Schemas) -> list[ToolCall]:
    """LFM2's `[name(key=value)]`, whose values are Python's literals or JSON."""
    if re.match(r"\s*\[\s*\{", body):  # as it writes them when it is asked for JSON
        return _listed(body, schemas)

    def call(node: ast.expr) -> ToolCall:
        match node:
            case ast.BinOp(left, ast.Sub(), right):  # a name with a hyphen
                rest = call(right)
                return rest | {"name": f"{ast.unparse(left).replace(' ', '')}-{rest['name']}"}
            case ast.Call(name, [], given) if all(each.arg for each in given):
                values = {e.arg: ast.literal_eval(_JsonWords().visit(e.value)) for e in given}
                return {"name": ast.unparse(name), "arguments": values}
        raise ValueError

    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        match ast.parse(body.strip(), mode="eval").body:
            case ast.List(nodes) if nodes:
                return list(map(call, nodes))
    raise ValueError("it is not of the form [name(key=value)], with literals as values")


def _gemma(body: str, schemas: Schemas) -> list[ToolCall]:
    """`call:name{key:value}`: JSON with bare keys, and strings that are not escaped."""
    match = re.fullmatch(r"\s*call:([^{\s]+)\s*(\{.*\})\s*", body, re.DOTALL)
    if not match or match[2].count(_GEMMA_QUOTE) % 2:
        raise ValueError("it is not of the form call:name{key:value}")
    parts = match[2].split(_GEMMA_QUOTE)
    parts[1::2] = [json.dumps(string) for string in parts[1::2]]
    parts[::2] = [
        re.sub(r'(?<=[{,])([^{}\[\]:,"]+):', lambda key: f"{json.dumps(key[1].strip())}:", part)
        for part in parts[::2]
    ]
    parts[::2] = [re.sub(r"(?<=[:,\[])None\b", "null", part) for part in parts[::2]]
    return [{"name": match[1], "arguments": _from_json("".join(parts))}]


def _functions(body: str, schemas: Schemas) -> list[ToolCall]:
    """Qwen3-Coder's XML, in which a value has a line of its own."""
    parameter = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    return _tagged(body, r"<function=([^>\n]+)>", "</function>", parameter, schemas)


def _invokes(body: str, schemas: Schemas) -> list[ToolCall]:
    """MiniMax's XML, and DeepSeek's, which has a mark in each tag and says what is a string."""
    mark = r"(?:\uff5cDSML\uff5c ?)?"
    parameter = (
        rf'<{mark}parameter name="(?P<key>[^"\n]+)"(?: string="(?P<string>true|false)")?>'
        rf"(?P<value>.*?)</{mark}parameter>"
    )
    start, end = rf'<{mark}invoke name="([^"\n]+)">', f"</{mark}invoke>"
    return _tagged(body, start, end, parameter, schemas)


def _glm(body: str, schemas: Schemas) -> list[ToolCall]:
    parameter = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    return _tagged(body, r"([\w.:/-]+)", r"\Z", parameter, schemas)


def _tagged(body: str, start: str, end: str, parameter: str, schemas: Schemas) -> list[ToolCall]:
    """Nothing may stand between the tags: a call that lost an argument must not run without it."""
    calls, position = [], 0

    def each(pattern: str) -> Iterator[re.Match[str]]:
        nonlocal position
        compiled = re.compile(rf"\s*(?:{pattern})", re.DOTALL)
        while match := compiled.match(body, position):
            position = match.end()
            yield match

    for opening in each(start):
        name, arguments = opening[1].strip(), {}
        for match in each(parameter):
            key, said = match["key"].strip(), match.groupdict().get("string")
            types = {"string"} if said == "true" else set() if said else _types(schemas, name, key)
            arguments[key] = _typed(match["value"], types)
        if not next(each(end), None):
            raise ValueError(f"the arguments of {name:.80} are not in their tags")
        calls.append({"name": name, "arguments": arguments})
    if not calls or body[position:].strip():
        raise ValueError("it does not name a function in its tags")
    return calls


def _types(schemas: Schemas, name: str, key: str) -> set[str]:
    for schema in schemas:
        function = schema.get("function", schema)
        if function.get("name") == name:
            properties = (function.get("parameters") or {}).get("properties") or {}
            return _declared(properties.get(key))
    return set()


def _declared(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        types |= _declared(choice)
    return types | {"null"} if schema.get("nullable") else types


def _typed(text: str, types: set[str]) -> Any:
    """These formats write 7 and "7" alike, so the schema decides."""
    if "null" in types and text in ("null", "None"):
        return None
    if "string" in types:
        return text
    with suppress(ValueError):
        return _from_json(text)
    # Some templates print values as Python does, and their models have learnt that.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text


@dataclass(frozen=True, slots=True)
class _Delimited:
    """Calls that stand between two marks, given as patterns."""

    start: str
    end: str | None  # None: a call runs to the next one
    body: _Body
    frame: str = ""  # marks around all of a turn's calls
    ids: str = "(?!)"  # the ids of the model's own that its template takes

    def __call__(self, text: str, schemas: Schemas) -> Message:
        start = re.compile(self.start)
        either = re.compile(f"{self.start}|(?P<end>{self.end or '(?!)'})")
        outside, calls, position = [], [], 0
        while opening := start.search(text, position):
            outside.append(text[position : opening.start()])
            closing = either.search(text, self._past_json(text, opening.end()))
            stop = closing.start() if closing else len(text)
            is_closed = bool(closing and closing["end"])
            position = closing.end() if closing and is_closed else stop
            body = text[opening.end() : stop]
            if is_closed or self.end is None:
                calls += _read(self.body, body, schemas, self.ids)
            else:
                calls.append(malformed(body, "its closing tag is missing"))
        content = "".join(outside) + text[position:]
        if not calls and self.frame and (framed := re.search(self.frame, content)):
            calls.append(malformed(content[framed.end() :], "its opening tag is missing"))
            content = content[: framed.start()]
        return {"content": re.sub(self.frame, "", content), "tool_calls": calls}

    def _past_json(self, text: str, position: int) -> int:
        """A string in the arguments may hold the marks themselves."""
        if match := _BEFORE_JSON.match(text, position):
            with suppress(ValueError, RecursionError):
                return json.JSONDecoder().raw_decode(text, match.end())[1]
        return position


def _read(reader: _Body, body: str, schemas: Schemas, ids: str = "(?!)") -> list[ToolCall]:
    def own_id(call: Any) -> dict[str, str]:
        given = call.get("id") if isinstance(call, dict) else None
        return {"id": given} if isinstance(given, str) and re.fullmatch(ids, given) else {}

    try:
        return [checked(call, body) | own_id(call) for call in reader(body, schemas)]
    except ValueError as error:
        return [malformed(body, str(error))]


def _llama3_json(text: str, schemas: Schemas) -> Message:
    """Llama 3's format. The whole turn is the call, so it must be told from an answer in JSON."""
    before, tag, body = text.partition("<|python_tag|>")
    if not tag:
        before, body = "", text
        is_named = re.match(r'\s*\{\s*"(name|type)"\s*:', text)
        if not (schemas and is_named and re.search(r'"(parameters|arguments)"\s*:', text)):
            return {"content": text}

    def reader(body: str, schemas: Schemas) -> list[ToolCall]:
        call = _from_json(body)  # one only: Llama's templates refuse more
        if isinstance(call, dict) and "parameters" in call:
            call["arguments"] = call.pop("parameters")
        return [call]

    return {"content": before, "tool_calls": _read(reader, body, schemas)}


def _gpt_oss(text: str, schemas: Schemas) -> Message:
    """Harmony. A call is a turn's last part, and its template names a result by that one call."""
    parts, calls = list(harmony_parts(text)), []
    if call := next((part for part in parts if part.recipient), None):
        if any(part.text.strip() for part in parts[parts.index(call) + 1 :]):
            calls = [malformed(call.text, "it does not end the turn")]
        else:
            name = call.recipient.removeprefix("functions.")
            calls = _read(lambda body, _: [_named(name, body)], call.text, schemas)
    return {**harmony_fields(text), "tool_calls": calls}


_DSML = r"\uff5cDSML\uff5c(?:tool_| )calls>"
# The names are verl's where it has the format.
FORMATS: dict[str, Callable[[str, Schemas], Message]] = {
    "hermes": _Delimited("<tool_call>", "</tool_call>", lambda body, _: [_from_json(body)]),
    "qwen3_coder": _Delimited("<tool_call>", "</tool_call>", _functions),
    "glm": _Delimited("<tool_call>", "</tool_call>", _glm),
    "seed": _Delimited("<seed:tool_call>", "</seed:tool_call>", _functions),
    "minimax": _Delimited("<minimax:tool_call>", "</minimax:tool_call>", _invokes),
    "deepseek_v4": _Delimited(f"<{_DSML}", f"</{_DSML}", _invokes),
    "deepseek_v3": _Delimited(
        _DEEPSEEK.format("call\u2581begin"),
        _DEEPSEEK.format("call\u2581end"),
        _deepseek,
        frame=_DEEPSEEK.format("calls\u2581(?:begin|end)"),
    ),
    "kimi": _Delimited(
        r"<\|tool_call_begin\|>",
        r"<\|tool_call_end\|>",
        _kimi,
        frame=r"<\|tool_calls_section_(?:begin|end)\|>",
        ids=r"[\w.:-]+",
    ),
    "lfm2": _Delimited(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _pythonic),
    "nemotron": _Delimited("<TOOLCALL>", "</TOOLCALL>", _listed),
    "gemma4": _Delimited(r"<\|tool_call>", r"<tool_call\|>", _gemma),
    "gpt-oss": _gpt_oss,
    "mistral": _Delimited(r"\[TOOL_CALLS\]", None, _mistral, ids="[a-zA-Z0-9]{9}"),
    "llama3_json": _llama3_json,
}
