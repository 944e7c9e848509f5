"""A reply as the library's user sees it: text, with retries and resumes out of sight."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from strata.core.request import Cause, Done, Failed, Progress, Token
from strata.core.retry import Attempts, FinishReason, finish_reason
from strata.engine.progress import PromptBar
from strata.engine.shared import SharedEngine
from strata.models.text import Detokenizer


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    tokens: list[int]
    """With the stop token, if one ended the reply."""
    finish_reason: FinishReason
    cause: Cause
    retries: int
    loops_broken: int
    backend: str
    seed: int | None
    prompt_tokens: int
    reused_tokens: int
    prompt_ms: float
    decode_ms: float


class Stream:
    """A reply as it is written: iterate it for pieces of text, and then read `reply`."""

    def __init__(self, transcript: "Transcript") -> None:
        # The generator holds no reference to this object, so dropping this cancels at once.
        self._transcript = transcript
        self._pieces = transcript.pieces()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what is left of the reply."""
        self._pieces.close()

    @property
    def reply(self) -> Reply:
        """The whole reply. Reading this waits for its end, unless the stream was closed."""
        for _ in self._pieces:
            pass
        return self._transcript.reply()


class Transcript:
    """Takes one request through its attempts, and keeps what they wrote."""

    def __init__(self, engine: SharedEngine, attempts: Attempts, detokenizer: Detokenizer) -> None:
        self._engine = engine
        self._attempts = attempts
        self._detokenizer = detokenizer
        self._prompt_tokens = len(attempts.request.tokens)
        self._text: list[str] = []
        self._ended: list[Done] = []
        self._cause: Cause = "cancel"

    def pieces(self) -> Generator[str, None, None]:
        yield from self._attempt()
        while not self._detokenizer.stop and self._attempts.again(self._ended[-1].cause):
            yield from self._attempt()
        rest = self._detokenizer.flush()
        self._cause = "stop_string" if self._detokenizer.stop else self._ended[-1].cause
        yield from self._written(rest)

    def reply(self) -> Reply:
        last = self._ended[-1] if self._ended else Done(cause="cancel")
        return Reply(
            text="".join(self._text),
            tokens=list(self._attempts.tokens),
            finish_reason=finish_reason(self._cause),
            cause=self._cause,
            retries=self._attempts.retries,
            loops_broken=last.loops_broken,
            backend=self._engine.backend,
            seed=self._attempts.request.sampling.seed,
            prompt_tokens=self._prompt_tokens,
            reused_tokens=min(last.reused, self._prompt_tokens),
            prompt_ms=round(sum(done.prompt_ms for done in self._ended), 3),
            decode_ms=round(sum(done.decode_ms for done in self._ended), 3),
        )

    def _attempt(self) -> Iterator[str]:
        with closing(self._engine.run(self._attempts.request)) as events, PromptBar() as bar:
            event = next(events)
            while not isinstance(event, Done):
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Progress):
                    bar.show(event)
                elif isinstance(event, Token) and not self._detokenizer.stop:
                    self._attempts.tokens.append(event.id)
                    yield from self._written(self._detokenizer.push(event.id))
                event = events.send(self._detokenizer.stop is not None)
            self._ended.append(event)

    def _written(self, piece: str) -> Iterator[str]:
        if piece:
            self._text.append(piece)
            yield piece
