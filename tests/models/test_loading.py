"""What users hand the loader: names, folders, devices and number types, good and bad."""

import json
import logging
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from strata.config import Config
from strata.errors import InputError, ModelError, OutOfMemoryError
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import assembly
from tests.support import seeded
from tests.support.contract import begin, run, tokens

IDS = tokens(20)


def load(model=None, **options):
    return load_model(
        Config.resolve(model=str(model or seeded.folder()), **{"device": "cpu"} | options)
    )


def assert_matches(model, original, tolerance=1e-4):
    expected = original(torch.tensor([IDS])).logits[0, -4:].detach().float().numpy()
    run(model, Feed(0, IDS[:16], 0))
    np.testing.assert_allclose(run(model, Feed(0, IDS[16:], 4)), expected, atol=tolerance)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(seeded.folder(), tmp_path / "my modèle"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "no device 'tpu'; PyTorch sees cpu"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"dtype": "int8"}, "dtype must be auto, float32"),
        ({"context": 4096}, "more than this model's 2048"),
        ({"context": 0}, "context must be a whole number"),
        ({"gpu_layers": 3}, "--gpu-layers is for GGUF files"),
        ({"layer_split": "cpu,cpu"}, "not both"),
        ({"device": None, "layer_split": "cpu,cuda:99"}, "no device 'cuda:99'"),
        ({"device": None, "layer_split": "cpu,"}, "such as cuda:0=20,cpu"),
        ({"device": None, "layer_split": "cpu=0,cpu"}, "'cpu=0' is not one"),
        ({"device": None, "layer_split": "cpu=1,cpu=2"}, "places 3 layers; the model has 4"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        load(**options)


def test_a_model_too_large_is_refused_before_its_weights_are_read(copy):
    edit_config(copy, intermediate_size=2**36)
    with pytest.raises(OutOfMemoryError, match=r"needs .* GiB on cpu, which has .*--layer-split"):
        load(copy)


def test_a_path_that_is_no_model(tmp_path):
    with pytest.raises(ModelError, match="there is no model at"):
        load(tmp_path / "absent")
    with pytest.raises(ModelError, match=r"no config\.json"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:300])
    with pytest.raises(ModelError, match="cannot load"):
        load(copy)


def test_missing_weights_are_not_made_up(copy):
    weights = load_file(copy / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, copy / "other")
    (copy / "other").replace(copy / "model.safetensors")
    with pytest.raises(ModelError, match=r"such as model\.layers\.1\.mlp\.up_proj"):
        load(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 80}, "of another shape"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"model_type": "vit"}, "not a language model"),
        ({"num_hidden_layers": 0}, "describes no layers"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "(?i)gptq|optimum"),
    ],
)
def test_a_config_that_cannot_run(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(ModelError, match=message):
        load(copy)


def test_remote_code_runs_only_when_asked_for(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    ran = tmp_path / "ran"
    (copy / "own.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    edit_config(copy, model_type="own", auto_map=classes)
    with pytest.raises(ModelError, match="--trust-remote-code"):
        load(copy)
    assert not ran.exists()
    assert_matches(load(copy, trust_remote_code=True), seeded.build("llama"))
    assert ran.exists()


def test_the_fallback_says_so_once_and_the_fast_path_says_nothing(caplog):
    with caplog.at_level(logging.WARNING, "strata"):
        assert_matches(load(), seeded.build("llama"))
        assert_matches(load(seeded.folder("bloom")), seeded.build("bloom"))
    (record,) = (record for record in caplog.records if record.name.startswith("strata"))
    assert "because it counts positions by itself" in record.getMessage()


@pytest.mark.parametrize("kind", ["llama", "qwen3.5"])
def test_bfloat16_logits_reach_the_kernels_as_they_are(kind):
    handed = []
    begun = begin(load(seeded.folder(kind), dtype="bfloat16"), [Feed(0, IDS, 2)])
    logits = begun.finish(lambda logits, stream: handed.append(logits))
    assert handed[0] is logits
    assert (logits.dtype, logits.shape) == (torch.bfloat16, (2, 515))
    expected = seeded.build(kind)(torch.tensor([IDS])).logits[0, -2:]
    assert (logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_layers_weights_are_freed_before_the_next_layer_is_joined(kind, monkeypatch):
    folder, swap, originals, alive = seeded.folder(kind), assembly._swap, [], []
    load(folder)  # its twin is checked only once

    def noting(module, prefix, *others):
        if re.fullmatch(r"model\.layers\.\d+\.", prefix):
            alive.append(sum(each() is not None for each in originals))
            joined = (w for name, w in module.named_parameters() if name.endswith("up_proj.weight"))
            originals.extend(map(weakref.ref, joined))
        swap(module, prefix, *others)

    monkeypatch.setattr(assembly, "_swap", noting)
    load(folder)
    assert len(originals) > 1 and alive == [0] * len(alive)


def test_a_pass_that_runs_out_of_memory_changes_nothing():
    model = load(seeded.folder("hybrid"))
    with pytest.raises(OutOfMemoryError, match="--context"):
        begin(model, [Feed(0, IDS, 1)]).finish(lambda logits, stream: torch.empty(2**50))
    assert_matches(model, seeded.build("hybrid"))


@pytest.mark.slow
def test_a_checkpoint_quantised_by_bitsandbytes(tmp_path, caplog):
    read = transformers.AutoModelForCausalLM.from_pretrained
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    whole = seeded.folder(intermediate_size=128)  # with AVX-512 BF16 it needs rows of whole blocks
    read(whole, quantization_config=four_bits, device_map="cpu").save_pretrained(tmp_path)
    model = load(tmp_path)
    assert "it is quantised" in caplog.text
    assert model.weight_bytes < load(whole).weight_bytes / 2
    assert_matches(model, read(tmp_path, device_map="cpu"), tolerance=0.05)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_config_that_asks_for_tuples(kind, tmp_path):
    edit_config(folder := Path(seeded.write(kind, tmp_path)), return_dict=False)
    assert_matches(load(folder), seeded.build(kind))


def test_a_config_that_asks_for_flash_attention(copy):
    edit_config(copy, attn_implementation="flash_attention_2")
    assert_matches(load(copy), seeded.build("llama"))


@pytest.mark.parametrize("head", ["None", "torch.nn.Sequential(self.lm_head)"])
def test_remote_code_whose_head_is_not_a_linear_layer(head, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    (copy / "headless.py").write_text(
        "import torch\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'headless'\n"
        "class Own(LlamaForCausalLM):\n    config_class = Config\n"
        f"    def get_output_embeddings(self):\n        return {head}\n"
    )
    classes = {"AutoConfig": "headless.Config", "AutoModelForCausalLM": "headless.Own"}
    edit_config(copy, model_type="headless", auto_map=classes)
    assert_matches(load(copy, trust_remote_code=True), seeded.build("llama"))
