"""Models of a few seeded layers at real sizes, on which operators are tried with no download.

Between them they reach every fused operator, at head sizes from 64 to 576.
"""

from typing import Any

import torch
import transformers
from torch import nn

from strata.config import Config
from strata.models.pytorch import checkpoint, platform, trial
from strata.models.pytorch.assembly import FUSIONS, Plan, assemble_plain
from strata.models.pytorch.placement import GPU_PAGE, Placement
from strata.models.pytorch.quant import samples
from strata.models.pytorch.quant.filling import put
from strata.models.pytorch.runner import Runner
from strata.models.pytorch.state.kv import KvLayout
from strata.models.pytorch.survey import Survey

_CONTEXT = 1024
_COMMON: dict[str, Any] = {"vocab_size": 256, "hidden_size": 2048, "num_hidden_layers": 1}

SPECIMENS: dict[str, dict[str, Any]] = {
    "Llama 3.2": {
        "model_type": "llama",
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
    },
    "Qwen3 MoE": {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "intermediate_size": 8192,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "Gemma 4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "sliding_window": 128,
    },
    "GLM-4.7": {
        "model_type": "glm4_moe_lite",
        "mlp_layer_types": ["sparse"],
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 256,
    },
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 4, "intermediate_size": 256},
    "Granite 4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["linear_attention"],
        "num_local_experts": 0,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
    },
    "LFM2": {"model_type": "lfm2", "layer_types": ["conv"], "intermediate_size": 2048},
}
SPECIMENS["Qwen3.5, int8"] = SPECIMENS["Qwen3.5"] | {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
}
SPECIMENS["Qwen3 MoE, 4 bits"] = SPECIMENS["Qwen3 MoE"] | {
    "hidden_size": 512,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


def build(name: str, device: torch.device, dtype: torch.dtype) -> Runner:
    """With the plain operators, and a GPU's pages."""
    config = transformers.AutoConfig.for_model(**_COMMON | SPECIMENS[name])
    with torch.random.fork_rng([]), checkpoint.reporting(progress=False):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if "4 bits" in name:
        _quantise(model, dtype)
    layout = KvLayout(
        page_tokens=GPU_PAGE,
        max_chunk=_CONTEXT,
        open_passes=1,
        longest=_CONTEXT,
        int8="int8" in name,
    )
    placement = Placement([(device, range(config.num_hidden_layers))], _CONTEXT, _CONTEXT, layout)
    plan = Plan(Survey(model.eval().requires_grad_(False)), frozenset(FUSIONS))
    return assemble_plain(model, plan, placement, Config(slots=1))


def _quantise(model: nn.Module, dtype: torch.dtype) -> None:
    """In the two types that most GGUF files mix."""
    for name, weight in list(model.named_parameters()):
        if "proj" in name:
            path, _, attribute = name.rpartition(".")
            packed = samples.seeded("Q6_K" if "down" in name else "Q4_K", weight.shape, dtype)
            put(model.get_submodule(path), attribute, packed)


def examine(name: str, device: torch.device) -> list[trial.Finding]:
    """What a model of this shape would find at load."""
    runner = build(name, device, torch.bfloat16 if platform.has_bfloat16(device) else torch.float16)
    try:
        return trial.fuse(runner, runner.parts[0], capture=True)
    finally:
        runner.close()
