"""The library's way to chat with a model."""

import asyncio
import json
import logging
import os
from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, ParamSpec, Self, Unpack

from strata.chat.ask import Ask, Json, Raw
from strata.chat.blocks import ReplyReader
from strata.chat.keywords import ChatKeywords, Keywords, chat_ask, raw_ask
from strata.chat.prompter import Prompter
from strata.config import DEFAULT_MODEL, Config, LibraryConfig
from strata.core.request import Cause, Done, Failed, Progress, Token, Undone
from strata.core.retry import Attempts, FinishReason, finish_reason
from strata.engine.load import load_engine
from strata.engine.shared import SharedEngine
from strata.errors import InputError, StrataError
from strata.sampling import Sampling
from strata.terminal import progress_bar
from strata.text import Message, Tokenizer
from strata.text.load import read_template

__all__ = ["LLM", "Reply", "Stream", "TokenLogprob", "ToolCall"]

_P = ParamSpec("_P")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """Of one token, under the model's raw logits."""

    token: int
    text: str
    logprob: float
    top: "list[TokenLogprob]" = field(default_factory=list)
    """The likeliest tokens in its place, best first."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    """All that the model wrote, with its reasoning and its calls as it spelled them."""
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
    content: str = ""
    """The answer alone."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next turn of its conversation."""
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            calls = message.setdefault("tool_calls", [])
            calls.append({"id": call.id, "type": "function", "function": function})
        return message


class Stream:
    """A reply as it is written: iterate it for pieces of text, and then read `reply`.

    `async for` waits without blocking the event loop.
    """

    def __init__(self, generation: "_Generation") -> None:
        # The generator holds no reference to this object, so dropping this cancels at once.
        self._generation = generation
        self._pieces = generation.pieces()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    async def __aiter__(self) -> AsyncIterator[str]:
        # A thread of its own: a shared pool would let waiting requests keep running ones unread.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        try:
            while piece := await loop.run_in_executor(thread, next, self._pieces, ""):
                yield piece
        except asyncio.CancelledError:
            self._generation.cancel()
            thread.submit(self._pieces.close)
            raise
        finally:
            thread.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what is left of the reply."""
        self._generation.cancel()
        with suppress(ValueError):  # another thread is in it, and will end it
            self._pieces.close()

    @property
    def reply(self) -> Reply:
        """The whole reply. Reading this waits for its end, unless the stream was closed."""
        for _ in () if self._generation.is_cancelled else self._pieces:
            pass
        return self._generation.reply()


class _Spelling:
    """A reply's text as the model wrote it, up to the stop string that ended its answer."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], continues: bool) -> None:
        self.given: list[str] = []
        self._detokenizer = tokenizer.detokenizer(continues=continues)
        self._longest_stop = max(map(len, stops), default=0)
        self._held = ""

    def push(self, token: int, *, settled: bool) -> str:
        """If the reader has `settled` what came before, a stop can start only near the end."""
        new = self._detokenizer.push(token)
        self._held += new
        if not self._longest_stop:
            return self._give(len(self._held))
        return self._give(len(self._held) - len(new) - self._longest_stop if settled else 0)

    def finish(self, reader: ReplyReader) -> str:
        self._held += self._detokenizer.flush()
        if reader.stop is None:
            return self._give(len(self._held))
        answer = "".join(block.text for block in reader.blocks[-1:] if block.kind == "text")
        start = "".join([*self.given, self._held]).rfind(answer + reader.stop)
        if start < 0:
            return self._give(self._held.rfind(reader.stop))
        return self._give(start + len(answer) - sum(map(len, self.given)))

    def _give(self, count: int) -> str:
        piece, self._held = self._held[: max(count, 0)], self._held[max(count, 0) :]
        self.given.append(piece)
        return piece


class _Generation:
    """Takes one request through its attempts, and keeps what they wrote."""

    def __init__(
        self, engine: SharedEngine, attempts: Attempts, reader: ReplyReader, spelling: _Spelling
    ) -> None:
        self._engine, self._attempts = engine, attempts
        self._reader, self._spelling = reader, spelling
        self._ended: list[Done] = []
        self._tokens: list[int] = []
        self._error: StrataError | None = None
        self.is_cancelled = False

    def cancel(self) -> None:
        """From any thread."""
        self.is_cancelled = True

    def pieces(self) -> Generator[str, None, None]:
        try:
            yield from self._all_attempts()
        except StrataError as error:
            self._error = error
            raise

    def _all_attempts(self) -> Iterator[str]:
        reader = self._reader
        while True:
            yield from self._attempt()
            done = self._ended[-1]
            if not reader.has_enough and self._attempts.again(done.cause):
                continue
            if self.is_cancelled or not (request := reader.again(done)):
                break
            self._attempts = self._attempts.followed_by(request)
        yield from self._read(reader.sift())
        list(reader.finish(done))
        if reader.loop:
            _log.warning("loop break: %s", reader.loop)
        if rest := self._spelling.finish(self._reader):
            yield rest

    def reply(self) -> Reply:
        if self._error:
            raise self._error
        reader, last = self._reader, self._ended[-1] if self._ended else Done(cause="cancel")
        cause = reader.cause if reader.finished and reader.cause else "cancel"
        return Reply(
            text="".join(self._spelling.given),
            tokens=list(self._tokens),
            finish_reason=finish_reason(cause),
            cause=cause,
            retries=self._attempts.retries,
            loops_broken=reader.loops_broken,
            backend=self._engine.backend,
            seed=self._attempts.request.sampling.seed,
            prompt_tokens=reader.prompt_tokens,
            reused_tokens=min(last.reused, reader.prompt_tokens),
            prompt_ms=round(sum(done.prompt_ms for done in self._ended), 3),
            decode_ms=round(sum(done.decode_ms for done in self._ended), 3),
            content=reader.text("text"),
            reasoning=reader.text("reasoning"),
            tool_calls=[
                ToolCall(name=block.name, arguments=json.loads(block.text), id=f"call_{block.id}")
                for block in reader.blocks
                if block.kind == "call"
            ],
            logprobs=[self._logprob(each.id, each.logprob, each.top) for each in reader.scores],
            repairs=reader.repairs,
        )

    def _attempt(self) -> Iterator[str]:
        reader = self._reader
        with closing(self._engine.run(self._attempts.request)) as events, progress_bar() as show:
            event = next(events)
            while not isinstance(event, Done):
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Progress):
                    show("Reading the prompt", event.read, event.total)
                elif isinstance(event, Undone):
                    self._attempts.note(event)
                elif isinstance(event, Token):
                    self._attempts.note(event)
                    yield from self._read(reader.sift(event))
                event = events.send(self.is_cancelled or reader.has_enough)
            self._ended.append(event)

    def _read(self, tokens: Iterable[Token]) -> Iterator[str]:
        reader = self._reader
        for token in tokens:
            if reader.cause:
                return
            self._tokens.append(token.id)
            settled = bool([*reader.take(token)]) and reader.stop is None
            if piece := self._spelling.push(token.id, settled=settled):
                yield piece

    def _logprob(
        self, token: int, logprob: float | None, top: Sequence[tuple[int, float]] = ()
    ) -> TokenLogprob:
        text = self._reader.tokenizer.token_bytes(token).decode(errors="replace")
        others = [self._logprob(*other) for other in top]
        return TokenLogprob(token=token, text=text, logprob=logprob or 0.0, top=others)


