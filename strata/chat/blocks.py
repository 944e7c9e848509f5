"""Tokens to a reply, and the one stream of events that every API is translated from.

A reply is a row of blocks. Each is `Opened`, gets `Delta`s and is `Closed`; then comes `Finished`.
"""

import secrets
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from strata.chat.pieces import Arguments, Call, CallBegun, Piece, Words
from strata.chat.prompter import Order
from strata.core.request import Cause, Done, Request, Token
from strata.core.retry import finish_reason
from strata.encoding import well_formed
from strata.text import Tokenizer

Kind: TypeAlias = Literal["text", "reasoning", "call"]

FAULTS: dict[Cause | None, str] = {
    "repeat": "the model kept repeating one token",
    "loop": "the model did not leave a loop",
    "nonfinite": "the model's logits turned non-finite; --nan-resume on would heal that",
}
"""The causes that every API reports as a limit of length, though none was reached."""

_MAX_REPAIRS = 32
_ALTERNATIVE = struct.Struct("=id")


class Score:
    """A token's log-probabilities, packed. As objects they take six times the room, and Python
    cannot give that back while any newer object lies among them.
    """

    __slots__ = ("_top", "id", "logprob")

    def __init__(self, token: Token) -> None:
        self.id, self.logprob = token.id, token.logprob
        self._top = b"".join(_ALTERNATIVE.pack(*each) for each in token.top)

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(_ALTERNATIVE.iter_unpack(self._top))


