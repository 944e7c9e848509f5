"""MTP heads in GGUF files, against a reference built from transformers' layers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from strata import LLM, Sampling
from strata.config import Config
from strata.engine.load import load_engine
from strata.errors import ModelError
from strata.models.gguf.context import Context
from strata.models.load import load_model
from strata.models.protocol import Feed
from tests.support import gguf_files, mtp
from tests.support.contract import run, tokens
from tests.support.driver import Driver

pytestmark = pytest.mark.gguf


def config(kind, **options):
    file = gguf_files.with_head(kind) if isinstance(kind, str) else kind
    return Config.resolve(**{"model": file, "dtype": "float32", "context": 128} | options)


@pytest.fixture(scope="module", params=gguf_files.WITH_HEAD)
def seeded(request):
    with closing(load_model(config(request.param, slots=3))) as model:
        yield model, gguf_files.paired(request.param)


@pytest.fixture
def engine():
    def driver(kind="trained", **options):
        drivers.append(Driver(load_engine(config(kind, **options))))
        return drivers[-1]

    drivers = []
    yield driver
    for each in drivers:
        each.engine.close()


def drafts(model, texts, count=3):
    """`texts` maps slots to their tokens, of which they hold all but the last."""
    feeds = [Feed(slot, ids[-1:], 1) for slot, ids in texts.items()]
    return model.mtp.propose(feeds, [count] * len(feeds))


def test_draft_logits_are_the_references_after_chunks_and_rejected_drafts(seeded, monkeypatch):
    def noted(*arguments):
        seen.append(logits := real(*arguments).copy())
        return logits

    (model, pair), ids, seen, real = seeded, tokens(60), [], Context.run
    model.wipe(0)
    run(model, Feed(0, ids[:50], 1))
    drafts(model, {0: ids[:51]})  # these must leave no trace
    run(model, Feed(0, [*ids[50:52], 7, 7], 4, certain=True), kept=[2])
    run(model, Feed(0, ids[52:59], 1))
    monkeypatch.setattr(Context, "run", noted)
    expected = pair.draft_logits(ids, 3)
    assert drafts(model, {0: ids}) == [expected.argmax(1).tolist()]
    assert np.abs(np.concatenate(seen) - expected).max() < 2e-3 * np.abs(expected).max()


def test_slots_draft_together_and_a_snapshot_carries_the_heads_state(seeded):
    (model, pair), texts = seeded, {2: tokens(40, 1), 0: tokens(9, 2)}
    for slot in range(3):
        model.wipe(slot)
    run(model, *(Feed(slot, ids[:-1], 1) for slot, ids in texts.items()))
    snapshot = model.snapshot(2)()
    assert model.is_finite(snapshot, page=False)
    assert snapshot.nbytes <= model.state_bytes(39) <= 1.5 * snapshot.nbytes
    model.restorer(snapshot)(1, 39)
    texts[1] = texts[2]
    feeds, counts = [Feed(slot, ids[-1:], 1) for slot, ids in texts.items()], [1, 3, 2]
    lines = [pair.draft_logits(ids, 3).argmax(1).tolist() for ids in texts.values()]
    assert model.mtp.propose(feeds, counts) == [lines[0][:1], lines[1], lines[2][:2]]
    if model.rewinds:
        model.seek(1, 20)
        expected = pair.draft_logits(texts[1][:21], 3, unknown=[20]).argmax(1).tolist()
        assert drafts(model, {1: texts[1][:21]}) == [expected]


def test_a_trained_head_is_nearly_always_right_also_after_a_restart(engine, tmp_path):
    text = mtp.cycle(95)
    for prompt, end in (40, 60), (64, 95):
        with closing((driver := engine(cache_dir=tmp_path)).engine):
            result = driver.run(text[:prompt], end - prompt)
        assert result.tokens == text[prompt:end]
        assert result.end.accepted > max(0.8 * result.end.drafted, 0.5 * len(result.tokens))
    assert result.reused >= 32


def test_with_the_wrong_hidden_state_it_is_not(engine, monkeypatch):
    real = Context.hidden
    monkeypatch.setattr(Context, "hidden", lambda memory: real(memory)[:, ::-1].copy())
    result = engine().run(mtp.cycle(5), 80)
    assert result.tokens == mtp.cycle(85)[5:] and result.end.accepted < 0.5 * result.end.drafted


@pytest.mark.parametrize("options", [{"mtp": "off"}, {"spec": 1}])
def test_it_can_be_turned_off(engine, options):
    assert engine(**options).model.mtp is None


def test_it_changes_no_reply_with_penalties_bans_and_fires(engine):
    def replies(**options):
        driver = engine(slots=3, spare_slots=1, loop_break="on", loop_break_min=4, **options)
        samplings = [Sampling(temperature=2, seed=1), Sampling(temperature=0, frequency_penalty=1)]
        samplings.append(Sampling(temperature=0, logit_bias={mtp.ALPHABET[0]: 20}))
        results = [driver.submit(mtp.cycle(9), 60, sampling=each) for each in samplings]
        driver.finish()
        return results

    plain, drafted, fired = replies(spec=1), replies(), replies(nan_inject="6")
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]
    assert all(each.end.drafted for each in drafted) and drafted[1].end.accepted
    assert plain[2].end.loops_broken
    assert fired[0].end.cause == "nonfinite"
    assert [each.tokens for each in fired[1:]] == [each.tokens for each in plain[1:]]


def test_it_changes_no_reply_under_a_grammar():
    def replies(**options):
        with LLM(gguf_files.with_head("qwen3.5"), dtype="float32", slots=2, **options) as llm:
            asks = {
                "schema": {"type": "array", "items": {"type": "integer"}},
                "max_tokens": 20,
            }
            with ThreadPoolExecutor(2) as threads:
                return list(threads.map(lambda text: llm.chat(text, **asks).tokens, ["A", "B"]))

    assert replies() == replies(mtp=False)


def test_nan_in_the_head_only_drops_drafts(engine, tmp_path, caplog):
    file = shutil.copy(gguf_files.with_head("trained"), tmp_path)
    gguf_files.poison_weights(file, "blk.2.nextn.eh_proj.weight")
    result = engine(Path(file)).run(mtp.cycle(5), 60)
    assert result.tokens == mtp.cycle(65)[5:] and "non-finite" not in caplog.text
    assert result.end.drafted == engine(mtp="off").run(mtp.cycle(5), 60).end.drafted


@pytest.mark.parametrize("slot", range(3))
def test_the_state_of_every_slot_can_be_checked(seeded, slot):
    model, _ = seeded
    model.wipe(slot)
    run(model, Feed(slot, tokens(19), 1))
    assert model.is_finite(model.snapshot(slot)(), page=False)


def test_a_head_recovers_from_nan_in_its_state(seeded):
    (model, _), ids = seeded, tokens(20)
    model.wipe(0)
    run(model, Feed(0, ids[:-1], 1))
    poisoned = gguf_files.poisoned(clean := model.snapshot(0)())  # the head's state comes last
    assert model.is_finite(clean, page=False) and not model.is_finite(poisoned, page=False)
    model.restorer(poisoned)(0, 19)
    assert [len(drafts(model, {0: ids})[0]) for _ in range(2)] == [0, 3]
    assert np.isfinite(run(model, Feed(0, ids[-1:], 1))).all()


def test_a_file_that_holds_only_a_head_is_refused(tmp_path):
    gguf_files.convert_pair("trained", tmp_path / "mtp-only.gguf", "--mtp")
    with pytest.raises(ModelError, match="holds only an MTP head"):
        load_model(config(tmp_path / "mtp-only.gguf"))
