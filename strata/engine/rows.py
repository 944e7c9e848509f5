"""Between the scheduler and the kernels: a request's parts as windows, and their verdicts."""

from collections.abc import Sequence
from dataclasses import replace

from strata.core.plan import Outcome, Part
from strata.core.request import Request, Token
from strata.engine.grammars.masks import Grammars
from strata.kernels.history import History
from strata.kernels.recipe import HARD_BAN
from strata.kernels.window import Status, Verdict, Window
from strata.sampling import Sampling, has_penalties, with_defaults, with_seed

_GREEDY = Sampling(temperature=0)


class Rows:
    """What one request's rows need beyond its tokens: penalty history, grammar, logprobs."""

    def __init__(self, request: Request, grammars: Grammars) -> None:
        self._sampling = with_seed(with_defaults(request.sampling, _GREEDY))
        self._request, self._grammars = request, grammars
        self._start(request.tokens)

    def cut_back(self, tokens: list[int]) -> None:
        """Forget whatever it has seen beyond `tokens`."""
        if len(tokens) < self._seen:
            old = self.masks
            self._start(tokens)
            if old:
                old.close()  # only now, so that the same worker takes the new ones

    def window(self, part: Part) -> Window:
        """Call it once the window before is committed, so that ban and penalties are right."""
        if not part.replies:
            return unused_window(part)
        sequence = part.sequence
        window = self.next_window(sequence.tokens, part.drafts)
        window.draft_probabilities, window.logprobs = part.probabilities, self._request.logprobs
        if self.masks:
            window.mask = self.masks.rows(part.drafts)
        if sequence.steering.ban is not None:
            window.ban, window.ban_bias = sequence.steering.ban, sequence.steering.bias
        if others := sequence.steering.also_banned:  # a window with a ban has one row
            window.sampling = with_bans(self._sampling, others, sequence.steering.bias)
        return window

    def next_window(self, tokens: list[int], drafts: Sequence[int]) -> Window:
        """The window that follows `tokens`, which are all that is committed.

        Only its first row is masked, so a draft model never waits for the grammar.
        """
        if self._history or self.masks:
            self._catch_up(tokens)
        return Window(
            sampling=self._sampling,
            position=len(tokens),
            drafts=drafts,
            history=self._history,
            mask=self.masks.first_row(len(drafts) + 1) if self.masks else None,
        )

    def ask_masks(self, part: Part) -> bool:
        """Have a part's masks computed. Returns whether this call began that work."""
        if not (self.masks and part.replies):
            return False
        self._catch_up(part.sequence.tokens)
        return self.masks.ask([*part.assumed, *part.guessed])

    def has_masks(self, part: Part) -> bool:
        """Whether the part can run. If so, guesses that the grammar forbids are dropped from it."""
        if not (self.masks and part.replies):
            return True
        allowed = self.masks.allowed([*part.assumed, *part.guessed])
        if allowed is not None:
            part.trim(allowed)
        return allowed is not None

    def outcome(self, verdict: Verdict) -> Outcome:
        if verdict.logprobs is None:
            tokens = list(map(Token, verdict.tokens))
        else:
            pairs = zip(verdict.tokens, verdict.logprobs, strict=True)
            tokens = [Token(token, *logprobs) for token, logprobs in pairs]
        if verdict.status is not Status.EMPTY:
            return Outcome(tokens, verdict.nonfinite_row)
        limit = self.masks and self.masks.limit
        return Outcome(tokens, empty=limit or "logit_bias or the grammar rules out every token")

    def _start(self, tokens: Sequence[int]) -> None:
        length, grammar = self._request.prompt_length, self._request.grammar
        prompt, reply = tokens[:length], tokens[length:]
        self._seen = len(tokens)
        self._history = History(prompt, reply) if has_penalties(self._sampling) else None
        self.masks = self._grammars.open(grammar, reply) if grammar else None

    def _catch_up(self, tokens: list[int]) -> None:
        new, self._seen = tokens[self._seen :], len(tokens)
        if self._history:
            self._history.extend(new)
        if self.masks and new:
            self.masks.commit(new)


def unused_window(part: Part) -> Window:
    """For rows whose picks nobody wants."""
    return Window(sampling=_GREEDY, position=part.position, drafts=part.drafts)


def with_bans(sampling: Sampling, tokens: Sequence[int], bias: float) -> Sampling:
    """The kernels take one ban, so these go into `logit_bias`. None becomes a hard ban."""
    biases = dict(sampling.logit_bias or {})
    for token in tokens:
        if (given := biases.get(token, 0.0)) > HARD_BAN:
            biases[token] = max(given + bias, HARD_BAN + 1)
    return replace(sampling, logit_bias=biases)
