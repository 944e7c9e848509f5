"""The keywords of `LLM`'s methods, checked and translated into an `Ask`."""

import json
from collections.abc import Callable, Mapping, Sequence
from operator import index
from typing import Any, TypedDict

from strata.chat.ask import Ask, Chat, Json, Raw, Tool, ToolUse
from strata.chat.shapes import Schema
from strata.errors import InputError
from strata.sampling import MAX_TOP_LOGPROBS, Sampling, whole_number
from strata.text import Message
from strata.text.template import plain_messages


class Keywords(TypedDict, total=False):
    max_tokens: int | None
    stop: Sequence[str] | str | None
    schema: Mapping[str, Any] | type | None
    """A JSON schema, or a pydantic model, that the answer must fit."""
    logprobs: int | None
    """How many alternatives to give with each token's log-probability."""


class ChatKeywords(Keywords, total=False):
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    """auto, none, required, or a tool's name."""
    thinking_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None


def chat_ask(messages: Sequence[Message] | str, sampling: object, given: Mapping[str, Any]) -> Ask:
    _check_known(given, ChatKeywords)
    plain = plain_messages(
        [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    )
    variables = given.get("chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise InputError('chat_template_kwargs must be a dict such as {"enable_thinking": False}')
    chat = Chat(
        messages=plain,
        tool_use=_tool_use(given.get("tools") or (), given.get("tool_choice") or "auto"),
        continues=plain[-1]["role"] == "assistant" and not plain[-1].get("tool_calls"),
        variables=variables,
    )
    return _ask(chat, sampling, given)


def raw_ask(prompt: str | Sequence[int], sampling: object, given: Mapping[str, Any]) -> Ask:
    _check_known(given, ChatKeywords)
    if unusable := [name for name in given if name not in Keywords.__annotations__ and given[name]]:
        raise InputError(f"{unusable[0]} needs a chat template, and plain text goes through none")
    if isinstance(prompt, bytes | bytearray):
        raise InputError("the prompt must be text or token ids, not bytes: decode them")
    try:
        prompt = prompt if isinstance(prompt, str) else list(map(index, prompt))
    except TypeError:
        raise InputError(f"the prompt must be text or token ids, not {prompt!r:.40}") from None
    return _ask(Raw(prompts=[prompt]), sampling, given)


def _check_known(given: Mapping[str, Any], known: type) -> None:
    if unknown := given.keys() - known.__annotations__.keys():
        name = min(unknown)
        advice = f"; give it as Sampling({name}=...)" if name in vars(Sampling()) else ""
        raise TypeError(f"unexpected keyword argument {name!r}{advice}")


def _ask(prompt: Chat | Raw, sampling: object, given: Mapping[str, Any]) -> Ask:
    def number(name: str, lowest: int, highest: int) -> int | None:
        return None if given.get(name) is None else whole_number(name, given[name], lowest, highest)

    if not isinstance(sampling, Sampling | None):
        raise InputError(f"sampling must be a strata.Sampling, not {type(sampling).__name__}")
    stop, schema, logprobs = given.get("stop"), given.get("schema"), given.get("logprobs")
    stops = [stop] if isinstance(stop, str) else stop or ()
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) for each in stops):
        raise InputError(f"stop must be a string or a list of strings, not {stop!r:.40}")
    return Ask(
        prompt=prompt,
        sampling=sampling or Sampling(),
        max_tokens=number("max_tokens", 1, 2**63 - 1),
        stops=stops,
        logprobs={True: 0, False: None}[logprobs]
        if isinstance(logprobs, bool)
        else number("logprobs", 0, MAX_TOP_LOGPROBS),
        shape=None if schema is None else Schema(_schema("schema", schema), strict=False),
        thinking_budget=number("thinking_budget", -1, 2**31 - 1),
    )


def _schema(name: str, schema: Any) -> Json:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        copy: Json = json.loads(json.dumps({**schema}, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise InputError(
            f"{name} must be a JSON schema or a pydantic model, not {schema!r:.60}"
        ) from None
    return copy


def _tool_use(offered: object, choice: object) -> ToolUse:
    if not isinstance(offered, list | tuple):
        raise InputError(f"tools must be a list, not {type(offered).__name__}")
    tools = [_tool(f"tools[{number}]", each) for number, each in enumerate(offered)]
    match choice:
        case "auto" | "required":
            return ToolUse(tools=tools, required=choice == "required")
        case "none":
            return ToolUse()
        case str(name) | {"name": str(name)} | {"function": {"name": str(name)}}:
            return ToolUse(tools=tools, required=True, only=name)
    raise InputError(
        f"tool_choice must be auto, none, required or a tool's name, not {choice!r:.40}"
    )


def _tool(place: str, tool: Any) -> Tool:
    """As OpenAI or Anthropic declare one, or a function with type hints and a docstring."""
    if callable(tool):
        from transformers.utils import chat_template_utils as utils

        if not hasattr(tool, "__name__"):
            raise InputError(f"{place} has no name: give a function, not a {type(tool).__name__}")
        try:
            tool = utils.get_json_schema(tool)
        except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
            raise InputError(f"{place}: {error}") from None
    match tool:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            schema = function.get("parameters", function.get("input_schema"))
            return Tool(
                name=name,
                description=function.get("description"),
                parameters=None if schema is None else _schema(f"{place}: parameters", schema),
                strict=bool(function.get("strict")),
            )
    raise InputError(f"{place} must be a function, or a dict with a name and parameters")
