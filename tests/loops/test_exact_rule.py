"""The plain level, against the rule written out with no thought for speed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import InputError, LoopBreaker

EDGE, END = 4, 3


def by_the_rule(tokens, min_run, span):
    """The ban and the count of loops after each token."""
    run, table, left, loops = np.zeros(513, int), {}, 0, 0
    periods, padded = np.arange(513), np.array([-1] * 512 + tokens)
    for at, token in enumerate(tokens):
        was_off = left == 0
        if token == EDGE:
            left = 0
        run = np.where(padded[512 + at - periods] == token, run + 1, 0)
        if at >= 8:
            table[tuple(tokens[at - 8 : at])] = token
        if ((run >= 2 * periods) & (run >= min_run))[1:].any():
            left, loops = span, loops + was_off
        else:
            left = max(left - 1, 0)
        copy = table.get(tuple(tokens[max(at - 7, 0) : at + 1]))
        yield (copy if left and copy != END else None), loops


def watch(breaker, tokens):
    for token in tokens:
        breaker.push(token)
        yield breaker.ban, breaker.loops


def first_trigger(tokens, **options):
    counts = (loops for _, loops in watch(LoopBreaker(**options), tokens))
    return next((number for number, loops in enumerate(counts, 1) if loops), None)


def repeats(inner):
    return st.builds(lambda part, times: (part * times)[:300], inner, st.integers(1, 9))


nested_repeats = st.recursive(
    st.lists(st.integers(0, 5), min_size=1, max_size=9),
    lambda inner: repeats(inner) | st.builds(list.__add__, inner, inner),
    max_leaves=6,
)


@settings(max_examples=200)
@given(
    parts=st.lists(repeats(nested_repeats), min_size=1, max_size=4),
    min_run=st.sampled_from([1, 2, 7, 8, 9, 16, 40]),
    span=st.sampled_from([1, 2, 10, 1024]),
)
def test_it_follows_the_rule(parts, min_run, span):
    tokens = [token for part in parts for token in part]
    breaker = LoopBreaker(edges=[EDGE], end_tokens=[END], min_run=min_run, span=span)
    assert list(watch(breaker, tokens)) == list(by_the_rule(tokens, min_run, span))


@pytest.mark.parametrize("seed", range(4))
def test_it_follows_the_rule_at_full_size(seed):
    random, tokens = np.random.default_rng(seed), []
    for period in random.permutation([1, 3, 127, 128, 129, 511, 512, 513]):
        tokens += random.integers(0, 300, period).tolist() * (3 + 300 // period)
        tokens += tokens[random.integers(len(tokens)) :][:200]
    expected = list(by_the_rule(tokens, 256, 1024))
    assert list(watch(LoopBreaker(edges=[EDGE], end_tokens=[END]), tokens)) == expected
    assert expected[-1][1] > 0


@pytest.mark.parametrize(
    ("period", "trigger"), [(1, 257), (40, 296), (128, 384), (200, 600), (512, 1536), (513, None)]
)
def test_when_a_span_triggers(period, trigger):
    assert first_trigger(number % period for number in range(2500)) == trigger


@pytest.fixture(params=["tokenizer", "their_tokenizer"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("text", "is_edge"),
    [(marker, True) for marker in ("<think>", "</think>", "<tool_call>", "</tool_call>", "```")]
    + [(" ```", True), (".</think>\n", True), ('"}</tool_call>', True), ("\n```python", True)]
    + [(text, False) for text in (">", "a > b", "</div>", "think>", "``", "`x` `y`")],
)
def test_edges_come_from_the_tokenizer(any_tokenizer, text, is_edge):
    cycle = list(range(1000, 1020))
    tokens = cycle * 14 + any_tokenizer.encode(text, add_special_tokens=False) + cycle[:8]
    *_, (ban, loops) = watch(LoopBreaker.from_tokenizer(any_tokenizer), tokens)
    assert (ban, loops) == (None if is_edge else 1008, 1)


def test_the_end_of_the_turn_is_never_banned(any_tokenizer):
    end = any_tokenizer.encode("<|im_end|>", add_special_tokens=False)
    seen = list(watch(LoopBreaker.from_tokenizer(any_tokenizer), [*end, 1000, 1001] * 100))
    assert [ban for ban, _ in seen[-3:]] == [1000, 1001, None]


def test_an_id_of_the_models_padding_has_no_spelling(any_tokenizer):
    assert list(watch(LoopBreaker.from_tokenizer(any_tokenizer), [10**6] * 257))[-1] == (10**6, 1)


def test_numpy_integers_are_ids():
    assert first_trigger(np.arange(400, dtype=np.int32) % 40) == 296


def test_the_variables_give_the_defaults(monkeypatch):
    monkeypatch.setenv("STRATA_LOOP_BREAK_MIN", "20")
    assert (first_trigger([7] * 99), first_trigger([7] * 99, min_run=30)) == (21, 31)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: LoopBreaker(level="off"), "level"),
        (lambda: LoopBreaker(min_run=0), "loop_break_min"),
        (lambda: LoopBreaker(bias=float("nan")), "loop_break_bias"),
        (lambda: LoopBreaker(edges=["</think>"]), "edges"),
        (lambda: LoopBreaker(end_tokens=2), "end_tokens"),
        (lambda: LoopBreaker.from_tokenizer("gpt2"), "tokenizer"),
        (lambda: LoopBreaker().push(-1), "token id"),
    ],
)
def test_bad_input_is_named(make, named):
    with pytest.raises(InputError, match=named):
        make()
