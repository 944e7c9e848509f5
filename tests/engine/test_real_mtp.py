"""The engine over the PyTorch runner with an MTP head, in float32: a trained one, and seeded."""

import functools

import pytest

from strata import Sampling
from strata.config import Config
from strata.core.request import Undone
from strata.engine.load import build_engine
from strata.models.load import load_model
from strata.models.pytorch.mtp import Mtp
from strata.text import load_tokenizer
from tests.support import mtp, seeded
from tests.support.driver import Driver

SLOTS = 3
GREEDY = Sampling(temperature=0)
WARM = Sampling(temperature=3, top_k=3, repetition_penalty=1.1, frequency_penalty=0.1, seed=5)
BREAKER = {"loop_break": "strong", "loop_break_min": 16, "loop_break_span": 4}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@functools.cache
def loaded(kind, device, head):
    place = {"layer_split": device} if "," in device else {"device": device}
    shape = {"dtype": "float32", "context": 256, "slots": SLOTS, "progress": False}
    return load_model(Config(model=mtp.folder(kind), mtp=head, **shape, **place))


@functools.cache
def tokenizer():
    return load_tokenizer(mtp.folder("trained"))


def driver(device, kind="trained", *, head=True, **options):
    """A new engine over a model that is loaded once. `device` may be a layer split."""
    model = loaded(kind, device, head)
    for slot in range(SLOTS):
        model.wipe(slot)
    if head:
        model.mtp.weight_bytes = 1  # as cheap beside the model as a real one
    options = Config.resolve(slots=SLOTS, layer_split=device, spec=4 if head else 1, **options)
    return Driver(build_engine(options, model, tokenizer(), chunk=24))


def ask(run, prompt, count, sampling=GREEDY, **fields):
    return run.submit(prompt, count, sampling=sampling, ignore_eos=True, **fields)


def answer(run, *arguments, **fields):
    result = ask(run, *arguments, **fields)
    run.finish()
    return result


def accepted(result):
    return result.end.accepted / result.end.drafted


def test_a_trained_heads_drafts_hold_from_cold_and_after_each_kind_of_cache_hit(device):
    run = driver(device)
    cold = answer(run, mtp.cycle(10), 30)
    live = answer(run, mtp.cycle(45), 30)
    answer(run, [*mtp.cycle(72, 50), seeded.END_OF_TURN, *mtp.cycle(2, 90)], 1)
    restored = answer(run, mtp.cycle(65, 50), 30)  # one token past a snapshot, with any page size
    assert (cold.reused, live.reused, restored.reused) == (0, 39, 64)
    for result in cold, live, restored:
        assert accepted(result) > 0.8 and result.end.windows <= 11
    assert cold.tokens == mtp.cycle(30, 10)


@pytest.mark.parametrize("fault", ["zeros", "a position late", "a position early"])
def test_those_drafts_would_not_hold_on_a_wrong_hidden_state(fault, monkeypatch):
    def follow(self, batch, hidden):
        shift = {"a position late": -1, "a position early": 1}.get(fault)
        right(self, batch, hidden.roll(shift, 0) if shift else 0 * hidden)

    right = Mtp.follow
    monkeypatch.setattr(Mtp, "follow", follow)
    result = answer(driver("cpu"), mtp.cycle(10), 30)
    assert accepted(result) < 0.6 and result.tokens == mtp.cycle(30, 10)


def mixed_replies(run):
    """Four requests on three slots: plain, with penalties, under a grammar, and in a loop."""
    allowed = "".join(tokenizer().token_bytes(token).decode() for token in mtp.ALPHABET[:-1])
    looping = Sampling(temperature=0, logit_bias={20: 40, 21: 34})
    results = [
        ask(run, mtp.cycle(30), 30),
        ask(run, mtp.cycle(7, 20), 30, WARM),
        ask(run, mtp.cycle(5, 40), 30, grammar=f"start: /[{allowed}]{{40}}/"),
        ask(run, mtp.cycle(9, 60), 40, looping),
    ]
    run.finish()
    return results


@functools.cache
def plain_replies(kind):
    run = driver("cpu", kind, head=False, **BREAKER)
    return [result.tokens for result in mixed_replies(run)]


@pytest.mark.parametrize(
    ("kind", "place", "pipelined"),
    [
        ("trained", "cpu", False),
        ("trained", "cpu,cpu", True),
        ("glm4-moe-lite", "cpu", False),
        pytest.param("trained", "cuda:0", False, marks=pytest.mark.gpu),
        pytest.param("trained", "cuda:0,cuda:0", True, marks=pytest.mark.gpu),
        pytest.param("glm4-moe-lite", "cuda:0", False, marks=pytest.mark.gpu),
    ],
)
def test_replies_are_those_without_a_head(kind, place, pipelined):
    results = mixed_replies(driver(place, kind, pipeline_windows=pipelined, **BREAKER))
    assert [result.tokens for result in results] == plain_replies(kind)
    assert any(isinstance(event, Undone) for event in results[3].events)
    assert all(result.end.drafted for result in results)
    if kind == "trained":
        assert all(result.end.accepted for result in results)
        assert results[1].tokens != mtp.cycle(30, 27) and results[2].tokens != mtp.cycle(30, 45)


def test_after_a_fire_the_retry_is_whole_and_its_drafts_hold(device, caplog):
    run = driver(device)
    cut, beside = ask(run, mtp.cycle(10), 30), ask(run, mtp.cycle(10, 50), 30)
    run.until(lambda: len(cut.tokens) > 8)
    seeded.poison(run.model, 0, recurrent=True)
    run.finish()
    retry = answer(run, mtp.cycle(10), 30)
    assert cut.end.cause == "nonfinite" and cut.tokens == retry.tokens[: len(cut.tokens)]
    assert (retry.tokens, beside.tokens) == (mtp.cycle(30, 10), mtp.cycle(30, 60))
    assert accepted(retry) > 0.8 and caplog.text.count("non-finite logits") == 1


def test_nan_in_the_head_costs_only_drafts(device, caplog):
    run = driver(device)
    result = ask(run, mtp.cycle(10), 30)
    run.until(lambda: len(result.tokens) > 8)
    mtp.poison(run.model, 0, position=3)
    run.finish()
    assert (result.tokens, result.end.kept) == (mtp.cycle(30, 10), True)
    assert result.end.drafted == 6 and "non-finite" not in caplog.text
    assert accepted(answer(run, mtp.cycle(10, 50), 30)) > 0.8
