"""The quantised formats of safetensors checkpoints: from one layer's tensors to a packed matrix.

A format is known by the names of those tensors, and its sizes by their shapes. Scales for
activations and for the KV cache are passed over, since neither is rounded to the weights' format.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from strata.models.pytorch.quant import fields
from strata.models.pytorch.quant.layouts import Packed, UnfitGroups, pack
from strata.models.pytorch.structure import NotFast

Tensors: TypeAlias = Mapping[str, Tensor]

DECISIVE = ("g_idx", "weight_g_idx", "weight_shape")
"""Small tensors whose values decide a matrix's size. They are always real, and on the CPU."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs, in a word
_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_BITS = 4, 8


class Method(NamedTuple):
    """What a `quantization_config` says that the tensors do not."""

    name: str
    group: int | None
    block: tuple[int, int] | None
    lowers_zeros: bool
    """GPTQ's first format stores each zero less one."""


def method_of(config: Mapping[str, Any]) -> Method:
    """Raises `NotFast` for what the readers here would misread."""
    name = str(config.get("quant_method") or config.get("method") or "an unnamed method").lower()
    if name not in _READERS:
        raise NotFast(f"it is quantised by {name}, which the fast path does not read")
    variant = config.get("checkpoint_format") or config.get("version") or config.get("format")
    variant = str(variant or {"awq": "gemm"}.get(name, name)).lower()
    groups = (config.get("config_groups") or {}).values()
    schemes = [each["weights"] for each in groups if each.get("weights")]
    if unread := next(_unread(name, variant, config, schemes), None):
        raise NotFast(f"it is quantised by {name} with {unread}, which the fast path does not read")
    sizes = [config.get("weight_block_size"), *(each.get("block_structure") for each in schemes)]
    blocks = {(size[0], size[1]) for size in sizes if size}
    if len(blocks) > 1:
        raise NotFast(f"it is quantised by {name} in blocks of several sizes")
    return Method(name, config.get("group_size"), next(iter(blocks), None), variant == "gptq")


def _unread(
    name: str, variant: str, config: Mapping[str, Any], schemes: list[Any]
) -> Iterator[str]:
    if variant not in {"awq": ["gemm"], "gptq": ["gptq", "gptq_v2"]}.get(name, [variant]):
        yield f"the {variant} format"
    for bits in (config.get("bits"), *(scheme.get("num_bits") for scheme in schemes)):
        if bits and bits not in ((4,) if name == "awq" else _BITS):
            yield f"{bits} bits"
    for key in "transform_config", "rotation", "adapter", "moe_sparsity_config", "is_marlin_format":
        if config.get(key):
            yield f"`{key}`"
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield "sparse storage"
    if config.get("pack_dtype", "int32") != "int32":
        yield f"words of {config['pack_dtype']}"
    if config.get("dequantize"):
        yield "`dequantize`"


def reader_for(method: Method, names: frozenset[str]) -> Callable[[Tensors, Method], Packed] | None:
    """A reader raises `ValueError` for tensors that do not suit each other."""
    for read, needed, optional in _READERS[method.name]:
        if {*needed.split()} <= names <= {*needed.split(), *optional.split()}:
            return read
    return None


