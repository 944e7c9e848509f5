"""The engine over the PyTorch runner, with seeded weights in float32 and real NaN in its state."""

import functools
import logging
import random
from unittest import mock

import pytest
import torch

from strata import Sampling
from strata.config import Config
from strata.core.request import Token, Undone
from strata.engine.load import build_engine
from strata.models.load import load_model
from strata.text import load_tokenizer
from tests.support import seeded
from tests.support.driver import Driver

SLOTS = 3
KINDS = ["llama", "qwen3", "sliding", "moe", "hybrid"]
WARM = Sampling(temperature=0.8, top_k=40, seed=5)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@functools.cache
def loaded(kind, device, slots, seed=0, kv_dtype="auto"):
    place = {"layer_split": device} if "," in device else {"device": device}
    folder = seeded.folder(kind, **({"seed": seed} if seed else {}))
    shape = {"dtype": "float32", "context": 448, "slots": slots, "progress": False}
    return load_model(Config(model=folder, kv_dtype=kv_dtype, **shape, **place))


@functools.cache
def tokenizer():
    return load_tokenizer(seeded.folder("llama"))


def driver(kind, device, slots=SLOTS, drafts=False, chunk=48, pages=None, **options):
    """A new engine over a model that is loaded once. `device` may be a layer split."""
    models = [loaded(kind, device, slots, kv_dtype=options.get("kv_dtype", "auto"))]
    if drafts:
        models.append(loaded(kind, models[0].device, slots, seed=1))
        models[1].weight_bytes = 1  # so cheap that drafting never backs off
    for model in models:
        for left_open in list(getattr(model, "open", ())):
            left_open.discard()
        for slot in range(slots):
            model.wipe(slot)
    options = Config.resolve(slots=slots, layer_split=device, **options)
    with mock.patch.object(models[0], "pages", pages or models[0].pages):
        return Driver(build_engine(options, models[0], tokenizer(), *models[1:], chunk=chunk))


def text(seed, length):
    """A message: random tokens, and the stop token that closes it."""
    return [*random.Random(seed).choices(range(7, 500), k=length - 1), seeded.END_OF_TURN]


def ask(run, prompt, max_new=8, sampling=WARM, **fields):
    return run.submit(prompt, max_new, sampling=sampling, ignore_eos=True, **fields)


def answer(run, prompt, max_new=8, **fields):
    result = ask(run, prompt, max_new, **fields)
    run.until(lambda: result.end)
    return result


@functools.cache
def reference(kind):
    return seeded.build(kind)


