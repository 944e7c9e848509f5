"""Checkpoints that each format's own library makes are read to the values that it gives them."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from strata.config import Config
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch.quant.formats import method_of
from strata.models.pytorch.quant.stored import Stored
from strata.models.pytorch.runner import Runner
from strata.text import load_tokenizer
from tests.support import seeded
from tests.support.contract import run, tokens
from tests.support.gguf_files import SMOL
from tests.support.quantised import SHAPES, config_of, save, tensors_of

pytestmark = pytest.mark.quantisers


def layers_in(tensors, ending="_proj.weight"):
    return [name.removesuffix(".weight") for name in tensors if name.endswith(ending)]


def parts_of(tensors, layer):
    prefix = f"{layer}."
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def calibration():
    ids = torch.tensor([tokens(64, seed) for seed in range(8)])
    return [{"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]} for row in ids]


def by_llmcompressor(scheme, source, folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor import model_free_ptq

    model_free_ptq(
        str(source),
        str(folder),
        scheme,
        ignore=["lm_head", "re:.*(embed_tokens|gate)$"],
        device="cpu",
    )
    config = QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    (group,) = config.config_groups.values()
    decompress = BaseCompressor.get_value_from_registry(group.format or config.format).decompress
    stored = tensors_of(folder)
    return {
        f"{layer}.weight": decompress(parts_of(stored, layer), group)["weight"]
        for layer in layers_in(tensors_of(source))
    }


def by_gptqmodel(*arguments):
    """In a process of its own, since it replaces classes of transformers."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(with_gptqmodel, *arguments).result()


def with_gptqmodel(options, source, folder):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **options)
    model = GPTQModel.load(str(source), config)
    model.quantize(calibration(), backend=BACKEND.TORCH)
    model.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    layers = layers_in(tensors_of(source))
    return {f"{n}.weight": model.model.get_submodule(n).dequantize_weight().T for n in layers}


def by_autoawq(group, source, folder):
    """Its rounding and packing. Its search for scales does not run with today's transformers."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    tensors, values = tensors_of(source), {}
    settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    for layer in layers_in(tensors):
        weight = tensors.pop(f"{layer}.weight").half()
        linear = torch.nn.Linear(*weight.T.shape, bias=False)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight)
        packed = WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T, zeros.T)
        tensors |= packed.state_dict(prefix=f"{layer}.")
        found = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group)
        values[f"{layer}.weight"] = found.T
    save(source, folder, tensors, AwqConfig(q_group_size=group).to_transformers_dict())
    return values


def by_transformers(scales, source, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, tensors = transformers.FineGrainedFP8Config(scale_fmt=scales), tensors_of(source)
    names = [f"{layer}.weight" for layer in layers_in(tensors)]
    quantise = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors |= quantise.convert({name: tensors[name] for name in names})
    save(source, folder, tensors, config.to_dict())
    read = transformers.AutoModelForCausalLM.from_pretrained
    model = read(folder, dtype=torch.float32)  # with no GPU it unpacks
    return unfused(model, names)


def unfused(model, names):
    state, values = model.state_dict(), {}
    for name in names:
        if name in state:
            values[name] = state[name]
            continue
        experts, number, part, _ = name.rsplit(".", 3)
        gate, up = state[f"{experts}.gate_up_proj"][int(number)].chunk(2)
        down = state[f"{experts}.down_proj"][int(number)]
        values[name] = {"gate_proj": gate, "up_proj": up, "down_proj": down}[part]
    return values


def by_modelopt(recipe, source, folder):
    import modelopt.torch.quantization as quantisation
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantisation.quantize(model, getattr(quantisation, recipe), lambda m: m(**calibration()[0]))
    export_hf_checkpoint(model, export_dir=folder)
    stored, values = tensors_of(folder), {}
    for layer in layers_in(originals := tensors_of(source)):
        parts, shape = parts_of(stored, layer), originals[f"{layer}.weight"].shape
        kind, more = FP8QTensor, {}
        if "weight_scale_2" in parts:
            kind = NVFP4QTensor
            more = {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}}
        packed = kind(shape, torch.float32, parts["weight"])
        values[f"{layer}.weight"] = packed.dequantize(scale=parts["weight_scale"], **more)
    return values


def as_gpt_oss(_, source, folder):
    """Rounded by Model Optimizer, and unpacked by transformers."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, values = tensors_of(source), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = tensors.pop(name).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(weight, block_size=32)
        blocks = tensors[f"{name}_blocks"] = packed._quantized_data.view(*weight.shape[:2], -1, 16)
        scales = tensors[f"{name}_scales"] = scales.view(blocks.shape[:-1])
        values[name] = convert_moe_packed_tensors(blocks, scales)
    save(source, folder, tensors, transformers.Mxfp4Config().to_dict())
    return values


