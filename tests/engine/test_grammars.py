"""Grammars that are slow, large or broken, beside replies that must not notice."""

import json

import psutil
import pytest

from strata.engine.grammars import masks
from strata.errors import InputError
from strata.sampling import Sampling
from tests.support.driver import Driver
from tests.support.hostile import case_folded, optional_letters
from tests.support.scripted import EOS, TOKENIZER, babbles, scripted_engine
from tests.support.served import is_gone, wait_for

SEEDED = Sampling(temperature=1, seed=5)


def lark(schema):
    return f"start: %json {json.dumps(schema)}"


def letters(count, alphabet="a-f"):
    return f"start: /[{alphabet}]{{{count}}}/"


@pytest.fixture
def run():
    driver = Driver(scripted_engine(babbles, slots=4))
    yield driver
    driver.engine.close()


def workers(run):
    return [worker.process.system for worker in run.engine.grammars._workers if worker.process]


def compiling(run):
    return [worker for worker in run.engine.grammars._workers if worker.running and worker.opening]


def test_others_are_answered_while_a_grammar_compiles_and_a_cancel_stops_it(run):
    before = run.submit([20], 300, grammar=letters(200))
    run.until(lambda: before.tokens)
    slow = [run.submit([21], grammar=lark(case_folded(3000))) for _ in range(3)]
    run.until(lambda: compiling(run))
    (busy,) = (worker.process.system for worker in compiling(run))
    assert len(run.run([22], 50).tokens) == 50
    assert len(run.run([22], 50, grammar=letters(20)).tokens) == 21
    run.until(lambda: before.end)
    assert len(before.tokens) == 201 and not any(each.events for each in slow)
    for key, each in enumerate(run.results):
        if not each.end:
            run.engine.cancel(key)
    run.finish()
    assert [each.end.cause for each in slow] == ["cancel"] * 3
    wait_for(lambda: is_gone(busy), 8)


def test_a_grammar_is_compiled_once_for_all_choices_and_later_requests(run):
    grammar = lark(case_folded(20))
    choices = [run.submit([20 + index], 5, grammar=grammar) for index in range(6)]
    run.finish()
    assert all(len(each.tokens) == 5 for each in [*choices, run.run([30], 5, grammar=grammar)])
    assert run.engine.grammars.compilations == 1


@pytest.mark.parametrize(
    ("cap", "value", "schema", "named"),
    [
        ("COMPILE_SECONDS", 0.3, case_folded(3000), "compiling it takes over 0.3 s of processor"),
        ("MEMORY_BYTES", 16 * 2**20, optional_letters(), "takes over 16 MiB of memory"),
    ],
    ids=["time", "memory"],
)
def test_a_cap_stops_a_grammar_by_name_and_it_is_not_tried_again(
    run, monkeypatch, cap, value, schema, named
):
    monkeypatch.setattr(masks, cap, value)
    for _ in range(2):
        error = run.run([20], grammar=lark(schema)).end.error
        assert isinstance(error, InputError) and named in str(error)
    assert run.engine.grammars.compilations == 1
    assert run.run([20], grammar=letters(3)).tokens[3:] == [EOS]


def test_a_bad_grammar_or_reply_fails_only_its_own_request(run):
    assert "missing" in str(run.run([20], grammar="start: missing").end.error)
    wrong = run.run([20, *TOKENIZER.encode("z")], grammar=letters(3), reply_from=1)
    assert "reply so far" in str(wrong.end.error)
    assert run.run([20], grammar=letters(3)).end.cause == "eos"


