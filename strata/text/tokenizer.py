"""A model's way between text and token ids, whatever kind of file it came from."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol

from strata.encoding import well_formed
from strata.families import inline_controls, spoken_controls
from strata.sampling import Sampling
from strata.text.controls import ControlEscaper
from strata.text.detokenizer import Detokenizer
from strata.text.template import ChatTemplate, Message, Tool, plain_messages


class Vocabulary(Protocol):
    """What differs between a `tokenizer.json`, a GGUF file and llama.cpp."""

    size: int
    controls: dict[str, int]
    """The special tokens, by their spelling."""

    def encode(self, text: str, *, controls: bool, framed: bool = False) -> list[int]:
        """`controls` reads special tokens' spellings as those tokens; `framed` adds BOS."""

    def token_bytes(self, token: int) -> bytes: ...


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        stop_tokens: Iterable[int],
        defaults: Sampling,
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.stop_tokens = frozenset(stop_tokens)
        self.defaults = defaults
        self.markers = spoken_controls(vocabulary.controls)
        """The control tokens that are part of what the model says."""
        self._inline_markers = inline_controls(self.markers)
        self._escaper = ControlEscaper(vocabulary.controls)
        self._unspoken = self.stop_tokens | {
            token for spelling, token in vocabulary.controls.items() if spelling not in self.markers
        }

    @property
    def size(self) -> int:
        """How many ids have a spelling. A model's rows of logits may be padded beyond it."""
        return self.vocabulary.size

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, as transformers reads one: special tokens' spellings are those tokens."""
        return self.vocabulary.encode(well_formed(text), controls=True, framed=add_special_tokens)

    def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        continue_final: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The prompt for the next reply, or with `continue_final` for the rest of the last one.

        Only the template can write a control token. `variables` go to it (`enable_thinking`).
        """
        parts = self.chat_parts(messages, tools, continue_final=continue_final, **variables)
        return self.encode_parts(parts)

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int]:
        encode = self.vocabulary.encode
        return [token for text, controls in parts for token in encode(text, controls=controls)]

    def chat_parts(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        continue_final: bool = False,
        **variables: Any,
    ) -> list[tuple[str, bool]]:
        """The prompt's text in stretches, each with whether to read control tokens in it."""
        escape = self._escaper.escape
        text = self.template.render(
            [self._escaped(message) for message in plain_messages(messages)],
            escape(tools) if tools else None,
            continue_final=continue_final,
            variables=escape(variables),
        )
        return list(self._escaper.split(well_formed(text)))

    def token_bytes(self, token: int) -> bytes:
        """A token's spelling, which may be part of a character. Padding ids have none."""
        return self.vocabulary.token_bytes(token) if 0 <= token < self.size else b""

    def spoken_bytes(self, token: int) -> bytes:
        """What a token adds to a reply: nothing for a control token, unless it is a marker."""
        return b"" if token in self._unspoken else self.token_bytes(token)

    def detokenizer(self, *, continues: bool = False) -> Detokenizer:
        """For one reply. One that `continues` a prompt's text keeps its leading space."""
        return Detokenizer(self.spoken_bytes, drop_space=self._adds_space and not continues)

    def decode(self, tokens: Iterable[int], *, continues: bool = False) -> str:
        detokenizer = self.detokenizer(continues=continues)
        return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        kept = self._inline_markers if message["role"] == "assistant" else frozenset()
        escaped: dict[str, Any] = self._escaper.escape(message, kept)
        return escaped

    @cached_property
    def _adds_space(self) -> bool:
        """SentencePiece puts a space before a text, which is no part of it."""
        tokens = self.vocabulary.encode("a", controls=False)
        return b"".join(map(self.token_bytes, tokens)) == b" a"