@dataclass
class Block:
    kind: Kind
    index: int
    name: str
    """Of the tool that a call is for."""
    scores: slice
    """Which of the reply's scores are for this block's tokens."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    parts: list[str] = field(default_factory=list)
    cut: bool = False
    """A call that was streamed, and did not become whole. It must not be run."""

    @property
    def text(self) -> str:
        """Of a call, its arguments as JSON."""
        return "".join(self.parts)


class Opened(NamedTuple):
    block: Block


class Delta(NamedTuple):
    block: Block
    text: str


class Closed(NamedTuple):
    block: Block


class Finished(NamedTuple):
    pass


Event: TypeAlias = Opened | Delta | Closed | Finished


class ReplyReader:
    """With `tells_faults`, a reply that ends on one of the `FAULTS` says so in a last block.

    Give each token to `sift`, and `take` what that lets through. At the end, run the request that
    `again` gives, if any; otherwise `take` what `sift` has left, and `finish`.
    """

    def __init__(self, order: Order, tokenizer: Tokenizer, *, tells_faults: bool = False) -> None:
        self.blocks: list[Block] = []
        self.open: Block | None = None
        self.scores: list[Score] = []
        self.tokens = self.reasoning_tokens = self.calls = self.loops_broken = 0
        self.cause: Cause | None = None
        """Set as soon as it is known: later tokens are not part of the reply."""
        self.finished = False
        self.tokenizer = tokenizer
        self._order, self._echo, self._tells_faults = order, order.echo, tells_faults
        self._scores_placed = 0
        self._has_cut_call = False

    @property
    def prompt_tokens(self) -> int:
        return len(self._order.request.tokens)

    @property
    def stop(self) -> str | None:
        return self._order.parser.stop

    @property
    def loop(self) -> str:
        """What was done about a loop across turns, if there was one."""
        return self._order.loop

    @property
    def has_enough(self) -> bool:
        """Whether the request can be cancelled, since no further token will be read."""
        return self.cause is not None or self._is_withheld

    @property
    def _is_withheld(self) -> bool:
        return self._order.hold is not None and self._order.hold.passes is False

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls"]:
        if self._has_cut_call or finish_reason(self.cause or "cancel") != "stop":
            return "length"
        return "tool_calls" if self.calls else "stop"

    @property
    def repairs(self) -> list[str]:
        """What was left out or mended, in the request and in the reply."""
        repairs = filter(None, [self.loop, *self._order.repairs, *self._order.parser.repairs])
        return list(dict.fromkeys(repairs))[:_MAX_REPAIRS]

    @property
    def reply_repairs(self) -> list[str]:
        """Those of the reply alone. They never quote it."""
        return list(dict.fromkeys(self._order.parser.repairs))

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def sift(self, token: Token | None = None) -> list[Token]:
        """The tokens that may be read now. In a loop across turns, they wait for a verdict."""
        if (hold := self._order.hold) is None:
            return [token] if token else []
        if token:
            hold.push(token)
        return hold.release()

    def again(self, done: Done) -> Request | None:
        """The next try, if the reply that has ended is withheld."""
        if hold := self._order.hold:
            hold.finish(cut=finish_reason(done.cause) != "stop")
        if not (self._is_withheld and self._order.then):
            return None
        self._order = self._order.then
        return self._order.request

    def take(self, token: Token) -> Iterator[Event]:
        if self.cause:
            return
        self.tokens += 1
        if token.logprob is not None and token.id not in self.tokenizer.stop_tokens:
            self.scores.append(Score(token))
        yield from self._place(self._order.parser.push(token.id))
        if self.open and self.open.kind == "reasoning":
            self.reasoning_tokens += 1
        if self.stop is not None:
            self.cause = "stop_string"

    def finish(self, done: Done) -> Iterator[Event]:
        if self._is_withheld and not self._order.then:
            self.cause = "stop_string"  # not a limit, at which agents would ask for more
        rest = self._order.parser.finish(cut=finish_reason(self.cause or done.cause) != "stop")
        self.cause = self.cause or (done.cause if self.stop is None else "stop_string")
        self.loops_broken, self.finished = done.loops_broken + bool(self.loop), True
        yield from self._place(rest)
        yield from self._close()
        if self._tells_faults and self.cause in FAULTS:
            yield from self._add("text", f"\n\n[Strata ended this reply: {FAULTS[self.cause]}.]")
            yield from self._close()
        if (line := self._order.last_line) and self.cause != "cancel":
            yield from self._add("text", f"\n\n{line}" if self.text("text") else line)
            yield from self._close()
        yield Finished()

    def _place(self, pieces: Iterable[Piece]) -> Iterator[Event]:
        if self._echo:
            pieces, self._echo = [Words("text", self._echo), *pieces], ""
        for piece in pieces:
            if self._order.one_call and self.calls:
                return
            match piece:
                case Words(kind, text):
                    yield from self._add(kind, text)
                case CallBegun(name):
                    yield from self._begin("call", name)
                case Arguments(text):
                    yield from self._add("call", text)
                case Call():
                    yield from self._end_call(piece)
                case _:
                    assert self.open
                    self.open.cut = self._has_cut_call = True
                    yield from self._close()

    def _end_call(self, call: Call) -> Iterator[Event]:
        if not (self.open and self.open.kind == "call"):
            yield from self._begin("call", call.name)
            yield from self._add("call", call.json)
        yield from self._close()
        self.calls += 1
        if self._order.one_call:
            self.cause = self.cause or "stop_string"

    def _begin(self, kind: Kind, name: str = "") -> Iterator[Event]:
        yield from self._close()
        scores = slice(self._scores_placed, self._scores_placed)
        self.open = Block(kind, len(self.blocks), well_formed(name), scores)
        self.blocks.append(self.open)
        yield Opened(self.open)

    def _add(self, kind: Kind, text: str) -> Iterator[Event]:
        if self.open is None or self.open.kind != kind:
            yield from self._begin(kind)
        assert self.open
        text = well_formed(text) if kind == "call" else text
        self.open.parts.append(text)
        self._scores_placed = len(self.scores)
        self.open.scores = slice(self.open.scores.start, self._scores_placed)
        yield Delta(self.open, text)

    def _close(self) -> Iterator[Event]:
        if block := self.open:
            self.open = None
            yield Closed(block)
