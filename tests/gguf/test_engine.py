"""The guard, drafts and slots on each kind of llama.cpp memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from strata import LLM, NonFiniteError, Sampling
from strata.config import Config
from strata.models.gguf.library import gpus
from strata.models.gguf.weights import Weights
from strata.models.load import load_model
from tests.support import gguf_files

pytestmark = pytest.mark.gguf

SAMPLING = Sampling(temperature=0.8, top_k=3, seed=42)
TURN = [{"role": "user", "content": "Tell me about the tides, at some length, please."}]
OTHER = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=gguf_files.SEEDED)
def load(request):
    file = gguf_files.seeded(request.param)
    return lambda **options: LLM(file, runner="llama.cpp", dtype="float32", context=256, **options)


def chat(llm, messages=TURN, sampling=SAMPLING):
    return llm.chat(messages, sampling, max_tokens=24)


@pytest.fixture(scope="module")
def cold(load):
    return chat(load(spec=1))


def test_injected_fires_are_retried_ended_or_resumed(load, cold):
    healed = chat(load(nan_inject="1"))
    assert (healed.tokens, healed.retries) == (cold.tokens, 1)
    with pytest.raises(NonFiniteError):
        chat(load(nan_inject="1,2"))
    cut = chat(load(nan_inject="10", spec=1))
    assert (cut.finish_reason, cut.cause) == ("length", "nonfinite")
    assert 0 < len(cut.tokens) < 10
    assert cut.tokens == cold.tokens[: len(cut.tokens)]
    assert chat(load(nan_inject="10", nan_resume=True)).tokens == cold.tokens


def test_real_nan_in_a_restored_state_fires_once_and_heals(load, monkeypatch, caplog):
    turns = [*TURN, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    cold = chat(load(), turns)
    gguf_files.poison_snapshots(monkeypatch)
    llm = load()
    llm.chat(TURN, SAMPLING, max_tokens=1)
    chat(llm, OTHER)  # parks the first conversation
    reply = chat(llm, turns)
    assert (reply.tokens, reply.retries, reply.reused_tokens) == (cold.tokens, 1, 0)
    assert caplog.text.count("non-finite logits") == 1


def test_drafts_change_no_reply(load, cold):
    few = Sampling(temperature=1, seed=1, logit_bias={100: 50, 101: 47})  # repeats, and so drafts
    assert chat(load(spec=8), sampling=few).tokens == chat(load(spec=1), sampling=few).tokens
    assert chat(load(draft_model=gguf_files.seeded("llama"))).tokens == cold.tokens


def test_a_loop_is_undone_alike_with_drafts_and_after_a_fire(load):
    def undone(**options):
        llm = load(loop_break="strong", loop_break_min=8, **options)
        reply = chat(llm, sampling=Sampling(temperature=0, logit_bias={100: 50, 101: 47}))
        return reply.tokens, reply.loops_broken

    plain = undone(spec=1)
    assert plain[1] and plain != undone(loop_break_hold=0)
    assert undone(spec=8) == undone(spec=1, nan_inject="20", nan_resume=True) == plain


def test_a_reply_is_the_same_in_a_mixed_batch(load, cold):
    if gpus():
        pytest.skip("on a GPU llama.cpp rounds by the batch, which can turn a near-tie")
    llm = load(slots=3)
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda messages: chat(llm, messages), [OTHER, TURN] * 2))
    assert replies[1].tokens == replies[3].tokens == cold.tokens
    assert replies[0].tokens == replies[2].tokens == chat(load(), OTHER).tokens


def test_a_fire_spares_the_neighbouring_slot(load, cold):
    llm = load(slots=2, spec=1, nan_inject="12")
    streams = [llm.stream(TURN, SAMPLING, max_tokens=24) for _ in range(2)]
    for stream in streams:
        next(stream)
    cut, spared = sorted((stream.reply for stream in streams), key=lambda each: len(each.tokens))
    assert cut.cause == "nonfinite"
    assert spared.tokens == cold.tokens
    assert chat(llm).reused_tokens == 0


def test_a_conversation_survives_a_restart(load, cold, tmp_path):
    replies = []
    for _ in range(2):
        with load(cache_dir=tmp_path) as llm:
            replies.append(chat(llm))
    assert [each.reused_tokens for each in replies] == [0, 32]
    assert replies[0].tokens == replies[1].tokens
    assert gpus() or replies[0].tokens == cold.tokens  # a GPU rounds by where a prompt is cut


def test_slots_that_share_one_context_are_preempted_and_not_changed(load):
    def long_reply(llm, messages):
        return llm.chat(messages, Sampling(temperature=0, logit_bias={2: -100}), max_tokens=150)

    llm, alone = load(slots=2, spare_slots=1), load()
    with ThreadPoolExecutor(2) as threads:
        replies = list(threads.map(lambda messages: long_reply(llm, messages), [TURN, OTHER]))
    assert [reply.tokens for reply in replies] == [
        long_reply(alone, m).tokens for m in (TURN, OTHER)
    ]


def test_entries_are_not_shared_where_the_rotary_embedding_follows_the_context(monkeypatch):
    def arithmetics():
        file = gguf_files.seeded("llama")
        configs = (Config(model=file, runner="llama.cpp", context=size) for size in (256, 2048))
        return {load_model(each).arithmetic for each in configs}

    assert len(arithmetics()) == 1
    read, key = Weights.metadata, "llama.rope.scaling.original_context_length"
    monkeypatch.setattr(Weights, "metadata", lambda self, k: "512" if k == key else read(self, k))
    assert len(arithmetics()) == 2
