"""A conversation to a prompt: repaired for the template, rendered, measured and encoded."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeAlias

from strata.chat import halt
from strata.chat.ask import Chat, Json, Tool
from strata.chat.habits import Habits
from strata.chat.history import Messages, Spell, normalised
from strata.chat.pieces import Call
from strata.chat.switches import Switches
from strata.errors import ContextError, InputError
from strata.text import Tokenizer

Parts: TypeAlias = list[tuple[str, bool]]
"""A prompt in stretches, each with whether to read control tokens in it."""

_USUAL_CHARACTERS_A_TOKEN = 4
_MOST_CHARACTERS_A_TOKEN = 64  # on average: past this, a prompt is refused without tokenising it
# A tokenizer takes over 100 bytes for each character. Slices end where a word does, if they can.
_SLICE = re.compile(r".{1,65536}(?:\Z|(?<=\S)(?= \w))|.{1,65536}", re.DOTALL)
_JSON_TYPES = ("string", "number", "integer", "boolean")


class Renderer:
    """Each method adds to `repairs` what it had to change."""

    def __init__(
        self, tokenizer: Tokenizer, switches: Mapping[str, Any], spell: Spell | None
    ) -> None:
        """`spell` is None if the model's way of writing calls is not known."""
        self._spell = spell
        self._tokenizer = tokenizer
        self._switches = Switches(tokenizer.template, switches)
        self._habits = cache(partial(Habits, tokenizer.template, spell))

    def text(self, chat: Chat) -> str:
        return "".join(text for text, _ in self._parts(chat, normalised(chat.messages, []), []))

    def count(self, chat: Chat) -> int:
        """The prompt's tokens, however many they are."""
        parts = self._parts(chat, normalised(chat.messages, []), [])
        return sum(count for _, count in self._slices(parts))

    def tokens(self, chat: Chat, context: int, reply: int, repairs: list[str]) -> list[int]:
        """`reply` is the room to leave, if turns are dropped."""
        messages = normalised(chat.messages, repairs)

        def encoded(start: int, most: int, repairs: list[str]) -> list[int]:
            halt.check()
            kept = _from(messages, start)
            self.check_size([(text, False) for text in _always_shown(kept)], most)
            parts = self._parts(chat, kept, repairs)
            self.check_size(parts, most)
            tokens = self._tokenizer.encode_parts(parts)
            check_tokens(len(tokens), most)
            return tokens

        def fits(start: int) -> bool:
            with suppress(ContextError):
                return bool(encoded(start, context - reply, []))
            return False

        if not chat.truncates or fits(0):
            return encoded(0, context, repairs)
        starts = _starts(messages, context * _USUAL_CHARACTERS_A_TOKEN // 8)
        start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
        if dropped := len(messages) - len(_from(messages, start)):
            repairs.append(f"dropped the {dropped} oldest messages to fit the context")
        return encoded(start, context, repairs)

    def check_size(self, parts: Parts, context: int) -> None:
        """Refuse a prompt that is far too long, in time and memory that the context bounds."""
        size = sum(len(text) for text, _ in parts)
        if size > context * _MOST_CHARACTERS_A_TOKEN:
            raise _too_long(f"{size} characters", context)
        if size <= context * _USUAL_CHARACTERS_A_TOKEN:
            return
        read = tokens = 0
        for characters, count in self._slices(parts):
            read, tokens = read + characters, tokens + count
            if tokens > context * 1.01 and read < size:  # a cut between slices may add a token
                raise _too_long(f"about {tokens * size // read} tokens", context)

    def _slices(self, parts: Parts) -> Iterator[tuple[int, int]]:
        """The characters and the tokens of each."""
        for text, controls in parts:
            for found in _SLICE.finditer(text):
                halt.check()
                tokens = self._tokenizer.vocabulary.encode(found[0], controls=controls)
                yield len(found[0]), len(tokens)

    def _parts(self, chat: Chat, messages: Messages, repairs: list[str]) -> Parts:
        tools = [tool for tool in chat.tool_use.tools if tool.name not in chat.deferred]
        habits = self._habits(with_tools=bool(tools))
        variables = self._switches.of(chat, repairs)
        if tools and not self._tokenizer.template.uses_tools:
            if self._spell is None:
                raise InputError(
                    "this model's chat template ignores tools, so the model would never see them; "
                    "use another model, or give a template that uses them with --chat-template"
                )
            repairs.append("listed the tools in the system prompt")
            messages = _with_tools_listed(messages, tools, self._spell)
        refusals = []
        for fitted in habits.attempts(messages, repairs):
            for declared in (_declared, _declared_simply) if tools else (_declared,):
                halt.check()
                try:
                    parts = self._tokenizer.chat_parts(
                        fitted, [*map(declared, tools)], continue_final=chat.continues, **variables
                    )
                except InputError as error:
                    refusals.append(error)
                    continue
                if declared is _declared_simply:
                    repairs.append("gave as text the tool schemas that the template refused")
                return parts
        raise refusals[0]


def _declared(tool: Tool) -> Json:
    parameters: Json = {"type": "object", "properties": {}}
    if tool.parameters:
        parameters = tool.parameters if "type" in tool.parameters else tool.schema
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _declared_simply(tool: Tool) -> Json:
    """Templates that walk a schema know only part of the language."""

    def simple(schema: object) -> Json:
        kind = schema.get("type") if isinstance(schema, dict) else None
        described = json.dumps(schema, ensure_ascii=False)
        return {"type": kind if kind in _JSON_TYPES else "object", "description": described}

    members, required = tool.schema.get("properties"), tool.schema.get("required")
    members = members if isinstance(members, dict) else {}
    parameters = {
        "type": "object",
        "properties": {name: simple(schema) for name, schema in members.items()},
        "required": [name for name in members if isinstance(required, list) and name in required],
    }
    return _declared(Tool(name=tool.name, description=tool.description, parameters=parameters))


def _with_tools_listed(messages: Messages, tools: Sequence[Tool], spell: Spell) -> Messages:
    """DeepSeek's templates show calls, and leave it to the caller to say which tools exist."""
    lines = [json.dumps(_declared(tool)["function"], ensure_ascii=False) for tool in tools]
    lines += ["A call is written like this:", spell([Call("tool_name", {"parameter": "value"})])]
    listing = {"role": "system", "content": "\n".join(["You can call these tools:", *lines])}
    start = int(messages[0]["role"] == "system")
    return normalised([*messages[:start], listing, *messages[start:]], [])


def _always_shown(messages: Messages) -> Iterator[str]:
    """Templates may drop what the assistant said, but not its calls or what it was told."""
    for message in messages:
        if message["role"] != "assistant":
            yield message["content"]
        for call in message.get("tool_calls", ()):
            yield from (x for x in call["function"]["arguments"].values() if isinstance(x, str))


def _starts(messages: Messages, step: int) -> list[int]:
    """Where a shortened history may begin: every `step` characters, and at its last turn.

    They are counted from the front, so later requests begin at the same one and find it cached.
    """
    starts, size, last = [0], 0, 0
    for index, message in enumerate(messages):
        if message["role"] in ("user", "assistant"):
            last = index
            if size >= step:
                starts, size = [*starts, index], 0
        size += len(str(message))
    return [*starts, last]


def _from(messages: Messages, start: int) -> Messages:
    """With the system prompt, and with the user's message that the first kept turn answers."""
    system = [each for each in messages[:start][:1] if each["role"] == "system"]
    asked = [each for each in messages[:start] if each["role"] == "user"][-1:]
    return [*system, *(() if messages[start]["role"] == "user" else asked), *messages[start:]]


def check_tokens(count: int, context: int) -> None:
    if count >= context:
        raise _too_long(f"{count} tokens", context)


def _too_long(size: str, context: int) -> ContextError:
    # Agents compact their history when they see this wording.
    return ContextError(
        f"prompt is too long: {size} > {context - 1} maximum; shorten it or raise --context"
    )