def assert_logits_match(kind, prompt, result):
    with torch.inference_mode():
        logits = reference(kind)(torch.tensor([prompt + result.tokens])).logits[0]
    tokens = [event for event in result.events if isinstance(event, Token)]
    assert tokens
    for token, expected in zip(tokens, logits[len(prompt) - 1 : -1].log_softmax(-1), strict=True):
        scores = dict([(token.id, token.logprob), *token.top])
        assert list(scores.values()) == pytest.approx(expected[list(scores)].tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", [*KINDS, "gemma4", "mla", "mamba2", "gpt-neo", "mamba"])
def test_logits_match_transformers_through_each_kind_of_reuse(kind, device):
    run = driver(kind, device, slots=1)

    def turn(prompt):
        result = answer(run, prompt, logprobs=20)
        assert_logits_match(kind, prompt, result)
        return prompt + result.tokens, result.reused

    system = text(0, 64)
    first, cold = turn(system + text(1, 20) + [9, 9])
    second, live = turn(first + text(2, 5))
    _, side = turn(text(3, 430))  # which needs the whole pool
    _, offloaded = turn(second + text(4, 5))
    _, checkpoint = turn(system + text(5, 20))
    assert (cold, side, checkpoint) == (0, 0, len(system))
    assert (live, offloaded) == (len(first) - 1, len(second) - 1)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_in_a_mixed_batch_with_rejected_drafts(kind, device):
    run = driver(kind, device, drafts=True)
    prompts = [text(seed, length) for seed, length in enumerate((3, 50, 21, 9))]
    hot = Sampling(temperature=4, seed=3)  # flat enough that another model's picks often agree
    results = [ask(run, prompt, 24, hot, logprobs=20) for prompt in prompts]
    run.finish()
    for prompt, result in zip(prompts, results, strict=True):
        assert_logits_match(kind, prompt, result)
    accepted = sum(result.end.accepted for result in results)
    assert 0 < accepted < sum(result.end.drafted for result in results)


@pytest.mark.parametrize(
    ("kind", "recurrent"), [("llama", False), ("hybrid", False), ("hybrid", True), ("bloom", False)]
)
def test_nan_in_a_cached_turn_fires_once_and_the_retry_is_cold(kind, recurrent, device, caplog):
    first = text(0, 30)
    run = driver(kind, device)
    second = first + answer(run, first).tokens + text(1, 6)
    seeded.poison(run.model, 0, position=3, recurrent=recurrent)
    fired, retry = answer(run, second), answer(run, second)
    assert (fired.end.finish, fired.tokens, fired.reused > 0) == ("nonfinite", [], True)
    assert retry.reused == 0
    assert retry.tokens == answer(driver(kind, device), second).tokens
    assert caplog.text.count("non-finite logits") == 1


@pytest.mark.parametrize("kind", ["llama", "sliding", "hybrid"])
def test_a_shorter_conversation_is_safe_in_a_slot_that_held_nan(kind, device):
    run = driver(kind, device, slots=1)
    long = ask(run, text(0, 60), 30)
    run.until(lambda: long.tokens)
    seeded.poison(run.model, 0, position=58)
    run.finish()
    short = answer(run, text(1, 10), 20)
    assert (long.end.cause, short.end.cause) == ("nonfinite", "max_tokens")
    assert short.tokens == answer(driver(kind, device, slots=1), text(1, 10), 20).tokens


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_neighbour_with_the_same_prefix_finishes_and_is_not_kept(kind, device):
    prompts = [text(0, 64) + text(seed, 10) for seed in (1, 2)]
    alone = answer(driver(kind, device), prompts[1], 20)
    run = driver(kind, device)
    poisoned = ask(run, prompts[0], 20)
    run.until(lambda: poisoned.tokens)
    other = ask(run, prompts[1], 20)
    run.until(lambda: other.tokens)
    seeded.poison(run.model, 0, position=70, recurrent=kind == "hybrid")
    run.finish()
    assert (poisoned.end.cause, other.reused, other.end.kept) == ("nonfinite", 64, False)
    assert other.tokens == alone.tokens
    assert answer(run, prompts[1] + other.tokens).reused == 0


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_nan_in_a_shared_page_ends_all_who_read_it_and_their_retries_are_whole(kv_dtype, device):
    prompts = [text(0, 64) + text(1, 10), text(0, 64) + text(2, 10), text(3, 30)]
    expected = [answer(driver("llama", device, kv_dtype=kv_dtype), p, 30).tokens for p in prompts]
    run = driver("llama", device, kv_dtype=kv_dtype)
    results = [ask(run, prompt, 30) for prompt in prompts]
    run.until(lambda: all(result.tokens for result in results))
    seeded.poison(run.model, 0, position=5)
    run.finish()
    assert [result.end.cause for result in results] == ["nonfinite", "nonfinite", "max_tokens"]
    retries = [answer(run, prompt, 30) for prompt in prompts[:2]]
    assert [result.tokens for result in (*retries, results[2])] == expected
    assert retries[0].reused == 0


@pytest.mark.parametrize("kind", ["llama", "hybrid"], ids=["in a page", "in a snapshot"])
def test_nan_in_host_memory_fires_once_and_the_retry_is_cold(kind, device, caplog):
    first = text(0, 70)
    run = driver(kind, device, slots=1)
    second = first + answer(run, first).tokens + text(1, 6)
    answer(run, text(2, 440), 2)
    tiers = run.engine.scheduler.cache.tiers
    run.engine.transfers.copier.submit(int).result()
    for owner in tiers.snapshots or tiers.tree.path(first)[1:2]:
        owner.host.data[:64] = 0xFF
    fired, retry = answer(run, second), answer(run, second)
    assert (fired.end.finish, fired.tokens, fired.reused) == ("nonfinite", [], len(second) - 7)
    assert (retry.reused, retry.tokens) == (0, answer(driver(kind, device), second).tokens)
    assert caplog.text.count("non-finite logits") == 1


@pytest.mark.parametrize("kind", [*KINDS, "gemma4", "mla", "mamba2", "gpt-neo"])
def test_logits_match_through_preemptions(kind, device):
    run = driver(kind, device, pages=448 // loaded(kind, device, SLOTS).page_tokens + 1)
    prompts = [text(seed, 100) for seed in range(3)]
    results = [ask(run, prompt, 70, logprobs=5) for prompt in prompts]
    run.finish()
    assert run.engine.scheduler.preemptions
    for prompt, result in zip(prompts, results, strict=True):
        assert_logits_match(kind, prompt, result)


def test_nan_in_the_draft_model_costs_only_drafts(device, caplog):
    plain = answer(driver("llama", device), text(0, 20), 30)
    run = driver("llama", device, drafts=True)
    result = ask(run, text(0, 20), 30)
    run.until(lambda: len(result.tokens) > 4)
    seeded.poison(run.engine.proposers[-1].model, 0, position=1)
    run.finish()
    assert (result.tokens, result.end.kept) == (plain.tokens, True)
    assert "non-finite" not in caplog.text


def test_the_probability_rule_repeats_itself_and_accepts_drafts(device):
    options = {"drafts": True, "draft_model": "seeded", "verify": "probability"}
    hot = Sampling(temperature=4, seed=3)
    first, again = (
        answer(driver("llama", device, **options), text(0, 20), 40, sampling=hot) for _ in range(2)
    )
    assert first.tokens == again.tokens
    assert 0 < first.end.accepted < first.end.drafted


SPLITS = [
    "cpu,cpu",
    pytest.param("cuda:0,cpu", marks=pytest.mark.gpu),
    pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu),
]
# Two tokens are left to a greedy reply, which soon repeats: guesses hold, and bans come.
NARROW = Sampling(temperature=0, logit_bias={20: 40, 21: 34})
BREAKER = {"loop_break": "on", "loop_break_min": 16, "loop_break_span": 4}


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
@pytest.mark.parametrize("split", SPLITS)
def test_split_and_pipelined_runs_give_a_single_devices_tokens(split, kind):
    def replies(device, **options):
        run = driver(kind, device, chunk=16, **BREAKER, **options)
        results = [ask(run, text(0, 50), 70, NARROW), ask(run, text(1, 20), 12)]
        run.finish()
        return [result.tokens for result in results], results[0].end

    single, _ = replies("cpu", spec=1)
    for pipelined in (False, True):
        tokens, done = replies(split, pipeline_windows=pipelined)
        assert tokens == single
        assert done.accepted and done.loops_broken


@pytest.mark.parametrize("kind", [*KINDS, *seeded.FALLBACK])
def test_after_an_undo_the_state_is_that_of_the_tokens_sent(kind, device):
    prompt, options = text(0, 50), BREAKER | {"loop_break": "strong"}
    result = answer(driver(kind, device, **options), prompt, 70, sampling=NARROW, logprobs=0)
    assert any(isinstance(event, Undone) for event in result.events)
    sent = [event.logprob for event in result.events if isinstance(event, Token)]
    forced = Sampling(temperature=0, logit_bias={result.tokens[-1]: 100})
    cold = answer(driver(kind, device), prompt + result.tokens[:-1], 1, sampling=forced, logprobs=0)
    assert sent[-1] == pytest.approx(cold.events[-2].logprob, abs=1e-4)


@pytest.mark.parametrize("fault", ["injected", "stage 0", "stage 1"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_fire_heals_every_stage_of_a_pipeline(split, fault, caplog):
    prompt = text(0, 40)
    whole = answer(driver("hybrid", "cpu"), prompt, 60, sampling=NARROW)
    inject = [12] if fault == "injected" else None
    run = driver("hybrid", split, chunk=16, pipeline_windows=True, nan_inject=inject)
    cut = ask(run, prompt, 60, NARROW)
    if not inject:
        run.until(lambda: len(cut.tokens) > 16)
        seeded.poison(run.model, 0, position=2, stage=int(fault[-1]))
    with caplog.at_level(logging.WARNING):
        run.finish()
        retry = answer(run, prompt, 60, sampling=NARROW)
    assert cut.end.cause == "nonfinite" and cut.tokens == whole.tokens[: len(cut.tokens)]
    assert (retry.reused, retry.tokens) == (0, whole.tokens)
    assert caplog.text.count("non-finite logits") == 1
