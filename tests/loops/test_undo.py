"""Under strong, the engine holds a third copy back, and drops it if it proves a loop."""

import json

import numpy as np
import pytest

from strata import LLM, Sampling
from strata.chat.reply import ReplyFormat
from strata.chat.shapes import Schema
from strata.core.loops.undo import MOST_UNDOS, way_out
from strata.core.request import Held, Token, Undone
from strata.engine.rows import with_bans
from tests.support.driver import Driver
from tests.support.scripted import EOS, KINDS, TOKENIZER, VOCAB, says, scripted_engine

PROMPT = TOKENIZER.encode("<|im_start|>assistant\n")
ITEM = '{"name": "Luna", "age": 3}'


def lists(opening="```json\n[\n", item=f"  {ITEM}", comma=",\n", closing="\n]\n```"):
    """A model that adds item after item. Its second choice is to close, or else a misprint."""
    opening, item, comma, closing = map(TOKENIZER.encode, (opening, item, comma, closing))

    def script(tokens):
        said = tokens[len(tokens) - tokens[::-1].index(PROMPT[0]) + len(PROMPT) - 1 :]
        row, at, cycle = np.zeros(VOCAB), len(opening), item + comma
        while at < len(said) and not (
            (at - len(opening)) % len(cycle) == len(item) and said[at] == closing[0]
        ):
            at += 1
        if len(said) < len(opening):
            row[opening[len(said)]] = 30
        elif at < len(said):
            row[[*closing, EOS][min(len(said) - at, len(closing))]] = 30
        else:
            place = (at - len(opening)) % len(cycle)
            row[closing[0] if place == len(item) else TOKENIZER.encode("#")[0]] = 15
            row[cycle[place]] = 30
        return row

    return script


def reply(script=None, max_new=1500, fields=None, **options):
    engine = scripted_engine(script or lists(), **{"loop_break": "strong"} | options)
    return Driver(engine).run(PROMPT, max_new, **fields or {})


def text(result):
    return TOKENIZER.decode([token for token in result.tokens if token != EOS])


THREE = f"```json\n[\n  {ITEM},\n  {ITEM},\n  {ITEM}\n]\n```"


@pytest.mark.parametrize("level", ["strong", "agent"])
def test_the_client_gets_three_copies_and_a_clean_end(level):
    result = reply(loop_break=level)
    assert text(result) == THREE
    assert (result.end.cause, result.end.loops_broken) == ("eos", 1)
    assert result.end.generated == len(result.tokens)


@pytest.mark.parametrize("options", [{"loop_break": "on"}, {"loop_break_hold": 0}])
def test_the_ban_holds_nothing_back_and_misprints(options):
    result = reply(**options)
    assert text(result).count(ITEM) >= 9 and "#" in text(result)
    assert not any(isinstance(event, Held | Undone) for event in result.events)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{"spec": 1}, {"draft": lists()}, {"pipeline_windows": True}, {"conversation_cache_mib": 0}],
)
def test_every_kind_of_state_is_cut_back(kind, options):
    assert text(reply(**KINDS[kind], **options)) == THREE


@pytest.mark.parametrize("kind", ["paged", "whole"])
def test_state_that_rewinds_is_not_read_again(kind):
    run = Driver(scripted_engine(lists(), loop_break="strong", spec=1, **KINDS[kind]))
    run.run(PROMPT, 1500)
    assert {len(feed.tokens) for feeds in run.model.passes[1:] for feed in feeds} == {1}


def test_a_tool_calls_argument_stays_whole():
    opening, closing = '<tool_call>{"name": "save", "arguments": {"cats": [', "]}}</tool_call>"
    said = text(reply(lists(opening, ITEM, ", ", closing)))
    assert said in [opening + ", ".join([ITEM] * count) + closing for count in (2, 3)]


def test_a_grammar_is_cut_back_too():
    item = {"type": "string", "maxLength": 20}
    schema = Schema({"type": "array", "items": item, "maxItems": 900})
    fields = {"grammar": ReplyFormat(TOKENIZER).raw_grammar(schema)}
    result = reply(lists("[", '"Luna the cat"', ", ", "]"), fields=fields)
    assert json.loads(text(result)) == ["Luna the cat"] * 3 and result.end.loops_broken == 1


def test_honest_repetition_arrives_whole_and_in_order():
    honest = "".join(f"{ITEM}\n" * 5 + f"Then came {name}.\n" for name in ("Milo", "Bix", "Quy"))
    fields = {"logprobs": 1}
    off, strong = (reply(says(honest), fields=fields, loop_break=it) for it in ("off", "strong"))
    assert text(strong) == honest and strong.end.loops_broken == 0
    assert any(isinstance(event, Held) for event in strong.events)
    tokens = [[each for each in it.events if isinstance(each, Token)] for it in (off, strong)]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(("items", "loops"), [(50, 0), (90, 1)])
