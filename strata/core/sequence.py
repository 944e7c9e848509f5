"""One request inside the engine: its tokens so far, and the rules that watch each new one."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from strata.config import Config
from strata.core.cache.orders import Probe
from strata.core.cache.prefix import Slot
from strata.core.loops.markers import Markers
from strata.core.request import Cause, Done, Request, Token, Undone
from strata.core.steering import Steering
from strata.errors import InputError
from strata.sampling import MAX_TOP_LOGPROBS, check_token_ids, whole_number


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What holds for every request of one engine."""

    config: Config
    vocab: int
    context: int
    chunk: int
    """The most tokens of prefill in a pass while nobody waits for a token."""
    short_chunk: int
    """And while somebody does: it bounds the gaps in a stream."""
    stop_tokens: frozenset[int]
    markers: Markers
    looks_ahead: bool = True
    """Whether a window may begin before the one in flight is committed."""

    def check(self, request: Request) -> None:
        length = len(request.tokens)
        if not length:
            raise InputError("the prompt is empty")
        if length >= self.context:
            raise InputError(
                f"the prompt has {length} tokens, and the context holds {self.context} with the "
                "reply; shorten the prompt or raise --context"
            )
        for token in (min(request.tokens), max(request.tokens)):
            whole_number("a token id", token, 0, self.vocab - 1)
        whole_number("max_new", request.max_new, 0, 2**63 - 1)
        whole_number("reply_from", request.prompt_length, 1, length)
        whole_number("logprobs", request.logprobs or 0, 0, MAX_TOP_LOGPROBS)
        for index, token in request.undone.items():
            whole_number("an index in undone", index, 1, length - request.prompt_length)
            whole_number("a token id in undone", token, 0, self.vocab - 1)
        check_token_ids(request.sampling, self.vocab)


class State(Enum):
    WAITING = auto()
    """For a slot and pages: it is new, was preempted, or had a loop undone."""
    LOADING = auto()
    """Its cached prefix is on the way to the device."""
    PREFILL = auto()
    """Its other tokens go through the model, a chunk a pass."""
    DECODE = auto()
    """Its reply grows, a window a pass."""
    ENDED = auto()


_NEXT_STATES = {
    State.WAITING: (State.LOADING, State.ENDED),
    State.LOADING: (State.PREFILL, State.WAITING, State.ENDED),
    State.PREFILL: (State.DECODE, State.WAITING, State.ENDED),
    State.DECODE: (State.WAITING, State.ENDED),
    State.ENDED: (),
}


class Sequence:
    """A request in the scheduler: its state, its tokens, and the rules that end its reply."""

    slot: Slot
    """From its admission on."""

    def __init__(self, key: Hashable, request: Request, rules: Rules, arrival: int) -> None:
        self.key = key
        self.request = request
        self.arrival = arrival
        self.state = State.WAITING
        self.has_begun = False
        self.probe: Probe | None = None
        self.leader: tuple[Sequence, int] | None = None
        """Another sequence, and how much of this one's prompt it is about to offer."""
        self.checkpoints: set[int] = set()
        self.tokens = list(request.tokens)
        """Prompt and reply. Once the reply has begun, the slot holds all but the last."""
        self.unsent: list[Token] = []
        """The last of `tokens`, which the loop breaker holds back."""
        self.reused = self.windows = self.drafted = self.accepted = 0
        self._limit = min(len(self.tokens) + request.max_new, rules.context)
        self._stop_tokens = frozenset() if request.ignore_eos else rules.stop_tokens
        self.steering = Steering(request, rules.config, rules.markers)

    def enter(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.state} cannot lead to {state}"
        self.state = state

    @property
    def prefill_end(self) -> int:
        """A preempted reply leaves its last token to a window, which then is the one it lost."""
        return len(self.tokens) - bool(self.generated)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.tokens)

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def add(self, pick: Token) -> Cause | None:
        """Take one more token of the reply. Returns why the reply ends with it, if it does."""
        self.unsent.append(pick)
        self.tokens.append(token := pick.id)
        self.steering.banned_windows += self.steering.ban is not None  # each opens a window
        if token in self._stop_tokens:
            return "eos"
        if cause := self.steering.push(token):
            return cause
        if len(self.tokens) < self._limit or self.steering.undoes:
            return None
        return "max_tokens" if self.generated == self.request.max_new else "context"

    def release(self, ends: bool) -> list[Token]:
        """The tokens to send now. A reply that `ends` by its own rules holds none back."""
        held = 0 if ends else self.steering.undoes or self.steering.held
        count = len(self.unsent) - held
        released, self.unsent = self.unsent[:count], self.unsent[count:]
        return released

    def undo(self) -> Undone:
        """Drop the tokens that are held back."""
        del self.tokens[-len(self.unsent) :]
        undone = Undone(len(self.tokens) - self.request.prompt_length, self.unsent[0].id)
        self.unsent = []
        self.steering.undo(undone.token, self.tokens[self.request.prompt_length :])
        return undone

    def done(self, cause: Cause, kept: bool) -> Done:
        return Done(
            cause=cause,
            generated=self.generated - len(self.unsent),
            prompt_tokens=len(self.request.tokens),
            reused=self.reused,
            windows=self.windows,
            drafted=self.drafted,
            accepted=self.accepted,
            loops_broken=self.steering.loops,
            kept=kept,
        )
