"""What OpenAI's chat and legacy completions share: `n` choices, in chunks of one shape."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field

from strata.chat.ask import Ask, Chat, Json, Raw
from strata.chat.blocks import Score
from strata.chat.shapes import Schema
from strata.errors import InputError
from strata.server.apis.body import Body, Choices, Count, Stop, Stops
from strata.server.apis.writer import Frames, Writer, openai_error
from strata.server.choice import Choice
from strata.server.failure import Failure

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class JsonSchema(BaseModel):
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class Format(JsonSchema):
    """Chat nests the schema under `json_schema`; the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def shape(self) -> Schema | None:
        given = self.json_schema or self
        if self.type == "json_schema" and given.definition is None:
            raise InputError("a format of type json_schema needs a schema")
        if self.type == "text":
            return None
        definition = {"type": "object"} if given.definition is None else given.definition
        return Schema(definition, strict=bool(given.strict))


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    max_tokens: Count | None = None
    n: Choices | None = None
    stop: Stop | Stops | None = None
    response_format: Format | None = None
    stream_options: StreamOptions | None = None

    def _ask_choices(self, prompt: Chat | Raw, **fields: Any) -> Ask:
        return self._ask(
            prompt,
            self.response_format.shape() if self.response_format else None,
            n=self.n or 1,
            stops=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            **fields,
        )


_BodyT = TypeVar("_BodyT", bound=ChoicesBody)


class ChoicesWriter(Writer[_BodyT]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    nothing: ClassVar[Json]
    """What a chunk holds that adds nothing to its choice."""
    last_line = "data: [DONE]\n\n"

    @abstractmethod
    def _said(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice, scores: Sequence[Score]) -> Json: ...

    def whole(self) -> Json:
        choices = self.generation.choices
        entries = [self._entry(each, self._said(each), each.ending) for each in choices]
        if len(choices) > 1:
            for entry, choice in zip(entries, choices, strict=True):
                entry["strata"] = choice.report
        extras = {"usage": self._usage(), "strata": choices[0].report}
        return self._envelope(self.whole_object, entries) | extras

    def end(self) -> Frames:
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._usage()}

    def failed(self, failure: Failure) -> Frames:
        yield openai_error(failure)

    def keep_alive(self) -> Frames:
        waiting = [choice for choice in self.generation.choices if not choice.finished]
        return [self._chunk(choice, self.nothing) for choice in waiting[:1]]

    def _chunk(self, choice: Choice, said: Json, ending: str | None = None) -> Json:
        return self._envelope(self.chunk_object, [self._entry(choice, said, ending)])

    def _last_chunk(self, choice: Choice) -> Json:
        return self._chunk(choice, self.nothing, choice.ending) | {"strata": choice.report}

    def _entry(self, choice: Choice, said: Json, ending: str | None) -> Json:
        scores = choice.new_scores()
        logprobs = self._logprobs(choice, scores) if scores else None
        return {"index": choice.index, **said, "logprobs": logprobs, "finish_reason": ending}

    def _envelope(self, kind: str, entries: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": entries,
        }

    def _usage(self) -> Json:
        made = self.generation
        return {
            "prompt_tokens": made.prompt_tokens,
            "completion_tokens": made.tokens,
            "total_tokens": made.prompt_tokens + made.tokens,
            "prompt_tokens_details": {"cached_tokens": made.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": made.reasoning_tokens},
        }


def score_entries(choice: Choice, scores: Sequence[Score]) -> Iterator[Json] | list[Json]:
    entries = (
        scored(choice, each.id, each.logprob)
        | {"top_logprobs": [scored(choice, *other) for other in each.top]}
        for each in scores
    )
    return entries if scores else []


def scored(choice: Choice, token: int, logprob: float | None) -> Json:
    spelling = choice.tokenizer.token_bytes(token)
    finite = max(_LEAST_LOGPROB, logprob or 0.0)
    return {"token": spelling.decode(errors="replace"), "logprob": finite, "bytes": list(spelling)}