ACT_ORDER = {"bits": 4, "group_size": 32, "desc_act": True}
CASES = {
    **{
        f"compressed-tensors {scheme} {kind}": (kind, partial(by_llmcompressor, scheme))
        for kind, schemes in {
            "qwen3": "W4A16 W4A16_ASYM W8A16 W8A8 FP8_DYNAMIC FP8_BLOCK MXFP8A16 MXFP4A16 NVFP4A16",
            "moe": "W4A16 FP8_BLOCK NVFP4A16",
        }.items()
        for scheme in schemes.split()
    },
    "GPTQ 4 bits": ("qwen3", partial(by_gptqmodel, {"bits": 4, "group_size": 128})),
    "GPTQ 8 bits": ("qwen3", partial(by_gptqmodel, {"bits": 8, "group_size": -1, "sym": False})),
    "GPTQ act-order": ("qwen3", partial(by_gptqmodel, ACT_ORDER | {"sym": False})),
    "GPTQ v2 moe": ("moe", partial(by_gptqmodel, ACT_ORDER | {"format": "gptq_v2"})),
    "AWQ": ("qwen3", partial(by_autoawq, 128)),
    "AWQ moe": ("moe", partial(by_autoawq, 64)),
    "block FP8": ("qwen3", partial(by_transformers, "float")),
    "block FP8 moe": ("moe", partial(by_transformers, "ue8m0")),
    "Model Optimizer NVFP4": ("qwen3", partial(by_modelopt, "W4A16_NVFP4_CFG")),
    "Model Optimizer FP8": ("qwen3", partial(by_modelopt, "FP8_DEFAULT_CFG")),
    "MXFP4 gpt-oss": ("gpt-oss", partial(as_gpt_oss, None)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_has_its_librarys_values(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # some write logs there
    kind, quantise = CASES[case]
    source, folder = (
        Path(seeded.write(kind, tmp_path / "source", **SHAPES[kind])),
        tmp_path / "made",
    )
    values = quantise(source, folder)
    method = method_of(config_of(folder)["quantization_config"])
    stored, cpu = Stored(map(str, folder.glob("*.safetensors")), method, case), torch.device("cpu")
    assert values.keys() == set(filter(stored.is_packed, stored.parts))
    whole = {name: stored.read(name, cpu) for name in stored.parts}
    for name, expected in values.items():
        found = whole[name].unpack()
        whole[name] = found = found.mT if kind == "gpt-oss" else found
        # A global scale is applied in another order, and so may round the other way.
        rounding = 2 * torch.finfo(expected.dtype).eps if "NVFP4" in case else 0
        torch.testing.assert_close(found.to(expected.dtype), expected, rtol=rounding, atol=0)

    save(source, tmp_path / "unpacked", whole, None)
    read = transformers.AutoModelForCausalLM.from_pretrained
    ids = tokens(12)
    expected = read(tmp_path / "unpacked", dtype=torch.float32)(torch.tensor([ids])).logits
    runner = load_model(Config(model=str(folder), device="cpu", dtype="float32"))
    assert isinstance(runner, Runner)
    np.testing.assert_allclose(run(runner, Feed(0, ids, 4)), expected[0, -4:].detach(), atol=2e-4)


@pytest.mark.parametrize(("scheme", "is_fast"), [("W4A16_ASYM", True), ("W3A16", False)])
def test_a_trained_model_gives_the_logits_of_transformers_and_the_library(
    scheme, is_fast, tmp_path
):
    """What the fast path does not read still runs, through the library."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    source = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    groups = preset_name_to_scheme(scheme, ["Linear"])
    groups.weights.group_size = 64  # its width is 576
    model_free_ptq(source, str(tmp_path), groups, ignore=["lm_head", "re:.*embed.*"], device="cpu")
    ids = load_tokenizer(tmp_path).encode("The capital of France is Paris, and that of Italy is")
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = original(torch.tensor([ids])).logits[0, -4:].detach()
    model = load_model(Config(model=str(tmp_path), device="cpu", context=64))
    assert isinstance(model, Runner) == is_fast
    np.testing.assert_allclose(run(model, Feed(0, ids, 4)), expected, atol=2e-3)
