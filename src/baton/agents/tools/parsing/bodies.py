"""Read what stands between a call's marks. Each reader raises ValueError with its reason."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from baton.agents.tools.calls import Call
from baton.agents.tools.tool import Schema

Schemas = Sequence[Schema]
_GEMMA_QUOTE = '<|"|>'


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None


def hermes(body: str, schemas: Schemas) -> list[Call]:
    return [from_json(body)]


def mistral(body: str, schemas: Schemas) -> list[Call]:
    name, found, arguments = body.partition("[ARGS]")
    if not found:
        raise ValueError("it has no [ARGS]")
    return [{"name": name.strip(), "arguments": from_json(arguments)}]


def gemma(body: str, schemas: Schemas) -> list[Call]:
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
    return [{"name": match[1], "arguments": from_json("".join(parts))}]


def functions(body: str, schemas: Schemas) -> list[Call]:
    """Qwen3-Coder's XML, in which a value has a line of its own."""
    parameter = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    return _tagged(body, r"<function=([^>\n]+)>", "</function>", parameter, schemas)


def invokes(body: str, schemas: Schemas) -> list[Call]:
    """MiniMax's XML, and DeepSeek's, which has a mark in each tag and says what is a string."""
    mark = r"(?:\uff5cDSML\uff5c ?)?"
    parameter = (
        rf'<{mark}parameter name="(?P<key>[^"\n]+)"(?: string="(?P<string>true|false)")?>'
        rf"(?P<value>.*?)</{mark}parameter>"
    )
    return _tagged(
        body, rf'<{mark}invoke name="([^"\n]+)">', f"</{mark}invoke>", parameter, schemas
    )


def glm(body: str, schemas: Schemas) -> list[Call]:
    parameter = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    return _tagged(body, r"([\w.:/-]+)", r"\Z", parameter, schemas)


def _tagged(body: str, start: str, end: str, parameter: str, schemas: Schemas) -> list[Call]:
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
            types = (
                {"true": {"string"}, "false": set()}[said] if said else _types(schemas, name, key)
            )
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
        return from_json(text)
    # Some templates print values as Python does, and their models have learnt that.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text
