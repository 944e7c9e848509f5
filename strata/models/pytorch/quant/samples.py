"""Seeded matrices in the layout of each format, for trying kernels with no checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strata.models.pytorch.quant.layouts import GRID_WIDTH, Packed, pack

_HALF, _SIGNED, _UNSIGNED = torch.float16, torch.int8, torch.uint8
_USUAL: dict[str, Any] = {"values": "integer", "group": 32, "scales": _HALF, "zero": 0}
_TWO_LEVELS: dict[str, Any] = {"block": 256, "mins": True, "scales": _UNSIGNED}

FORMATS: dict[str, dict[str, Any]] = {
    "Q8_0": {"bits": 8, "zero": 128},
    "Q4_0": {"bits": 4, "zero": 8},
    "Q5_0": {"bits": 5, "zero": 16},
    "Q2_K": {"bits": 2, "group": 16, "small_scales": True, **_TWO_LEVELS},
    "Q3_K": {"bits": 3, "group": 16, "zero": 4, "scales": _SIGNED, "block": 256},
    "Q4_K": {"bits": 4, **_TWO_LEVELS},
    "Q5_K": {"bits": 5, **_TWO_LEVELS},
    "Q6_K": {"bits": 6, "group": 16, "zero": 32, "scales": _SIGNED, "block": 256},
    "IQ3_XXS": {"bits": 8, "values": "grid", "scales": _UNSIGNED, "block": 256},
    "IQ3_S": {"bits": 9, "values": "grid", "scales": _UNSIGNED, "block": 256},
    "IQ4_NL": {"bits": 4, "values": "table"},
    "IQ4_XS": {"bits": 4, "values": "table", "scales": _SIGNED, "block": 256},
    "MXFP4": {"bits": 4, "values": "e2m1", "scales": torch.float8_e8m0fnu},
    "NVFP4": {"bits": 4, "values": "e2m1", "group": 16, "scales": torch.float8_e4m3fn, "block": 0},
    "FP8": {"bits": 8, "values": "e4m3", "group": 128, "scales": torch.float32},
    "AWQ": {"bits": 4, "group": 128, "zero": None},
    "GPTQ, act-order": {"bits": 4, "group": 64, "zero": None, "columns": True},
    "W8A16": {"bits": 8, "group": 0, "zero": 128, "scales": torch.bfloat16},
}
"""A group or block of 0 is a whole row, and a zero of None is each group's own."""


def seeded(
    name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Packed:
    return pack(**terms(name, shape, device), dtype=dtype)


def terms(name: str, shape: Sequence[int], device: torch.device | str = "cpu") -> dict[str, Any]:
    """The arguments of `pack`, for weights of about the size that keeps a row's length."""
    given = _USUAL | FORMATS[name]
    *lead, inputs = shape
    bits, values = given["bits"], given["values"]
    generator = torch.Generator(device).manual_seed(sum(shape))

    def draw(low: int, high: int, sharing: int, dtype: torch.dtype = _UNSIGNED) -> Tensor:
        size = *lead, -(-inputs // (sharing or inputs))
        return torch.randint(low, high, size, generator=generator, dtype=dtype, device=device)

    spread = {"integer": 2**bits / 3, "e2m1": 3, "e4m3": 100, "table": 70, "grid": 35}[values]
    step, group = inputs**-0.5 / spread, given["group"]
    passed = "bits", "values", "zero", "small_scales"
    found: dict[str, Any] = {key: given[key] for key in passed if key in given}
    if values == "grid":
        found |= {"codes": draw(0, 2**bits, GRID_WIDTH, torch.int16), "signs": draw(0, 2, 1)}
        found["table"] = [(n * n // 3 + n) % 63 for n in range(GRID_WIDTH << bits)]
    else:
        found["codes"] = draw(0, 2**bits, 1)
    if values == "table":
        found["table"] = [n * abs(n) + 7 * n + 1 for n in range(-8, 8)]
    if values == "e4m3":
        found["codes"] -= (found["codes"] & 127) // 127  # which would be NaN
    if given["zero"] is None:
        found["zero"] = draw(2**bits // 4, 2**bits * 3 // 4, group)
    if "block" in given:
        most = 16 if "small_scales" in given else 64
        least = -most if given["scales"] == _SIGNED else 0
        found["scales"] = draw(least, most, group, _SIGNED).to(given["scales"])
        found["block_scales"] = (draw(64, 192, given["block"]) * (step / 64 / most)).half()
        if "mins" in given:
            found["mins"] = draw(0, most, group)
            found["block_mins"] = found["block_scales"].flip(-1) * (2**bits - 1) / 2
    else:
        found["scales"] = (draw(64, 192, group) * (step / 128)).to(given["scales"])
    if "columns" in given:
        noise = torch.rand(*lead[:-1], inputs, generator=generator, device=device)
        found["columns"] = noise.argsort()
    return found | {"group": group or None}
