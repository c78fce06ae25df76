"""Taking a tool's JSON schema apart, for calls whose arguments are not one JSON value."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenjet.text.deep_stack import MAX_GRAMMAR_CHARS

Schema = dict[str, Any]

# A schema with only these keywords says no more than its type.
NOTES = {"type", "title", "description", "default", "examples", "$schema"}
SHARED = {"$defs", "definitions", "x-guidance"}  # that each parameter's own schema needs
OBJECT = NOTES | SHARED | {"properties", "required", "additionalProperties"}
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


def stays_whole(text: str) -> bool:
    """Whether a `$ref` would be lost in a part of the schema, or the parts would be too large.

    Each part that has a `$ref` takes a copy of the definitions.
    """
    too_large = text.count('"$ref"') * len(text) > 2 * MAX_GRAMMAR_CHARS
    return too_large or bool(_OTHER_REFERENCE.search(text))


def definition(tool: Mapping[str, Any], schema: Any) -> Schema | None:
    """What `schema` refers to, if it says no more than that."""
    match schema:
        case {"$ref": str(path), **rest} if found := _DEFINITION.fullmatch(path):
            definitions = tool.get(found[1])
            target = definitions.get(found[2]) if isinstance(definitions, dict) else None
            if isinstance(target, dict) and rest.keys() <= NOTES - {"type"}:
                return target
    return None


def options_of(schema: Schema) -> list[Schema]:
    """A union's schemas, or else the schema alone. A value fits it if it fits any of them."""
    match schema:
        case {"type": [*types]}:
            return [schema | {"type": each} for each in types]
        case {"anyOf": [*options], **rest} if rest.keys() <= NOTES - {"type"}:
            return options if all(isinstance(each, dict) for each in options) else [schema]
    return [schema]


def own_json(schema: Schema, tool: Schema) -> str:
    """The expression for a part of the schema in a `lark.json_value`."""
    keys = SHARED if '"$ref"' in json.dumps(schema) else {"x-guidance"}
    whole = schema | {key: value for key, value in tool.items() if key in keys}
    return f"%json {json.dumps(whole, ensure_ascii=False)}"
