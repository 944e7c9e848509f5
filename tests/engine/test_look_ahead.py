"""The next pass is queued before this one's picks are read, and no reply can tell."""

import random
from dataclasses import replace

import numpy as np
import pytest

from strata import Sampling
from strata.core.request import Done, Token, Undone
from strata.engine.rows import Rows
from strata.errors import InputError
from strata.models.protocol import Feed
from tests.engine import test_real_state as real
from tests.engine.test_drafts import CYCLE, WAY_OUT, forgetful, loops
from tests.engine.test_real_state import device  # noqa: F401
from tests.support.driver import Driver
from tests.support.scripted import EOS, KINDS, VOCAB, babbles, scripted_engine

PENALISED = Sampling(temperature=0.8, repetition_penalty=1.2, frequency_penalty=0.3, seed=7)


def ahead(script, **options):
    return Driver(scripted_engine(script, runs_ahead=True, **options))


def awaited(passes):
    return sum(any(feed.awaits_pick for feed in feeds) for feeds in passes)


def untimed(result):
    *events, end = result.events
    return [*events, replace(end, prompt_ms=0, decode_ms=0) if isinstance(end, Done) else end]


def both(script, prompt, count, options, **fields):
    """Runs a request with and without looking ahead. All its events must be the same."""
    runs = ahead(script, **options), Driver(scripted_engine(script, **options))
    results = [run.run(prompt, count, **fields) for run in runs]
    for run in runs:
        run.engine.close()
    assert untimed(results[0]) == untimed(results[1])
    return runs[0].model, results[0]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_window_but_the_first_is_queued_ahead_and_none_is_wasted(kind):
    model, _ = both(babbles, [9], 50, {"spec": 1, **kind}, sampling=PENALISED, logprobs=2)
    assert (len(model.passes), awaited(model.passes), model.discards) == (50, 48, 0)


def test_a_ban_reaches_a_window_that_is_queued_already():
    model, result = both(loops, [9], 80, {"spec": 1, "loop_break": "on", "loop_break_min": 32})
    assert result.tokens.index(WAY_OUT) == 48
    assert (awaited(model.passes), model.discards) == (78, 0)


def test_an_undo_discards_one_pass():
    model, result = both(loops, [9], 120, {"spec": 1, "loop_break": "strong", "loop_break_min": 32})
    assert model.discards == sum(isinstance(event, Undone) for event in result.events) > 0


def test_a_mask_follows_the_pick_before_it():
    grammar = "start: /(a[b-d]|e[f-h]){15}/"
    model, result = both(babbles, [9], 50, {"spec": 1}, sampling=PENALISED, grammar=grammar)
    assert (len(result.tokens), result.end.cause) == (31, "eos") and awaited(model.passes)


def test_a_window_whose_mask_is_late_leaves_the_pass_to_the_others(monkeypatch):
    options, grammar = {"spec": 1, "slots": 2}, "start: /(a[b-d]|e[f-h]){15}/"
    _, expected = both(babbles, [9], 50, options, sampling=PENALISED, grammar=grammar)
    has_masks, late = Rows.has_masks, []

    def is_on_time(rows, part):
        if rows.masks and part.awaits_pick and len(late) < 3:
            late.append(part)
        return part not in late and has_masks(rows, part)

    monkeypatch.setattr(Rows, "has_masks", is_on_time)
    run = ahead(babbles, **options)
    masked = run.submit([9], 50, sampling=PENALISED, grammar=grammar)
    run.until(lambda: masked.tokens)
    beside = run.submit([20], 400)
    run.until(lambda: len(late) == 3)
    assert not run.model.discards
    run.finish()
    run.engine.close()
    assert masked.tokens == expected.tokens
    assert beside.tokens == Driver(scripted_engine(babbles)).run([20], 400).tokens


@pytest.mark.parametrize("window", [3, 4])
def test_a_fire_names_the_same_window(window, caplog):
    model, result = both(babbles, [9], 9, {"spec": 1, "nan_inject": window})
    assert (len(result.tokens), result.end.cause, model.discards) == (window - 1, "nonfinite", 1)
    assert caplog.messages == [f"non-finite logits at position {window} (row 0, decode window)"] * 2


