"""Which models take the fast path, and that one which it would get wrong does not."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.qwen3_next import modeling_qwen3_next

from strata import LLM, Sampling
from strata.config import Config
from strata.errors import ModelError
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import assembly, loading, parity, survey, twin
from strata.models.pytorch.fallback import Fallback
from strata.models.pytorch.ops import plain
from strata.models.pytorch.runner import Runner
from strata.models.pytorch.structure import NotFast
from strata.models.pytorch.swaps import rowwise
from tests.support import architectures, seeded
from tests.support.contract import run, tokens

PROMISED = [
    *("gemma3_text", "gemma4_text", "glm4", "glm4_moe", "glm4_moe_lite", "gpt_oss", "deepseek_v3"),
    *("granite", "granitemoehybrid", "phi3", "ministral3", "olmo", "olmo2", "olmo3", "smollm3"),
    *("lfm2", "nemotron_h"),
]
MULTIMODAL = ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
IDS = tokens(60)


def load(folder, **options):
    return load_model(Config(model=str(folder), device="cpu", **options))


def decoded(model):
    run(model, Feed(0, IDS[:10], 0))
    run(model, Feed(0, IDS[10:56], 0))
    return run(model, Feed(0, IDS[56:], 4))


def expected(original):
    return original(torch.tensor([IDS]), use_cache=False).logits[0, -4:].numpy()


@pytest.mark.parametrize("model_type", PROMISED + MULTIMODAL)
def test_it_matches_transformers_on_the_fast_path(model_type):
    assert architectures.examine(model_type) == ("fast", "")


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("llama4_text", "it has chunked_attention layers"),
        ("bloom", "it counts positions by itself"),
        ("gpt_neo", "it relates tokens outside transformers' attention interface"),
        ("jamba", "logits differ from transformers'"),
        ("roberta", "logits differ from transformers'"),
        ("jetmoe", "JetMoeTopKGating cannot run on packed tokens"),
    ],
)
def test_it_matches_transformers_on_the_fallback_and_says_why(model_type, reason):
    kind, detail = architectures.examine(model_type)
    assert kind == "fallback"
    assert reason in detail


def test_a_model_that_wants_a_cache_of_its_own_class(tmp_path, monkeypatch):
    shape = {"vocab_size": 515, "hidden_size": 128, "num_hidden_layers": 1, "num_heads": 2}
    monkeypatch.setitem(seeded.FALLBACK, "xlstm", ("xlstm", shape))
    found = decoded(load(seeded.write("xlstm", tmp_path), context=128))
    np.testing.assert_allclose(found, expected(seeded.build("xlstm")), atol=2e-3)


def test_an_encoder_is_refused(tmp_path):
    config = transformers.AutoConfig.for_model("roformer", num_hidden_layers=2, is_decoder=False)
    twin.build(config).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="cannot continue a text from its cache"):
        load(tmp_path)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(parity, "_passed", {})


def test_a_long_window_that_the_fast_path_misses_is_found_at_load(unchecked, monkeypatch, caplog):
    real = survey.AttentionShape
    monkeypatch.setattr(survey, "AttentionShape", lambda **shape: real(**shape | {"window": None}))
    assert isinstance(load(seeded.folder("sliding", sliding_window=1024)), Fallback)
    assert "logits differ from transformers'" in caplog.text


@pytest.mark.parametrize("shape", ["granite-8b", "gemma3-12b"])
def test_a_fault_in_one_layer_of_a_deep_model_is_found(shape, unchecked, monkeypatch):
    def forgetful(name, self_shape):
        return self_shape._replace(window=3) if name.endswith(".29.self_attn") else self_shape

    real = assembly.Site.attention
    monkeypatch.setattr(
        assembly.Site, "attention", lambda site, name, it: real(site, name, forgetful(name, it))
    )
    config = seeded.config_of(shape)
    with pytest.raises(NotFast, match="logits differ"):
        parity.verified_fusions(config, [config.num_hidden_layers])


def test_a_wrong_fusion_is_dropped_alone(unchecked, monkeypatch):
    monkeypatch.setattr(plain, "ACTIVATIONS", {"silu": torch.tanh})
    model = load(seeded.folder("llama"))
    assert model.parts[0].site.choices == set(assembly.FUSIONS) - {"mlp"}
    np.testing.assert_allclose(decoded(model), expected(seeded.build("llama")), atol=2e-4)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_a_router_multiplies_in_the_models_type_unless_that_would_round_it(stored):
    model = seeded.build("mla", dtype=torch.bfloat16)
    (name, router), *_ = (pair for pair in model.named_modules() if pair[0].endswith(".gate"))
    weight = torch.randn(router.weight.shape).to(stored).float()
    router.weight = torch.nn.Parameter(weight, requires_grad=False)
    assert rowwise.router(router, types.SimpleNamespace(dtype=torch.bfloat16)), name
    assert router.weight.dtype == stored and router.weight.float().equal(weight)


def test_a_step_that_no_short_text_shows_keeps_its_module_unfused(tmp_path, unchecked, monkeypatch):
    """Ministral 3 scales queries past a length. Here the twin is kept from reaching that length."""
    monkeypatch.setattr(twin, "_MOST", {k: v for k, v in twin._MOST.items() if "original" not in k})
    rotary = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 1.0}
    shape = seeded.FAST["llama"][1] | {
        "rope_parameters": rotary | {"original_max_position_embeddings": 32}
    }
    monkeypatch.setitem(seeded.FAST, "late", ("ministral3", shape))
    model = load(seeded.write("late", tmp_path))
    assert isinstance(model, Runner)
    np.testing.assert_allclose(decoded(model), expected(seeded.build("late")), atol=2e-4)


def test_a_package_of_gpu_kernels_is_not_called_on_the_cpu(unchecked, monkeypatch):
    """transformers 5.17 calls FLA, causal-conv1d and mamba-ssm wherever they are installed."""

    def kernel(*_):
        raise RuntimeError("expected a CUDA tensor")

    wanted = expected(seeded.build("hybrid"))
    monkeypatch.setitem(sys.modules, "gpu_only", types.SimpleNamespace(rule=kernel))
    prefer_it = hub_kernels.use_kernel_func_from_hub_with_fallback("rule", "gpu_only")
    for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
        own = getattr(modeling_qwen3_next, name)
        monkeypatch.setattr(modeling_qwen3_next, name, prefer_it(own))
    model = load(seeded.folder("hybrid"))
    assert isinstance(model, Runner)
    np.testing.assert_allclose(decoded(model), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "fields"), [("llama", {"vocab_size": 12}), ("llava_onevision1_5", {})]
)
def test_a_tiny_vocabulary_or_a_tower_of_the_texts_width_has_a_twin(model_type, fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("a later transformers has it")
    config = transformers.AutoConfig.for_model(model_type, **fields)
    assert parity.verified_fusions(config, [config.get_text_config().num_hidden_layers])


def test_a_twin_that_fails_in_transformers_leads_to_the_fallback(unchecked, monkeypatch, caplog):
    monkeypatch.setattr(parity, "_LENGTH", 0)
    assert isinstance(load(seeded.folder("llama")), Fallback)
    assert "its small twin fails in transformers" in caplog.text


def test_a_multimodal_checkpoint_needs_only_the_weights_of_its_text_model(tmp_path):
    original = architectures.small_model("mistral3")
    original.save_pretrained(tmp_path)  # a twin has no towers
    ids = list(range(20, 30))
    found = run(load(tmp_path, context=128), Feed(0, ids, 1))
    np.testing.assert_allclose(found, original(torch.tensor([ids])).logits[0, -1:], atol=2e-4)


def test_dynamic_rotary_embeddings_take_the_fast_path(tmp_path):
    changes = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    model = load(seeded.write("llama", tmp_path, **changes))
    assert isinstance(model, Runner)
    np.testing.assert_allclose(
        decoded(model), expected(seeded.build("llama", **changes)), atol=2e-4
    )


@pytest.mark.parametrize("path", [Runner, Fallback])
def test_longrope_keeps_the_factors_of_its_context_so_cached_keys_stay_right(
    path, tmp_path, monkeypatch
):
    def refuse(_):
        raise NotFast("the test says so")

    if path is Fallback:
        monkeypatch.setattr(loading, "Survey", refuse)

    def rotary(limit):
        factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + n for n in range(8)]}
        limits = {"original_max_position_embeddings": limit, "factor": 2048 / limit}
        return {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4} | factors | limits}

    # The first chunk ends below the limit, and the text above it.
    crossing = load(seeded.write("llama", tmp_path / "32", **rotary(32)))
    assert isinstance(crossing, path)
    whole = expected(seeded.build("llama", **rotary(32)))
    np.testing.assert_allclose(decoded(crossing), whole, atol=2e-4)
    folder = seeded.write("llama", tmp_path / "64", **rotary(64))
    short, long = load(folder, context=64), load(folder, context=128)
    whole = expected(seeded.build("llama", **rotary(64)))
    np.testing.assert_allclose(decoded(short), whole, atol=2e-4)
    assert short.arithmetic != long.arithmetic  # so neither reads the other's pages from disk


def test_mla_caches_its_latent_and_a_sharing_layer_nothing():
    latent, sharing = load(seeded.folder("mla")), load(seeded.folder("gemma4"), context=128)
    assert latent.page_bytes == latent.page_tokens * 4 * (32 + 8) * 4
    assert sharing.page_bytes == sharing.page_tokens * 2 * 2 * (16 + 32) * 4


def test_a_split_between_layers_that_share_keys_takes_the_fallback():
    model = load_model(Config(model=seeded.folder("gemma4"), layer_split="cpu,cpu"))
    assert isinstance(model, Fallback)


def test_a_checkpoint_from_training_that_asks_for_its_routers_logits(tmp_path):
    model = load(seeded.write("moe", tmp_path, output_router_logits=True))
    assert isinstance(model, Runner)
    np.testing.assert_allclose(decoded(model), expected(seeded.build("moe")), atol=2e-4)


@pytest.mark.parametrize("kind", ["gemma4", "mla", "hybrid"])
def test_joined_weights_are_freed_at_once_and_the_rest_on_closing(kind, monkeypatch):
    watched, real = {}, assembly.assemble_plain

    def watching(model, *arguments):
        watched.update({name: weakref.ref(weight) for name, weight in model.named_parameters()})
        return real(model, *arguments)

    monkeypatch.setattr(assembly, "assemble_plain", watching)
    gc.disable()
    try:
        model = load(seeded.folder(kind))
        joined = [name for name in watched if name.endswith(("up_proj.weight", "k_proj.weight"))]
        assert joined
        assert [name for name in joined if watched[name]() is not None] == []
        model.close()
        assert [name for name, weight in watched.items() if weight() is not None] == []
    finally:
        gc.enable()


@pytest.mark.slow
def test_granite_gives_transformers_greedy_reply_on_the_fast_path(caplog):
    name = "ibm-granite/granite-4.0-350m"
    messages = [{"role": "user", "content": "Write a Python function that reverses a string."}]
    with LLM(name, device="cpu") as llm:
        reply = llm.chat(messages, Sampling(temperature=0), max_tokens=64)
    assert "transformers' own cache" not in caplog.text
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = original.generate(**prompt, do_sample=False, max_new_tokens=64)[0]
    assert len(reply.text) > 100
    assert reply.text == tokenizer.decode(
        ids[prompt.input_ids.shape[1] :], skip_special_tokens=True
    )
