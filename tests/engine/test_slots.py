import json

import pytest

from strata import Sampling
from strata.core.request import Token
from tests.support.driver import Driver
from tests.support.scripted import EOS, TOKENIZER, babbles, says, scripted_engine

SEEDED = Sampling(temperature=1, top_k=10, seed=42)


def test_a_seed_gives_the_same_tokens_in_each_slot_of_a_mixed_batch():
    alone = Driver(scripted_engine(babbles)).run([20, 21], 30, sampling=SEEDED)
    for place in range(4):
        run = Driver(scripted_engine(babbles, slots=4, draft=babbles))
        others = [Sampling(temperature=0), Sampling(temperature=2), Sampling(presence_penalty=1)]
        others.insert(place, SEEDED)
        results = [run.submit([20, 21], 30, sampling=sampling) for sampling in others]
        run.finish()
        assert results[place].tokens == alone.tokens
        assert max(map(len, run.model.passes)) == 4


def test_unseeded_requests_differ():
    run = Driver(scripted_engine(babbles, slots=4))
    results = [run.submit([20], 20, sampling=Sampling(temperature=2)) for _ in range(20)]
    run.finish()
    assert len({tuple(result.tokens) for result in results}) == 20


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    run = Driver(scripted_engine(babbles, slots=3, chunk=16, spec=1))
    stream = run.submit([20], 100)
    run.until(lambda: stream.tokens)
    long, short = run.submit([21] * 320), run.submit([22] * 10)
    run.until(lambda: short.tokens)
    assert len(run.model.passes) <= 3
    run.until(lambda: long.tokens)
    assert len(stream.tokens) == len(run.model.passes)
    assert all(sum(len(feed.tokens) for feed in feeds) <= 16 + 2 for feeds in run.model.passes)


def test_chunks_are_long_alone_and_short_beside_a_stream_and_prompts_share_one():
    def prefills(run):
        return [[len(f.tokens) for f in feeds if len(f.tokens) > 1] for feeds in run.model.passes]

    run = Driver(scripted_engine(babbles, slots=3, spec=1))
    stream = run.submit([20] * 1100, 100)
    run.until(lambda: stream.tokens)
    run.submit([21] * 400, 1), run.submit([22] * 100, 1)
    run.finish()
    assert prefills(run)[:6] == [[1024], [76], [156, 100], [], [244], []]


def test_short_prompts_cannot_starve_a_long_one():
    run = Driver(scripted_engine(babbles, slots=3, chunk=16))
    long = run.submit([21] * 100, 1)
    for number in range(60):
        run.submit([number] * 16, 1)
    run.until(lambda: long.end)
    assert len(run.model.passes) <= 25


@pytest.mark.parametrize(
    ("options", "max_new", "length", "cause"),
    [
        ({}, 0, 0, "max_tokens"),
        ({"context": 20}, 100, 18, "context"),
        ({"context": 20}, 18, 18, "max_tokens"),
        ({}, 300, 256, "repeat"),
        ({"repeat_stop_tokens": 10}, 300, 10, "repeat"),
        ({"repeat_stop_tokens": 0}, 300, 300, "max_tokens"),
    ],
)
def test_limits_end_a_reply_exactly_even_inside_a_window(options, max_new, length, cause):
    result = Driver(scripted_engine(lambda tokens: 9, spec=8, **options)).run([9, 9], max_new)
    assert (len(result.tokens), result.end.cause, result.end.finish) == (length, cause, "length")


def test_a_stop_token_among_accepted_drafts_ends_the_reply():
    script, prompt = says("Hello there"), TOKENIZER.chat([{"role": "user", "content": "Hi"}])
    result = Driver(scripted_engine(script, draft=script, spec=8)).run(prompt, 50)
    assert (result.tokens, result.end.finish) == ([*TOKENIZER.encode("Hello there"), EOS], "stop")
    assert result.end.windows == 3


def test_logprobs_belong_to_their_own_rows_under_drafts_in_a_batch():
    def scores(neighbours, **options):
        run = Driver(scripted_engine(babbles, **options))
        results = [run.submit([first], 20, logprobs=3) for first in [*neighbours, 20]]
        run.finish()
        return [event for event in results[-1].events if isinstance(event, Token)]

    plain = scores([], spec=1)
    assert scores([21, 22], slots=3, draft=babbles) == plain
    assert all(token.top[0] == (token.id, token.logprob) and len(token.top) == 3 for token in plain)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pipeline_windows": True},
        {"draft": babbles},
        {"draft": babbles, "verify": "probability"},
    ],
)
def test_a_grammar_holds_under_drafts_and_across_a_resume(options):
    schema = {"type": "array", "items": {"enum": ["abcdefgh", "ab"]}, "minItems": 9, "maxItems": 9}
    schema["x-guidance"] = {"whitespace_flexible": False}
    fields = {"grammar": f"start: %json {json.dumps(schema)}", "sampling": SEEDED}
    run = Driver(scripted_engine(babbles, **options))
    whole = run.run([20], 200, **fields)
    resumed = run.run([20, *whole.tokens[:15]], 200, reply_from=1, **fields)
    for tokens in (whole.tokens, whole.tokens[:15] + resumed.tokens):
        assert len(json.loads(TOKENIZER.decode(tokens))) == 9 and tokens[-1] == EOS
    assert whole.end.accepted
    if "verify" not in options:
        plain = Driver(scripted_engine(babbles, spec=1)).run([20], 200, **fields)
        assert whole.tokens == whole.tokens[:15] + resumed.tokens == plain.tokens
