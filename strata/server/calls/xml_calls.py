"""Calls written as tags, whose values have no type but the one in the tool's schema."""

import re
from collections.abc import Sequence
from typing import Any

from strata.server.ask import Json, Tool
from strata.server.calls.format import Call, whole_json
from strata.server.lark import Lark, literal

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)
# A value may itself hold the closing tag: only one that no text follows ends it.
_PARAMETER_END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_VALUE_END = "\n</parameter>\n"
_MAX_REFERENCES = 8


class QwenXml:
    """`<function=NAME><parameter=KEY>VALUE</parameter></function>`: Qwen3-Coder and Qwen3.5."""

    opener = "<tool_call>"
    closer: str | None = "</tool_call>"
    bare_opener: str | None = "<function="
    bare_only_first = False

    def is_whole(self, body: str) -> bool:
        return body.rfind("<parameter=") <= body.rfind("</parameter>")

    def parse(self, body: str, tools: Sequence[Tool]) -> list[Call]:
        if not (function := _FUNCTION.fullmatch(body)):
            raise ValueError("not a call")
        name, inside = function.groups()
        schema = next((tool.schema for tool in tools if tool.name == name), {})
        *parameters, rest = _PARAMETER_END.split(inside)
        matches = [match for each in parameters if (match := _PARAMETER.fullmatch(each))]
        if rest.strip() or len(matches) < len(parameters):
            raise ValueError("text outside the parameters")
        known = _properties(schema)
        typed = {each[1]: _typed(each[2], _types(known.get(each[1]), schema)) for each in matches}
        return [Call(name, typed)]

    def body(self, tool: Tool, lark: Lark) -> str:
        required = tool.schema.get("required")
        parts = [literal(f"\n<function={tool.name}>\n")]
        for key, schema in _properties(tool.schema).items():
            head = literal(f"<parameter={key}>\n")
            optional = "" if isinstance(required, list) and key in required else "?"
            parts.append(f"({head} {_value(schema, tool, lark)}){optional}")
        return " ".join([*parts, literal("</function>\n")])


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _resolved(schema: object, root: Json) -> Json:
    """A schema, with a reference into the root's definitions followed."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, dict) or not isinstance(path := schema.get("$ref"), str):
            break
        schema = root
        for key in path.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _types(schema: object, root: Json, depth: int = 2) -> set[str]:
    """The JSON types that a schema names. Empty if it names none."""
    found = _resolved(schema, root)
    types = {str(each) for each in _listed(found.get("type"))}
    if any(isinstance(value, str) for value in _choices(found)):
        types.add("string")
    branches = _listed(found.get("anyOf") or found.get("oneOf")) if depth else []
    return types.union(*(_types(branch, root, depth - 1) for branch in branches))


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _typed(text: str, types: set[str]) -> object:
    if types == {"string"}:
        return text
    try:
        value = whole_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    return text if types == {"string", "null"} and value is not None else value


def _value(schema: object, tool: Tool, lark: Lark) -> str:
    """The Lark expression for a value and its closing tag."""
    root = tool.schema
    found = _resolved(schema, root)
    if (choices := _choices(found)) and all(isinstance(choice, str) for choice in choices):
        return f"({' | '.join(literal(choice + _VALUE_END) for choice in choices)})"
    if "string" in _types(found, root):
        least, most = found.get("minLength"), found.get("maxLength")
        bounds = f"{least if type(least) is int else 0},{most if type(most) is int else ''}"
        return lark.text_until(_VALUE_END, f"/(?s:.{{{bounds}}})/")
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return f"{lark.json(definitions | found, strict=tool.strict)} {literal(_VALUE_END)}"
