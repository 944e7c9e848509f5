"""The request of Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from strata.chat.ask import Ask, Chat, Json, Tool, ToolUse
from strata.errors import InputError
from strata.server.apis.body import MAX_TOOLS, ConversationBody, Count, Many, Name, Stops, ToolName
from strata.server.apis.choices import Format
from strata.server.apis.content import Content, Part, inner_text, past_call, text_of

_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")


class ContentBlock(Part):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None


class _References:
    """Shows a tool where a search found it. At the head of the prompt it would cost the cache."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._known = {tool.name for tool in tools}
        self._unshown = {tool.name: tool for tool in tools}

    def expanded(self, content: object) -> object:
        match content:
            case [*parts]:
                return list(map(self.expanded, parts))
            case {"type": "tool_reference", "tool_name": str(name)} if name in self._known:
                shown: Json = {"name": name}
                if tool := self._unshown.pop(name, None):
                    shown |= {"description": tool.description or "", "parameters": tool.schema}
                return f"This tool can now be called: {json.dumps(shown, ensure_ascii=False)}"
        return content


class Message(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Many[ContentBlock]

    def for_template(self, references: _References, repairs: list[str]) -> Iterator[Json]:
        """Each tool result is a message of its own there."""
        blocks = (
            [ContentBlock(text=self.content)] if isinstance(self.content, str) else self.content
        )
        results = [block for block in blocks if block.type == "tool_result"]
        for each in results:
            text = inner_text(references.expanded(each.content), repairs)
            text = f"Error: {text}" if each.is_error else text  # templates have no field for it
            yield {"role": "tool", "content": text, "tool_call_id": each.tool_use_id}
        if not results or len(results) < len(blocks):
            yield {
                "role": self.role,
                "content": text_of(
                    [each for each in blocks if each.type not in _NOT_TEXT], repairs
                ),
                "tool_calls": [
                    past_call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"
                ],
            } | _reasoning("".join(block.thinking or "" for block in blocks))


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text} if text else {}


class AnthropicTool(BaseModel):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def tools(self, repairs: list[str]) -> Iterator[Tool]:
        if self.type not in (None, "custom"):
            repairs.append(f"left out the hosted tool {self.type!r:.40}")
        elif self.name is None:
            raise InputError("a tool needs a name")
        else:
            yield Tool(
                name=self.name,
                description=self.description,
                parameters=self.input_schema,
                strict=bool(self.strict),
            )


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: str


class OutputConfig(BaseModel):
    format: Format | None = None
    effort: Name | None = None


class MessagesBody(ConversationBody):
    unsupported = ("mcp_servers", "container")

    messages: Many[Message] = Field(min_length=1)
    system: Content = None
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None

    def ask(self) -> Ask:
        form = (self.output_config.format if self.output_config else None) or self.output_format
        return self._ask(
            self.chat(),
            form.shape() if form else None,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences or (),
        )

    def chat(self) -> Chat:
        repairs: list[str] = []
        use = self._tool_use(repairs)
        references = _References(use.tools)
        messages = [
            x for message in self.messages for x in message.for_template(references, repairs)
        ]
        last = messages[-1]
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        # Here, unlike in OpenAI's APIs, an effort does not turn thinking on.
        effort = self.output_config.effort if self.output_config else None
        switches: Json = {**thinks, "reasoning_effort": effort} if effort else thinks
        return Chat(
            messages=[*self._system(repairs), *messages],
            tool_use=use,
            deferred=self._deferred(use),
            continues=last["role"] == "assistant" and not last["tool_calls"],
            variables=switches | (self.chat_template_kwargs or {}),
            repairs=repairs,
        )

    def _system(self, repairs: list[str]) -> list[Json]:
        parts = self.system if isinstance(self.system, list) else [Part(text=self.system)]
        texts = [part.words(repairs) for part in parts]
        return [{"role": "system", "content": text} for text in texts if text]

    def _deferred(self, use: ToolUse) -> set[str]:
        """None, unless the model is left with a tool of the client's to find them by."""
        tools = self.tools or ()
        names = {each.name for each in tools if each.name and each.defer_loading} - {use.only}
        is_hosted = any((each.type or "").startswith("tool_search") for each in tools)
        return set() if is_hosted or all(tool.name in names for tool in use.tools) else names

    def _tool_use(self, repairs: list[str]) -> ToolUse:
        choice = self.tool_choice or AnthropicToolChoice()
        if choice.type == "tool" and not choice.name:
            raise InputError("tool_choice of type tool needs a name")
        tools = [tool for each in self.tools or () for tool in each.tools(repairs)]
        return ToolUse(
            tools=[] if choice.type == "none" else tools,
            required=choice.type in ("any", "tool"),
            only=choice.name if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use,
        )
