"""Tokenizers with a token a byte, in which a family's markers are control tokens or plain text."""

import re

import pytest

from strata.families import FAMILIES
from strata.sampling import Sampling
from strata.text import ChatTemplate, GrammarCompiler, Tokenizer
from strata.text.grammar import allows

EOS = 256
_LOOKS_SPECIAL = re.compile(
    r"<\|[^\s<>]+>|<[a-z_]+\|>|<\uff5c[^\uff5c]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]+\]"
    r"|\]<\]minimax\[>\[|</?(?:[a-z]+:)?(?:think|tool_call|arg_key|arg_value)>"
)

_ONE_OF_A_KIND = {"hermes", "qwen-xml", "llama", "gpt-oss", "gemma4", "glm", "mistral", "lfm"}


def families(wanted=lambda family: True):
    """Runs a test for each. All but a few are left to ci/formats.sh, to keep `make test` quick."""
    cases = [
        pytest.param(family, id=name, marks=() if name in _ONE_OF_A_KIND else pytest.mark.formats)
        for name, family in FAMILIES.items()
        if wanted(family)
    ]
    return pytest.mark.parametrize("family", cases)


class Bytes:
    def __init__(self, specials):
        self._spellings = [*(bytes([byte]) for byte in range(EOS)), *map(str.encode, specials)]
        self.size = len(self._spellings)
        self.controls = {spelling: EOS + index for index, spelling in enumerate(specials)}
        self._control = re.compile(f"({'|'.join(map(re.escape, specials))})")

    def encode(self, text, *, controls, framed=False):
        parts = self._control.split(text) if controls else [text]
        return [
            token
            for index, part in enumerate(parts)
            for token in ([self.controls[part]] if index % 2 else part.encode())
        ]

    def token_bytes(self, token):
        return self._spellings[token]


def tokenizer_for(source="", family=None):
    """With a `family`, whatever looks special among its markers is a control token."""
    specials = dict.fromkeys(["<eos>", *_LOOKS_SPECIAL.findall(repr(family))])
    template = ChatTemplate({"default": source}, {"bos_token": "<bos>", "eos_token": "<eos>"})
    return Tokenizer(Bytes(list(specials)), template, [EOS], Sampling(temperature=0))


def refused(tokenizer, grammar, reply):
    """The rest of a reply from where the grammar refuses it. None if it takes all, and the end."""
    matcher = GrammarCompiler(tokenizer).compile(grammar)
    rest = [*tokenizer.encode(reply), EOS]
    while rest and allows(matcher.masks()[0], rest[0]):
        matcher.commit([rest.pop(0)])
    return b"".join(map(tokenizer.token_bytes, rest)).decode(errors="replace") or None
