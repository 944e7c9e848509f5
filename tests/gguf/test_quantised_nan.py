"""Real NaN in quantised files, whose arithmetic can round it away before it reaches the logits."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from strata import LLM, NonFiniteError
from strata.config import Config
from strata.engine.load import load_engine
from strata.errors import ModelError
from strata.models.gguf.library import gpus
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.text import load_tokenizer
from tests.support import gguf_files
from tests.support.contract import run, tokens
from tests.support.driver import Driver

pytestmark = pytest.mark.gguf

TURN = [{"role": "user", "content": "Name a colour."}]
TURNS = [*TURN, {"role": "assistant", "content": "Red."}, {"role": "user", "content": "Another?"}]


def test_nan_that_a_k_quant_rounds_to_zero_still_fires(tmp_path):
    from llama_cpp import Llama

    file = shutil.copy(gguf_files.k_quant(), tmp_path)
    gguf_files.poison_weights(file, "blk.1.ffn_down.weight")
    unguarded = Llama(file, n_threads=1, n_threads_batch=1, verbose=False)
    assert next(unguarded.generate(tokens(9), temp=0)) == 0
    with LLM(file, device="cpu") as llm, pytest.raises(NonFiniteError):
        llm.chat("Hi", max_tokens=4)


def test_nan_in_a_k_quants_state_stays_in_its_slot():
    model = load_model(Config(model=gguf_files.k_quant(), slots=2, device="cpu"))
    run(model, Feed(0, tokens(40), 0))
    clean = model.snapshot(0)()

    def window(first):
        model.restorer(first)(0, 40)
        model.restorer(clean)(1, 40)
        return run(model, Feed(0, tokens(6), 6), Feed(1, tokens(6), 6))

    expected, rows = window(clean), window(gguf_files.poisoned(clean, 4000))
    assert gpus() or np.isnan(rows[:4]).all()  # the CUDA build rounds it away, even on the CPU
    assert (rows[:6] != expected[:6]).any(axis=1).all()
    assert (rows[6:] == expected[6:]).all()


@pytest.mark.parametrize("quantisation", gguf_files.QUANTISATIONS)
def test_real_nan_in_a_real_models_restored_state_heals(quantisation, monkeypatch):
    with LLM(gguf_files.smol(quantisation), runner="llama.cpp") as llm:
        cold = llm.chat(TURNS, max_tokens=8)
    gguf_files.poison_snapshots(monkeypatch, 4000)
    with LLM(gguf_files.smol(quantisation), runner="llama.cpp") as llm:
        llm.chat(TURN, max_tokens=1)
        llm.chat([{"role": "system", "content": "Be brief."}, *TURN], max_tokens=1)
        reply = llm.chat(TURNS, max_tokens=8)
    assert (reply.tokens, reply.retries, reply.reused_tokens) == (cold.tokens, 1, 0)


def test_nan_that_no_logit_shows_is_not_cached_and_fires_at_the_next_window():
    model = load_model(Config(model=gguf_files.k_quant(), slots=2, device="cpu"))
    run(model, Feed(0, tokens(40), 0), Feed(1, tokens(40), 0))
    model.restorer(gguf_files.poisoned(model.snapshot(0)(), 4000))(0, 40)
    assert np.isfinite(run(model, Feed(0, [11], 1))).all()
    with pytest.raises(ModelError, match="holds NaN"):
        model.snapshot(0)()
    rows = run(model, Feed(0, [12], 1), Feed(1, [12], 1))
    assert np.isnan(rows[0]).all() and np.isfinite(rows[1]).all()
    model.wipe(0)
    assert np.isfinite(run(model, Feed(0, tokens(30), 6))).all()


def test_a_conversation_that_is_parked_with_nan_is_read_again(caplog):
    def last_reply(poison):
        with closing(
            engine := load_engine(Config(model=gguf_files.k_quant(), runner="llama.cpp", spec=1))
        ):
            driver, model = Driver(engine), engine.model
            driver.run(tokens(64), 1)
            if poison:
                model.restorer(gguf_files.poisoned(model.snapshot(0)(), 4000))(0, 64)
            assert driver.run(tokens(64, seed=1), 4).end.cause == "max_tokens"
            return driver.run(tokens(80), 8)

    clean, healed = last_reply(poison=False), last_reply(poison=True)
    assert (clean.reused, healed.reused, healed.end.cause) == (64, 0, "max_tokens")
    assert "non-finite" not in caplog.text


@pytest.mark.parametrize(
    ("kv_dtype", "share", "error"), [("q8_0", 34 / 64, 0.02), ("q4_0", 18 / 64, 0.5)]
)
def test_a_quantised_kv_cache_is_smaller_close_and_checked(kv_dtype, share, error):
    def load(**options):
        model = load_model(
            Config.resolve(model=gguf_files.smol(), runner="llama.cpp", context=256, **options)
        )
        return model, run(model, Feed(0, prompt, 8)), model.snapshot(0)()

    prompt = load_tokenizer(gguf_files.smol()).encode("The tide comes in twice a day. " * 12)
    (_, expected, plain), (model, logits, snapshot) = load(), load(kv_dtype=kv_dtype)
    assert snapshot.nbytes / plain.nbytes == pytest.approx(share, abs=0.01)
    assert 0 < np.abs(logits - expected).mean() < error * expected.std()
    assert model.is_finite(snapshot, page=False)
    assert not model.is_finite(gguf_files.poisoned(snapshot, 40), page=False)
