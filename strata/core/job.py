"""One request inside the engine: its tokens so far, and the rules that watch each new one."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from strata.core.loop_breaker import breaker_for
from strata.core.loop_markers import Markers
from strata.core.payoff import DraftCost
from strata.core.request import MAX_TOP_LOGPROBS, Cause, Done, Request
from strata.core.slots import Slot
from strata.core.suffix import SuffixDrafter
from strata.errors import InputError
from strata.sampling import check_token_ids, whole_number
from strata.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What holds for every request of one engine."""

    settings: Settings
    vocab: int
    context: int
    chunk: int
    """The most prompt tokens in one pass: how long a prompt can hold up the other slots."""
    stop_tokens: frozenset[int]
    draft_cost: DraftCost
    markers: Markers
    bets: bool = True
    """Whether a window may begin on a guess of how the one before it ends."""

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
        check_token_ids(request.sampling, self.vocab)


class Job:
    def __init__(
        self, key: Hashable, request: Request, slot: Slot, checkpoints: set[int], rules: Rules
    ) -> None:
        self.key = key
        self.request = request
        self.slot = slot
        self.checkpoints = checkpoints
        self.tokens = list(request.tokens)
        """Prompt and reply. Once the reply has begun, the slot holds all but the last."""
        self.reused = len(slot.tokens)
        self.windows = self.drafted = self.accepted = self.banned_windows = 0
        self._rules = rules
        self._limit = min(len(self.tokens) + request.max_new, rules.context)
        self._stop_tokens = frozenset() if request.ignore_eos else rules.stop_tokens
        settings = replace(
            rules.settings, loop_break=request.loop_break or rules.settings.loop_break
        )
        self.breaker = breaker_for(settings, rules.markers, self.tokens[: request.prompt_length])
        self.ban: int | None = None
        """The id that the loop breaker biases at the next position."""
        self._suffix: SuffixDrafter | None = None
        self._last, self._repeats = -1, 0
        for token in self.tokens[request.prompt_length :]:
            self.banned_windows += self.ban is not None
            self._watch(token)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.tokens)

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def add(self, token: int) -> Cause | None:
        """Take one more token of the reply. Returns why the reply ends with it, if it does."""
        self.tokens.append(token)
        self.banned_windows += self.ban is not None  # each banned position opens a window
        if token in self._stop_tokens:
            return "eos"
        if self._suffix:
            self._suffix.push(token)
        if cause := self._watch(token):
            return cause
        if len(self.tokens) < self._limit:
            return None
        return "max_tokens" if self.generated == self.request.max_new else "context"

    def guess(self, limit: int) -> list[int]:
        """Suffix drafts. The index is built only now, so that the first token does not wait."""
        self._suffix = self._suffix or SuffixDrafter(self.tokens, self._rules.draft_cost)
        return self._suffix.propose(limit)

    def done(self, cause: Cause, kept: bool) -> Done:
        return Done(
            cause=cause,
            generated=self.generated,
            prompt_tokens=len(self.request.tokens),
            reused=self.reused,
            windows=self.windows,
            drafted=self.drafted,
            accepted=self.accepted,
            loops_broken=self.breaker.loops if self.breaker else 0,
            kept=kept,
        )

    def _watch(self, token: int) -> Cause | None:
        self._repeats = self._repeats + 1 if token == self._last else 1
        self._last = token
        if breaker := self.breaker:
            breaker.push(token)
            self.ban = breaker.ban
            if breaker.stop:
                return "loop"
        return "repeat" if 0 < self._rules.settings.repeat_stop_tokens <= self._repeats else None
