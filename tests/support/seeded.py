"""Model folders with seeded weights, a byte-level tokenizer and a chat template. No network.

`python -m tests.support.seeded qwen3-0.6b FOLDER` writes one at a real model's shape.
"""

# ruff: noqa: C408  (configs read best as the keywords that they are)

import atexit
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from strata.models.pytorch import fallback

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END_OF_TURN = CONTROLS.index("<|im_end|>")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TINY = dict(
    vocab_size=515,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=4,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=2048,
    initializer_range=0.1,
)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_SHARED = dict(_EXPERTS, shared_expert_intermediate_size=48)
_HYBRID = dict(
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=24,
)
_SLIDING = dict(sliding_window=12, layer_types=["sliding_attention", "full_attention"] * 2)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=512)
_FOUR_HEADS = dict(_TINY, num_attention_heads=4)
_GEMMA4 = dict(
    global_head_dim=32,
    attention_k_eq_v=True,
    num_kv_shared_layers=2,
    vocab_size_per_layer_input=515,
    hidden_size_per_layer_input=8,
)
_LATENT = dict(
    {name: value for name, value in _FOUR_HEADS.items() if name != "head_dim"},
    num_key_value_heads=4,
    q_lora_rank=24,
    kv_lora_rank=32,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=12,
    first_k_dense_replace=1,
    n_routed_experts=8,
    n_group=4,
    topk_group=2,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
)
_MAMBA2 = dict(
    layer_types=["linear_attention", "full_attention"] * 2,
    num_local_experts=4,
    shared_intermediate_size=48,
    mamba_n_heads=4,
    mamba_n_groups=2,
    mamba_d_state=16,
    mamba_chunk_size=16,
    residual_multiplier=0.5,
    logits_scaling=2.0,
)
_LOCAL = dict(
    vocab_size=515,
    hidden_size=64,
    num_layers=2,
    num_heads=4,
    attention_types=[[["global", "local"], 1]],
    window_size=12,
    initializer_range=0.1,
)
_QWEN3 = dict(vocab_size=151936, num_key_value_heads=8, head_dim=128, max_position_embeddings=40960)

FAST = {
    "llama": ("llama", dict(_TINY, num_attention_heads=4, tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(_TINY, rope_parameters=_YARN)),
    "sliding": ("mistral", dict(_TINY, sliding_window=12)),
    "moe": ("qwen3_moe", _TINY | _EXPERTS),
    "hybrid": ("qwen3_next", _TINY | _SHARED | _HYBRID),
    "qwen3.5": ("qwen3_5_text", _TINY | _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", _TINY | _SHARED | _HYBRID),
    "qwen2": ("qwen2", dict(_TINY | _SLIDING, use_sliding_window=True)),
    "qwen2-moe": ("qwen2_moe", dict(_TINY | _SHARED | _SLIDING, use_sliding_window=True)),
    "mixtral": ("mixtral", dict(_TINY, num_local_experts=4)),
    "gemma2": ("gemma2", dict(_FOUR_HEADS | _SLIDING, attn_logit_softcapping=1.0)),
    "gemma3": ("gemma3_text", _FOUR_HEADS | _SLIDING),
    "gemma4": ("gemma4_text", _FOUR_HEADS | _SLIDING | _GEMMA4),
    "gpt-oss": (
        "gpt_oss",
        dict(_FOUR_HEADS | _SLIDING, num_local_experts=4, num_experts_per_tok=2),
    ),
    "mla": ("deepseek_v3", _LATENT),
    "mamba2": ("granitemoehybrid", _FOUR_HEADS | _MAMBA2),
    "lfm2": ("lfm2", dict(_FOUR_HEADS, layer_types=["conv", "full_attention"] * 2)),
}
FALLBACK = {
    "bloom": ("bloom", dict(vocab_size=515, hidden_size=64, n_head=4, initializer_range=0.1)),
    "gpt-neo": ("gpt_neo", _LOCAL),
    "mamba": ("mamba", dict(vocab_size=515, hidden_size=32, num_hidden_layers=2)),
}
# Made of the same parts as those above. They are here for their MTP heads.
GLM = {
    "glm4-moe": (
        "glm4_moe",
        dict(
            _FOUR_HEADS,
            n_routed_experts=8,
            num_experts_per_tok=3,
            moe_intermediate_size=32,
            attention_bias=True,
            use_qk_norm=True,
        ),
    ),
    "glm4-moe-lite": ("glm4_moe_lite", dict(_LATENT, n_group=1, topk_group=1)),
}
REAL_SHAPES = {
    "qwen3-0.6b": (
        "qwen3",
        dict(
            _QWEN3,
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=28,
            num_attention_heads=16,
            tie_word_embeddings=True,
        ),
    ),
    "qwen3-8b": (
        "qwen3",
        dict(
            _QWEN3,
            hidden_size=4096,
            intermediate_size=12288,
            num_hidden_layers=36,
            num_attention_heads=32,
        ),
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        dict(_QWEN3, num_hidden_layers=48, num_key_value_heads=4, norm_topk_prob=True),
    ),
    "granite-8b": (
        "granite",
        dict(
            vocab_size=100352,
            intermediate_size=12800,
            num_hidden_layers=40,
            num_key_value_heads=8,
            max_position_embeddings=131072,
            tie_word_embeddings=True,
            embedding_multiplier=12.0,
            attention_multiplier=1 / 128,
            residual_multiplier=0.22,
            logits_scaling=16.0,
        ),
    ),
    "gemma3-12b": (
        "gemma3_text",
        dict(
            hidden_size=3840,
            intermediate_size=15360,
            num_hidden_layers=48,
            num_attention_heads=16,
            num_key_value_heads=8,
            sliding_window=1024,
        ),
    ),
    "glm-4.7-flash": ("glm4_moe_lite", {}),  # transformers' defaults are that model's
    "qwen3.5-27b": (
        "qwen3_5_text",
        dict(
            vocab_size=248320,
            hidden_size=5120,
            intermediate_size=17408,
            num_hidden_layers=64,
            num_attention_heads=24,
            num_key_value_heads=4,
            head_dim=256,
            linear_num_key_heads=16,
            linear_num_value_heads=48,
            max_position_embeddings=262144,
        ),
    ),
}


def config_of(kind, **changes):
    model_type, fields = (FAST | FALLBACK | GLM | REAL_SHAPES)[kind]
    tokens = dict(bos_token_id=1, eos_token_id=END_OF_TURN, pad_token_id=0)
    return transformers.AutoConfig.for_model(model_type, **fields | tokens | changes)


def build(kind, *, seed=0, dtype=torch.float32, device="cpu", **changes):
    """A transformers model; `changes` override its config."""
    config = config_of(kind, **changes)
    with torch.random.fork_rng([device] if device != "cpu" else []), torch.device(device):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, weight in model.requires_grad_(False).named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-4, -1)  # a slow decay, so that old state matters
            elif weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.1)  # norms and biases start uniform
            else:
                weight.copy_(weight.to(dtype))  # as a file holds a router that is widened at load
    return model.eval()


