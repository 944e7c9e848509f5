"""The Triton kernels on the CPU, under TRITON_INTERPRET=1, against their plain twins."""

import functools
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from strata.config import Config
from strata.models.load import load_model
from strata.models.pytorch import platform, trial
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.platform import Stream, Target
from strata.models.pytorch.quant import samples
from strata.models.pytorch.quant.layouts import join
from tests.support import mtp, seeded

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


SHARING = layers("full_attention", "full_attention") | {"num_kv_shared_layers": 1}
HOPPER, SMALL = Target("cuda", 90, 232_448), Target("hip", "gfx1100", 65_536)
FEW_HEADS = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
MANY_HEADS = {"num_attention_heads": 18, "num_key_value_heads": 18, "hidden_size": 72}
SMALL_MOE = {"num_key_value_heads": 2, "first_k_dense_replace": 0, "num_experts_per_tok": 1}
SMALL_MOE |= {"hidden_size": 32, "moe_intermediate_size": 8}
WIDE_LATENT = MANY_HEADS | {"num_hidden_layers": 1, "kv_lora_rank": 512}
# The interpreter takes milliseconds for each program, and has no bfloat16.
CASES = {
    "hybrid": ("hybrid", layers("linear_attention", "full_attention"), "float32", 13, SMALL),
    "sliding": ("sliding", FEW_HEADS, "float32", 21, SMALL),
    "8 bits": ("qwen3", FEW_HEADS | {"kv_dtype": "int8"}, "float32", 40, SMALL),
    "chunk": ("qwen3", FEW_HEADS | {"head_dim": 256}, "float16", 135, SMALL),
    "soft cap": ("gemma2", FEW_HEADS | layers("full_attention"), "float32", 5, SMALL),
    "shared keys": ("gemma4", FEW_HEADS | SHARING, "float32", 5, SMALL),
    "sinks": ("gpt-oss", layers("sliding_attention"), "float32", 17, SMALL),
    "latent": ("mla", {"num_hidden_layers": 1, "first_k_dense_replace": 0}, "float32", 17, SMALL),
    "wide latent": ("mla", WIDE_LATENT | {"kv_dtype": "int8"}, "float32", 2, SMALL),
    "Mamba 2": (
        "mamba2",
        layers("linear_attention") | {"num_local_experts": 0},
        "float32",
        5,
        SMALL,
    ),
    "convolution": ("lfm2", layers("conv") | {"conv_bias": True}, "float32", 13, SMALL),
    "hopper": ("llama", FEW_HEADS | {"hidden_size": 256, "head_dim": 64}, "float16", 9, HOPPER),
}


@contextmanager
def interpreted(target, split=16):
    """Yields the names of the kernels that have been launched."""
    from triton.language import constexpr
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    launched, run = set(), InterpretedFunction.run

    def noted(self, *arguments, **options):
        launched.add(self.fn.__name__)
        return run(self, *arguments, **options)

    def splat_keeping_truth(self, kind, scalar):
        """The interpreter would spread a scalar's comparison as integers, and refuse that mask."""
        spread = splat(self, kind, scalar)
        spread.data = spread.data.astype(scalar.data.dtype)
        return spread

    splat = InterpreterBuilder.create_splat
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", noted)
        patch.setattr(InterpreterBuilder, "create_splat", splat_keeping_truth)
        patch.setattr(platform, "target", lambda device: target)
        # So that short texts cross splits, and longer splits too.
        sizes = dict.fromkeys(("_SHORTEST_SPLIT", "_SHORTEST_LATENT_SPLIT"), split)
        sizes |= {"_DOUBLING": constexpr(1), "_FEW_SPLITS": constexpr(1), "_MERGED_SPLITS": 2}
        for name, value in sizes.items():
            patch.setattr(f"strata.models.pytorch.ops.fused.attention.{name}", value)
        yield launched


