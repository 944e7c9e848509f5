"""The prefix cache's policy, on scripted models of each kind of state. Pages hold 4 tokens."""

import sys
from dataclasses import replace

import pytest

from strata.core.cache.tiers import MAX_SNAPSHOTS
from strata.core.request import Progress
from strata.errors import OutOfMemoryError
from tests.support.driver import Driver
from tests.support.scripted import EOS, KINDS, babbles, scripted_engine

SYSTEM = [*range(50, 109), EOS]
REWINDING, RECURRENT = ["paged", "whole"], ["hybrid", "recurrent"]


def driver(kind="paged", cached_tokens=1024, **options):
    """Unless told otherwise, the device holds one conversation of 128 tokens for each slot."""
    sizes = {"conversation_cache_mib": 1, "token_bytes": 2**20 // cached_tokens, "context": 128}
    return Driver(scripted_engine(babbles, **KINDS[kind] | sizes | options))


def tokens_run(run):
    return sum(len(feed.tokens) for feeds in run.model.passes for feed in feeds)


def pages_in_use(run):
    return run.model.pages - run.engine.scheduler.cache.tiers.pool.free


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("slots", [1, 2])
def test_a_side_request_does_not_cost_the_main_conversation_its_cache(slots, kind):
    run = driver(kind, slots=slots)
    main = SYSTEM + run.run(SYSTEM).tokens
    for side in range(3):
        run.run([*SYSTEM[:3], side, *[9] * 80])
    turn = run.run([*main, 9])
    assert turn.reused == len(main) - 1
    assert turn.tokens == driver().run([*main, 9]).tokens


@pytest.mark.parametrize("kind", REWINDING)
def test_with_no_host_memory_a_side_request_takes_what_is_free(kind):
    run = driver(kind, slots=2, conversation_cache_mib=0)
    run.run(SYSTEM)
    run.run([*SYSTEM[:20], 9])
    assert run.run([*SYSTEM, 9]).reused == len(SYSTEM)
    assert run.model.snapshots == run.engine.scheduler.cache.tiers.host_bytes == 0


def test_more_conversations_than_slots_stay_on_the_device():
    run = driver(slots=2, pool=512, conversation_cache_mib=0)
    turns = [[first] * 61 + run.run([first] * 61).tokens for first in range(20, 25)]
    assert [run.run([*turn, 9]).reused for turn in turns] == [72] * 5


def test_on_the_cpu_the_pool_takes_memory_for_a_conversation_a_slot_and_for_all_that_run():
    run = driver(slots=4, spare_slots=2, context=4096, kv_cache_mib=None, spec=1)
    for first in range(20, 40):
        run.run([first] * 36, 4)
    assert max(max(feed.pages) for feeds in run.model.passes for feed in feeds) < 2 * (10 + 3)
    assert run.run([20] * 37).reused == 36
    results = [run.submit([first] * 200, 40) for first in range(4)]
    run.until(lambda: all(result.tokens for result in results))
    run.finish()
    assert not run.engine.scheduler.preemptions


@pytest.mark.parametrize("kind", REWINDING)
def test_the_longest_prefix_wins_to_the_token_wherever_it_lies(kind):
    run = driver(kind, slots=2)
    for length in (50, 21, 30, 7):
        run.run([*SYSTEM[:length], *[length] * 60], 1)
    assert run.run(SYSTEM).reused == 50


def test_the_least_recently_used_conversation_goes_first():
    def reuse_of(kind, asked):
        run = driver(kind, cached_tokens=128, context=44)
        for first in (20, 21, 22, 20, 23, 24):
            run.run([first] * 40, 1)
        assert run.engine.scheduler.cache.tiers.host_bytes <= 2**20
        return run.run([asked] * 41, 1).reused

    assert [reuse_of("whole", first) for first in range(20, 25)] == [40, 0, 40, 40, 40]
    assert [reuse_of("paged", first) for first in range(20, 25)] == [40, 8, 40, 40, 40]


def test_the_number_of_snapshots_is_bounded():
    run = driver("whole", cached_tokens=2**14)
    for number in range(MAX_SNAPSHOTS + 20):
        run.run([number % 200, number // 200, 5, 5, 5, 5], 1)
    assert len(run.engine.scheduler.cache.tiers.snapshots) == MAX_SNAPSHOTS


def test_a_turn_that_drops_the_last_reply_takes_no_snapshot():
    run = driver("whole")
    run.run(SYSTEM)
    assert run.run([*SYSTEM, 9, 9]).reused == len(SYSTEM)
    assert run.model.snapshots == 0


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_state_is_reused_from_the_system_prompt_and_the_last_turn(kind):
    run = driver(kind)
    turn = [*SYSTEM, *[7] * 21, EOS]
    run.run([*turn, 1, 8, 8])
    assert run.run([*turn, 1, 9]).reused == 80  # the start of the page in which the turn ends
    assert run.run([*SYSTEM, *[9] * 20]).reused == len(SYSTEM)


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_state_gets_a_checkpoint_where_prompts_part(kind):
    run = driver(kind)
    reused = [run.run([*SYSTEM[:40], *[last] * 20]).reused for last in (7, 8, 9)]
    assert reused == [0, 0, 40]


@pytest.mark.parametrize("distance", [100, 1500, 3000])
def test_an_edit_of_a_hybrids_history_costs_at_most_twice_what_follows_it(distance):
    run = driver("hybrid", cached_tokens=2**15, context=8192, page_tokens=64)
    history = [10 + number % 97 for number in range(8000)]
    run.run(history, 1)
    history[-distance] = 9
    assert len(history) - run.run(history, 1).reused <= max(2 * distance, 1024) + 64


def test_a_cancelled_prompt_keeps_the_chunks_that_were_checked():
    run = driver(chunk=16)
    result = run.submit(SYSTEM, progress=True)
    run.until(lambda: Progress(32, len(SYSTEM)) in result.events)
    run.engine.cancel(0)
    assert run.run(SYSTEM).reused == 32


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_come_together_prefill_their_shared_prompt_once(kind):
    run = driver(kind, slots=4, chunk=8, spec=1)
    results = [run.submit([*SYSTEM, last], 12) for last in range(4)]
    run.finish()
    assert [result.reused for result in results] == [0, *[len(SYSTEM)] * 3]
    assert tokens_run(run) == len(SYSTEM) + 4 * 12
    assert max(map(len, run.model.passes)) == 4


@pytest.mark.parametrize("kind", ["paged", "hybrid"])
@pytest.mark.parametrize("chunk", [8, 1000], ids=["one waits for the other", "both prefill"])
def test_running_requests_hold_their_shared_prefix_once(kind, chunk):
    run = driver(kind, slots=8, chunk=chunk, spec=1)
    results = [run.submit([*SYSTEM, last], 20) for last in range(8)]
    run.until(lambda: all(result.tokens for result in results))
    assert pages_in_use(run) == len(SYSTEM) // 4 + 8


def test_a_conversation_too_large_for_host_memory_is_reported_once(caplog):
    run = driver("whole", cached_tokens=16)
    for first in (20, 21, 22):
        run.run([first] * 40, 1)
    [notice] = caplog.messages
    assert "3 MiB" in notice and "--conversation-cache-mib" in notice


@pytest.mark.parametrize("kind", ["paged", "hybrid"])
def test_a_stream_goes_on_while_pages_are_offloaded_and_loaded(kind):
    run = driver(kind, slots=2, pool=200, spec=1)
    first = [*SYSTEM, *run.run(SYSTEM).tokens]
    run.run([21] * 110, 1)
    copier = run.engine.transfers.offloader = run.engine.transfers.copier
    copier.held = True
    stream = run.submit([22], 40)
    run.until(lambda: stream.tokens)
    for prompt in [23] * 110, [*first, 9]:
        waiting, before = run.submit(prompt, 1), len(stream.tokens)
        for _ in range(9):
            run.step()
        assert (len(stream.tokens), waiting.reused) == (before + 9, None)
        while not waiting.end:
            copier.run()
            run.step()
    assert waiting.reused >= len(SYSTEM)


def test_a_reply_that_grows_beside_a_long_load_costs_no_cached_page():
    run = driver(slots=2, pool=180, spec=1)
    for first in 20, 21:
        run.run([first] * 120, 1)
    run.engine.transfers.copier.held = True
    stream, _ = run.submit([22], 40), run.submit([20] * 120, 1)
    run.until(lambda: stream.end)
    run.engine.transfers.copier.held = False
    run.engine.transfers.copier.run()
    run.finish()
    assert [run.run([first] * 121, 1).reused for first in (21, 20)] == [120, 120]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("host", [0, 1])
def test_when_pages_run_out_the_youngest_is_preempted_and_resumes_unseen(kind, host):
    run = driver(kind, slots=3, pool=128, conversation_cache_mib=host)
    prompts = [[first] * 10 for first in (20, 21, 22)]
    results = [run.submit(prompt, 200) for prompt in prompts]
    run.until(lambda: results[0].end)
    assert run.engine.scheduler.preemptions >= 2 and not results[2].end
    run.finish()
    for prompt, result in zip(prompts, results, strict=True):
        assert (result.tokens, result.end.cause) == (driver().run(prompt, 200).tokens, "context")
    if host:  # nothing was computed twice
        assert tokens_run(run) == 3 * 127 + sum(r.end.drafted - r.end.accepted for r in results)


def test_a_prompt_that_waits_for_pages_is_not_overtaken():
    run = driver(slots=3, pool=128)
    run.submit([20] * 60, 20)
    large, small = run.submit([21] * 100, 1), run.submit([22], 1)
    run.until(lambda: small.reused is not None)
    assert large.reused is not None


def test_admission_costs_no_more_than_the_prompts_are_long():
    def calls(length):
        run = driver(slots=8, context=length + 9, page_tokens=64, chunk=64)
        scheduler, made = run.engine.scheduler, [0]
        admit = scheduler.admit

        def counted():
            sys.setprofile(lambda *event: made.__setitem__(0, made[0] + 1))
            admit()
            sys.setprofile(None)

        scheduler.admit = counted
        results = [run.submit([*[20] * length, last], 1) for last in range(8)]
        run.finish()
        assert [result.reused for result in results] == [0, *[length] * 7]
        return made[0]

    assert calls(4096) < 4.5 * calls(1024)


def test_older_pages_do_not_push_a_hybrids_snapshot_out_of_host_memory():
    run = driver("hybrid", cached_tokens=64, context=512, pool=750)
    cache = run.engine.scheduler.cache
    cache.capacity = replace(cache.capacity, state_bytes=lambda length: 40_000)
    prompts = [[20 + number] * length for number, length in enumerate((480, 250, 220, 220))]
    histories = [prompt + run.run(prompt, 1).tokens for prompt in prompts]
    assert run.run([*histories[1], 9], 1).reused == 250


def test_a_load_that_finds_no_memory_only_costs_its_reuse():
    def refuse(pages, blobs):
        raise OutOfMemoryError("out of memory")

    run = driver()
    for first in 20, 21:
        run.run([first] * 120, 5)
    run.model.write_pages = refuse
    assert run.run([20] * 120, 5).tokens == run.results[0].tokens


def test_a_request_waits_for_the_memory_of_a_snapshot_that_is_being_taken():
    run = driver("whole", slots=2)
    run.run([20] * 40, 1)
    copier = run.engine.transfers.copier
    copier.held, run.engine.transfers.wait = True, lambda seconds: copier.run()
    run.model.out_of_memory = lambda feeds: bool(run.model.lengths[0] or copier.jobs)
    assert run.run([21] * 4).end.cause == "max_tokens"


def test_a_draft_model_without_room_for_all_goes_on_drafting_for_the_first():
    run = driver(slots=2, pool=128, draft=babbles, chunk=32)
    results = [run.submit([*SYSTEM, *[7] * 10, last], 20) for last in (8, 9)]
    run.finish()
    read = sum(
        len(feed.tokens) for feeds in run.engine.proposers[-1].model.passes for feed in feeds
    )
    assert results[0].end.accepted > 10 and read < 2 * (len(SYSTEM) + 11 + 60)
