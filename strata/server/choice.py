"""One reply of an HTTP request, and what the pool knows of it."""

from collections.abc import Sequence

from strata.chat.ask import Ask, Chat, Json
from strata.chat.blocks import ReplyReader, Score
from strata.chat.prompter import Order
from strata.cluster.pool import Ticket
from strata.text import Tokenizer


class Choice(ReplyReader):
    ticket: Ticket

    def __init__(self, index: int, order: Order, ask: Ask, tokenizer: Tokenizer) -> None:
        # An agent shows its user the reply's text, and never the `strata` object.
        is_agent = isinstance(ask.prompt, Chat) and bool(ask.prompt.tool_use.tools)
        super().__init__(order, tokenizer, tells_faults=is_agent)
        self.index = index
        self._scores_sent = 0

    @property
    def cached_tokens(self) -> int:
        return min(self.ticket.reused, self.prompt_tokens)

    @property
    def report(self) -> Json:
        """The `strata` object: what the APIs have no word for."""
        report = {
            "cause": self.cause,
            "retries": self.ticket.attempts.retries + self.ticket.moves,
            "loops_broken": self.loops_broken,
            "replica": self.ticket.replica,
        }
        return report | {"repairs": repairs} if (repairs := self.repairs) else report

    def new_scores(self) -> Sequence[Score]:
        """Those that came since the last call."""
        start, self._scores_sent = self._scores_sent, len(self.scores)
        return self.scores[start:]
