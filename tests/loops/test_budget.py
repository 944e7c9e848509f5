"""The thinking budget, and the loop breaker with each family's markers and under a grammar."""

import json

import numpy as np
import pytest

from strata import LoopBreaker, Sampling
from strata.chat.ask import ToolUse
from strata.chat.reply import ReplyFormat
from strata.chat.shapes import Schema
from strata.config import Config
from strata.core.loops.markers import Markers
from strata.core.request import Request
from strata.core.steering import Steering
from strata.families import FAMILIES, THINK
from tests.formats.reading import read, words_in
from tests.formats.vocabulary import families, tokenizer_for
from tests.support.driver import Driver
from tests.support.scripted import EOS, TOKENIZER, VOCAB, says, scripted_engine

ASKED = TOKENIZER.encode("<|im_start|>assistant\n")
OPENED = ASKED + TOKENIZER.encode("<think>\n")
MUSING = "Hmm, but wait. "


def muses(tokens, musing=MUSING):
    """It never stops reasoning by itself. Once it is stopped, it answers `42`."""
    said = b"".join(map(TOKENIZER.token_bytes, tokens[len(ASKED) :]))
    if not said:
        return TOKENIZER.encode("<think>")[0]
    if b"</think>" in said:
        return {b"4": TOKENIZER.encode("2")[0], b"2": EOS}.get(said[-1:], *TOKENIZER.encode("4"))
    cycle = TOKENIZER.encode(musing)
    return cycle[len(said.removeprefix(b"<think>").lstrip()) % len(cycle)]


def reply(script, prompt, budget, engine=None, **fields):
    driver = Driver(scripted_engine(script, **engine or {}))
    return driver.run(prompt, 2000, thinking_budget=budget, **fields)


@pytest.mark.parametrize(
    "engine", [{}, {"draft": muses}, {"pipeline_windows": True}, {"loop_break": "strong"}]
)
@pytest.mark.parametrize("budget", [0, 1, 70])
@pytest.mark.parametrize("prompt", [ASKED, OPENED])
def test_the_reasoning_is_closed_at_the_budget_and_an_answer_follows(prompt, budget, engine):
    result = reply(muses, prompt, budget, engine)
    opener = "<think>" * (prompt is ASKED)
    assert TOKENIZER.decode(result.tokens) == f"{opener}{(MUSING * 9)[:budget]}{THINK.ending}42"
    assert result.end.cause == "eos"


def test_a_resumed_reply_is_the_same_wherever_it_was_broken_off():
    whole = reply(muses, ASKED, 5).tokens
    for count in range(1, len(whole)):
        rest = reply(muses, ASKED + whole[:count], 5, reply_from=len(ASKED)).tokens
        assert whole[:count] + rest == whole


def test_under_a_grammar_a_character_is_finished_first():
    grammar = ReplyFormat(TOKENIZER).grammar(OPENED, ToolUse(), Schema({"type": "integer"}))
    result = reply(lambda tokens: muses(tokens, "杭州"), OPENED, 4, grammar=grammar)
    assert TOKENIZER.decode(result.tokens) == f"杭州{THINK.ending}42"


@pytest.mark.parametrize(
    "said",
    ["<think>Hm</think>A long answer.", "Write <think> and go on.", "Or <|think|> and go on."],
)
def test_it_leaves_short_reasoning_and_the_answer_alone(said):
    assert TOKENIZER.decode(reply(says(said), ASKED, 3).tokens) == said


def steered(family, controls, prompt, words, **fields):
    """The text of a model that says `words` for ever, up to the end of what it is made to say."""
    tokenizer = tokenizer_for("", family if controls else None)
    request = Request(tokens=tokenizer.encode(prompt), max_new=1, **fields)
    steering, tokens = Steering(request, Config.resolve(), Markers.from_tokenizer(tokenizer)), []
    wishes = tokenizer.encode(words[0] + words[1] * 999)
    was_forced = False
    while (forced := steering.ban is not None and steering.bias > 0) or not was_forced:
        tokens.append(steering.ban if forced else wishes[len(tokens)])
        steering.push(tokens[-1])
        if count := steering.undoes:
            tokens, dropped = tokens[:-count], tokens[-count]
            steering.undo(dropped, tokens)
        was_forced = forced
    return tokenizer.decode(tokens)


@families()
@pytest.mark.parametrize("controls", [False, True])
@pytest.mark.parametrize("fields", [{"thinking_budget": 20}, {"loop_break": "strong"}])
def test_each_familys_reasoning_is_closed_with_its_own_marker(family, controls, fields):
    thought = family.thought
    begun = thought if thought.is_words else None
    opening = (thought.opener, "") if begun else ("", thought.opener)
    said = steered(family, controls, f"Hi{opening[0]}", (opening[1], MUSING), **fields)
    pieces, _ = read(f"{said}{family.answer[0]}42", family, [], thought=begun)
    assert words_in(pieces, "reasoning").startswith(MUSING) and words_in(pieces, "text") == "42"


def test_gpt_oss_is_led_into_its_answer_if_it_reasons_again():
    family = FAMILIES["gpt-oss"]
    again = f"{family.thought.opener}a{family.thought.ending}{family.thought.opener}"
    said = steered(family, True, "Hi", (again, MUSING), thinking_budget=9)
    assert said.endswith(family.thought.ending + family.answer[0])


@families()
def test_each_familys_markers_are_edges(family):
    tokenizer = tokenizer_for("", family)
    for marker in filter(None, (family.thought.closer, *family.call_markers)):
        breaker, bans = LoopBreaker.from_tokenizer(tokenizer), []
        for text in MUSING * 30, marker + MUSING:
            for token in tokenizer.encode(text):
                breaker.push(token)
            bans.append(breaker.ban is not None)
        assert bans == [True, False], marker


def run_to_schema(schema, liked):
    logits = np.zeros(VOCAB, np.float32)
    logits[TOKENIZER.encode(liked)] = 5
    grammar = ReplyFormat(TOKENIZER).raw_grammar(Schema(schema))
    fields = {"grammar": grammar, "loop_break": "strong", "sampling": Sampling(temperature=0)}
    return Driver(scripted_engine(lambda tokens: logits)).run(ASKED, 4000, **fields)


@pytest.mark.parametrize("item", [{"const": "ab"}, {"type": "boolean"}])
def test_tokens_that_a_schema_forces_are_no_loop(item):
    result = run_to_schema({"type": "array", "items": item, "minItems": 200, "maxItems": 200}, "t")
    assert result.end.cause == "eos" and len(json.loads(TOKENIZER.decode(result.tokens))) == 200
    assert result.end.loops_broken == 0 or "const" not in item


def test_a_loop_that_a_schema_only_allows_is_still_broken():
    def script(tokens):
        row = np.zeros(VOCAB, np.float32)
        row[TOKENIZER.encode(MUSING)[len(tokens) % len(MUSING)]] = 5
        row[TOKENIZER.encode('"')] = 1
        return row

    grammar = ReplyFormat(TOKENIZER).raw_grammar(Schema({"type": "string"}))
    result = Driver(scripted_engine(script)).run(ASKED, 4000, grammar=grammar, loop_break="strong")
    assert (result.end.cause, result.end.loops_broken) == ("eos", 1) and len(result.tokens) < 400
