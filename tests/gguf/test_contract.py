"""The PyTorch runner's contract, with transformers on the same weights as reference."""

from unittest import mock

import numpy as np
import pytest

from strata.config import Config
from strata.models.gguf.context import Context
from strata.models.load import load_model
from strata.models.protocol import Feed
from tests.support import gguf_files
from tests.support.contract import RunnerContract, begin, finish, run, tokens

pytestmark = pytest.mark.gguf


@pytest.fixture(scope="module", params=gguf_files.SEEDED)
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=[0, 2], ids=["own cells", "shared cells"])
def model(kind, request):
    shape = {"slots": 3, "spare_slots": request.param, "context": 200, "runner": "llama.cpp"}
    # With the guard on, it would refuse to give out the poisoned snapshots that are wanted here.
    options = Config(model=gguf_files.seeded(kind), dtype="float32", nan_guard=False, **shape)
    runner = load_model(options)
    yield runner
    runner.close()


@pytest.fixture(scope="module")
def reference(kind):
    import torch

    network = gguf_files.seeded_model(kind)
    return lambda ids: network(torch.tensor([ids])).logits[0].numpy()


class TestGguf(RunnerContract):
    tolerance = property(lambda _: gguf_files.tolerance())

    def poison(self, model, slot, position):
        model.restorer(gguf_files.poisoned(model.snapshot(slot)()))(slot, model._lengths[slot])

    def test_only_plain_attention_rewinds(self, model, kind):
        assert model.rewinds == (kind == "llama")

    def test_a_wipe_leaves_a_running_neighbour_bit_for_bit(self, model):
        def reply(wipe):
            model.wipe(1)
            run(model, Feed(1, tokens(9), 0))
            if wipe:
                model.wipe(0)
            return run(model, Feed(1, tokens(4, seed=1), 4))

        assert (reply(wipe=True) == reply(wipe=False)).all()

    def test_nan_that_was_seen_is_harmless_even_without_a_wipe(self, model, reference):
        """A discarded window never fires, and with the guard off nothing does."""
        ids = tokens(40)
        run(model, Feed(0, ids, 0))
        self.poison(model, 0, 39)
        feeds = [Feed(0, tokens(8, seed=1), 8)]
        begun = begin(model, feeds)
        assert np.isnan(finish(begun, feeds)).all()
        begun.discard()
        model.seek(0, 0)
        self.same(run(model, Feed(0, ids[:9], 2)), reference(ids)[7:9])

    def test_slots_in_any_order_reach_llama_cpp_in_theirs(self, model, reference):
        feeds = [Feed(slot, tokens(5, seed=slot), 1) for slot in (2, 0, 1)]
        with mock.patch.object(Context, "_add", autospec=True, side_effect=Context._add) as added:
            rows = run(model, *feeds)
        assert [call.args[1].slot for call in added.call_args_list] == [0, 1, 2]
        self.same(rows, np.stack([reference(feed.tokens)[-1] for feed in feeds]))

    def test_a_long_reply_with_rejected_drafts(self, model, reference):
        ids = tokens(180)
        expected = reference(ids)
        for at in range(0, 170, 2):
            rows = run(model, Feed(2, [*ids[at : at + 2], 11, 12], 4), kept=[2])
            self.same(rows[:2], expected[at : at + 2])
