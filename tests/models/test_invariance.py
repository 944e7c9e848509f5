"""On a GPU, a token's logits have the same bits however it was batched, chunked or cached."""

import random

import numpy as np
import pytest
import torch

from strata.config import MAX_WINDOW_ROWS, Config
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch.quant import samples
from tests.support import gguf_writer, seeded
from tests.support.contract import restore, run, saved, tokens

pytestmark = pytest.mark.gpu

COMPARISONS, SLOTS = 10_000, 4
WIDE = {"hidden_size": 1024, "intermediate_size": 4608, "num_attention_heads": 8, "head_dim": 128}
WIDE |= {"initializer_range": 0.03}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
DELTA = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
LATENT = {"hidden_size": 512, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 128}
LONG = {"max_position_embeddings": 20_000, "rope_parameters": None}
# A kind of model, changes to its shape, and options.
CASES = {
    "dense": ("qwen3", WIDE, {}),
    "experts": ("moe", WIDE | EXPERTS, {}),
    "delta rule": ("qwen3.5", WIDE | DELTA, {}),
    "delta rule and experts": ("hybrid", {}, {}),
    "Mamba 2": ("mamba2", {}, {}),
    "convolution": ("lfm2", {}, {}),
    "latent": ("mla", LATENT, {}),
    "sliding, with sinks": ("gpt-oss", {"sliding_window": 300}, {}),
    "soft cap": ("gemma2", {}, {}),
    "shared keys": ("gemma4", {}, {}),
    "8 bits": ("qwen3", WIDE, {"kv_dtype": "int8"}),
    "float16": ("qwen3", WIDE, {"dtype": "float16"}),
    "long": ("qwen3", LONG, {"context": 17_920}),
}


def load(case, **others):
    kind, changes, options = CASES[case]
    usual = {"model": seeded.folder(kind, **changes), "dtype": "bfloat16", "context": 1216}
    return load_model(Config(**usual | options | others, slots=SLOTS, spare_slots=0))


def solo_logits(model, text):
    """Of every position, in windows that have the card to themselves."""
    model.wipe(0)
    windows = (text[at : at + MAX_WINDOW_ROWS] for at in range(0, len(text), MAX_WINDOW_ROWS))
    return np.vstack([run(model, Feed(0, window, len(window))) for window in windows])


def any_feed(rng, slot, rest):
    """A token, a window or a chunk, and how much of it is the text. The rest are wrong drafts."""
    most = rng.choice([1, 1, 8, 8, 8, 8, 40, 200, len(rest) // 2 + 1, 1000])
    count = rng.randint(1, min(most, len(rest), 2048))
    rows = min(rng.choice([1, 4, MAX_WINDOW_ROWS]), count)
    wrong = rng.choice([0, rng.randrange(rows)])
    return Feed(slot, rest[: count - wrong] + [5] * wrong, rows), count - wrong


def differences(model, texts, expected, comparisons):
    """How many rows of logits differ, of so many that random schedules give."""
    rng, found, compared = random.Random(0), 0, 0
    places = {slot: (slot % len(texts), 0) for slot in range(SLOTS)}
    captures = [stage.captures for stage in model.parts]
    for slot in places:
        model.wipe(slot)
    while compared < comparisons:
        for stage, may in zip(model.parts, captures, strict=True):
            stage.captures = may and rng.random() < 0.8
        source, target = rng.sample(range(SLOTS), 2)
        if (length := places[source][1]) and rng.random() < 0.02:  # through host memory
            restore(model, target, saved(model, source, length), length)
            places[target] = places[source]
        slots = rng.sample(range(SLOTS), rng.randint(1, SLOTS))
        plans = [any_feed(rng, at, texts[places[at][0]][places[at][1] :]) for at in slots]
        logits = run(model, *(feed for feed, _ in plans), kept=[kept for _, kept in plans])
        ends = np.cumsum([feed.rows for feed, _ in plans])
        for (feed, kept), rows in zip(plans, np.split(logits, ends[:-1]), strict=True):
            text, length = places[feed.slot]
            right = expected[text][length + len(feed.tokens) - feed.rows : length + kept]
            found += int((rows[: len(right)] != right).any(1).sum())
            compared += len(right)
            places[feed.slot] = text, length + kept
            if length + kept == len(texts[text]):
                model.wipe(feed.slot)
                places[feed.slot] = rng.randrange(len(texts)), 0
    return found


def unrounded(rows, weights):
    from strata.models.pytorch.ops.fused.matmul import multiply

    return multiply(rows, weights, None, dtype=torch.float32)


def texts_and_logits(model):
    texts = [tokens(model.context - 10, seed) for seed in range(2)]
    expected = [solo_logits(model, text) for text in texts]
    assert np.isfinite(expected).all() and len(np.unique(expected[0], axis=0)) == len(texts[0])
    return texts, expected


@pytest.mark.parametrize("case", CASES)
def test_no_schedule_changes_a_bit(case):
    model = load(case, device="cuda")
    assert differences(model, *texts_and_logits(model), COMPARISONS) == 0


@pytest.mark.parametrize("experts", [0, 8], ids=["dense", "experts"])
def test_no_schedule_changes_a_bit_of_a_quantised_model(experts, tmp_path):
    contents = gguf_writer.qwen3(["Q4_K", "Q4_K", "Q4_K", "Q6_K"], experts=experts)
    file = gguf_writer.write(tmp_path / "a.gguf", *contents)
    model = load_model(Config(model=file, context=1216, slots=SLOTS, spare_slots=0))
    assert differences(model, *texts_and_logits(model), COMPARISONS) == 0


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in samples.FORMATS),
        *((name, torch.float16) for name in ("Q4_K", "Q8_0", "IQ4_XS", "NVFP4", "FP8")),
    ],
    ids=str,
)
def test_each_layout_gives_a_row_its_product_in_the_same_bits_from_every_tile(name, dtype):
    weights = samples.seeded(name, (1040, 1280), dtype, "cuda")
    rows = torch.randn(700, 1280, device="cuda", dtype=dtype)
    rows[3, 1000] = torch.nan
    whole = unrounded(rows, weights)
    expected = rows.float() @ weights.unpack(torch.float32).T
    assert torch.equal(whole.isnan(), expected.isnan()) and whole[3].isnan().all()
    assert (whole - expected)[4:].norm() < torch.finfo(dtype).eps * expected[4:].norm()
    for count in 1, 12, 40, 300:
        part = unrounded(rows[-count:], weights)
        assert torch.equal(part, whole[-count:]), count


@pytest.mark.parametrize("case", ["dense", "delta rule and experts"])
def test_a_layer_split_changes_no_bit(case):
    whole, split = load(case, device="cuda"), load(case, layer_split="cuda:0,cuda:0")
    assert differences(split, *texts_and_logits(whole), COMPARISONS // 5) == 0


def test_a_sum_that_is_split_for_few_rows_is_found():
    model = load("dense", device="cuda", capture=False)
    operators = model.parts[0].site.operators
    project = operators.project

    def split_for_few_rows(rows, linear, gate=None, scores=False):
        if len(rows) > 16 or gate:
            return project(rows, linear, gate, scores)
        halves = zip(rows.chunk(2, 1), linear.weight.chunk(2, 1), strict=True)
        sums = [unrounded(part, weight) for part, weight in halves]
        return torch.add(*sums).to(rows.dtype)

    operators.project = split_for_few_rows
    assert differences(model, *texts_and_logits(model), 500) > 0
