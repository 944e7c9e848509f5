"""Inputs that have broken other engines, on every backend."""

import numpy as np
import pytest
import torch

from strata import InputError, Sampler, Sampling, Status

GREEDY = Sampling(temperature=0)
FULL_VOCAB = 151_936
EVERY_PATH = [
    GREEDY,
    Sampling(seed=1),
    Sampling(seed=1, top_k=20, top_p=0.95),
    Sampling(seed=1, top_p=0.9),
    Sampling(seed=1, min_p=0.1),
]


def drawn(sampler, row, draws=300, context=None, **settings):
    logits = np.tile(row if isinstance(row, np.ndarray) else np.float32(row), (draws, 1))
    picks = sampler.sample(logits, Sampling(seed=7, **settings), **(context or {}))
    assert set(picks.status) == {Status.OK}
    return picks.tokens


def noise(rows, vocab):
    return np.random.default_rng(0).normal(0, 2, (rows, vocab)).astype(np.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_bad_logit_flags_its_row_alone(sampler, poison, dtype):
    logits = torch.from_numpy(noise(len(EVERY_PATH), 1025)).to(dtype)
    clean = sampler.sample(logits, EVERY_PATH).tokens
    for row, column in enumerate([0, 255, 256, 1023, 1024]):
        poisoned = logits.clone()
        poisoned[row, column] = poison
        picks = sampler.sample(poisoned, EVERY_PATH)
        assert picks.tokens == [*clean[:row], -1, *clean[row + 1 :]]
        assert picks.nonfinite == [other == row for other in range(len(clean))]


def test_poison_is_seen_under_a_mask_and_a_ban(sampler):
    logits, mask = np.float32([[np.nan, 1, 2]]), np.int32([[0b110]])
    picks = sampler.sample(logits, Sampling(logit_bias={0: -100}), mask=mask, allow_neg_inf=True)
    assert picks.status == [Status.NONFINITE]


def test_all_nan_with_a_penalty_is_flagged(sampler):
    sampling = Sampling(top_k=20, presence_penalty=1.5)
    picks = sampler.sample(np.full((1, 4096), np.nan, np.float32), sampling, reply=[19, 18])
    assert (picks.tokens, picks.nonfinite) == ([-1], [True])


def test_poison_behind_a_rejected_draft_is_flagged(sampler):
    logits = noise(5, 8193)
    logits[2] = np.nan
    verdict = sampler.verify(logits, [int(logits[0].argmin()), 1, 2, 3], GREEDY)
    assert (verdict.tokens, verdict.nonfinite, verdict.nonfinite_row) == ([], True, 2)


@pytest.mark.parametrize("sampling", EVERY_PATH)
def test_without_the_guard_nothing_is_reported(backend, sampling):
    logits = noise(3, 700)
    clean = Sampler(backend, nan_guard=True).sample(logits, sampling).tokens
    logits[0, 300], logits[1, 699] = np.nan, np.inf
    picks = Sampler(backend, nan_guard=False).sample(logits, sampling)
    assert (picks.tokens, any(picks.nonfinite)) == ([300, 699, clean[2]], False)


def test_top_k_keeps_exactly_k_and_ties_go_to_the_lower_id(sampler):
    row = np.float32([5, 3, 3, 3, 1])
    in_batch = drawn(sampler, row, 64, top_k=2)
    alone = [sampler.sample(row[None], Sampling(seed=7, top_k=2), [n]).tokens[0] for n in range(64)]
    assert set(in_batch) == {0, 1}
    assert alone == in_batch


def test_zeroes_of_either_sign_and_denormals_tie(sampler):
    logits = np.float32([[-1, -0.0, 0.0], [-1, 0.0, -0.0], [-1, -1e-40, 1e-40]])
    assert sampler.sample(logits, GREEDY).tokens == [1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 0}, 1),
        ({"top_k": 20}, 20),
        ({"top_k": 5000}, 5000),
        ({"top_k": 100_000, "top_p": 0.5}, 50_000),
        ({"top_p": 0.25}, FULL_VOCAB // 4),
        ({"top_p": 1e-4}, 16),
        ({"min_p": 1}, FULL_VOCAB),
    ],
)
def test_a_whole_row_of_equal_logits(sampler, settings, kept):
    tokens = drawn(sampler, np.full(FULL_VOCAB, 3, np.float32), 12, **settings)
    assert kept // 2 <= max(tokens) < kept


def test_bfloat16_with_thousands_of_ties(sampler):
    row = torch.zeros(FULL_VOCAB, dtype=torch.bfloat16)
    row[7::20] = 1
    picks = sampler.sample(row.expand(40, -1), Sampling(seed=1, top_k=3))
    assert set(picks.tokens) == {7, 27, 47}


def test_logits_that_are_already_masked(sampler):
    row = [-np.inf, -np.inf, 2, -np.inf]
    assert set(drawn(sampler, row, context={"allow_neg_inf": True}, top_k=3)) == {2}


def test_no_token_left_is_not_poison(sampler):
    mask = np.zeros((len(EVERY_PATH), 33), np.int32)
    mask[:, 32] = ~1  # bits past the vocabulary allow nothing
    picks = sampler.sample(noise(len(EVERY_PATH), 1025), EVERY_PATH, mask=mask)
    assert (set(picks.tokens), set(picks.status)) == ({-1}, {Status.EMPTY})


