"""What every runner must do. Subclass `RunnerContract` and give it two fixtures.

`model` is a runner with at least 3 slots and a context of at least 128.
`reference` maps token ids to float32 logits `[len(ids), vocab]`, computed some other way.
"""

import random
from dataclasses import replace

import numpy as np
import pytest

from strata.config import MAX_WINDOW_ROWS
from strata.errors import InputError
from strata.kernels.arrays import to_host
from strata.models.protocol import Feed


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 500), k=count)


class Catcher:
    """A launch that copies the logits to the host, on the stream that computed them."""

    def __call__(self, logits, stream):
        self.rows = to_host(logits).copy()


def table(model, slot):
    """A slot's pages lie between those of the others, and backwards."""
    slots = model.max_rows // MAX_WINDOW_ROWS
    return tuple(range(model.pages - 1 - slot, -1, -slots))


def begin(model, feeds):
    return model.begin([replace(f, pages=f.pages or table(model, f.slot)) for f in feeds])


def saved(model, slot, length):
    """A slot's pages and its snapshot, as the cache keeps them in host memory."""
    fetch = model.snapshot(slot) if model.state_bytes(length) else lambda: None
    model.fence()
    count = -(-length // model.page_tokens)
    return model.read_pages(table(model, slot)[:count]) if model.page_bytes else [], fetch()


def restore(model, slot, state, length):
    pages, snapshot = state
    model.fence()
    if pages:
        model.write_pages(table(model, slot)[: len(pages)], pages)
    (model.seek if snapshot is None else model.restorer(snapshot))(slot, length)


def finish(begun, feeds):
    catcher = Catcher()
    logits = begun.finish(catcher)
    wanted = sum(feed.rows for feed in feeds)
    assert (logits is None) == (not wanted) == (not hasattr(catcher, "rows"))
    return catcher.rows[:wanted] if wanted else None


def run(model, *feeds, kept=None):
    """One committed pass, and its rows of logits without the padding."""
    begun = begin(model, feeds)
    rows = finish(begun, feeds)
    begun.commit([len(feed.tokens) for feed in feeds] if kept is None else kept)
    return rows


class RunnerContract:
    tolerance = 2e-4
    """Of the largest logit."""

    def poison(self, model, slot, position):
        """Write real NaN into a slot's state, where the next token will read it."""
        raise NotImplementedError

    def same(self, rows, expected):
        assert rows.shape == expected.shape
        assert np.abs(rows - expected).max() <= self.tolerance * np.abs(expected).max()

    @pytest.fixture(autouse=True)
    def _start_empty(self, model):
        for slot in range(3):
            model.wipe(slot)

    def test_a_cold_prompt_then_single_tokens(self, model, reference):
        ids = tokens(44)
        rows = [run(model, Feed(0, ids[:40], 1))]
        rows += [run(model, Feed(0, [token], 1)) for token in ids[40:]]
        self.same(np.concatenate(rows), reference(ids)[39:])

    def test_a_prompt_in_chunks(self, model, reference):
        ids = tokens(100)
        for chunk in ids[:1], ids[1:3], ids[3:75]:
            run(model, Feed(1, chunk, 0))
        self.same(run(model, Feed(1, ids[75:], 8)), reference(ids)[-8:])

    def test_rejected_drafts_leave_no_trace(self, model, reference):
        ids = tokens(40)
        expected = reference(ids)
        run(model, Feed(0, ids[:5], 0))
        at = 5
        for kept, rejected in (1, 7), (3, 1), (8, 0), (7, 1), (2, 2), (1, 0):
            window = ids[at : at + kept] + tokens(rejected, seed=at)
            rows = run(model, Feed(0, window, len(window)), kept=[kept])
            self.same(rows[:kept], expected[at : at + kept])
            at += kept

    def test_a_discarded_pass_leaves_no_trace(self, model, reference):
        ids = tokens(22)
        run(model, Feed(0, ids[:20], 3), kept=[19])
        for feeds in [Feed(0, tokens(4, seed=1), 4)], [Feed(0, tokens(30, seed=2), 0)]:
            begun = begin(model, feeds)
            finish(begun, feeds)
            begun.discard()
            run(model, *feeds, kept=[0])
        self.same(run(model, Feed(0, ids[19:], 3)), reference(ids)[19:])

    def test_nor_does_one_that_was_never_finished(self, model, reference):
        ids = tokens(22)
        run(model, Feed(0, ids[:19], 0))
        begin(model, [Feed(0, tokens(4, seed=1), 4)]).discard()
        self.same(run(model, Feed(0, ids[19:], 3)), reference(ids)[19:])

    def test_a_mixed_batch(self, model, reference):
        a, b, c = (tokens(50, seed) for seed in range(3))
        for_a, for_b, for_c = map(reference, (a, b, c))
        run(model, Feed(2, a[:30], 0), Feed(0, b[:7], 0))
        feeds = Feed(0, b[7:8], 1), Feed(1, c[:33], 0), Feed(2, [*a[30:32], 11, 12], 4)
        self.same(run(model, *feeds, kept=[1, 33, 2])[:3], np.vstack([for_b[7], for_a[30:32]]))
        rows = run(model, Feed(2, a[32:35], 3), Feed(1, c[33:], 2), Feed(0, b[8:9], 1))
        self.same(rows, np.vstack([for_a[32:35], for_c[48:], for_b[8]]))

    def test_a_snapshot_outlives_its_slot_and_restores_anywhere(self, model, reference):
        ids = tokens(30)
        run(model, Feed(0, [*ids[:26], 11], 8), kept=[26])
        pages, snapshot = state = saved(model, 0, 26)
        assert all(page.nbytes == model.page_bytes for page in pages)
        if snapshot is not None:
            assert snapshot.nbytes <= model.state_bytes(26) <= 1.5 * snapshot.nbytes
        model.seek(0, 0)
        run(model, Feed(0, tokens(40, seed=1), 0), Feed(2, tokens(9, seed=2), 0))
        for slot in 2, 0, 2:
            restore(model, slot, state, 26)
            self.same(run(model, Feed(slot, ids[26:], 4)), reference(ids)[26:])

    def test_state_is_cut_back_or_the_cut_is_refused(self, model, reference):
        ids = tokens(20)
        run(model, Feed(0, ids[:17] + tokens(25, seed=1), 0))
        state = saved(model, 0, 42)
        if not model.rewinds:
            with pytest.raises(InputError):
                model.seek(0, 17)
            return
        model.seek(0, 17)
        restore(model, 1, state, 17)
        for slot in 0, 1:
            self.same(run(model, Feed(slot, ids[17:], 3)), reference(ids)[17:])

    def test_poison_stays_in_its_slot_and_a_wipe_ends_it(self, model, reference):
        ids = tokens(44)
        expected = reference(ids)
        run(model, Feed(0, ids[:40], 0), Feed(1, ids[:20], 0))
        self.poison(model, 0, 39)
        rows = run(model, Feed(0, ids[40:], 4), Feed(1, ids[20:21], 1))
        assert np.isnan(rows[:4]).any(axis=1).all()
        self.same(rows[4:], expected[20:21])
        model.wipe(0)
        run(model, Feed(0, ids[:35], 0))  # ends just short of where the NaN was
        for at in range(35, 44, 3):
            self.same(run(model, Feed(0, ids[at : at + 3], 3)), expected[at : at + 3])

    def test_saved_state_is_finite_until_it_is_poisoned(self, model):
        def is_finite():
            pages, snapshot = saved(model, 0, length)
            checks = [model.is_finite(page, page=True) for page in pages]
            return all(checks) and (snapshot is None or model.is_finite(snapshot, page=False))

        length = 64
        run(model, Feed(0, tokens(length), 0))
        assert is_finite()
        self.poison(model, 0, length - 1)
        assert not is_finite()

    def test_feeds_outside_the_limits_are_refused(self, model, reference):
        ids = tokens(6)
        run(model, Feed(0, ids[:5], 0))
        for bad in [model.vocab], [-1], [10] * (model.context - 4):
            with pytest.raises(InputError):
                begin(model, [Feed(0, bad, 1)])
        self.same(run(model, Feed(0, ids[5:], 1)), reference(ids)[5:])
