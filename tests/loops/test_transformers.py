"""The processors, inside transformers' own `generate`."""

import pytest
import torch
from transformers import LogitsProcessor

from strata import InputError, LoopBreaker, NonFiniteError
from strata.transformers import LoopBreakProcessor, NonFiniteGuard
from tests.support import seeded

END, PAD = seeded.END_OF_TURN, 0
SHORT = {"min_run": 12, "span": 20, "end_tokens": [END]}


class Cycles(LogitsProcessor):
    """Makes a model count round 10, 11 ... 14. After id 50 it ends its turn."""

    def __init__(self, lead=30):
        self.lead = lead

    def __call__(self, input_ids, scores):
        last = input_ids[:, -1:]
        wanted = torch.where(last == 50, END, 10 + (last + 1) % 5)
        return scores.scatter_add(1, wanted, torch.full(wanted.shape, float(self.lead)))


@pytest.fixture(scope="module")
def model():
    return seeded.build("llama").eval()


def generate(model, prompts, *processors, tokens=60, **options):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts])
    output = model.generate(
        ids,
        attention_mask=ids != PAD,
        logits_processor=list(processors),
        max_new_tokens=tokens,
        **{"do_sample": False, "eos_token_id": END, "pad_token_id": PAD} | options,
    )
    return output[:, width:].tolist()


def broken_bans(reply):
    """How often a reply holds a token that was banned, and how many bans there were."""
    breaker, bans = LoopBreaker(**SHORT), []
    for token in reply:
        if breaker.ban is not None:
            bans.append(token == breaker.ban)
        breaker.push(token)
    return sum(bans), len(bans)


def test_the_copy_is_banned_where_the_rule_says(model):
    (off,) = generate(model, [[9]], Cycles())
    (on,) = generate(model, [[9]], Cycles(), LoopBreakProcessor(**SHORT))
    assert on[:17] == off[:17] and on[17] != off[17]
    assert broken_bans(on)[0] == 0 < broken_bans(off)[0]


def test_padding_prompts_and_ended_rows_are_no_loops(model, their_tokenizer):
    prompts = [[9], [10, 11, 12, 13, 14] * 8, [50]]
    processor = LoopBreakProcessor(their_tokenizer, **SHORT)
    replies = generate(model, prompts, Cycles(), processor, tokens=30, pad_token_id=END)
    assert processor.loops == [1, 1, 0]
    for prompt, reply in zip(prompts[:2], replies, strict=False):
        assert [reply] == generate(model, [prompt], Cycles(), processor, tokens=30)
        assert reply[:17] == [10 + number % 5 for number in range(17)]


def test_one_processor_serves_many_generations(model):
    processor = LoopBreakProcessor(**SHORT)
    (first,) = generate(model, [[9]], Cycles(), processor)
    assert generate(model, [[9]], Cycles(), processor) == [first]
    for prompt in ([9, *first, 20, 9], [9, 30, 31, 9]):
        fresh = generate(model, [prompt], Cycles(), LoopBreakProcessor(**SHORT))
        assert generate(model, [prompt], Cycles(), processor) == fresh


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 4}, {"do_sample": True}])
def test_other_ways_of_decoding_obey_the_bans(model, options):
    torch.manual_seed(0)
    (reply,) = generate(model, [[9]], Cycles(), LoopBreakProcessor(**SHORT), **options)
    broken, bans = broken_bans(reply)
    assert broken == 0 < bans


def test_each_beam_has_its_own_ban():
    processor, cycle = LoopBreakProcessor(**SHORT), [10, 11, 12, 13, 14] * 4
    beams = torch.tensor([[9, *cycle], [9, *range(20, 40)]])
    for length in range(1, 22):
        beams = beams.flip(0)
        scores = processor(beams[:, :length], torch.zeros(2, 60))
    assert scores.nonzero().tolist() == [[1, 10]] and processor.loops == [0, 1]


def test_the_strong_level_ends_a_reply_that_no_ban_moves(model):
    processor = LoopBreakProcessor(level="strong", **SHORT)
    (reply,) = generate(model, [[9]], Cycles(1e6), processor, tokens=500)
    assert reply[-1] == END


def test_bad_keywords_fail_at_once():
    with pytest.raises(InputError, match="loop_break_span"):
        LoopBreakProcessor(span=0)
    with pytest.raises(InputError, match="end_tokens"):
        LoopBreakProcessor(level="strong")


def test_the_guard_allows_what_other_processors_write(model):
    options = {"tokens": 8, "no_repeat_ngram_size": 2, "min_new_tokens": 8}
    prompts = [[9], [7, 8, 9]]
    assert generate(model, prompts, NonFiniteGuard(), **options) == generate(
        model, prompts, **options
    )


def test_the_guard_sees_real_poison():
    model = seeded.build("llama", tie_word_embeddings=False).eval()
    model.get_input_embeddings().weight.data[8] = torch.nan
    with pytest.raises(NonFiniteError, match=r"position 3 \(row 1\)"):
        generate(model, [[9], [7, 8, 9]], NonFiniteGuard())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 500, 1024])
def test_the_guard_sees_one_bad_logit(dtype, value, column):
    scores = torch.zeros(2, 1025, dtype=dtype)
    scores[0], scores[1, column] = -torch.inf, value
    with pytest.raises(NonFiniteError, match="row 1"):
        NonFiniteGuard()(torch.zeros(2, 1), scores)
