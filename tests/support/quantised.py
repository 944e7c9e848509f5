"""Quantised safetensors checkpoints of random codes, written with no quantiser's package.

tests/quantisers holds the same readers against files that the formats' own libraries make.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 2}
WIDE |= {"num_attention_heads": 4, "initializer_range": 0.04}
SHAPES = {
    "qwen3": WIDE,
    "moe": WIDE | {"moe_intermediate_size": 128},
    "gpt-oss": WIDE | {"num_hidden_layers": 4, "intermediate_size": 128},
}


def tensors_of(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def save(source, folder, tensors, quantisation=None):
    """A copy of `source` with other tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    added = {"quantization_config": quantisation} if quantisation else {}
    (folder / "config.json").write_text(json.dumps(config_of(source) | added))
    return folder


def write(name, source, folder, is_wanted=lambda name: "_proj" in name):
    """Returns the quantised checkpoint, and one of the floats that it stands for."""
    make, quantisation = FORMATS[name]
    floats, packed = tensors_of(source), {}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for stored, weight in sorted(floats.items()):
            fits = weight.ndim == 3 if name == "MXFP4" else weight.ndim == 2
            if not (fits and stored.endswith(("weight", "_proj")) and is_wanted(stored)):
                packed[stored] = weight
                continue
            parts, floats[stored] = make(weight.shape, float(weight.std()))
            stem = f"{stored}_" if name == "MXFP4" else stored.removesuffix("weight")
            packed |= {stem + part: tensor for part, tensor in parts.items()}
    quantised = save(source, folder / "packed", packed, quantisation)
    return quantised, save(source, folder / "floats", floats)


def _words(codes, bits):
    """Along the last axis, from the lowest bits."""
    shifts = torch.arange(0, 32, bits)
    return (codes.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def _integers(shape, size, bits, groups):
    """Codes, zeros and scales; and the weights, where `groups` gives each input's."""
    codes, each = torch.randint(2**bits, shape), (shape[0], int(groups.max()) + 1)
    zeros = torch.randint(-1, 2, each) + 2 ** (bits - 1)
    scales = ((0.5 + torch.rand(each)) * size * 3.5 / 2**bits).half()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def _awq(shape, size):
    def words(fields):
        return _words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zeros, scales, values = _integers(shape, size, 4, torch.arange(shape[1]) // 128)
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, values


def _gptq(bits, act_order, shape, size):
    """Each layer has an order of its own, which is harder than what a quantiser makes."""
    groups = (torch.randperm if act_order else torch.arange)(shape[1]) // 32
    codes, zeros, scales, values = _integers(shape, size, bits, groups)
    parts = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - 1, bits)}
    return parts | {"scales": scales.T, "g_idx": groups.int()}, values


def _compressed(bits, group, shape, size):
    codes, zeros, scales, values = _integers(shape, size, bits, torch.arange(shape[1]) // group)
    parts = {"weight_packed": _words(codes, bits), "weight_zero_point": _words(zeros.T, bits).T}
    return parts | {"weight_scale": scales, "weight_shape": torch.tensor(shape)}, values


def _fp8(shape, size):
    codes = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand([-(-length // 128) for length in shape])) * size / 64
    spread = scales.kron(torch.ones(128, 128))[: shape[0], : shape[1]]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _floats(shape, scales):
    """Two codes of 4 bits in each byte, and their weights."""
    codes = torch.randint(16, shape)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return data, E2M1[codes] * scales.repeat_interleave(shape[-1] // scales.shape[-1], -1)


def _nvfp4(shape, size):
    scales = (64 + 128 * torch.rand(shape[0], shape[1] // 16)).to(torch.float8_e4m3fn)
    whole = torch.tensor(size / 384)
    data, values = _floats(shape, scales.float() * whole)
    parts = {"weight": data, "weight_scale": scales, "weight_scale_2": whole}
    return parts | {"input_scale": torch.tensor(0.1)}, values


def _mxfp4(shape, _):
    experts, inputs, outputs = shape
    exponents = torch.randint(120, 123, (experts, outputs, inputs // 32))
    data, values = _floats((experts, outputs, inputs), 2.0 ** (exponents - 127))
    return {"blocks": data.unflatten(-1, (-1, 16)), "scales": exponents.byte()}, values.mT


def _compressed_config(bits):
    groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": bits, "symmetric": False}}}
    fields = {"format": "pack-quantized", "config_groups": groups}
    return {"quant_method": "compressed-tensors", **fields}


_GPTQ = {"quant_method": "gptq", "group_size": 32}
FORMATS = {
    "AWQ": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}),
    "GPTQ act-order": (partial(_gptq, 4, True), _GPTQ | {"bits": 4, "desc_act": True}),
    "GPTQ 8 bits": (partial(_gptq, 8, False), _GPTQ | {"bits": 8}),
    "W4A16": (partial(_compressed, 4, 64), _compressed_config(4)),
    "W8A16": (partial(_compressed, 8, 2**20), _compressed_config(8)),
    "FP8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "NVFP4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "MXFP4": (_mxfp4, {"quant_method": "mxfp4"}),
}