def _awq(given: Tensors, method: Method) -> Packed:
    def by_output(name: str) -> Tensor:
        codes = fields.from_words(_matrix(given, name, torch.int32), 4)
        return torch.unflatten(codes, 1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    scales = _floats(given, "scales").T
    return pack(by_output("qweight"), scales, bits=4, zero=by_output("qzeros"))


def _gptq(given: Tensors, method: Method) -> Packed:
    words, zeros = _matrix(given, "qweight", torch.int32), _matrix(given, "qzeros", torch.int32)
    scales = _floats(given, "scales").T
    bits = _bits(zeros.shape[1], len(scales))
    if method.lowers_zeros:  # by the word, as its writers borrow from one field for the next
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    zero = fields.from_words(zeros, bits).T[: len(scales)]
    codes = fields.from_words(words.T, bits)
    return _grouped(codes, scales, given.get("g_idx"), method.group, bits=bits, zero=zero)


def _packed_integers(given: Tensors, method: Method) -> Packed:
    words, scales = _matrix(given, "weight_packed", torch.int32), given["weight_scale"]
    outputs, inputs = given["weight_shape"].tolist()
    if outputs != len(words):
        raise ValueError(f"weight_packed has {len(words)} rows, and weight_shape says {outputs}")
    bits = _bits(words.shape[1], inputs)
    codes = fields.from_words(words, bits)[:, :inputs]
    zero: int | Tensor = 1 << bits - 1
    if "weight_zero_point" in given and given["weight_zero_point"].dtype == torch.int32:
        zero = fields.from_words(given["weight_zero_point"].T, bits).T[:outputs]
    elif "weight_zero_point" in given:
        zero = _by_row(given["weight_zero_point"].int() + zero, codes, method)[0]
    scales, group = _by_row(scales, codes, method)
    return _grouped(codes, scales, given.get("weight_g_idx"), group, bits=bits, zero=zero)


def _bytes(given: Tensors, method: Method) -> Packed:
    """FP8 or int8, with a scale for the matrix, each row, each group or each block."""
    weight = given["weight"]
    scales = given["weight_scale" if "weight_scale" in given else "weight_scale_inv"]
    scales = scales.view(_E8M0) if scales.dtype == torch.uint8 else scales
    if weight.dtype not in (_E4M3, torch.int8) or scales.ndim > weight.ndim:
        raise NotFast(f"it has quantised weights of {weight.dtype} in a form that is not read")
    codes, (scales, group) = weight.view(torch.uint8), _by_row(scales, weight, method)
    if weight.dtype == _E4M3 and "weight_zero_point" not in given:
        return pack(codes, scales, bits=8, group=group, values="e4m3")
    if weight.dtype == _E4M3:
        raise NotFast("its FP8 weights have zero points")
    zero: int | Tensor = 128
    if "weight_zero_point" in given:
        zero = _by_row(given["weight_zero_point"].int() + 128, weight, method)[0]
    return _grouped(codes ^ 128, scales, given.get("weight_g_idx"), group, bits=8, zero=zero)


def _mxfp4(given: Tensors, method: Method) -> Packed:
    if "blocks" in given:
        data, scales = given["blocks"].flatten(-2), given["scales"]
    else:
        data, scales = given["weight_packed"], given["weight_scale"]
    if scales.dtype not in (torch.uint8, _E8M0):
        raise ValueError(f"its scales are {scales.dtype}, not exponents in bytes")
    return pack(_nibbles(data), scales.view(_E8M0), bits=4, group=32, values="e2m1")


def _nvfp4(given: Tensors, method: Method) -> Packed:
    if "weight_packed" in given:
        data, whole = given["weight_packed"], 1 / given["weight_global_scale"].float()
    else:
        data, whole = given["weight"], given["weight_scale_2"]
    if whole.numel() != 1:
        raise NotFast("its NVFP4 weights have several global scales")
    scales, whole = _matrix(given, "weight_scale", _E4M3), whole.reshape(1, 1).expand(len(data), 1)
    return pack(_nibbles(data), scales, bits=4, group=16, values="e2m1", block_scales=whole)


def _nibbles(data: Tensor) -> Tensor:
    if data.dtype != torch.uint8:
        raise ValueError(f"its 4-bit floats are stored as {data.dtype}, not bytes")
    return fields.from_words(data, 4)


def _grouped(
    codes: Tensor, scales: Tensor, groups: Tensor | None, size: int | None, **terms: Any
) -> Packed:
    """`groups` gives each input's group. Inputs are sorted by it, if act-order has mixed them."""
    inputs, count = codes.shape[-1], scales.shape[-1]
    if not size or size < 0 or -(-inputs // size) != count:  # a layer may have a size of its own
        size = -(-inputs // count)
    if groups is not None and count > 1 and not (groups < 0).all():
        if groups.shape != (inputs,):
            raise ValueError(f"its g_idx is {[*groups.shape]}, for {inputs} inputs")
        ordered, columns = groups.sort(stable=True)
        if not ordered.equal(torch.arange(inputs, dtype=groups.dtype) // size):
            raise UnfitGroups("its groups differ in size")
        if not ordered.equal(groups):
            codes, terms["columns"] = codes[:, columns.to(codes.device)], columns
    return pack(codes, scales, group=size, **terms)


def _by_row(scales: Tensor, weight: Tensor, method: Method) -> tuple[Tensor, int | None]:
    """Scales for each row, and how many inputs share one if the shapes do not tell."""
    *experts, outputs, _ = weight.shape
    if scales.numel() == 1 or (experts and scales.numel() == experts[0]):
        return scales.reshape(-1, *[1] * (weight.ndim - 1)).expand(*experts, outputs, 1), None
    if scales.ndim < weight.ndim:
        return scales[..., None], None
    if scales.shape[-2] == outputs and (not method.block or method.block[0] > 1):
        return scales, None
    if not method.block or scales.shape[-2] != -(-outputs // method.block[0]):
        raise ValueError(f"scales {[*scales.shape]} do not suit weights {[*weight.shape]}")
    rows = torch.arange(outputs, device=scales.device) // method.block[0]
    data = scales.view(torch.uint8)  # not every device can index 8-bit floats
    return data.index_select(-2, rows).view(scales.dtype), method.block[1]


def _bits(words: int, count: int) -> int:
    for bits in _BITS:
        if words == -(-count * bits // 32):
            return bits
    if any(words == -(-count * bits // 32) for bits in range(1, 8)):
        raise NotFast("some of its layers are quantised to neither 4 nor 8 bits")
    raise ValueError(f"{words} words do not hold {count} numbers")


def _matrix(given: Tensors, name: str, *dtypes: torch.dtype) -> Tensor:
    tensor = given[name]
    if tensor.ndim != 2 or tensor.dtype not in dtypes:
        raise ValueError(f"its {name} is {[*tensor.shape]} of {tensor.dtype}")
    return tensor


def _floats(given: Tensors, name: str) -> Tensor:
    return _matrix(given, name, torch.float16, torch.bfloat16, torch.float32)


_EXTRAS = "weight_zero_point weight_g_idx"
# By method: each reader, the tensors that it needs, and those that it may also be given.
_READERS: dict[str, list[tuple[Callable[[Tensors, Method], Packed], str, str]]] = {
    "awq": [(_awq, "qweight qzeros scales", "")],
    "gptq": [(_gptq, "qweight qzeros scales", "g_idx")],
    "compressed-tensors": [
        (_packed_integers, "weight_packed weight_scale weight_shape", _EXTRAS),
        (_bytes, "weight weight_scale", _EXTRAS),
        (_mxfp4, "weight_packed weight_scale", ""),
        (_nvfp4, "weight_packed weight_scale weight_global_scale", ""),
    ],
    "fp8": [(_bytes, "weight weight_scale_inv", ""), (_bytes, "weight weight_scale", "")],
    "mxfp4": [(_mxfp4, "blocks scales", "")],
    "modelopt": [
        (_nvfp4, "weight weight_scale weight_scale_2", ""),
        (_bytes, "weight weight_scale", ""),
    ],
}
