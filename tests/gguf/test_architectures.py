"""Seeded models, through llama.cpp's converter and quantiser, on the fast path."""

import ctypes
import os
from contextlib import closing
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

from strata.config import Config
from strata.models.gguf.header import read_header
from strata.models.gguf.library import ggml
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch.gguf.blocks import FLOATS, READERS
from strata.models.pytorch.gguf.reading import read
from strata.models.pytorch.quant.layouts import unpacked
from strata.text import load_tokenizer
from tests.support import gguf_files, gguf_writer, mtp, seeded
from tests.support.contract import run, tokens

pytestmark = [pytest.mark.gguf, pytest.mark.slow]

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
WIDE |= {"initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 256}
HYBRID = {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GEMMA = {"query_pre_attn_scalar": 64, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
}
GEMMA4 = {"global_head_dim": 128, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
SMALL_GEMMA4 = {"attention_k_eq_v": False, "use_double_wide_mlp": True}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, **EXPERTS}
GEMMA4_MOE |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
# llama.cpp rounds the ends of YaRN's ramp whatever the file says, and the real gpt-oss does not.
TRUNCATED_YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "truncate": True}
TRUNCATED_YARN["original_max_position_embeddings"] = 64

# A kind of `seeded`, changes to it, a quantisation, and the converter's flags.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, "Q4_0"),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 2**17}, "Q4_K_M"),
    "llama, fused": ("llama", {}, "Q5_K_M", "--fuse-qkv"),
    "mixtral": ("mixtral", {}, "Q3_K_M"),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None}, "Q5_0"),
    "qwen3": ("qwen3", {}, "IQ4_XS"),
    "qwen3-moe": ("moe", {"norm_topk_prob": True, **EXPERTS}, "Q4_K_M"),
    "qwen3.5": ("qwen3.5", HYBRID, "Q4_K_M", "--no-mtp"),
    "qwen3.5-moe": ("qwen3.5-moe", HYBRID | EXPERTS, "Q2_K", "--no-mtp", "--fuse-gate-up-exps"),
    "gemma2": ("gemma2", GEMMA, "Q6_K"),
    "gemma3": ("gemma3", GEMMA3, "IQ4_NL"),
    "gemma4": ("gemma4", GEMMA4 | SMALL_GEMMA4, "Q8_0"),
    "gemma4-moe": ("gemma4", GEMMA4 | GEMMA4_MOE, "Q4_K_M"),
    "gpt-oss": ("gpt-oss", {"rope_parameters": TRUNCATED_YARN}, "MXFP4_MOE"),
}
IDS = tokens(40)


def convert(folder, target, *flags):
    """The converter insists on each family's own tokenizer, and none is needed here."""
    with gguf_files.llama_cpp_source():
        from conversion import get_model_class

        (name,) = seeded.transformers.AutoConfig.from_pretrained(folder).architectures
        converter = get_model_class(name)

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    with mock.patch.object(converter, "set_vocab", set_vocab):
        gguf_files.convert(folder, target, *flags)


def logits(file, runner):
    options = Config(model=str(file), runner=runner, device="cpu", dtype="float32", context=64)
    with closing(load_model(options)) as model:
        run(model, Feed(0, IDS[:-8], 0))
        return run(model, Feed(0, IDS[-8:], 8))


def error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def rounding(network):
    """ggml reads Gemma's GELU from a table of float16."""
    return 5e-3 if "gemma" in network.config.model_type else 1e-4


def as_floats(file, target):
    metadata, tensors = gguf_writer.contents(file)
    return gguf_writer.write(target, metadata, gguf_writer.dequantised(tensors))


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    kind, changes, quantisation, *flags = CASES[request.param]
    folder, network = tmp_path_factory.mktemp("model"), seeded.build(kind, **WIDE | changes)
    for name, tensor in network.state_dict().items():
        if name.endswith(("layer_scalar", "proj_bias")):  # they start as ones and zeros
            tensor.add_(torch.rand(tensor.shape, generator=torch.manual_seed(0)), alpha=0.2)
    network.save_pretrained(folder)
    seeded.write_tokenizer(network.config.vocab_size, folder)
    convert(folder, folder / "F32.gguf", *flags)
    return network, folder / "F32.gguf", quantisation