def test_a_sequence_whose_mask_is_late_sits_out_and_its_reply_is_the_same(run):
    expected = run.run([20], 100, grammar=letters(60), sampling=SEEDED).tokens
    late = run.submit([20], 100, grammar=letters(60), sampling=SEEDED)
    run.until(lambda: len(late.tokens) > 5)
    (worker,) = workers(run)
    worker.suspend()
    run.step()
    run.step()
    said, passes = len(late.tokens), len(run.model.passes)
    free = run.run([21], 40)
    assert len(late.tokens) == said and len(run.model.passes) - passes == free.end.windows
    worker.kill()  # the reply moves to another worker, which catches up
    run.finish()
    assert late.tokens == expected


def test_a_mask_that_passes_its_cap_ends_only_its_own_reply(run, monkeypatch):
    """llguidance's own limits keep real masks far below the cap, so a worker's clock is forged."""
    replies = [run.submit([20], 300, grammar=letters(200), sampling=SEEDED) for _ in range(2)]
    run.until(lambda: all(each.tokens for each in replies))
    (stuck,) = run.engine.grammars._workers
    stuck.process.system.suspend()
    run.step()
    run.step()
    monkeypatch.setattr(stuck.process, "measure", lambda: masks.MASK_SECONDS + 1)
    run.finish()
    stopped, whole = sorted(replies, key=lambda each: len(each.tokens))
    assert "a token's mask takes over 3 s" in str(stopped.end.error) and len(whole.tokens) == 201


def test_many_grammars_share_few_workers_and_the_cache_keeps_to_its_budget(run, monkeypatch):
    replies = [run.submit([20], 100, grammar=letters(count)) for count in range(1, 90)]
    most = 0
    while run.engine.busy:
        run.step()
        most = max(most, len(workers(run)))
    assert [len(each.tokens) for each in replies] == list(range(2, 91)) and most <= 5
    assert all(len(worker.compiled) <= 64 for worker in run.engine.grammars._workers)
    processes = workers(run)
    monkeypatch.setattr(masks, "CACHE_BYTES", -(2**30))
    wait_for(lambda: all(map(is_gone, processes)))


def test_the_last_worker_outlasts_the_spare_ones_and_then_ends_too(run, monkeypatch):
    for count in (3, 4):
        run.submit([20], grammar=letters(count))
    run.finish()
    processes = workers(run)
    assert len(processes) == 2
    monkeypatch.setattr(masks, "SPARE_SECONDS", 0)
    wait_for(lambda: any(map(is_gone, processes)), 5)
    assert len(workers(run)) == 1
    monkeypatch.setattr(masks, "IDLE_SECONDS", 0)
    wait_for(lambda: all(map(is_gone, processes)), 5)
    monkeypatch.undo()
    assert run.run([20], grammar=letters(3)).tokens[3:] == [EOS]


def test_a_worker_that_outgrows_the_memory_with_other_grammars_costs_no_reply(run, monkeypatch):
    run.run([20], grammar=letters(3))
    reply = run.submit([20], 300, grammar=letters(200), sampling=SEEDED)
    run.until(lambda: reply.tokens)
    (bloated,) = run.engine.grammars._workers
    bloated.process.system.suspend()
    run.step()
    run.step()
    monkeypatch.setattr(bloated.process, "_base_bytes", -masks.MEMORY_BYTES)
    run.finish()
    assert len(reply.tokens) == 201 and bloated not in run.engine.grammars._workers


def test_after_its_warm_up_the_engine_spells_no_vocabulary_for_a_first_grammar(run, monkeypatch):
    run.engine.grammars.warm_up()
    spelled, spell = [], run.engine.tokenizer.token_bytes
    monkeypatch.setattr(
        run.engine.tokenizer, "token_bytes", lambda t: spelled.append(t) or spell(t)
    )
    assert run.run([20], grammar=letters(3)).end.cause == "eos" and len(spelled) < 10


def test_closing_the_engine_leaves_no_worker():
    before = set(psutil.Process().children())
    run = Driver(scripted_engine(babbles))
    run.run([20], grammar=letters(3))
    (worker,) = set(psutil.Process().children()) - before
    run.engine.close()
    wait_for(lambda: is_gone(worker))