def test_nan_that_only_follows_the_end_of_a_reply_never_fires(caplog):
    def script(tokens):
        return np.full(VOCAB, np.nan) if EOS in tokens else EOS if len(tokens) == 9 else 20

    run = ahead(script, spec=1, slots=2)
    results = [run.submit([20] * length) for length in (5, 1)]
    run.finish()
    assert [result.end.cause for result in results] == ["eos"] * 2 and not caplog.messages


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("cancels", [False, True])
def test_a_reply_that_ends_costs_its_neighbour_no_pass(kind, cancels):
    def script(tokens):
        return EOS if tokens[0] == 50 and len(tokens) == 12 else babbles(tokens)

    run = ahead(script, spec=1, slots=2, **kind)
    short, long = run.submit([50], 40), run.submit([51], 40)
    if cancels:
        run.until(lambda: len(short.tokens) == 6)
        run.engine.cancel(0)
    run.finish()
    assert (len(run.model.passes), run.model.discards, short.end.kept) == (40, 0, True)
    assert long.tokens == Driver(scripted_engine(script)).run([51], 40).tokens
    assert run.run([50, *short.tokens, 9], 1).reused == len(short.tokens)


@pytest.mark.parametrize("proposer", [None, "draft", "head"])
def test_the_windows_and_their_drafts_are_those_without_looking_ahead(proposer):
    def script(tokens):
        return babbles(tokens, memory=2) if len(tokens) % 90 < 60 else loops(tokens)

    model, result = both(script, CYCLE, 300, {proposer: script} if proposer else {})
    assert result.end.accepted > 50 and not model.discards
    assert awaited(model.passes) == 0 if proposer else awaited(model.passes) > 50


@pytest.mark.parametrize("proposer", ["draft", "head"])
def test_a_drafter_that_rests_lets_passes_run_ahead_and_is_tried_again(proposer):
    def drafter(tokens):
        return 9 if len(tokens) < 300 else wide(tokens)

    def wide(tokens):
        return babbles(tokens, alphabet=range(10, VOCAB))

    run = ahead(wide, **{proposer: drafter})
    run.run([20], 600)
    assert awaited(run.model.passes[100:280]) > 50
    assert all(feeds[0].rows == 4 for feeds in run.model.passes[-20:-1])


def test_the_probability_rule_keeps_its_reply():
    options = {"draft": forgetful, "verify": "probability"}
    both(babbles, [9], 60, options, sampling=Sampling(temperature=3, seed=4))


def test_chunks_are_queued_ahead_but_nothing_is_queued_before_a_first_token():
    run = ahead(babbles, chunk=10, spec=1)
    result = run.submit(list(range(100)))
    run.until(lambda: result.tokens)
    assert (len(run.model.passes), run.model.overlaps, run.model.open) == (10, 9, [])


@pytest.mark.parametrize(("slots", "overlaps"), [(1, 2), (2, 0)])
def test_a_long_chunk_is_queued_ahead_only_if_it_can_hold_up_nobody(slots, overlaps):
    run = ahead(babbles, slots=slots)
    run.run([20] * 3 * run.model.max_chunk, 1)
    assert (len(run.model.passes), run.model.overlaps) == (3, overlaps)


def test_a_new_prompt_waits_for_one_window_and_then_shares_every_other_pass():
    run = ahead(babbles, chunk=10, spec=1, slots=2)
    stream = run.submit([9], 100)
    run.until(lambda: len(stream.tokens) == 10)
    newcomer = run.submit(list(range(50)))
    run.until(lambda: newcomer.tokens)
    assert [len(feeds) for feeds in run.model.passes[10:]] == [1, 2] * 5
    assert (len(stream.tokens), awaited(run.model.passes[10:])) == (20, 9)


