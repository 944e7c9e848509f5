"""Tools and calls that the tests share."""

import json

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "Zürich"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
RESPONSES_TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": WEATHER}]

OSLO, ZURICH = {"city": "Oslo", "days": 2}, {"city": "Zürich", "days": 7}


def hermes(arguments, name="weather"):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


TWO_CALLS = f"{hermes(OSLO)}\n{hermes(ZURICH)}"


def fits_weather(arguments):
    known = arguments.keys() == {"city", "days"} and arguments["city"] in ("Oslo", "Zürich")
    return known and arguments["days"] in range(1, 8)