def test_an_empty_row_counts_only_if_the_drafts_reach_it(sampler):
    logits, mask = np.float32([[0, 1], [0, 1]]), np.int32([[3], [0]])
    reached = sampler.verify(logits, [1], GREEDY, mask=mask)
    behind = sampler.verify(logits, [0], GREEDY, mask=mask)
    assert (reached.tokens, reached.status) == ([1], Status.EMPTY)
    assert (behind.tokens, behind.status) == ([1], Status.OK)


@pytest.mark.parametrize("top_p", [0.5, 1e-9, 0])
def test_top_p_keeps_at_least_one_token(sampler, top_p):
    assert set(drawn(sampler, np.log(np.float32([0.9, 0.1])), top_p=top_p)) == {0}


def test_top_p_applies_to_what_top_k_left(sampler):
    row = np.log(np.float32([0.1, 0.2, 0.3, 0.4]))
    assert set(drawn(sampler, row, top_k=2, top_p=0.5)) == {3}


@pytest.mark.parametrize("top_k", [-1, 0, 5, 100_000])
def test_top_k_that_is_off(sampler, top_k):
    assert drawn(sampler, [1, 2, 0, 1, 2], top_k=top_k) == drawn(sampler, [1, 2, 0, 1, 2])


@pytest.mark.parametrize("top_k", [0, 2])
@pytest.mark.parametrize("temperature", [1e-4, 1e-40, 5e-324])
def test_tiny_temperatures(sampler, temperature, top_k):
    row = np.float16([10, 9, -100])
    assert set(drawn(sampler, row, temperature=temperature, top_k=top_k)) == {0}


def test_the_largest_floats_neither_overflow_nor_tie(sampler):
    row = [-3.4e38, 3.3e38, 3.4e38]
    assert set(drawn(sampler, row)) == {2}
    context = {"reply": [0, 1]}
    assert set(drawn(sampler, row, context=context, repetition_penalty=1e-30, top_k=1)) == {1}


def test_padding_beside_the_logits_is_never_read(sampler):
    padded = np.full((2, 8), np.nan, np.float32)
    padded[:, :5] = noise(2, 5)
    sampling = Sampling(seed=3)
    picks = sampler.sample(padded[:, :5], sampling)
    assert picks == sampler.sample(padded[:, :5].copy(), sampling)
    assert not any(picks.nonfinite)


@pytest.mark.parametrize("vocab", [1, 111, 40_001, 50_257, 248_320])
def test_odd_sizes_and_an_unaligned_base(sampler, vocab):
    logits = np.zeros(len(EVERY_PATH) * vocab + 1, np.float32)[1:].reshape(-1, vocab)
    logits[:, -1] = 60
    assert set(sampler.sample(logits, EVERY_PATH).tokens) == {vocab - 1}


def test_rows_that_lie_over_two_billion_elements_apart(sampler, tmp_path):
    apart = 2**31 + 8
    sparse = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=apart + 4)
    logits = np.lib.stride_tricks.as_strided(sparse, (2, 4), (2 * apart, 2))
    logits[0, 1] = logits[1, 3] = 1
    assert sampler.sample(logits, GREEDY).tokens == [1, 3]


def test_a_hard_ban_holds_against_any_logit_and_any_draft(sampler):
    logits = np.zeros((4, 16), np.float32)
    logits[:, 7] = 1000
    q = np.eye(16, dtype=np.float32)[[7, 7, 7]]
    for seed in range(20):
        sampling = Sampling(seed=seed, logit_bias={7: -100})
        for probabilities in (None, q):
            verdict = sampler.verify(logits, [7, 7, 7], sampling, draft_probabilities=probabilities)
            assert len(verdict.tokens) == 1
            assert verdict.tokens != [7]


def test_the_loop_ban_is_a_plain_addition_in_the_first_row_only(sampler):
    logits = np.float32([[0, 50], [0, 50]])
    assert sampler.verify(logits, [0], GREEDY, ban=1).tokens == [0, 1]
    assert sampler.verify(logits * 3, [0], GREEDY, ban=1).tokens == [1]
    assert sampler.verify(logits, [0], GREEDY, ban=0, ban_bias=60).tokens == [0, 1]


@pytest.mark.parametrize("count", [1, 3, 7])
def test_drafts_never_change_the_tokens(sampler, count):
    sampling = Sampling(seed=5, top_k=8, repetition_penalty=1.3, frequency_penalty=0.4)
    logits, serial = np.tile(noise(1, 12), (count + 1, 1)), []
    for n in range(count + 1):
        serial += sampler.sample(logits[:1], sampling, 9 + n, prompt=[3], reply=serial).tokens
    assert sampler.verify(logits, serial[:-1], sampling, 9, prompt=[3]).tokens == serial
    wrong = [*serial[: count - 1], (serial[count - 1] + 1) % 12]
    assert sampler.verify(logits, wrong, sampling, 9, prompt=[3]).tokens == serial[:count]


@pytest.mark.parametrize("bad", [np.nan, -0.5, 2, np.inf, 0])
def test_draft_probabilities_that_are_none(sampler, bad):
    with pytest.raises(InputError, match="draft_probabilities"):
        sampler.verify(noise(2, 2), [0], draft_probabilities=np.float32([[bad, abs(bad) > 0]]))
    assert sampler.verify(np.float32([[1, 0], [0, 1]]), [0], GREEDY).tokens == [0, 1]
