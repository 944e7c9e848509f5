"""When the engine drafts with an MTP head, on scripts whose every logit is known."""

import numpy as np
import pytest

from strata import Sampling
from strata.errors import OutOfMemoryError
from tests.support.driver import Driver
from tests.support.scripted import KINDS, VOCAB, babbles, scripted_engine


def plain(prompt, count, **fields):
    return Driver(scripted_engine(babbles, spec=1)).run(prompt, count, **fields).tokens


def rows_of_last_windows(run, count=20):
    return {feed.rows for feeds in run.model.passes[-count - 3 : -3] for feed in feeds}


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_that_is_right_fills_every_window(kind):
    result = Driver(scripted_engine(babbles, head=babbles, **KINDS[kind])).run([9], 81)
    assert result.tokens == plain([9], 81)
    assert (result.end.windows, result.end.drafted, result.end.accepted) == (21, 60, 60)


@pytest.mark.parametrize("options", [{"mtp": "off"}, {"spec": 1}])
def test_it_can_be_turned_off(options):
    assert not Driver(scripted_engine(babbles, head=babbles, **options)).run([9], 40).end.drafted


def test_it_changes_no_sampled_reply():
    sampling = Sampling(temperature=0.6, repetition_penalty=1.05, seed=3)
    result = Driver(scripted_engine(babbles, head=babbles)).run([9], 120, sampling=sampling)
    assert result.tokens == plain([9], 120, sampling=sampling)
    assert 0 < result.end.accepted < result.end.drafted


@pytest.mark.parametrize("fault", [9, np.full(VOCAB, np.nan)], ids=["wrong", "nan"])
def test_a_head_that_does_not_pay_is_left_alone_and_tried_again(fault, caplog):
    asked = []

    def head(tokens):
        asked.append(len(tokens))
        return fault if len(tokens) < 500 else babbles(tokens)

    run = Driver(scripted_engine(babbles, head=head))
    assert run.run([20], 900).tokens == plain([20], 900)
    assert sum(100 < length < 500 for length in asked) < 100
    assert rows_of_last_windows(run) == {4} and not caplog.messages


def test_a_head_with_no_memory_only_loses_its_drafts():
    def head(tokens):
        raise OutOfMemoryError("out of memory")

    assert Driver(scripted_engine(babbles, head=head)).run([9], 20).tokens == plain([9], 20)


@pytest.mark.parametrize(("streams", "rows"), [(4, 4), (5, 3), (8, 2), (9, 1)])
def test_depth_falls_as_streams_are_added(streams, rows):
    run = Driver(scripted_engine(babbles, head=babbles, slots=streams))
    results = [run.submit([100 + stream], 200) for stream in range(streams)]
    run.until(lambda: len(results[0].tokens) > 12)
    assert max(feed.rows for feed in run.model.passes[-1]) == rows


def test_suffix_drafts_that_promise_more_spare_the_head_its_work():
    cycle, asked = list(range(40, 60)), []

    def copies(tokens):
        return cycle[len(tokens) % 20]

    def head(tokens):
        asked.append(len(tokens))
        return copies(tokens)

    run = Driver(scripted_engine(copies, head=head))
    assert run.run(cycle * 2, 200).tokens == cycle * 10
    assert rows_of_last_windows(run) == {4} and not asked


def test_a_window_that_is_planned_beside_a_pass_in_flight_gets_no_drafts_from_it():
    run = Driver(scripted_engine(babbles, head=babbles, slots=2, chunk=8, pipeline_windows=True))
    long, short = run.submit([*range(20, 100)], 9), run.submit([9], 30)
    run.finish()
    assert (long.tokens, short.tokens) == (plain([*range(20, 100)], 9), plain([9], 30))
    assert run.model.overlaps and short.end.accepted