def mixed_replies(run):
    """Replies that join and leave at different times, each with another kind of rule."""
    penalised = replace(PENALISED, top_k=40)
    results = [
        real.ask(run, real.text(0, 50), 40, real.NARROW, loop_break="on", logprobs=1),
        real.ask(run, real.text(1, 9), 12, penalised, logprobs=1),
        run.submit(real.text(2, 20), 30, sampling=real.WARM, grammar="start: /(a[b-d]|e[f-h]){5}/"),
        real.ask(run, real.text(3, 70), 40, real.NARROW, loop_break="strong", logprobs=1),
    ]
    run.finish()
    run.engine.grammars.close()
    assert results[0].end.loops_broken and results[2].end.cause == "eos"
    assert any(isinstance(event, Undone) for event in results[3].events)
    return results


def real_driver(kind, place, runs_ahead, monkeypatch, **options):
    """And the feeds of the passes that it finishes."""
    run, passes = real.driver(kind, place, chunk=16, **real.BREAKER | options), []
    assert run.engine.runs_ahead == (place != "cpu")
    run.engine.runs_ahead, begin = runs_ahead, run.engine._begin_whole
    monkeypatch.setattr(run.engine, "_begin_whole", lambda f: passes.append(f) or begin(f))
    return run, passes


GPU_KINDS = [pytest.param(kind, "cuda:0", marks=pytest.mark.gpu) for kind in real.KINDS]
RING = pytest.param("sliding", "cpu", marks=pytest.mark.slow)


@pytest.mark.parametrize("spec", [1, pytest.param(4, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "place"), [("hybrid", "cpu"), RING, *GPU_KINDS])
def test_a_real_model_replies_as_without_looking_ahead(kind, place, spec, monkeypatch):
    options = {"spec": spec, "loop_break": "off"}
    expected = mixed_replies(real_driver(kind, place, False, monkeypatch, **options)[0])
    run, passes = real_driver(kind, place, True, monkeypatch, **options)
    for result, plain in zip(mixed_replies(run), expected, strict=True):
        assert result.tokens == plain.tokens
        scores = [[e.logprob for e in r.events if isinstance(e, Token)] for r in (result, plain)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-4)
    assert spec > 1 or awaited(passes) > len(passes) / 2


@pytest.mark.parametrize("recurrent", [False, True])
def test_real_nan_leaves_no_pick_for_the_look_ahead(recurrent, device, monkeypatch):  # noqa: F811
    run, _ = real_driver("hybrid", device, True, monkeypatch, spec=1)
    prompts = [real.text(seed, 10) for seed in range(2)]
    cut, beside = (real.ask(run, prompt, 12) for prompt in prompts)
    run.until(lambda: len(cut.tokens) == 5)
    assert run.model.open
    real.seeded.poison(run.model, 0, position=3, recurrent=recurrent)
    run.finish()
    retries = [real.answer(run, prompt, 12).tokens for prompt in prompts]
    assert (cut.end.cause, cut.tokens, beside.tokens) == ("nonfinite", retries[0][:6], retries[1])


def test_a_runner_takes_each_awaited_pick_from_its_own_row():
    model = real.driver("hybrid", "cpu").model
    picks = np.zeros((3, model.max_rows), np.int32)
    picks[0, :3] = tokens = random.Random(0).sample(range(7, 500), 3)
    begin, found = model.whole_passes(picks), []
    for awaits in True, False:
        first = begin([Feed(slot, [9, 10 + slot], 1, (slot,)) for slot in range(3)])
        with pytest.raises(InputError, match="behind one finished pass"):
            begin([Feed(0, [0], 1, (0,))])
        first.finish(lambda *_: None)
        feeds = [Feed(s, [0 if awaits else tokens[s]], 1, (s,), False, awaits) for s in (2, 0, 1)]
        second = begin(feeds)
        first.commit([2] * 3)
        found.append(second.finish(lambda *_: None).numpy())
        second.discard()
        for slot in range(3):
            model.wipe(slot)
    np.testing.assert_array_equal(*found)
    with pytest.raises(InputError, match="awaits the pick"):
        begin([Feed(0, [0], 1, (0,), awaits_pick=True)])
