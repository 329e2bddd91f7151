"""Write a JSON schema in the plain way that chat templates read."""

import json
from functools import partial
from typing import Any

from baton.agents.tools.tool import Schema


def tool_schema(name: str, description: str | None, parameters: dict[str, Any]) -> Schema:
    """Many templates print `properties` and `required` alone, so nothing may refer elsewhere."""
    parameters = json.loads(json.dumps(parameters))
    definitions = parameters.get("$defs") or parameters.get("definitions") or {}
    properties = {
        key: _simplified(value, definitions, ())
        for key, value in (parameters.get("properties") or {}).items()
    }
    shown = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    function = {"name": name, "description": description or "", "parameters": shown}
    return {"type": "function", "function": function}


def _simplified(schema: Any, definitions: dict[str, Any], inside: tuple[str, ...]) -> Any:
    """Write `schema` as chat templates read it: `type` first, and no references or titles."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if reference := schema.pop("$ref", None):
        key = reference.rpartition("/")[2]
        if reference in inside or key not in definitions:  # a type that contains itself
            return {"type": "object"}
        schema = definitions[key] | schema
        inside = (*inside, reference)
    simplify = partial(_simplified, definitions=definitions, inside=inside)
    for key, value in schema.items():
        if key == "properties":
            schema[key] = {name: simplify(item) for name, item in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            schema[key] = [simplify(item) for item in value]
        elif key in ("items", "additionalProperties", "propertyNames"):
            schema[key] = simplify(value)
    if choices := schema.pop("anyOf", None):
        if {"type": "null"} in choices:
            choices.remove({"type": "null"})
            schema["nullable"] = True
        if len(choices) == 1:
            schema = choices[0] | schema
        elif all(list(choice) == ["type"] for choice in choices):
            schema["type"] = [choice["type"] for choice in choices]
        else:
            schema["anyOf"] = choices
    for noise, value in (("default", None), ("additionalProperties", True)):
        if schema.get(noise) is value:
            schema.pop(noise, None)
    schema.pop("title", None)
    schema.pop("discriminator", None)
    return dict(sorted(schema.items(), key=lambda item: item[0] != "type"))
