import numpy as np
import pytest

from strata import InputError, Sampling
from strata.errors import OutOfMemoryError
from tests.support.driver import Driver
from tests.support.scripted import KINDS, VOCAB, babbles, scripted_engine

CYCLE = [10, 11, 12, 13]


def cycles(tokens):
    return CYCLE[len(tokens) % 4]


def test_a_flagged_row_behind_a_rejected_draft_emits_nothing(caplog):
    def script(tokens):
        if len(tokens) < 22:
            return cycles(tokens) if len(tokens) < 21 else 99
        return np.full(VOCAB, np.nan) if len(tokens) == 23 else 10

    result = Driver(scripted_engine(script)).run(CYCLE * 5)
    assert (result.tokens, result.end.finish) == ([10], "nonfinite")
    assert caplog.messages == ["non-finite logits at position 23 (row 2, verify window)"]


def test_nan_in_the_middle_of_a_prompt_fires_at_its_chunk(caplog):
    def script(tokens):
        return np.full(VOCAB, np.inf) if len(tokens) == 16 else 10

    result = Driver(scripted_engine(script, chunk=8)).run(CYCLE * 10)
    assert (result.tokens, result.end.cause) == ([], "nonfinite")
    assert caplog.messages == ["non-finite logits at position 16 (row 0, prompt window)"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_fire_drops_pages_snapshots_and_idle_slots_in_each_tier(kind):
    prompts = [[first] * 30 for first in range(40, 45)]

    def reuse_after(nan_inject, asked):
        run = Driver(
            scripted_engine(babbles, slots=2, context=40, nan_inject=nan_inject, **KINDS[kind])
        )
        for prompt in prompts:
            run.run(prompt, 1)
        run.run([50, 51], 30)
        return run.run([*asked, 9]).reused

    assert [reuse_after(None, prompt) for prompt in prompts] == [30] * 5
    assert [reuse_after([20], prompt) for prompt in prompts] == [0] * 5


def test_in_a_batch_only_the_owner_of_the_row_ends(caplog):
    alone = Driver(scripted_engine(babbles)).run([20] * 10)
    run = Driver(scripted_engine(babbles, slots=2, spec=1))
    neighbour, owner = run.submit([20] * 10), run.submit([21] * 10)
    run.until(lambda: len(owner.tokens) == 3)
    run.model.poison(1)
    run.finish()
    assert (len(owner.tokens), neighbour.tokens) == (3, alone.tokens)
    assert caplog.messages == ["non-finite logits at position 13 (row 1, batch window)"]


def test_a_neighbour_that_ends_in_the_window_of_the_fire_is_not_kept():
    run = Driver(scripted_engine(babbles, slots=2))
    neighbour, _ = run.submit([20] * 10, 2), run.submit([21] * 10)
    run.until(lambda: neighbour.tokens)
    run.model.poison(1)
    run.finish()
    assert (neighbour.end.cause, neighbour.end.kept) == ("max_tokens", False)
    assert run.run([20] * 10).reused == 0


def test_a_slot_that_ran_at_a_fire_lends_no_prefix():
    run = Driver(scripted_engine(babbles, slots=2, nan_inject=[2]))
    fired, _ = run.submit([20] * 30), run.submit([21] * 30, 50)
    run.until(lambda: fired.end)
    assert run.run([21] * 30).reused == 0


def test_with_the_guard_off_nothing_is_reported(caplog):
    run = Driver(scripted_engine(babbles, nan_guard=False, nan_inject=[1]))
    result = run.submit([20], 1000)
    run.until(lambda: result.tokens)
    run.model.poison(0)
    run.finish()
    assert (result.tokens[1:], result.end.cause, caplog.messages) == ([0] * 256, "repeat", [])


def test_no_token_left_fails_the_request_and_keeps_the_caches():
    run = Driver(scripted_engine(babbles))
    run.run([20] * 30)
    banned = Sampling(logit_bias=dict.fromkeys(range(VOCAB), -100))
    assert "no token left" in str(run.run([21] * 30, sampling=banned).end.error)
    assert run.run([20] * 30).reused == 29


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tokens": []}, "empty"),
        ({"tokens": [VOCAB]}, "token id"),
        ({"tokens": [-1]}, "token id"),
        ({"tokens": [5] * 64}, "--context"),
        ({"max_new": -1}, "max_new"),
        ({"reply_from": 3}, "reply_from"),
        ({"logprobs": 21}, "logprobs"),
        ({"sampling": Sampling(logit_bias={VOCAB: 1})}, "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_caches_stay(fields, named):
    run = Driver(scripted_engine(babbles, context=64))
    run.run([20] * 30)
    with pytest.raises(InputError, match=named):
        run.submit(**{"tokens": [5, 6]} | fields)
    assert not run.engine.busy
    assert run.run([20] * 30).reused == 29


def test_a_pass_that_finds_no_memory_is_made_smaller():
    run = Driver(scripted_engine(babbles, slots=2))
    run.model.out_of_memory = lambda feeds: sum(len(feed.tokens) for feed in feeds) > 50
    small = run.submit([20] * 5, 30)
    run.until(lambda: small.tokens)
    large = run.submit([21] * 100)
    run.finish()
    assert large.tokens == Driver(scripted_engine(babbles)).run([21] * 100).tokens
    assert small.tokens == run.run([20] * 5, 30).tokens


def test_only_a_request_that_finds_no_memory_alone_fails_and_gets_advice():
    run = Driver(scripted_engine(babbles, slots=2, paged=False))
    run.model.out_of_memory = lambda feeds: sum(run.model.lengths) > 50
    results = [run.submit([20] * 5, 40), run.submit([21] * 5, 40), run.submit([22] * 5, 60)]
    run.finish()
    assert [len(result.tokens) for result in results[:2]] == [40, 40]
    error = results[2].end.error
    assert isinstance(error, OutOfMemoryError) and "--context" in str(error)


def test_idle_conversations_make_room_before_a_request_fails():
    run = Driver(scripted_engine(babbles, slots=2, paged=False))
    run.run([20] * 40, 1)
    run.model.out_of_memory = lambda feeds: sum(run.model.lengths) > 45
    assert run.run([21] * 10).end.cause == "max_tokens"
    run.model.out_of_memory = lambda feeds: False
    assert run.run([20] * 41).reused == 40


def test_a_snapshot_that_finds_no_memory_only_costs_its_reuse():
    def refuse(slot):
        raise MemoryError

    run = Driver(scripted_engine(babbles, paged=False))
    run.model.snapshot = refuse
    first = run.run([20] * 30)
    run.run([21] * 30)
    again = run.run([20] * 30)
    assert (again.reused, again.tokens) == (0, first.tokens)


def test_a_restore_that_finds_no_memory_only_costs_its_reuse():
    def refuse(snapshot):
        raise OutOfMemoryError("out of memory")

    run = Driver(scripted_engine(babbles, slots=2, paged=False))
    for first in (20, 21, 22):
        run.run([first] * 30)
    run.model.restorer = refuse
    again = run.run([20] * 30)
    assert (again.reused, again.tokens) == (0, run.results[0].tokens)
