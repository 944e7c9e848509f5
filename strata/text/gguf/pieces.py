"""Cuts text that holds no special token into a vocabulary's pieces, by BPE or as SentencePiece."""

import heapq
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from strata.models.gguf.header import NeedsLlamaCpp

SPACE = "\u2581"
_KEPT_WORDS, _LONGEST_KEPT = 2**15, 48


class Splitting(NamedTuple):
    """What a pre-tokenizer's name stands for."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False


_CLITIC = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# llama.cpp knows the case of ASCII letters only, and takes any other for both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _words(letters: str, digits: int) -> tuple[str]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_CLITIC}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{signs}|{_BLANKS}",)


def _cased_words(ending: str, digits: int) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3": Splitting(_words(r"\p{L}", 3), True, True),
    "qwen2 deepseek-r1-qwen": Splitting(_words(r"\p{L}", 1)),
    "qwen35": Splitting(_words(r"\p{L}\p{M}", 1)),
    "gpt-4o": Splitting(_cased_words(f"(?:{_CLITIC})?", 3)),
    "tekken": Splitting(_cased_words("", 1), True, True),
    "smollm": Splitting((r"\p{N}", _GPT2)),
}
SPLITTINGS = {name: each for names, each in _NAMES.items() for name in names.split()}


class BytePairs:
    """BPE over a text's bytes, within the words that a pre-tokenizer finds."""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str], splitting: Splitting) -> None:
        # A byte that has no token is lost, but it still keeps its neighbours apart.
        lacking = [each for each in pre_tokenizers.ByteLevel.alphabet() if each not in ids]
        self._size = len(ids)
        vocabulary = {**ids, **{each: len(ids) + n for n, each in enumerate(lacking)}}
        self._backend = _bpe(vocabulary, merges, ignore_merges=splitting.whole_words)
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])

    def __call__(self, text: str) -> list[int]:
        return [token for token in _encoded(self._backend, text) if token < self._size]


class CharacterPairs:
    """Gemma 4's BPE: over characters, a line at a time, with bytes for those that it lacks."""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str]) -> None:
        self._ids, self._backend = ids, _bpe(dict(ids), merges, byte_fallback=True)

    def __call__(self, text: str) -> list[int]:
        tokens: list[int] = []
        for run in filter(None, re.split("(\n+)", text.replace(" ", SPACE))):
            is_whole = run[0] == "\n" and run in self._ids
            tokens += [self._ids[run]] if is_whole else _encoded(self._backend, run)
        return tokens


class SentencePieces:
    """Joins the neighbours that make the token of the best score, and of equals the first.

    A list of merges, which `tokenizers` needs, cannot say that two are equal.
    """

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float], adds_space: bool) -> None:
        self._ids, self._scores, self._lead = ids, scores, SPACE * adds_space
        self._bytes = [ids.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
        if -1 in self._bytes:
            raise NeedsLlamaCpp("its vocabulary lacks a token for each byte")
        # A text can be cut before a space, unless some token has that character before one.
        inner = (token for token in ids if SPACE in token[1:])
        joined = {each for token in inner for each in re.findall(f"(?s).(?={SPACE})", token)}
        self._border = re.compile(f"(?<![{re.escape(''.join({SPACE, *joined}))}])(?={SPACE})")
        self._kept = lru_cache(_KEPT_WORDS)(self._word)

    def __call__(self, text: str) -> list[int]:
        tokens: list[int] = []
        for word in self._border.split(self._lead + text.replace(" ", SPACE)):
            tokens += self._kept(word) if len(word) <= _LONGEST_KEPT else self._word(word)
        return tokens

    def _word(self, word: str) -> list[int]:
        """Each piece is known by where it starts. One that was joined to its left has no end."""
        size, ids = len(word), self._ids
        ends, starts = [*range(1, size + 1)], [*range(-1, size)]  # by its start, and by its end
        queue: list[tuple[float, int, int, int]] = []

        def offer(start: int, middle: int) -> None:
            if start >= 0 and middle < size and (pair := word[start : ends[middle]]) in ids:
                heapq.heappush(queue, (-self._scores[ids[pair]], start, middle, ends[middle]))

        for start in range(size):
            offer(start, start + 1)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], starts[end] = end, 0, start
                offer(starts[start], start)
                offer(start, end)
        tokens: list[int] = []
        for piece in (word[start:end] for start, end in enumerate(ends) if end):
            tokens += [ids[piece]] if piece in ids else [self._bytes[b] for b in piece.encode()]
        return tokens


def _bpe(vocabulary: dict[str, int], merges: Sequence[str], **options: bool) -> Tokenizer:
    pairs = []
    for merge in dict.fromkeys(merges):  # of two that are the same, the first counts
        cut = merge.find(" ", 1)
        pairs.append((merge[:cut], merge[cut + 1 :]))
    # `tokenizers` may panic over such a merge, and that prints a trace.
    if not all(a in vocabulary and b in vocabulary and a + b in vocabulary for a, b in pairs):
        raise NeedsLlamaCpp("its merges name pieces that its vocabulary lacks")
    try:
        return Tokenizer(models.BPE(vocabulary, pairs, **options))
    except (TypeError, ValueError):
        raise NeedsLlamaCpp("its vocabulary is not valid UTF-8") from None


def _encoded(backend: Tokenizer, text: str) -> list[int]:
    """The batch form lets other threads run meanwhile, and computes no offsets."""
    ids: list[int] = backend.encode_batch_fast([text])[0].ids
    return ids
