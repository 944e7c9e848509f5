"""OpenAI's `/v1/completions`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field, StrictInt

from strata.chat.ask import Ask, Json, Raw
from strata.chat.blocks import Delta, Event, Finished, Score
from strata.server.apis.body import Count, Many, TopLogprobs, refuse
from strata.server.apis.choices import ChoicesBody, ChoicesWriter, scored
from strata.server.apis.writer import Frames
from strata.server.choice import Choice
from strata.server.generation import Generation

_DEFAULT_MAX_TOKENS = 16

Ids = Many[Annotated[StrictInt, Field(ge=0, lt=2**31)]]


class CompletionsBody(ChoicesBody):
    unsupported = ("suffix",)

    prompt: str | Many[str] | Ids | Many[Ids]
    max_tokens: Count | None = _DEFAULT_MAX_TOKENS
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: int | None = None

    def ask(self) -> Ask:
        if (self.best_of or 1) > (self.n or 1):
            refuse("best_of above n")
        if self.echo and self.logprobs is not None:
            refuse("echo with logprobs")
        raw = Raw(prompts=self._prompts(), echo=bool(self.echo))
        return self._ask_choices(raw, max_tokens=self.max_tokens, logprobs=self.logprobs)

    def _prompts(self) -> Sequence[str | Sequence[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [each for each in self.prompt if not isinstance(each, int)]
        return several or [[each for each in self.prompt if isinstance(each, int)]]


class CompletionsWriter(ChoicesWriter[CompletionsBody]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    nothing: ClassVar[Json] = {"text": ""}

    def __init__(self, body: CompletionsBody, generation: Generation, served_model: str) -> None:
        super().__init__(body, generation, served_model)
        self._offsets: Counter[Choice] = Counter()

    def start(self) -> Frames:
        return ()

    def frames(self, choice: Choice, event: Event) -> Frames:
        if isinstance(event, Delta):
            yield self._chunk(choice, {"text": event.text})
        elif isinstance(event, Finished):
            yield self._last_chunk(choice)

    def _said(self, choice: Choice) -> Json:
        return {"text": choice.text("text")}

    def _logprobs(self, choice: Choice, scores: Sequence[Score]) -> Json:
        def offset(score: Score) -> int:
            start, spelling = self._offsets[choice], choice.tokenizer.token_bytes(score.id)
            self._offsets[choice] += sum(byte >> 6 != 0b10 for byte in spelling)  # characters
            return start

        def likeliest(score: Score) -> Json:
            entries = [scored(choice, *each) for each in [*score.top, (score.id, score.logprob)]]
            return {entry["token"]: entry["logprob"] for entry in entries}

        return {
            "tokens": (scored(choice, each.id, each.logprob)["token"] for each in scores),
            "token_logprobs": (scored(choice, each.id, each.logprob)["logprob"] for each in scores),
            "top_logprobs": map(likeliest, scores),
            "text_offset": map(offset, scores),
        }