def _keywords_of(
    options: Callable[_P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _P], None]]:
    """Type a method's parameters as those of `options`."""
    return lambda method: method


class LLM:
    """A model behind the guard, the loop breaker and the prefix cache.

    `model` is a hub name, a folder or a GGUF file. The keywords are the flags of `strata run`, as
    in `device="cpu"`, `slots=4` or `loop_break="on"`. Threads and tasks may share one `LLM`: up to
    `slots` of their replies are decoded together.
    """

    @_keywords_of(LibraryConfig)
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._options = LibraryConfig.resolve(model=model, **options)
        source = read_template(self._options.chat_template)
        engine = load_engine(Config.part_of(self._options))
        self._tokenizer = engine.tokenizer
        self._rules = engine.scheduler.rules
        self._engine = SharedEngine(engine)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if source is not None:
                self._tokenizer.template = self._tokenizer.template.replaced(source)
            self._prompter = Prompter(
                self._tokenizer, self._options, loop_break=self._options.loop_break
            )
            on_failure.pop_all()

    def chat(
        self,
        messages: Sequence[Message] | str,
        sampling: Sampling | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Reply:
        """The model's reply, up to its end of turn, a `stop` string, `max_tokens` or the context.

        If the last message is the assistant's, the reply continues it. A plain string is one
        message from the user; a model with no chat template continues it as text.
        """
        return self.stream(messages, sampling, **keywords).reply

    def stream(
        self,
        messages: Sequence[Message] | str,
        sampling: Sampling | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Stream:
        """`chat`, piece by piece."""
        if self._tokenizer.template.exists:
            return self._start(chat_ask(messages, sampling, keywords))
        if not isinstance(messages, str):
            raise InputError("this model has no chat template: give it plain text to continue")
        return self._start(raw_ask(messages, sampling, keywords))

    async def achat(
        self,
        messages: Sequence[Message] | str,
        sampling: Sampling | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Reply:
        """`chat`, for asyncio. Cancelling the task cancels the reply."""
        stream = await asyncio.to_thread(self.stream, messages, sampling, **keywords)
        async for _ in stream:
            pass
        return stream.reply

    def batch(
        self,
        conversations: Iterable[Sequence[Message] | str],
        sampling: Sampling | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> list[Reply]:
        """`chat` for each, in order. All are checked first, and `slots` are decoded at a time."""
        if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
            raise InputError("conversations must be a list of conversations, or of strings")
        streams = []
        for index, conversation in enumerate(conversations):
            try:
                streams.append(self.stream(conversation, sampling, **keywords))
            except InputError as error:
                raise type(error)(f"conversations[{index}]: {error}") from None
        with ThreadPoolExecutor(self._options.slots) as threads, ExitStack() as unfinished:
            for stream in streams:
                unfinished.enter_context(stream)
            return list(threads.map(lambda stream: stream.reply, streams))

    def complete(
        self,
        prompt: str | Sequence[int],
        sampling: Sampling | None = None,
        **keywords: Unpack[Keywords],
    ) -> Reply:
        """Continue text or token ids, with no template. The text may spell special tokens."""
        return self._start(raw_ask(prompt, sampling, keywords)).reply

    def close(self) -> None:
        """Free the model's memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, ask: Ask) -> Stream:
        [order] = self._prompter.orders(ask, self._rules.context)
        request = replace(order.request, progress=self._options.progress)
        self._rules.check(request)  # now, and not when the stream is first read
        attempts = Attempts(request, resume=self._options.nan_resume)
        continues = isinstance(ask.prompt, Raw) or ask.prompt.continues
        spelling = _Spelling(self._tokenizer, ask.stops, continues)
        reader = ReplyReader(order, self._tokenizer)
        return Stream(_Generation(self._engine, attempts, reader, spelling))
