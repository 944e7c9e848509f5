"""The choices of one HTTP request, from the pool's events to the APIs' events."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from strata.chat.ask import Ask
from strata.chat.blocks import Event
from strata.chat.prompter import Order
from strata.cluster.pool import Pool
from strata.core.request import Done, Failed, Token
from strata.server import limits
from strata.server.choice import Choice
from strata.server.failure import Failure
from strata.server.metrics import Metrics
from strata.text import Tokenizer

_TOKENS_A_TURN = 256  # of the event loop, so that a backlog does not hold up other streams

_log = logging.getLogger(__name__)


class Generation:
    """Engines never wait for a client: what they send is kept here until `events` is called."""

    def __init__(
        self, ask: Ask, orders: Sequence[Order], tokenizer: Tokenizer, pool: Pool, metrics: Metrics
    ) -> None:
        self.choices = [Choice(index, order, ask, tokenizer) for index, order in enumerate(orders)]
        self.requests = [order.request for order in orders]
        self.news = asyncio.Event()
        self._prompts = self.choices[:: ask.n]
        self._pool, self._metrics = pool, metrics
        self._unread: deque[tuple[Choice, Token | Done | Failed]] = deque()
        self._sifted: deque[tuple[Choice, Token | Done]] = deque()
        """A reply that was held back comes all at once, and that is not the client's fault."""
        self._overrun = False
        self._unfinished = len(orders)
        self._began_at = 0.0
        self._first_token_at: dict[Choice, float] = {}

    def start(self) -> None:
        """Queue the choices. Only from here on does it belong to the event loop."""
        self._began_at = time.monotonic()
        deliveries = (partial(self._deliver, choice) for choice in self.choices)
        tickets = self._pool.submit(list(zip(self.requests, deliveries, strict=True)))
        for choice, ticket in zip(self.choices, tickets, strict=True):
            choice.ticket = ticket

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def begun(self) -> bool:
        """Whether it is too late for an unseen retry."""
        return bool(self._first_token_at)

    @property
    def first_token_at(self) -> float | None:
        return min(self._first_token_at.values(), default=None)

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self._prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self._prompts)

    @property
    def tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    def events(self) -> Iterator[tuple[Choice, Event]]:
        """What has happened since the last call. Raises what made a choice fail."""
        self.news.clear()
        if self._overrun:
            message = f"the client fell {limits.MAX_UNREAD_TOKENS} tokens behind the reply"
            raise Failure(408, message, "slow_reader")
        for _ in range(_TOKENS_A_TURN):
            if not (self._sifted or self._unread):
                return
            if not self._sifted:
                self._sift(*self._unread.popleft())
            if self._sifted:
                yield from self._read(*self._sifted.popleft())
        asyncio.get_running_loop().call_soon(self.news.set)

    def cancel(self) -> None:
        self._pool.cancel(*(choice.ticket for choice in self.choices if not choice.finished))

    def _sift(self, choice: Choice, item: Token | Done | Failed) -> None:
        if isinstance(item, Token):
            self._sifted.extend((choice, token) for token in choice.sift(item))
            if choice.has_enough:
                self._pool.cancel(choice.ticket)
            return
        if isinstance(item, Failed) and not choice.has_enough:
            raise item.error
        done = item if isinstance(item, Done) else Done(cause="cancel")
        if request := choice.again(done):
            deliver = partial(self._deliver, choice)
            choice.ticket = self._pool.follow(choice.ticket, request, deliver)
        else:
            self._sifted.extend((choice, token) for token in choice.sift())
            self._sifted.append((choice, done))

    def _read(self, choice: Choice, item: Token | Done) -> Iterator[tuple[Choice, Event]]:
        if isinstance(item, Done):
            yield from ((choice, event) for event in choice.finish(item))
            self._count(choice)
            return
        yield from ((choice, event) for event in choice.take(item))
        if choice.has_enough:
            self._pool.cancel(choice.ticket)

    def _deliver(self, choice: Choice, item: Token | Done | Failed) -> None:
        if self._overrun:
            return
        if choice not in self._first_token_at and isinstance(item, Token):
            self._first_token_at[choice] = now = time.monotonic()
            self._metrics.first_token_seconds.observe(now - self._began_at)
        self._unread.append((choice, item))
        if len(self._unread) > limits.MAX_UNREAD_TOKENS:
            self._overrun, self._unread = True, deque()
            self.cancel()
        self.news.set()

    def _count(self, choice: Choice) -> None:
        self._unfinished -= 1
        self._metrics.loops_broken.inc(choice.loops_broken)
        if choice.loop:
            _log.warning("loop break: %s", choice.loop)
        if choice.tokens > 1:
            elapsed = time.monotonic() - self._first_token_at[choice]
            self._metrics.token_seconds.observe(elapsed / (choice.tokens - 1))
