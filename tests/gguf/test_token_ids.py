"""Strata's own reading of a file's vocabulary, against llama.cpp's."""

import random
import sys
import unicodedata
from pathlib import Path

import pytest

from strata.models.gguf.header import read_header
from strata.text import load_tokenizer
from strata.text.gguf.native import NativeVocabulary
from strata.text.gguf.vocabulary import GgufVocabulary
from tests.support import gguf_files, gguf_writer

pytestmark = [pytest.mark.gguf, pytest.mark.slow]

SHIPPED = ["llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4"]
HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>", "<|return|>"]
BITS = [
    *" \t\n\r\x0b\x0c\x00\x04\x1c\x1f\x7f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u3000\ufeff\u2581",
    *"aAzZ/\\<>|_.,;!?'\"-=#01½²٣éÉß\u017fǅяЯ中文あ한ก😀\u0301\u093f\u200d\ufe0f\U0010ffff",
    *["  ", "    ", " " * 37, "\n\n", "\n" * 35, "\r\n", "'s", "'LL", "'Re", "'t", "12345", "..."],
    *[
        "the",
        " The",
        "HTTPServer",
        "camelCase",
        "naïve",
        "Привет",
        "ПРИВЕТ",
        "नमस्ते",
        "> </",
        "</s>",
    ],
]


def shipped(name):
    with gguf_files.llama_cpp_source() as source:
        return Path(source, "models", f"ggml-vocab-{name}.gguf")


def as_gpt_oss(metadata):
    """llama.cpp ships no vocabulary of gpt-oss, so Llama 3's gets its rules and its markers."""
    metadata["tokenizer.ggml.tokens"][-len(HARMONY) :] = HARMONY
    return {"tokenizer.ggml.pre": "gpt-4o"}


def as_gemma3(metadata):
    """The same pieces under SentencePiece's rules, with many equal scores."""
    scores = [-float(token // 64) for token in range(len(metadata["tokenizer.ggml.tokens"]))]
    changes = {"model": "llama", "merges": None, "scores": scores, "add_space_prefix": False}
    return {f"tokenizer.ggml.{key}": value for key, value in changes.items()}


DERIVED = {
    "gpt-oss": ("llama-bpe", as_gpt_oss),
    "tekken": ("llama-bpe", lambda _: {"tokenizer.ggml.pre": "tekken"}),
    "gemma-3": ("gemma-4", as_gemma3),
}


@pytest.fixture(scope="module", params=[*SHIPPED, *DERIVED, "smollm"])
def pair(request, tmp_path_factory):
    if request.param in DERIVED:
        name, change = DERIVED[request.param]
        metadata, path = (
            dict(read_header(shipped(name)).metadata),
            tmp_path_factory.mktemp("v") / "a",
        )
        gguf_writer.write(path, metadata | change(metadata), {})
    else:
        path = shipped(request.param) if request.param in SHIPPED else Path(gguf_files.smol("Q8_0"))
    return GgufVocabulary(read_header(path)), NativeVocabulary(path), path


def test_the_cases_that_llama_cpp_ships(pair):
    own, _, path = pair
    cases = path if path.with_suffix(".gguf.inp").exists() else shipped("qwen35")
    texts = cases.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = cases.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        expected = (
            [*map(int, line.split())] if cases == path else pair[1].encode(text, controls=False)
        )
        assert own.encode(text, controls=False) == expected, text


def test_every_token_has_the_same_bytes_and_role(pair):
    own, native, _ = pair
    assert (own.size, own.stops, own.named) == (native.size, native.stops, native.named)
    assert own.adds_bos == native.adds_bos
    # llama.cpp would read gpt-oss's markers out of a user's message.
    assert own.controls == native.controls | {
        t: own.controls[t] for t in own.controls if t in HARMONY
    }
    assert not [t for t in range(own.size) if own.token_bytes(t) != native.token_bytes(t)]


def test_awkward_text(pair):
    own, native, _ = pair
    rng = random.Random(0)
    specials = [*native.controls][:8] + [*native.controls][-8:]
    for number in range(1500):
        words = [
            own.token_bytes(rng.randrange(own.size)).decode(errors="ignore") for _ in range(40)
        ]
        bits = rng.choices(
            BITS + words + specials + [each[:-1] for each in specials[:3]], k=number % 24
        )
        text = "".join(bits)
        options = {"controls": bool(number % 3) or "<|" in text, "framed": number % 5 == 0}
        assert own.encode(text, **options) == native.encode(text, **options), ascii(text)


def test_characters_of_every_kind(pair):
    """Of those that Unicode 14 knows: libraries differ over the newest."""
    own, native, _ = pair
    known = [c for c in map(chr, range(sys.maxunicode)) if unicodedata.category(c)[0] != "C"]
    known = [c for c in known if unicodedata.ucd_3_2_0.category(c) != "Cn" or c >= "\U0001f300"]
    text = "".join(f"a{c}1 {c}'s.{c}" for c in known[:2000] + known[2000::61])
    assert own.encode(text, controls=False) == native.encode(text, controls=False)


@pytest.mark.parametrize("name", ["deepseek-coder", "phi-3", "gpt-2"])
def test_any_other_vocabulary_is_left_to_llama_cpp(name):
    assert isinstance(load_tokenizer(shipped(name)).vocabulary, NativeVocabulary)
