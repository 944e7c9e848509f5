"""What is kept and how often it is drawn, against float64 and against transformers."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from strata import Sampling
from strata.kernels.arrays import to_host
from strata.kernels.backends import open_backend
from strata.kernels.history import History
from strata.kernels.window import Draw, Window

DRAWS = 20_000
FILTERS = [
    {},
    {"temperature": 0.6, "top_k": 12},
    {"top_k": 400, "top_p": 0.8},
    {"top_p": 0.3},
    {"top_p": 0.9, "min_p": 0.05},
    {"min_p": 0.1, "temperature": 1.5},
]


def naive(row, sampling, prompt=(), reply=()):
    """The distribution by a float64 sort, and how close any cut came to going the other way."""
    values = row.astype(np.float64)
    for token, bias in (sampling.logit_bias or {}).items():
        values[token] += -np.inf if bias <= -100 else bias
    penalty = sampling.repetition_penalty or 1
    for token in {*prompt, *reply}:
        values[token] *= penalty if values[token] < 0 else 1 / penalty
    for token in set(reply):
        values[token] -= reply.count(token) * (sampling.frequency_penalty or 0)
        values[token] -= sampling.presence_penalty or 0
    order = np.argsort(-values, kind="stable")[: sampling.top_k or None]
    odds = np.exp((values[order] - values[order[0]]) / (sampling.temperature or 1))
    ahead = (odds.cumsum() - odds) / odds.sum()
    top_p, min_p = sampling.top_p or 2, sampling.min_p or -1
    probabilities = np.zeros(len(row))
    probabilities[order] = odds * ((ahead < top_p) & (odds >= min_p))
    return probabilities / probabilities.sum(), min(*abs(ahead - top_p), *abs(odds / min_p - 1))


def exported(backend, row, sampling, history=None):
    picker = open_backend(backend).picker(vocab=len(row), max_rows=1)
    out = picker.new_probabilities(1)
    picker.load([Window(sampling=sampling, position=0, history=history, export=out)])
    picker.launch(row[None])
    picker.collect()
    weights = to_host(out)[0].astype(np.float64)
    return weights / weights.sum()


def noise(vocab, seed=0, spread=2):
    return np.random.default_rng(seed).normal(0, spread, vocab).astype(np.float32)


def assert_follows(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(tokens)
    common = expected >= 10
    pooled = [np.append(side[common], side[~common].sum() + 1) for side in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-4


chains = st.builds(
    Sampling,
    temperature=st.floats(0.7, 3),
    top_k=st.sampled_from([None, 2, 20, 250, 1000]),
    top_p=st.none() | st.floats(0.05, 0.99),
    min_p=st.none() | st.floats(0.001, 0.9),
    repetition_penalty=st.none() | st.floats(0.9, 1.5),
    logit_bias=st.dictionaries(st.integers(0, 299), st.sampled_from([-100, -3.5, 2]), max_size=9),
)
histories = st.lists(st.integers(0, 299), min_size=1, max_size=60)


@settings(max_examples=60)
@given(st.sampled_from([300, 1500]), st.integers(0, 99), chains, histories, histories, st.data())
def test_the_chain_matches_a_float64_sort(backend, vocab, seed, sampling, prompt, reply, data):
    penalties = {name: data.draw(st.floats(0, 0.05)) for name in ("frequency", "presence")}
    sampling = Sampling(**vars(sampling) | {f"{k}_penalty": v for k, v in penalties.items()})
    row = noise(vocab, seed, spread=1)
    wanted, margin = naive(row, sampling, prompt, reply)
    assume(margin > 1e-5)
    found = exported(backend, row, sampling, History(prompt, reply))
    assert np.array_equal(found > 0, wanted > 0)
    assert abs(found - wanted).sum() / 2 < 1e-5


@settings(max_examples=40)
@given(st.integers(0, 99), chains, histories)
def test_the_kept_set_matches_transformers(backend, seed, sampling, prompt):
    row = noise(1500, seed, spread=1)
    assume(naive(row, sampling, prompt)[1] > 1e-5)
    biases = {(t,): -np.inf if b <= -100 else b for t, b in sampling.logit_bias.items()}
    scores = torch.from_numpy(row)[None]
    for processor, setting in [
        (transformers.SequenceBiasLogitsProcessor, biases),
        (transformers.RepetitionPenaltyLogitsProcessor, sampling.repetition_penalty),
        (transformers.TemperatureLogitsWarper, sampling.temperature),
        (transformers.TopKLogitsWarper, sampling.top_k),
        (transformers.TopPLogitsWarper, sampling.top_p),
        (transformers.MinPLogitsWarper, sampling.min_p),
    ]:
        scores = processor(setting)(torch.tensor([prompt]), scores) if setting else scores
    found = exported(backend, row, sampling, History(prompt))
    assert np.array_equal(found > 0, scores[0].isfinite().numpy())


@pytest.mark.parametrize("filters", FILTERS)
def test_draws_follow_the_distribution(sampler, filters):
    row, sampling = noise(520), Sampling(seed=11, **filters)
    picks = sampler.sample(np.broadcast_to(row, (DRAWS // 2, len(row))), sampling)
    assert_follows(picks.tokens, naive(row, sampling)[0])


def first_tokens(sampler, row, sampling, drafts, q):
    count = len(drafts)
    verdicts = sampler.verify_batch(
        np.broadcast_to(row, (2 * count, len(row))),
        [[draft] for draft in drafts],
        sampling,
        2 * np.arange(count),
        draft_probabilities=None if q is None else np.broadcast_to(q, (count, len(row))),
    )
    return [verdict.tokens[0] for verdict in verdicts], np.mean(
        [len(v.tokens) - 1 for v in verdicts]
    )


@pytest.mark.parametrize("rule", ["match", "probability"])
@pytest.mark.parametrize("filters", [{"logit_bias": {3: 2.0}}, {"top_k": 30, "top_p": 0.9}])
def test_verified_tokens_follow_the_target(sampler, rule, filters):
    row, sampling = noise(270), Sampling(seed=2, **filters)
    p, q = naive(row, sampling)[0], naive(row + noise(270, 1, spread=1), Sampling())[0]
    drafts = np.random.default_rng(3).choice(len(q), DRAWS // 5, p=q).tolist()
    given_q = q.astype(np.float32) if rule == "probability" else None
    tokens, accepted = first_tokens(sampler, row, sampling, drafts, given_q)
    assert_follows(tokens, p)
    assert accepted == pytest.approx(p @ q if given_q is None else np.minimum(p, q).sum(), abs=0.03)


@pytest.mark.parametrize("q", [None, np.float32([1, 0])])
def test_a_draft_that_is_always_the_likelier_token(sampler, q):
    tokens, _ = first_tokens(
        sampler, np.log(np.float32([0.6, 0.4])), Sampling(seed=4), [0] * 3000, q
    )
    assert np.mean(tokens) == pytest.approx(0.4, abs=0.03)


def test_a_drafter_with_the_targets_seed_does_not_skew_it(backend):
    count, sampling = 2000, Sampling(seed=9)
    target, drafter = np.log(np.float32([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]))
    picker = open_backend(backend).picker(vocab=3, max_rows=2 * count)
    q = picker.new_probabilities(count)

    def tokens(row, rows, windows):
        picker.load(windows)
        picker.launch(np.tile(row, (rows, 1)))
        return [verdict.tokens[0] for verdict in picker.collect()]

    places = [({"sampling": sampling, "position": 2 * n}, q[n : n + 1]) for n in range(count)]
    drafts = tokens(
        drafter, count, [Window(**at, export=out, draw=Draw.DRAFT) for at, out in places]
    )
    windows = [
        Window(**at, drafts=[draft], draft_probabilities=out)
        for (at, out), draft in zip(places, drafts, strict=True)
    ]
    assert_follows(tokens(target, 2 * count, windows), np.array([0.6, 0.3, 0.1]))
