"""What the engine is asked for, and the events with which it answers.

A request that is taken gets `Reused`, a `Token` for each token, and then exactly one of `Done` and
`Failed`. Between them come any `Progress`, `Held` and `Undone`. One that never started gets only
its closing event.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from strata.config import LoopLevel
from strata.errors import StrataError
from strata.sampling import Sampling

Finish = Literal["stop", "length", "cancel", "nonfinite"]
Cause = Literal[
    "eos", "stop_string", "max_tokens", "context", "repeat", "loop", "nonfinite", "cancel"
]

FINISH: dict[Cause, Finish] = {
    "eos": "stop",
    "stop_string": "stop",
    "max_tokens": "length",
    "context": "length",
    "repeat": "length",
    "loop": "length",
    "nonfinite": "nonfinite",
    "cancel": "cancel",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    tokens: Sequence[int]
    """The prompt, and then any earlier part of the reply."""
    max_new: int
    """Not counting an earlier part of the reply. The context may end the reply sooner."""
    sampling: Sampling = field(default_factory=Sampling)
    """Already resolved by the caller. With no temperature the request is greedy."""
    reply_from: int | None = None
    """The ids from this index on are an earlier part of the reply."""
    undone: Mapping[int, int] = field(default_factory=dict)
    """The `Undone` events of that part: each one's token, by its index."""
    loop_break: LoopLevel | None = None
    """None is the engine's own setting."""
    grammar: str | None = None
    """An llguidance grammar that the reply must follow."""
    logprobs: int | None = None
    """Each token comes with its log-probability and this many alternatives."""
    ignore_eos: bool = False
    progress: bool = False
    """Send `Progress` after each chunk of the prompt."""
    thinking_budget: int | None = None
    """After this many tokens of reasoning the engine closes it, so that an answer follows."""

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) if self.reply_from is None else self.reply_from


@dataclass(frozen=True, slots=True)
class Reused:
    """The request has a slot, and the cache held this many of its tokens."""

    count: int


@dataclass(frozen=True, slots=True)
class Progress:
    """So much of the prompt is in the slot, what was reused included."""

    read: int
    total: int


@dataclass(frozen=True, slots=True)
class Held:
    """The reply goes on, but the loop breaker holds this many tokens back.

    It shows that the engine is alive, and gives the caller a turn to cancel.
    """

    count: int


@dataclass(frozen=True, slots=True)
class Undone:
    """Held tokens were dropped. Only a caller that may resume the reply needs to know."""

    index: int
    """In the reply, of the next token to be sent."""
    token: int
    """The one that stood there."""


@dataclass(frozen=True, slots=True)
class Token:
    """One token of the reply. A stop token is sent too, as the last."""

    id: int
    logprob: float | None = None
    """Under the model's raw logits, before any sampling setting."""
    top: Sequence[tuple[int, float]] = ()
    """The likeliest ids with their log-probabilities, best first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Done:
    """The end of one attempt. After `nonfinite`, the engine has dropped all that it cached."""

    cause: Cause
    generated: int = 0
    prompt_tokens: int = 0
    reused: int = 0
    prompt_ms: float = 0.0
    decode_ms: float = 0.0
    windows: int = 0
    drafted: int = 0
    accepted: int = 0
    loops_broken: int = 0
    """Of the whole reply, an earlier part included."""
    kept: bool = False
    """Whether the conversation stays in the prefix cache."""

    @property
    def finish(self) -> Finish:
        return FINISH[self.cause]


@dataclass(frozen=True, slots=True)
class Failed:
    """The request was refused (`InputError`) or could not go on. The engine does go on."""

    error: StrataError


Event: TypeAlias = Reused | Progress | Held | Undone | Token | Done | Failed
