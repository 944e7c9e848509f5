"""OpenAI's `/v1/chat/completions`."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from strata.chat.ask import Ask, Chat, Json
from strata.chat.blocks import Block, Closed, Delta, Event, Finished, Opened, Score
from strata.server.apis.body import ConversationBody, Count, Many, Name, TopLogprobs, refuse
from strata.server.apis.choices import ChoicesBody, ChoicesWriter, score_entries
from strata.server.apis.content import Content, past_call, text_of
from strata.server.apis.openai_tools import AnyToolChoice, Offer, Tools, custom_input
from strata.server.apis.writer import Frames
from strata.server.choice import Choice
from strata.server.generation import Generation

_FIELDS = {"text": "content", "reasoning": "reasoning_content"}
_ROLES = {"function": "tool"}


class Called(BaseModel):
    name: str | None = None
    arguments: Any = None
    input: Any = None


class ToolCall(BaseModel):
    id: str | None = None
    function: Called = Called()
    custom: Called | None = None

    def for_template(self) -> Json:
        if self.custom:
            return past_call(self.id, self.custom.name, {"input": self.custom.input})
        return past_call(self.id, self.function.name, self.function.arguments)


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self, repairs: list[str]) -> Json:
        message = {
            "role": _ROLES.get(self.role, self.role),
            "content": text_of(self.content, repairs),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


class ChatBody(ConversationBody, ChoicesBody):
    unsupported = ("audio", "functions", "function_call", "web_search_options")

    messages: Many[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Tools | None = None
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Name | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    modalities: Many[str] | None = None
    continue_final_message: bool | None = None

    @cached_property
    def offer(self) -> Offer:
        return Offer(self.tools or (), self.tool_choice, self.parallel_tool_calls)

    def chat(self) -> Chat:
        repairs = list(self.offer.repairs)
        return Chat(
            messages=[message.for_template(repairs) for message in self.messages],
            tool_use=self.offer.use,
            continues=bool(self.continue_final_message),
            variables=self.chat_template_kwargs or {},
            effort=self.reasoning_effort,
            repairs=repairs,
        )

    def ask(self) -> Ask:
        if others := set(self.modalities or ()) - {"text"}:
            refuse(f"the modality {min(others)!r:.40}")
        limit = self.max_completion_tokens
        return self._ask_choices(
            self.chat(),
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=(self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None,
        )


class ChatWriter(ChoicesWriter[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: ChatBody, generation: Generation, served_model: str) -> None:
        super().__init__(body, generation, served_model)
        self._calls_sent: Counter[Choice] = Counter()

    def start(self) -> Frames:
        for choice in self.generation.choices:
            yield self._chunk(choice, {"delta": {"role": "assistant", "content": ""}})

    def frames(self, choice: Choice, event: Event) -> Frames:
        match event:
            case Finished():
                yield self._last_chunk(choice)
            case Delta(Block(kind="text" | "reasoning") as block, text):
                yield self._chunk(choice, {"delta": {_FIELDS[block.kind]: text}})
            case _ if event.block.kind == "call":
                yield from self._call_frames(choice, event)

    def _call_frames(self, choice: Choice, event: Opened | Delta | Closed) -> Frames:
        """A custom tool's input is known only when its call is whole."""
        block = event.block
        is_custom = self.body.offer.origin_of(block.name).is_custom
        if isinstance(event, Closed if is_custom else Opened) and not block.cut:
            self._calls_sent[choice] += 1
            call = self._call(block)
        elif isinstance(event, Delta) and not is_custom:
            call = {"function": {"arguments": event.text}}
        else:
            return
        call["index"] = self._calls_sent[choice] - 1
        yield self._chunk(choice, {"delta": {"tool_calls": [call]}})

    def _said(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text("text"), "refusal": None}
        if reasoning := choice.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(block) for block in choice.blocks if block.kind == "call"]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def _call(self, block: Block) -> Json:
        kind, said = "function", {"arguments": block.text}
        if self.body.offer.origin_of(block.name).is_custom:
            kind, said = "custom", {"input": custom_input(block.text)}
        return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name} | said}

    def _logprobs(self, choice: Choice, scores: Sequence[Score]) -> Json:
        return {"content": score_entries(choice, scores), "refusal": None}
