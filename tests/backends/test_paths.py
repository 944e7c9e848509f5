"""One row down each path of the threaded kernels: what a slow simulator has time for."""

import numpy as np
import pytest

from strata.kernels.backends import REFERENCE, open_backend
from strata.kernels.history import History
from strata.kernels.window import Window
from strata.sampling import Sampling
from strata.tools.conformance import inputs
from strata.tools.conformance.case import Case, lay_out, run, run_on
from strata.tools.conformance.inputs import Dice
from tests.backends.pickers import TWO_TEAMS, picker_for

# With two teams, up to 64 candidates are sorted, 512 listed and 128 chunks live.
PATHS = {
    "greedy": ("peaked", 1025, {"temperature": 0}),
    "unfiltered": ("flat", 1025, {}),
    "top_p_by_rejection": ("flat", 1025, {"top_p": 0.05}),
    "min_p": ("peaked", 1025, {"min_p": 0.01}),
    "sorted": ("peaked", 8193, {"top_k": 20, "top_p": 0.95}),
    "listed": ("flat", 401, {"top_k": 200, "top_p": 0.9, "min_p": 0.1}),
    "unlisted": ("tied", 8193, {"top_k": 57, "top_p": 0.9}),
    "bins_by_rank": ("tied", 1025, {"top_k": 700, "top_p": 0.9}),
    "bins_by_value": ("peaked", 1025, {"temperature": 3, "top_k": 700, "min_p": 0.01}),
    "crew_fills_bins": ("flat", 4097, {"top_k": 3000, "top_p": 0.9}),
    "finer_bins_listed_once": ("flat", 4097, {"top_k": 300, "top_p": 0.9, "min_p": 0.9}),
    "listed_around_a_gap": ("flat", 4097, {"top_k": 1220, "top_p": 0.95}),
    "floor_too_high": ("flat", 2049, {"top_k": 17}),
    "live_list_overflows": ("tied", 33025, {"min_p": 1e-9}),
    "known_from_summaries": ("peaked", 8193, {"temperature": 2, "top_p": 0.3}),
    "crew_tallies": ("flat", 4097, {"top_p": 0.02}),
    "crew_gathers": ("flat", 8193, {"top_k": 60, "top_p": 0.9}),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_pick(backend, path):
    profile, vocab, settings = PATHS[path]
    window = Window(sampling=Sampling(seed=1, **settings), position=0)
    _assert_agreement(backend, _case(profile, vocab, window))


def test_a_sample_that_promises_more_tokens_than_the_row_has(backend):
    """Two teams sample the first 8 of each 128 ids here, so their bins leave out all the others."""
    ids = np.arange(8192)
    logits = np.where(ids % 128 < 8, 1 + ids / 1024, -ids / 8192).astype(np.float32)
    _assert_agreement(backend, _exporting(logits, 700))


@pytest.mark.parametrize("top_k", [57, 58, 64])
def test_a_cut_through_an_octet_of_ties(backend, top_k):
    """The rest of the octet is listed too, and may be more than a sort has room for."""
    logits = (np.arange(2048) >= 2041).astype(np.float32)
    _assert_agreement(backend, _exporting(logits, top_k))


@pytest.mark.parametrize("rule", ["match", "probability", "export"])
def test_a_window_with_every_adjustment(backend, rule):
    vocab, drafts, dice = 301, [7, 300], Dice(2)
    window = Window(
        sampling=Sampling(seed=1, top_k=30, frequency_penalty=0.5, logit_bias={7: 9.0, 8: -100}),
        position=0,
        drafts=drafts,
        history=History([1, 299], [8, 256]),
        mask=np.full((3, 10), ~0b100, np.int32),
        ban=9,
        logprobs=20,
    )
    if rule == "probability":
        window.draft_probabilities = inputs.probabilities(dice, drafts, vocab)
    _assert_agreement(backend, _case("flat", vocab, window, export=rule == "export"))


def _case(profile, vocab, window, export=False):
    dice, rows = Dice(1), range(len(window.drafts) + 1)
    bits = np.stack([inputs.logit_bits(dice, profile, "float32", vocab) for _ in rows])
    return Case(bits=bits, dtype="float32", windows=[window], export=export)


def _exporting(logits, top_k):
    window = Window(sampling=Sampling(seed=1, top_k=top_k), position=0)
    return Case(bits=logits.view(np.uint32)[None], dtype="float32", windows=[window], export=True)


def _assert_agreement(backend, case):
    chosen = open_backend(backend)
    outcome = run_on(case, picker_for(case, chosen, TWO_TEAMS), lay_out(case, chosen.device))
    assert min(outcome.tokens) >= 0
    assert outcome == run(case, open_backend(REFERENCE))
