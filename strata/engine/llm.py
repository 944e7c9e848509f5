"""The library's way to chat with a model."""

import os
from collections.abc import Sequence
from typing import Any, Self

from strata.core.request import Request
from strata.core.retry import Attempts
from strata.engine.load import load_engine
from strata.engine.options import EngineOptions
from strata.engine.reply import Reply, Stream, Transcript
from strata.engine.shared import SharedEngine
from strata.errors import InputError
from strata.models.protocol import DEFAULT_MODEL
from strata.models.text import Message
from strata.sampling import Sampling, whole_number, with_defaults

__all__ = ["LLM", "Reply", "Stream"]


class LLM:
    """A model behind the guard, the loop breaker and the prompt cache.

    `model` is a hub name, a folder or a GGUF file. The keywords are the flags of `strata run`, as
    in `device="cpu"`, `slots=4` or `loop_break="on"`. Threads may share one `LLM`: up to `slots`
    of their replies are decoded together.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._options = EngineOptions.resolve(model=model, **options)
        engine = load_engine(self._options)
        self._tokenizer = engine.tokenizer
        self._rules = engine.machine.rules
        self._engine = SharedEngine(engine)

    def chat(
        self,
        messages: Sequence[Message] | str,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] | str = (),
    ) -> Reply:
        """The model's reply, up to its end of turn, a `stop` string, `max_tokens` or the context.

        If the last message is the assistant's, the reply continues it. A plain string is one
        message from the user; a model with no chat template continues it as text.
        """
        return self.stream(messages, sampling, max_tokens=max_tokens, stop=stop).reply

    def stream(
        self,
        messages: Sequence[Message] | str,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] | str = (),
    ) -> Stream:
        """`chat`, piece by piece."""
        prompt, continues = self._prompt(messages)
        request = self._request(prompt, sampling, max_tokens)
        attempts = Attempts(request, resume=self._options.settings.nan_resume)
        detokenizer = self._tokenizer.detokenizer(_stop_strings(stop), continues=continues)
        return Stream(Transcript(self._engine, attempts, detokenizer))

    def close(self) -> None:
        """Free the model's memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prompt(self, messages: Sequence[Message] | str) -> tuple[list[int], bool]:
        """The prompt's ids, and whether the reply goes on with its text."""
        if not self._tokenizer.template.exists:
            if not isinstance(messages, str):
                raise InputError("this model has no chat template: give it plain text to continue")
            return self._tokenizer.encode(messages), True
        match messages:
            case str():
                return self._tokenizer.chat([{"role": "user", "content": messages}]), False
            case [*_, {"role": "assistant"}]:
                return self._tokenizer.chat(messages, continue_final=True), True
        return self._tokenizer.chat(messages), False

    def _request(self, prompt: list[int], sampling: object, max_tokens: int | None) -> Request:
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a strata.Sampling, not {type(sampling).__name__}")
        limit = self._rules.context if max_tokens is None else max_tokens
        request = Request(
            tokens=prompt,
            max_new=whole_number("max_tokens", limit, 1, 2**63 - 1),
            sampling=with_defaults(sampling or Sampling(), self._tokenizer.defaults),
            progress=self._options.model.progress,
        )
        self._rules.check(request)  # now, and not when the stream is first read
        return request


def _stop_strings(stop: object) -> Sequence[str]:
    strings = [stop] if isinstance(stop, str) else stop or ()
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) for each in strings):
        raise InputError(f"stop must be a string or a list of strings, not {stop!r:.40}")
    return strings
