import json
import random
from copy import copy
from types import SimpleNamespace

import numpy as np
import pytest

from strata.errors import InputError
from strata.text import GrammarCompiler

SCHEMA = {
    "type": "object",
    "properties": {"hi a": {"enum": ["café", "😀"]}, "ok": {"type": "boolean"}},
    "required": ["hi a", "ok"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
LARK = f"start: %json {json.dumps(SCHEMA)}"
PADDING = 45


@pytest.fixture(scope="module")
def compiler(tokenizer):
    padded = copy(tokenizer)
    padded.vocabulary = SimpleNamespace(
        size=tokenizer.size + PADDING,
        controls=tokenizer.vocabulary.controls,
        encode=tokenizer.vocabulary.encode,
        token_bytes=tokenizer.token_bytes,
    )
    return GrammarCompiler(padded)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def walk(grammar, tokenizer, seed):
    """A random reply, with its stop token, and the mask before each token."""
    choose, reply, masks = random.Random(seed).choice, [], []
    while not reply or reply[-1] not in tokenizer.stop_tokens:
        masks.append(grammar.masks()[0])
        reply.append(choose(allowed(masks[-1])))
        grammar.commit(reply[-1:])
    return reply, np.array(masks)


@pytest.mark.parametrize("seed", range(4))
def test_any_allowed_tokens_spell_the_schema_and_then_stop(compiler, tokenizer, seed):
    reply, masks = walk(compiler.compile(LARK), tokenizer, seed)
    value = json.loads(tokenizer.decode(reply))
    assert value["hi a"] in ("café", "😀")
    assert value["ok"] in (True, False)
    assert set(allowed(masks[-1])) == tokenizer.stop_tokens
    assert masks.dtype == np.int32
    assert masks.shape[1] == -(-(tokenizer.size + PADDING) // 32)


def test_masks_under_drafts_and_after_a_resume_are_those_of_single_steps(compiler, tokenizer):
    reply, masks = walk(compiler.compile(LARK), tokenizer, 0)
    grammar = compiler.compile(LARK)
    for at, token in enumerate(reply):
        drafts = reply[at:-1][:3]
        assert (grammar.masks(drafts) == masks[at : at + len(drafts) + 1]).all()
        assert (compiler.compile(LARK).after(reply[:at]).masks() == masks[at]).all()
        grammar.commit([token])


def test_rows_behind_a_forbidden_draft_or_a_stop_token_are_never_empty(compiler, tokenizer):
    reply, masks = walk(compiler.compile(LARK), tokenizer, 0)
    wrong = tokenizer.size + 1
    grammar = compiler.compile(LARK)
    window = grammar.masks([reply[0], wrong, reply[1]])
    assert (window[:2] == masks[:2]).all()
    assert window[2:].all()
    grammar.commit(reply[:-2])
    assert grammar.masks([*reply[-2:], 5]).any(axis=1).all()
    assert (grammar.masks() == masks[-2]).all()


def test_free_text_allows_no_control_or_padding_id(compiler, tokenizer):
    tokens = set(allowed(compiler.compile("start: /(.|\\n)+/").masks()[0]))
    assert len(tokens) > tokenizer.size / 2
    assert max(tokens) < tokenizer.size
    assert not tokens & set(tokenizer.vocabulary.controls.values())


def test_forced_text_that_the_tokenizer_would_normalise_is_kept(compiler, tokenizer):
    grammar = compiler.compile('start: "hi e\u0301 a"')
    assert tokenizer.decode(walk(grammar, tokenizer, 0)[0]) == "hi e\u0301 a"


@pytest.mark.parametrize("option", ["lazy", 'suffix="a"'])
def test_drafts_work_with_rules_that_end_early(compiler, tokenizer, option):
    lark = f'start: head "!"\nhead[{option}]: /hi hi [hi]/'
    reply, masks = walk(compiler.compile(lark), tokenizer, 0)
    grammar = compiler.compile(lark)
    assert (grammar.masks(reply[:-1]) == masks).all()
    assert (grammar.masks() == masks[0]).all()


def test_a_bad_grammar_or_reply_is_refused_with_its_cause(compiler, tokenizer):
    compiler.compile(LARK)
    with pytest.raises(InputError, match="uniqueItems"):
        compiler.compile('start: %json {"type": "array", "uniqueItems": true}')
    with pytest.raises(InputError, match="missing"):
        compiler.compile("start: missing")
    with pytest.raises(InputError, match="reply so far"):
        compiler.compile(LARK).after(tokenizer.encode("hi", add_special_tokens=False))