def write(kind, path, **options):
    """Save `build(kind, **options)` with a tokenizer in `path`, and return the path as text."""
    model = build(kind, **options)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(path)
    write_tokenizer(model.config.vocab_size, path)
    return str(path)


@functools.cache
def folder(kind="llama", **options):
    """A temporary folder, written once in a process."""
    path = tempfile.mkdtemp(prefix=f"strata-{kind}-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return write(kind, path, **options)


def write_tokenizer(size, path):
    """Text encodes to one token a byte. The other ids decode to words, so any reply is text."""
    pieces = [*CONTROLS, *MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġw{number}" for number in range(len(pieces), size)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(CONTROLS)
    core.add_tokens(MARKERS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(path)


def poison(model, slot=0, *, position=0, recurrent=False, stage=0):
    """Write real NaN into a slot: into one position's values, or into its recurrent state.

    The position is looked up in the block table of the slot's last pass.
    """
    if isinstance(model, fallback.Fallback):
        with model.stream.entered():
            for part in fallback.tensors_of(model.held[slot].cache):
                if part.is_floating_point():
                    part.fill_(torch.nan)
        return
    part = model.parts[stage]
    with part.stream.entered():
        if recurrent:
            assert model.marks[slot].length, "an empty slot has no recurrent state of its own"
            ahead = [
                span for each in model.open if each.logits is not None for span in each.work.spans
            ]
            stored = [span.keeping(1) for span in ahead if span.feed.slot == slot]
            for mark in model.marks[slot], *stored:  # a look-ahead has read the first already
                part.site.recurrent[0].state(mark)[0].fill_(torch.nan)
        else:
            kv = next(iter(part.site.attentions.values())).kv
            page, row = divmod(position, model.page_tokens)
            line = int(kv.store.tables[slot, page]) * model.page_tokens + row
            (kv.data if kv.scales is None else kv.scales)[kv.planes // 2 :, line] = torch.nan


def is_recurrent(model):
    return any(stage.site.recurrent for stage in getattr(model, "parts", ()))


if __name__ == "__main__":
    where = "cuda" if torch.cuda.is_available() else "cpu"
    write(sys.argv[1], Path(sys.argv[2]), dtype=torch.bfloat16, device=where)
