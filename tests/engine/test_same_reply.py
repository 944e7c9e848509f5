"""On a GPU, in bfloat16, a seeded reply is its solo run's, and so is every bit of its logprobs.

The CPU's sums follow the batch, so there these run in float32 and compare the tokens alone.
"""

import functools
from unittest import mock

import pytest

from strata import LLM, Sampling
from strata.config import Config
from strata.core.request import Token
from strata.engine.load import build_engine
from strata.models.load import load_model
from strata.text import load_tokenizer
from tests.engine.test_real_state import text
from tests.support import mtp, seeded
from tests.support.driver import Driver

SLOTS, CONTEXT, REPLY = 3, 1024, 100
HOT = Sampling(temperature=4, seed=3)  # flat enough that another model's picks often agree
PROMPTS = [text(0, 600) + text(1, 37), text(2, 5), text(3, 250)]
each_kind = pytest.mark.parametrize("kind", ["qwen3", "moe", "hybrid"])


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda:0", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param


def dtype_on(device):
    return "float32" if device.startswith("cpu") else "bfloat16"


@functools.cache
def loaded(folder, device, head=False):
    place = {"layer_split": device} if "," in device else {"device": device}
    shape = {"dtype": dtype_on(device), "context": CONTEXT, "slots": SLOTS, "progress": False}
    return load_model(Config(model=folder, mtp=head, **shape, **place))


def driver(model, drafter=None, *, chunk=None, pages=None, **options):
    """A new engine, with nothing cached, over models that are loaded once."""
    for each in filter(None, [model, drafter]):
        for left_open in list(each.open):
            left_open.discard()
        for slot in range(SLOTS):
            each.wipe(slot)
    options = Config.resolve(**{"slots": SLOTS, "spec": 1} | options)
    tokenizer = load_tokenizer(seeded.folder("llama"))
    with mock.patch.object(model, "pages", pages or model.pages):
        return Driver(build_engine(options, model, tokenizer, drafter, chunk=chunk))


def replies(run, prompts=PROMPTS, count=REPLY):
    results = [run.submit(p, count, sampling=HOT, ignore_eos=True, logprobs=5) for p in prompts]
    run.finish()
    return results


def seen(results, device):
    tokens = [[event for event in each.events if isinstance(event, Token)] for each in results]
    assert all(len(each) == REPLY for each in tokens)
    return [[token.id for token in each] for each in tokens] if device == "cpu" else tokens


@functools.cache
def solo(folder, device):
    """Each prompt alone and cold, with no drafts and no look-ahead."""
    runs = (driver(loaded(folder, device)) for _ in PROMPTS)
    results = []
    for run, prompt in zip(runs, PROMPTS, strict=True):
        run.engine.runs_ahead = False
        results += replies(run, [prompt])
    return seen(results, device)


@each_kind
@pytest.mark.parametrize("chunk", [None, 100, 13])
def test_in_a_batch(kind, chunk, device):
    expected = solo(folder := seeded.folder(kind), device)
    assert seen(replies(driver(loaded(folder, device), chunk=chunk)), device) == expected


@each_kind
def test_after_a_cached_prefix(kind, device):
    expected = solo(folder := seeded.folder(kind), device)
    run = driver(loaded(folder, device))
    replies(run, [text(0, 600) + text(9, 20)], 1)
    results = replies(run, PROMPTS[:1])
    assert results[0].reused > 500 and seen(results, device) == expected[:1]


@each_kind
def test_a_token_that_was_decoded_leaves_the_state_of_one_that_was_prefilled(kind, device):
    model = loaded(seeded.folder(kind), device)
    run = driver(model)
    turn = PROMPTS[2] + replies(run, PROMPTS[2:])[0].tokens + text(4, 9)
    warm = replies(run, [turn])
    assert warm[0].reused == len(turn) - 10
    assert seen(warm, device) == seen(replies(driver(model), [turn]), device)


@each_kind
def test_from_the_host_tier(kind, device):
    expected = solo(folder := seeded.folder(kind), device)
    model = loaded(folder, device)
    run = driver(model, pages=CONTEXT // model.page_tokens + 1)
    replies(run, [text(0, 600) + text(9, 20)], 1)
    replies(run, [text(8, CONTEXT - 2)], 1)  # which needs the whole pool
    with mock.patch.object(model, "write_pages", wraps=model.write_pages) as from_host:
        results = replies(run, PROMPTS[:1])
    assert from_host.called and results[0].reused > 500
    assert seen(results, device) == expected[:1]


@each_kind
@pytest.mark.parametrize("host_mib", [64, 0], ids=["restored", "prefilled again"])
def test_after_a_preemption(kind, host_mib, device):
    expected = solo(folder := seeded.folder(kind), device)
    model = loaded(folder, device)
    run = driver(model, pages=CONTEXT // model.page_tokens + 1, conversation_cache_mib=host_mib)
    results = replies(run)
    assert run.engine.scheduler.preemptions and seen(results, device) == expected


@each_kind
def test_with_drafts(kind, device):
    expected = solo(folder := seeded.folder(kind), device)
    drafter = loaded(seeded.folder(kind, seed=1), device)
    drafter.weight_bytes = 1  # so cheap that drafting never backs off
    results = replies(driver(loaded(folder, device), drafter, spec=4))
    assert all(0 < each.end.accepted < each.end.drafted for each in results)
    assert seen(results, device) == expected


@pytest.mark.parametrize("kind", ["qwen3.5", "glm4-moe"])
def test_with_an_mtp_head(kind, device):
    expected = solo(folder := mtp.folder(kind), device)
    model = loaded(folder, device, head=True)
    model.mtp.weight_bytes = 1
    results = replies(driver(model, spec=4))
    assert all(each.end.drafted > 20 for each in results)
    assert seen(results, device) == expected


@each_kind
@pytest.mark.parametrize("pipelined", [False, True])
def test_with_a_layer_split(kind, pipelined, device):
    expected, split = solo(folder := seeded.folder(kind), device), f"{device},{device}"
    options = {"layer_split": split, "pipeline_windows": pipelined, "spec": 4}
    assert seen(replies(driver(loaded(folder, split), chunk=200, **options)), device) == expected


@each_kind
def test_a_reply_that_is_resumed_after_nan_is_the_unharmed_one(kind, device, caplog):
    def reply(**options):
        shape = {"device": device, "dtype": dtype_on(device), "context": CONTEXT}
        with LLM(seeded.folder(kind), **shape, **options) as llm:
            return llm.chat("Hello " * 50, sampling, max_tokens=300).tokens

    sampling = Sampling(temperature=0.8, top_k=40, logit_bias={seeded.END_OF_TURN: -100}, seed=5)
    unharmed = reply()
    assert len(unharmed) == 300 and reply(nan_inject=[70], nan_resume=True) == unharmed
    assert caplog.text.count("non-finite logits") == 1