def test_an_inexact_loop_gets_time_to_end_by_itself(items, loops):
    script = says("".join(f"{number}. Luna\n" for number in range(1, items)))
    assert reply(script, loop_break_hold=0).end.loops_broken
    assert min(reply(script).end.loops_broken, 1) == loops


def test_a_reply_that_reaches_its_limit_keeps_nothing_back():
    result = reply(max_new=200)
    assert result.tokens == reply(max_new=200, loop_break="off").tokens
    assert result.end.cause == "max_tokens"


def test_no_more_is_held_than_the_setting_allows():
    result = reply(loop_break_hold=80, spec=1)
    assert max(event.count for event in result.events if isinstance(event, Held)) <= 80
    assert json.loads(text(result)[7:-3])


def test_a_cancelled_reply_does_not_count_what_was_held():
    run = Driver(scripted_engine(lists(), loop_break="strong"))
    result = run.submit(PROMPT, 1500)
    run.until(lambda: result.events and isinstance(result.events[-1], Held))
    run.engine.cancel(0)
    run.finish()
    assert result.end.generated == len(result.tokens) and THREE.startswith(text(result))


def relapses(tokens):
    """Whatever it has to say instead, it goes on with its line."""
    line = TOKENIZER.encode("So it goes on and on.\n")
    row = np.zeros(VOCAB)
    row[line[(len(tokens) - len(PROMPT)) % len(line)]], row[TOKENIZER.encode(" ")] = 30, 15
    return row


def test_a_model_that_always_relapses_is_steered_to_its_end():
    result = reply(relapses)
    assert result.end.cause == "eos" and text(result).rstrip().endswith("on and on.")
    assert 1 < result.end.loops_broken < MOST_UNDOS and len(result.tokens) < 256


def test_tokens_that_led_back_into_the_loop_are_banned_together():
    def script(tokens):
        row = relapses(tokens)
        if tokens[-1] == TOKENIZER.encode(".")[0]:
            row[TOKENIZER.encode(" ")], row[EOS] = 20, 18
        return row

    result = reply(script)
    assert (result.end.cause, result.end.loops_broken) == ("eos", 2)


def test_further_bans_keep_the_requests_biases_and_leave_a_grammar_its_token():
    sampling = with_bans(Sampling(logit_bias={1: -100, 2: 30, 4: 5}), [1, 2, 3], -100)
    assert sampling.logit_bias == {1: -100, 2: -70, 3: -99, 4: 5}


@pytest.mark.parametrize("script", [lists(), relapses])
def test_a_fire_at_any_point_heals_to_the_same_stream(script, monkeypatch):
    def run(**options):
        engine = scripted_engine(script, loop_break="strong", nan_resume=True, **options)
        monkeypatch.setattr("strata.llm.load_engine", lambda options: engine)
        stream = LLM(nan_resume=True).stream("Hi", max_tokens=1500)
        assert "".join(stream) == stream.reply.text
        return stream.reply, len(engine.model.passes)

    whole, passes = run()
    for window in range(2, passes, passes // 12):
        healed, _ = run(nan_inject=[window])
        assert (healed.tokens, healed.retries) == (whole.tokens, 1)
        assert healed.loops_broken == whole.loops_broken


@pytest.mark.parametrize(
    ("is_code", "held"),
    [
        (False, "gives nothing back.<>\nThe river runs down.\nThe"),
        (False, "and on.\nAnd so.<>\n\nThe river"),
        (False, "gives back.<> The river runs down, and"),
        (False, "una<>, Milo, Luna"),
        (True, '"a", "b": [1, 2]}<>, {"a": "a", "b"'),
        (False, "<>abcabcabc"),
        (True, '3,\n    "b": 4\n  }<>,\n  {\n    "a": 3,\n'),
        (True, "(x)\n        check(y)\n\n<>    def test(self):\n        check(x)"),
        (True, "= 1\n<>WIDTH = 1\nWIDTH"),
        (True, "(x)\\n        check(y)\\n<>    def test(self):\\n"),
    ],
)
def test_the_way_out_is_where_a_round_ends(is_code, held):
    assert way_out("", held.replace("<>", ""), is_code, is_relapse=False) == held.index("<>")


def test_prose_that_relapses_gets_no_further_sentence():
    held = [" It", " rains", ".", "\n", "It"]
    assert [way_out("So.", held, False, is_relapse) for is_relapse in (False, True)] == [3, 0]
