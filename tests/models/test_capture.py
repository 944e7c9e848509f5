"""Captured windows and the fused operators, on a GPU."""

import numpy as np
import pytest
import torch

from strata import Sampling
from strata.config import Config
from strata.errors import OutOfMemoryError
from strata.kernels.backends import open_backend
from strata.kernels.window import Window
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch.linear import Linear
from tests.support import seeded
from tests.support.contract import begin, run, tokens

pytestmark = pytest.mark.gpu

# Every token takes every expert: otherwise rounding changes a choice, and the logits jump.
WIDE_HEADS = {"head_dim": 128, "num_attention_heads": 8, "num_experts_per_tok": 4}


def load(kind, changes=(), **options):
    folder = seeded.folder(kind, **dict(changes))
    return load_model(Config(**{"model": folder, "device": "cuda", "dtype": "float32"} | options))


class Decoder:
    """Greedy windows through a model and the real kernels."""

    def __init__(self, model):
        self.model = model
        self.picker = open_backend("auto", model.device).picker(
            vocab=model.vocab, max_rows=model.max_rows
        )
        self.launches = 0

    def launch(self, logits, stream):
        self.launches += 1
        self.picker.launch(logits, stream)

    def window(self, ids, *, keep=True, **settings):
        self.picker.load([Window(sampling=Sampling(temperature=0, seed=0), position=0, **settings)])
        begun = begin(self.model, [Feed(0, ids, 1)])
        self.logits = begun.finish(self.launch, capturable=self.picker.capturable)
        (verdict,) = self.picker.collect()
        begun.commit([len(ids) if keep else 0])
        return verdict

    def reply(self, count):
        ids = self.window(tokens(20)).tokens
        while len(ids) < count:
            ids += self.window(ids[-1:]).tokens
        return ids


@pytest.mark.parametrize("kind", ["qwen3", "moe", "hybrid"])
def test_one_graph_holds_forward_and_kernels_at_every_length(kind):
    captured, uncaptured = Decoder(load(kind)), Decoder(load(kind, capture=False))
    assert captured.reply(100) == uncaptured.reply(100)
    torch.testing.assert_close(captured.logits, uncaptured.logits)
    assert (captured.launches, uncaptured.launches) == (3, 100)  # prompt, warm-up and capture


def test_a_ban_and_real_nan_take_effect_between_replays():
    decoder = Decoder(load("llama"))
    last = decoder.reply(5)[-1:]
    (free,) = decoder.window(last, keep=False).tokens
    assert decoder.window(last, keep=False, ban=free).tokens != [free]
    assert decoder.window(last, keep=False).tokens == [free]
    seeded.poison(decoder.model)
    assert decoder.window(last).nonfinite
    assert decoder.launches == 3


def test_a_replay_allocates_nothing():
    decoder = Decoder(load("llama"))
    last = decoder.reply(5)[-1:]
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    decoder.window(last)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize("kind", ["qwen3", "hybrid"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_long_chunks_err_no_more_than_transformers_at_that_precision(kind, dtype):
    ids = tokens(1504)
    original = seeded.build(kind, **WIDE_HEADS).cuda()
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions would round to TF32
        exact = original(torch.tensor([ids]).cuda()).logits[0, -12:].cpu().numpy()
    model = load(kind, WIDE_HEADS, dtype=dtype, slots=2)
    run(model, Feed(1, ids[:512], 0))
    run(model, Feed(0, ids[:3], 1), Feed(1, ids[512:1024], 0))
    rows = [run(model, Feed(1, ids[1024:1496], 4))]
    rows += [run(model, Feed(1, ids[at : at + 4], 4)) for at in (1496, 1500)]
    narrow = type(original).from_pretrained(seeded.folder(kind, **WIDE_HEADS), dtype=dtype)
    rounded = narrow.requires_grad_(False).cuda()(torch.tensor([ids]).cuda()).logits[0, -12:]
    ours, theirs = (
        np.linalg.norm(each - exact) / np.linalg.norm(exact)
        for each in (np.vstack(rows), rounded.float().cpu().numpy())
    )
    print(f"{kind} in {dtype} errs by {ours:.5f}, and transformers by {theirs:.5f}")
    assert ours <= max(theirs * (1.02 if dtype == "float16" else 1), 2e-4)  # in float16 they tie


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64, 256), (1024, 3072), (100, 256), (64, 300)])
def test_a_product_of_few_rows(shape, dtype):
    from strata.models.pytorch.ops.fused import project  # needs Triton

    torch.manual_seed(0)
    weight = torch.randn(shape, device="cuda", dtype=dtype)
    for count in 1, 3, 16, 17:
        rows = torch.randn(count, shape[1], device="cuda", dtype=dtype)
        exact = rows.double() @ weight.double().T
        assert (project(rows, Linear(weight)) - exact).norm() < 0.005 * exact.norm()


def test_a_full_device_fails_one_pass_and_not_the_model():
    model, ids = load("llama", {"intermediate_size": 16384}), tokens(1500)
    run(model, Feed(0, ids[:10], 0))
    expected = run(model, Feed(0, ids[10:11], 1), kept=[0])
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(OutOfMemoryError, match="--context"):
            run(model, Feed(0, ids[10:], 1))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    np.testing.assert_array_equal(run(model, Feed(0, ids[10:11], 1)), expected)