def test_a_converted_model_is_the_same_model(case):
    network, file, _ = case
    found = logits(file, "pytorch")
    assert error(found, network(torch.tensor([IDS])).logits[0, -8:].numpy()) < 1e-4
    assert error(found, logits(file, "llama.cpp")) < rounding(network)


def test_its_quantised_file_gives_llama_cpps_logits(case, tmp_path):
    """llama.cpp gets the same weights as floats, since it would round the activations too."""
    network, file, quantisation = case
    gguf_files.quantise(file, packed := tmp_path / "packed.gguf", quantisation)
    assert {each.kind for each in read_header(packed).tensors.values()} & READERS.keys()
    expected = logits(as_floats(packed, tmp_path / "floats.gguf"), "llama.cpp")
    assert error(logits(packed, "pytorch"), expected) < rounding(network)


def test_a_split_file_of_gpt_oss_with_its_own_yarn(tmp_path):
    network = seeded.build("gpt-oss", head_dim=64)
    network.save_pretrained(tmp_path)
    convert(tmp_path, tmp_path / "a.gguf", "--split-max-tensors=32")
    found = logits(tmp_path / "a-00002-of-00003.gguf", "pytorch")
    assert error(found, network(torch.tensor([IDS])).logits[0, -8:].numpy()) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3.5-moe"])
def test_a_files_mtp_head_drafts_as_the_checkpoints_does(kind, tmp_path):
    pair = mtp.seeded_pair(kind, **WIDE | HYBRID)
    convert(pair.save(tmp_path), file := tmp_path / "F32.gguf")
    gguf_files.quantise(file, packed := tmp_path / "packed.gguf", "Q4_K_M")
    drafts = []
    for each in file, packed, as_floats(packed, tmp_path / "floats.gguf"):
        options = Config(model=str(each), runner="pytorch", device="cpu", context=64)
        with closing(load_model(options)) as model:
            run(model, Feed(0, IDS[:-1], 0))
            drafts.append(mtp.drafted_logits(model, 0, IDS[-1]))
    assert error(drafts[0], pair.draft_logits(IDS, 3)) < 1e-4
    assert error(drafts[1], drafts[2]) < 1e-4


@pytest.mark.parametrize("kind", [*READERS, *FLOATS])
def test_blocks_of_llama_cpps_quantiser_unpack_to_ggufs_values(kind, tmp_path):
    number, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    values = (rng.standard_t(4, (24, 768)) * np.logspace(-4, 1, 24)[:, None]).astype(np.float32)
    values[0, :300] = 0
    data = np.empty(gguf.quant_shape_to_byte_shape(values.shape, number), np.uint8)
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    quantise = ggml("ggml_quantize_chunk", size, ctypes.c_int, *[pointer] * 2, *[size] * 3, pointer)
    assert (
        quantise(number, values.ctypes.data, data.ctypes.data, 0, *values.shape, None) == data.size
    )
    gguf_writer.write(tmp_path / "a", {"general.architecture": "llama"}, {"a": (kind, data)})
    weight = read(read_header(tmp_path / "a").tensors["a"], torch.device("cpu"))
    assert np.array_equal(unpacked(weight, torch.float32), gguf.dequantize(data, number))


@pytest.mark.parametrize("quantisation", gguf_files.QUANTISATIONS)
def test_smollm2_diverges_no_more_than_in_llama_cpp(quantisation):
    text = Path(__file__).parents[2].joinpath("LICENSE").read_text() + Path(os.__file__).read_text()
    ids = load_tokenizer(gguf_files.smol()).encode(text[:4000])[:512]

    def logprobs(file, runner):
        options = Config(model=file, runner=runner, device="cpu", context=512)
        with closing(load_model(options)) as model:
            rows = [run(model, Feed(0, ids[at : at + 64], 8)) for at in range(0, len(ids), 64)]
        return torch.from_numpy(np.concatenate(rows)).double().log_softmax(1)

    exact = logprobs(gguf_files.smol(), "pytorch")
    ours, theirs = (
        float(
            (exact.exp() * (exact - logprobs(gguf_files.smol(quantisation), runner))).sum(1).mean()
        )
        for runner in ("pytorch", "llama.cpp")
    )
    print(f"{quantisation}: KL {ours:.5f}, and in llama.cpp {theirs:.5f}")
    assert 0 < ours <= theirs
