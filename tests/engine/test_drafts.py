"""Drafts, bets and the loop breaker, on scripts whose every logit is known."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from strata import Sampling
from tests.support.driver import Driver
from tests.support.scripted import TOKENIZER, VOCAB, babbles, scripted_engine

CYCLE = [*range(40, 55), TOKENIZER.vocabulary.controls["</think>"]]
WAY_OUT = 200


def loops(tokens):
    """Stays in the cycle. Its second choice leaves it for text that never repeats."""
    if WAY_OUT in tokens:
        return babbles(tokens)
    row = np.zeros(VOCAB)
    row[CYCLE[len(tokens) % 16]], row[WAY_OUT] = 30, 10
    return row


def forgetful(tokens):
    return babbles(tokens, memory=1, alphabet=range(10, 16), spread=0.5) + 3


def fixed(*probabilities):
    row = np.full(VOCAB, -1e4)
    row[10 : 10 + len(probabilities)] = np.log(probabilities)
    return lambda tokens: row


@pytest.mark.parametrize(
    "options",
    [{"spec": 8, "draft": loops}, {"spec": 8}, {"pipeline_windows": True}, {"slots": 2}],
)
def test_a_cycle_with_an_edge_is_left_exactly_as_with_no_drafts(options, caplog):
    plain = Driver(scripted_engine(loops, spec=1, loop_break="on")).run([9], 300)
    assert plain.tokens.index(WAY_OUT) == 16 + 256
    caplog.clear()
    drafted = Driver(scripted_engine(loops, loop_break="on", **options)).run([9], 300)
    assert drafted.tokens == plain.tokens and drafted.end.accepted > 150
    assert caplog.messages == ["loop break: 1 loops broken, 1 windows with a banned copy token"]


def test_the_breaker_is_each_requests_own_and_ignores_the_prompt():
    run = Driver(scripted_engine(loops, slots=2, loop_break_min=32))
    on, off = (run.submit(CYCLE * 20, 60, loop_break=level) for level in ("on", None))
    run.finish()
    assert on.tokens.index(WAY_OUT) == 48 and WAY_OUT not in off.tokens


@pytest.mark.parametrize("level", ["on", "strong"])
def test_a_resumed_reply_keeps_its_ban_and_penalty_state(level):
    sampling = Sampling(temperature=0.8, frequency_penalty=0.3, seed=7)
    run = Driver(scripted_engine(loops, loop_break=level, loop_break_hold=0))
    whole = run.run([9], 330, sampling=sampling).tokens
    for sent in (100, 272, 290):
        rest = run.run([9, *whole[:sent]], 330 - sent, reply_from=1, sampling=sampling)
        assert (rest.tokens, rest.end.loops_broken) == (whole[sent:], 1)


@pytest.mark.parametrize("draft", [None, forgetful])
def test_a_repetition_penalty_gives_the_same_tokens_with_any_number_of_drafts(draft):
    def reply(spec, penalty=1.05):
        engine = scripted_engine(forgetful, spec=spec, draft=draft)
        sampling = Sampling(temperature=0.3, repetition_penalty=penalty, seed=1)
        return Driver(engine).run([9], 80, sampling=sampling)

    plain = reply(1)
    assert plain.tokens != reply(1, penalty=1).tokens
    for spec in (2, 4, 8):
        drafted = reply(spec)
        assert drafted.tokens == plain.tokens and drafted.end.accepted


@pytest.mark.parametrize("verify", ["match", "probability"])
def test_replies_follow_the_targets_distribution_under_both_rules(verify):
    target, draft = (0.5, 0.3, 0.2), (0.3, 0.3, 0.4)
    engine = scripted_engine(fixed(*target), draft=fixed(*draft), verify=verify)
    result = Driver(engine).run([9], 1200, sampling=Sampling(temperature=1, seed=0))
    pairs = Counter(zip(result.tokens[::2], result.tokens[1::2], strict=True))
    counts = [pairs[first, second] for first in (10, 11, 12) for second in (10, 11, 12)]
    assert chisquare(counts, np.outer(target, target).ravel() * 600).pvalue > 0.01
    assert 300 < result.end.accepted < result.end.drafted


@pytest.mark.parametrize("rewinds", [True, False])
def test_under_the_probability_rule_a_reply_depends_on_neither_cache_nor_neighbours(rewinds):
    sampling, prompt = Sampling(temperature=3, seed=4), list(range(50, 150))
    options = {"draft": forgetful, "verify": "probability", "chunk": 16, "rewinds": rewinds}
    run = Driver(scripted_engine(babbles, slots=2, **options))
    cold = run.run(prompt, 40, sampling=sampling)
    neighbour, warm = run.submit([21] * 5, 40), run.submit(prompt, 40, sampling=sampling)
    run.until(lambda: len(warm.tokens) > 5)
    run.model.poison(run.engine.scheduler.running[1].slot.index)
    run.finish()
    assert neighbour.end.cause == "nonfinite" and warm.reused and cold.end.drafted
    assert warm.tokens == cold.tokens


def test_a_draft_model_that_does_not_pay_is_left_alone_and_tried_again():
    def drafter(tokens):
        return 9 if len(tokens) < 500 else babbles(tokens)

    run = Driver(scripted_engine(babbles, draft=drafter))
    result = run.submit([20], 900)
    run.until(lambda: len(result.tokens) >= 480)
    assert sum(feeds[0].rows > 1 for feeds in run.model.passes[100:]) < 100
    run.finish()
    assert all(feeds[0].rows == 4 for feeds in run.model.passes[-20:-1])


@pytest.mark.parametrize("draft", [None, loops])
def test_a_pipeline_wins_its_bets_on_a_copy(draft):
    prompt = [9] if draft else CYCLE * 2
    run = Driver(scripted_engine(loops, pipeline_windows=True, draft=draft))
    result = run.run(prompt, 200)
    assert result.tokens == Driver(scripted_engine(loops, spec=1)).run(prompt, 200).tokens
    assert run.model.overlaps - run.model.discards >= len(run.model.passes) - 5


def test_a_pipeline_overlaps_the_chunks_of_a_prompt():
    run = Driver(scripted_engine(babbles, pipeline_windows=True, chunk=10))
    run.run(list(range(100)), 1)
    assert (len(run.model.passes), run.model.overlaps, run.model.discards) == (10, 9, 0)


def test_a_discarded_window_never_fires(caplog):
    def script(tokens):
        """Leaves the copy at position 40; only a look-ahead on the copy can reach the NaN."""
        if len(tokens) > 43 and WAY_OUT not in tokens:
            return np.full(VOCAB, np.nan)
        return WAY_OUT if len(tokens) == 40 else loops(tokens)

    run = Driver(scripted_engine(script, pipeline_windows=True))
    assert run.run(CYCLE * 2, 30).end.cause == "max_tokens"
    assert run.model.discards and not caplog.messages


@pytest.mark.parametrize("window", range(4, 12))
def test_a_fire_beside_a_drafted_bet_does_not_change_the_neighbour(window):
    options = {"slots": 2, "draft": babbles, "pipeline_windows": True, "chunk": 3}
    run = Driver(scripted_engine(babbles, nan_inject=window, **options))
    results = {first: run.submit([first] * (first - 10), 60) for first in (15, 22)}
    run.finish()
    [(first, neighbour)] = [each for each in results.items() if each[1].end.cause != "nonfinite"]
    assert (
        neighbour.tokens == Driver(scripted_engine(babbles)).run([first] * (first - 10), 60).tokens
    )
