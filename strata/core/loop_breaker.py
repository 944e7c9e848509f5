"""The loop breaker: it watches a reply, and names the token that would continue a loop."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import index
from typing import Any, Literal, Self

from strata.core.loop_markers import MAX_ID, MarkerReader, Markers, token_ids
from strata.core.loop_periods import CopyTable, Periods
from strata.errors import InputError
from strata.settings import Settings, setting

LONGEST_PERIOD = 512


class LoopBreaker:
    """Watches one reply. `push` each token, then add `bias` to the next logit of `ban`."""

    def __init__(
        self,
        *,
        level: Literal["on", "strong"] = "on",
        edges: Iterable[int] = (),
        end_tokens: Iterable[int] = (),
        min_run: int | None = None,
        span: int | None = None,
        bias: float | None = None,
        prompt: Sequence[int] = (),
        _markers: Markers | None = None,
    ) -> None:
        if level not in ("on", "strong"):
            raise InputError(f"level must be 'on' or 'strong', not {level!r:.40}")
        markers = _markers or Markers()
        self._markers = replace(
            markers,
            edges=markers.edges.union(token_ids("edges", edges)),
            end_tokens=token_ids("end_tokens", end_tokens) or markers.end_tokens,
        )
        self._span: int = setting("loop_break_span", span)
        self._tokens: list[int] = []
        self._reader = MarkerReader(markers.spell)
        self._table = CopyTable()
        self._periods = Periods(self._tokens, LONGEST_PERIOD, setting("loop_break_min", min_run))
        self._left = 0
        self.ban: int | None = None
        self.bias: float = setting("loop_break_bias", bias)
        self.stop = False
        self.loops = 0

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, **options: Any) -> Self:
        """A breaker that knows a model's edges and its end of turn."""
        return cls(_markers=Markers.from_tokenizer(tokenizer), **options)

    def push(self, token: int) -> None:
        if not 0 <= (token := index(token)) <= MAX_ID:
            raise InputError(f"a token id must be from 0 to {MAX_ID}, not {token}")
        was_off = not self._left
        if self._reader.push(token) or token in self._markers.edges:
            self._left = 0
        self._tokens.append(token)
        self._table.push(token)
        if self._periods.find(self._table.copied):
            self._left = self._span
            self.loops += was_off
        elif self._left:
            self._left -= 1
        copy = self._table.next
        self.ban = copy if self._left and copy not in self._markers.end_tokens else None


def breaker_for(settings: Settings, markers: Markers, prompt: Sequence[int]) -> LoopBreaker | None:
    """The breaker of one request, or None when it is off."""
    if settings.loop_break == "off":
        return None
    return LoopBreaker(
        level=settings.loop_break,
        min_run=settings.loop_break_min,
        span=settings.loop_break_span,
        bias=settings.loop_break_bias,
        prompt=prompt,
        _markers=markers,
    )
