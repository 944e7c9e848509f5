"""Rejected drafts leave a hybrid's recurrent state with no copy before and no second pass after."""

import random
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from strata.config import Config
from strata.errors import OutOfMemoryError
from strata.models.gguf import plan
from strata.models.gguf.context import Context
from strata.models.gguf.library import llama
from strata.models.load import load_model
from strata.models.protocol import Feed
from tests.support import gguf_files
from tests.support.contract import run, tokens

pytestmark = pytest.mark.gguf

SLOTS, LENGTH = 5, 96


def hybrid(**options):
    file = gguf_files.seeded("qwen3.5")
    usual = {"runner": "llama.cpp", "dtype": "float32", "context": 128}
    return closing(load_model(Config(model=file, **usual | options)))


def about(logits):
    return pytest.approx(logits, abs=gguf_files.tolerance() * float(np.abs(logits).max()))


def spy(method):
    return mock.patch.object(Context, method, autospec=True, side_effect=getattr(Context, method))


@pytest.fixture(scope="module")
def texts():
    network = gguf_files.seeded_model("qwen3.5")
    ids = [tokens(LENGTH, seed) for seed in range(SLOTS)]
    return ids, network(torch.tensor(ids)).logits[..., :512].numpy()


@pytest.mark.parametrize("spare_slots", [0, 1], ids=["own cells", "shared cells"])
@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_gives_the_logits_of_transformers(texts, spare_slots, seed):
    (ids, expected), at, dice = texts, [0] * SLOTS, random.Random(seed)
    with hybrid(slots=SLOTS, spare_slots=spare_slots) as model:
        while max(at) < LENGTH - 9:
            feeds, kept = [], []
            for slot in dice.sample(range(SLOTS), dice.randint(1, SLOTS)):
                is_chunk, count = dice.random() < 0.15, dice.randint(1, 4)
                kept.append(count + 5 * is_chunk)
                fed = ids[slot][at[slot] : at[slot] + kept[-1]]
                fed += [] if is_chunk else [7] * dice.randint(0, 4 - count)
                feeds.append(Feed(slot, fed, 1 if is_chunk else len(fed), certain=True))
            rows = run(model, *feeds, kept=kept)[:, :512]
            for feed, count in zip(feeds, kept, strict=True):
                own, rows = np.split(rows, [feed.rows])
                first = at[feed.slot] + len(feed.tokens) - feed.rows
                at[feed.slot] += count
                wanted = expected[feed.slot, first : at[feed.slot]]
                error = np.abs(own[: len(wanted)] - wanted).max()
                assert error < gguf_files.tolerance() * np.abs(wanted).max()
            if dice.random() < 0.2:  # with a rollback that llama.cpp has yet to carry out
                model.restorer(model.snapshot(slot)())(slot, at[slot])


@pytest.mark.parametrize("lengths", [[4], [4, 1, 3]])
def test_windows_take_one_call_and_no_copy(lengths):
    with hybrid(slots=3) as model:
        run(model, *(Feed(slot, tokens(9), 0) for slot in range(3)))
        feeds = [
            Feed(slot, tokens(count), count, certain=True) for slot, count in enumerate(lengths)
        ]
        with spy("queue") as runs, spy("save") as saves:
            run(model, *feeds, kept=[1] * len(feeds))
        assert (runs.call_count, saves.call_count) == (1, 0)


@pytest.mark.parametrize("spare_slots", [0, 1], ids=["own cells", "shared cells"])
def test_one_slots_drafts_do_not_pad_many_others(spare_slots):
    with hybrid(slots=16, spare_slots=spare_slots, device="cpu") as model:  # a GPU's rows are cheap
        run(model, *(Feed(slot, tokens(3), 0) for slot in range(16)))
        counts = [1] * 7 + [4] + [1] * 8
        feeds = [Feed(slot, tokens(n), n, certain=True) for slot, n in enumerate(counts)]
        with spy("_add") as added:
            run(model, *feeds, kept=[1] * 16)
        assert sum(call.args[1].rows for call in added.call_args_list) == sum(counts)


def test_windows_that_overflow_a_micro_batch_still_lose_their_drafts(texts, monkeypatch):
    monkeypatch.setattr(plan.Plan, "micro_batch", 16)
    (ids, expected), slots = texts, range(SLOTS)
    with hybrid(slots=SLOTS) as model:
        for slot in 1, 0, 4, 2, 3:  # so that their cells are out of order
            run(model, Feed(slot, ids[slot][:3], 0))
        for at in range(3, 12):
            feeds = [Feed(slot, [ids[slot][at], 7, 7, 7], 4, certain=True) for slot in slots]
            rows = run(model, *feeds, kept=[1] * SLOTS)[::4, :512]
            assert rows == about(expected[:, at])


def test_a_window_that_gets_no_memory_loses_nothing(texts):
    ids, expected = texts
    with hybrid(slots=1) as model:
        run(model, Feed(0, ids[0][:5], 0))
        window = Feed(0, ids[0][5:8], 3, certain=True)
        failing = mock.patch.object(llama(), "llama_process", return_value=-2)
        with failing, pytest.raises(OutOfMemoryError):
            run(model, window)
        assert run(model, window)[:, :512] == about(expected[0, 5:8])


def test_a_window_at_the_end_of_the_context_is_not_padded_past_it(texts):
    ids, expected = texts
    with hybrid(slots=2) as model:
        run(model, Feed(0, tokens(127), 0), Feed(1, ids[1][:5], 0))
        feeds = Feed(0, [7], 1, certain=True), Feed(1, [ids[1][5], 7, 7], 3, certain=True)
        run(model, *feeds, kept=[1, 1])
        assert run(model, Feed(1, ids[1][6:7], 1))[0, :512] == about(expected[1, 6])