@functools.cache
def tried(case):
    kind, changes, dtype, chunk, target = CASES[case]
    shape = {name: value for name, value in changes.items() if name != "kv_dtype"}
    options = {"device": "cpu", "dtype": dtype, "kv_dtype": changes.get("kv_dtype", "auto")}
    with tempfile.TemporaryDirectory() as folder:
        runner = load_model(Config(model=seeded.write(kind, folder, **shape), **options))
    with interpreted(target, 32 if chunk > 64 else 16) as launched:
        return trial.fuse(runner, runner.parts[0], capture=False, chunk=chunk), launched


@pytest.mark.parametrize("case", CASES)
def test_each_operator_agrees_with_its_twin(case):
    findings, _ = tried(case)
    print(findings)
    assert [each for each in findings if each.fault] == []
    assert (
        max(each.error for each in findings) < trial.TOLERANCES[getattr(torch, CASES[case][2])] / 5
    )


@pytest.mark.parametrize("name", samples.FORMATS)
def test_each_layout_unpacks_to_its_twins_weights(name):
    from strata.models.pytorch.ops import fused

    inputs = 512 if samples.FORMATS[name].get("block") else 288  # which ends inside a span
    weights, picks = samples.seeded(name, (9, inputs), torch.float32), torch.eye(inputs)[::3]
    with interpreted(SMALL):
        found = fused.project(picks, Linear(weights))
    torch.testing.assert_close(found, weights.unpack().T[::3], atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("names", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("GPTQ, act-order",) * 2])
@pytest.mark.parametrize("tokens", [1, 5])
def test_packed_experts_agree_with_their_unpacked_copies(names, tokens):
    from strata.models.pytorch.ops import fused

    up = join([samples.seeded(name, (3, 128, 256), torch.float32) for name in names])
    matrices = [up, samples.seeded("MXFP4", (3, 16, 128), torch.float32)]
    rows, (weights, chosen) = torch.randn(tokens, 256), torch.rand(tokens, 3).topk(2)
    biases = [torch.randn(3, 256), torch.randn(3, 16)]
    layer = functools.partial(SimpleNamespace, biases=biases, gate="silu")
    with interpreted(SMALL):
        found, expected = (
            fused.mix_experts(rows, chosen, weights, layer(matrices=each), None)
            for each in (matrices, [matrix.unpack() for matrix in matrices])
        )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_cases_reach_every_kernel(unreached):
    assert unreached(name for case in CASES for name in tried(case)[1]) == []


class Replaying(Stream):
    """As a graph does, it reruns the first step of each shape, with nothing new but its inputs."""

    def __init__(self, device):
        super().__init__(device)
        self.steps = {}

    def run(self, step, inputs, shape=None, *amend):
        step = self.steps.setdefault(shape, step) if shape else step
        return super().run(step, inputs, None, *amend)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3.5", FEW_HEADS | layers("full_attention")),
        ("deepseek-v3", FEW_HEADS | SMALL_MOE),
    ],
)
def test_an_mtp_head_passes_its_trial_and_drafts_rightly_in_padded_replays(
    kind, changes, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "strata.models.pytorch.ops.fused.attention._WINDOW_PROGRAMS", 2
    )  # for speed
    pair = mtp.seeded_pair(kind, **changes)
    options = {"device": "cpu", "context": 64, "slots": 3, "spare_slots": 0}
    runner = load_model(Config(model=pair.save(tmp_path), **options))
    (stage,) = runner.parts
    head = stage.mtp
    with interpreted(SMALL):
        runner.attach(None)
        assert not any(each.fault for each in trial.fuse(runner, stage, capture=False, chunk=5))
        runner.attach(head)
        stage.stream, stage.captures = Replaying(stage.site.device), True
        trial.hold_mtp(runner, chunk=5)
        mtp.assert_windows_draft_as(pair, runner, windows=2)
    assert head.site.operators is stage.site.operators and ("drafts", 4, 3) in stage.stream.steps
