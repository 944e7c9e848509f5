"""Token masks that hold a reply to a grammar, from llguidance. It is imported on first use.

A client chooses what this costs, so the engine runs it in the workers of `engine/grammars`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from strata.errors import InputError
from strata.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_WORD_BITS = 32
_LEAD = b"\x02"  # merges with nothing, so it shields a fragment from SentencePiece's added space


class Grammar:
    """One reply's place in its grammar. Where the grammar is complete, stop tokens are allowed."""

    def __init__(self, matcher: "LLMatcher", vocab: int, stop_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._words = -(-vocab // _WORD_BITS)
        self._stop_tokens = stop_tokens

    @property
    def error(self) -> str | None:
        """Why no token is allowed any more: the grammar ran into one of llguidance's limits."""
        return _summary(self._matcher.get_error()) if self._matcher.is_error() else None

    def after(self, reply: Sequence[int]) -> "Grammar":
        """A copy that has moved past `reply`. It is not compiled again."""
        grammar = Grammar(self._matcher.deep_copy(), self._words * _WORD_BITS, self._stop_tokens)
        grammar.commit(reply)
        if grammar.error:
            raise InputError("the reply so far does not fit the grammar")
        return grammar

    def masks(self, drafts: Sequence[int] = ()) -> NDArray[np.int32]:
        """int32 `[len(drafts) + 1, ceil(vocab / 32)]`: each row follows the drafts before it.

        Rows behind a forbidden draft or a stop token allow everything: their picks are not used.
        """
        masks = np.full((len(drafts) + 1, self._words), -1, np.int32)
        self._fill(masks[0])
        taken = 0
        for draft in drafts:
            if draft in self._stop_tokens or not allows(masks[taken], draft):
                break
            self._matcher.consume_token(draft)
            taken += 1
            self._fill(masks[taken])
        if taken:
            self._matcher.rollback(taken)
        return masks

    def commit(self, tokens: Sequence[int]) -> None:
        """Move past tokens that were emitted."""
        self._matcher.consume_tokens([token for token in tokens if token not in self._stop_tokens])

    def _fill(self, row: NDArray[np.int32]) -> None:
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        if self._matcher.is_error():
            row[:] = 0  # llguidance would allow a stop token, as if the reply were whole


class GrammarCompiler:
    """Makes grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def compile(self, lark: str) -> Grammar:
        """From llguidance's Lark dialect.

        Rules with `stop=` or `max_tokens=` cannot be rolled back, and so do not go with drafts.
        """
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(lark), log_level=0)
        grammar = Grammar(matcher, self._tokenizer.size, self._tokenizer.stop_tokens)
        if grammar.error or not grammar.masks().any():
            raise InputError(f"the grammar cannot be used: {grammar.error}")
        return grammar

    @cached_property
    def _tokens(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._tokenizer.stop_tokens:
            raise InputError("a grammar needs a model with an end-of-text token")
        source = _TokenSource(self._tokenizer)
        return LLTokenizer(TokenizerWrapper(source), eos_token=sorted(self._tokenizer.stop_tokens))


class _TokenSource:
    """A tokenizer in the shape that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = tokenizer.vocabulary
        self.eos_token_id = min(tokenizer.stop_tokens)
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        specials = {*tokenizer.vocabulary.controls.values(), *tokenizer.stop_tokens}
        self.special_token_ids = sorted(token for token in specials if token < tokenizer.size)

    def __call__(self, fragment: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, which a grammar forces in mid-reply."""
        for lead in (b"", _LEAD):
            tokens = self._vocabulary.encode((lead + fragment).decode(), controls=False)
            for skipped in range(3):
                if b"".join(self.tokens[token] for token in tokens[skipped:]) == fragment:
                    return tokens[skipped:]
        # A normaliser changed the text, so spell it byte by byte.
        return [self._byte_tokens[byte] for byte in fragment if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}


def allows(mask: NDArray[np.int32], token: int) -> bool:
    word, bit = divmod(token, _WORD_BITS)
    return bool(int(mask[word]) >> bit & 1)


def _summary(error: str) -> str:
    """llguidance follows its first line with the grammar and the parser's state."""
    return error.strip().partition("\n")[0][:300]
