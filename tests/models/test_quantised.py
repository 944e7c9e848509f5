"""Quantised safetensors checkpoints on the fast path, with no quantiser's package."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from strata.config import Config
from strata.errors import ModelError, OutOfMemoryError
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import loading
from strata.models.pytorch.quant.formats import method_of
from strata.models.pytorch.quant.layouts import Packed
from strata.models.pytorch.runner import Runner
from strata.models.pytorch.structure import NotFast
from tests.support import mtp, quantised, seeded
from tests.support.contract import run, tokens
from tests.support.hub import hub

IDS = tokens(80)
CASES = [(name, "gpt-oss" if name == "MXFP4" else "moe") for name in quantised.FORMATS]
UP = "model.layers.1.mlp.experts.2.up_proj"


def write(name, kind, folder):
    return quantised.write(name, seeded.folder(kind, **quantised.SHAPES[kind]), folder)


def load(folder, **options):
    return load_model(Config(model=str(folder), **{"device": "cpu", "context": 128} | options))


def logits(model):
    """Of the end of a prompt, of a window, and of single tokens."""
    feeds = [Feed(0, IDS[:70], 2), Feed(0, IDS[70:76], 6), *(Feed(0, [t], 1) for t in IDS[76:])]
    with closing(model):
        assert isinstance(model, Runner)
        return np.concatenate([run(model, feed) for feed in feeds])


def assert_matches(packed, floats, **options):
    original = transformers.AutoModelForCausalLM.from_pretrained(floats).requires_grad_(False)
    expected = original(torch.tensor([IDS])).logits[0, -12:].numpy()
    assert np.abs(logits(load(packed, **options)) - expected).max() < 1e-4 * np.abs(expected).max()


def edited(folder, tensors=None, **fields):
    """Tensors that are None are left out."""
    tensors = quantised.tensors_of(folder) | (tensors or {})
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    copy = quantised.save(folder, folder.with_name("edited"), kept)
    (copy / "config.json").write_text(json.dumps(quantised.config_of(folder) | fields))
    return copy


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_checkpoint_gives_the_logits_of_its_floats(name, kind, tmp_path, caplog):
    assert_matches(*write(name, kind, tmp_path))
    assert "is slow on the CPU" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), [*CASES, ("AWQ", "qwen3"), ("GPTQ act-order", "qwen3")])
def test_a_gpu_gives_the_cpus_logits(name, kind, tmp_path):
    packed, _ = write(name, kind, tmp_path)
    found, expected = logits(load(packed, device="cuda")), logits(load(packed))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.05  # in bfloat16 some tokens choose other experts


@pytest.mark.slow
def test_experts_that_only_the_quantiser_split(tmp_path):
    moe = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
    source = seeded.write("gemma4", tmp_path / "source", moe_intermediate_size=32, **moe)
    tensors = quantised.tensors_of(source)
    stacks = [name.removesuffix(".down_proj") for name in tensors if name.endswith(".down_proj")]
    for stem in stacks:
        gates, ups = tensors.pop(f"{stem}.gate_up_proj").chunk(2, 1)
        for part, each in ("gate", gates), ("up", ups), ("down", tensors.pop(f"{stem}.down_proj")):
            tensors |= {f"{stem}.{n}.{part}_proj.weight": w.clone() for n, w in enumerate(each)}
    split = quantised.save(source, tmp_path / "split", tensors)
    packed, floats = quantised.write("W4A16", split, tmp_path, lambda name: ".experts." in name)
    tensors = quantised.tensors_of(floats)
    for stem in stacks:
        gates, ups, tensors[f"{stem}.down_proj"] = (
            torch.stack([tensors.pop(f"{stem}.{n}.{part}_proj.weight") for n in range(3)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{stem}.gate_up_proj"] = torch.cat([gates, ups], 1)
    assert stacks
    assert_matches(packed, quantised.save(source, tmp_path / "stacked", tensors))


@pytest.mark.slow
def test_a_hybrid_in_shards_and_stages_drafts_with_its_quantised_head(tmp_path):
    source = mtp.seeded_pair("qwen3.5-moe").save(tmp_path / "source")
    packed, floats = quantised.write("FP8", source, tmp_path)
    tensors = quantised.tensors_of(packed)
    homes = {name: f"{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == shard}, packed / shard)
    (packed / "model.safetensors").rename(tmp_path / "whole")
    (packed / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    drafts = []
    for model in load(packed, device=None, layer_split="cpu,cpu"), load(floats):
        run(model, Feed(0, IDS[:20], 0))
        drafts.append(mtp.drafted_logits(model, 0, IDS[20]))
    np.testing.assert_allclose(*drafts, atol=2e-4)
    (packed / "1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"1\.safetensors is missing"):
        load(packed)


@pytest.mark.slow
def test_a_hub_name_whose_config_names_no_quantisation_works_offline_too(tmp_path):
    older = edited(write("NVFP4", "qwen3", tmp_path)[0], quantization_config=None)
    files = {file.name: file.read_bytes() for file in older.iterdir()}
    code = (
        "from strata.config import Config; from strata.models.load import load_model\n"
        "print(load_model(Config(model='some/model', device='cpu')).weight_bytes)"
    )

    def size(endpoint, offline):
        variables = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": offline}
        variables["HF_HUB_CACHE"] = str(tmp_path / "cache")
        return subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)

    with hub({"some/model": files | {"hf_quant_config.json": b"{}"}}) as endpoint:
        online, offline = int(size(endpoint, "0")), int(size(endpoint, "1"))
    assert online == offline < 1.1 * len(files["model.safetensors"])


def test_weights_are_planned_at_their_size_and_never_unpacked(tmp_path, monkeypatch):
    packed, _ = write("AWQ", "moe", tmp_path)
    size = (packed / "model.safetensors").stat().st_size
    monkeypatch.delattr(Packed, "unpack")
    monkeypatch.setattr(loading, "free_bytes", lambda _: int(size * 1.2) + 128 * 2048)
    assert size * 0.95 < load(packed).weight_bytes < size * 1.05
    monkeypatch.setattr(loading, "free_bytes", lambda _: size)
    with pytest.raises(OutOfMemoryError, match="does not fit"):
        load(packed)


def test_the_fallback_is_planned_from_the_files_too(tmp_path, monkeypatch):
    """It would fit if it had 4 bits."""
    packed, _ = write("GPTQ 8 bits", "moe", tmp_path)
    size = (packed / "model.safetensors").stat().st_size
    monkeypatch.setattr(loading, "free_bytes", lambda _: int(size * 1.1) + 128 * 2048)
    with pytest.raises(OutOfMemoryError, match="does not fit"):
        load(edited(packed, quantization_config={"quant_method": "hqq"}))


def test_a_terminal_shows_progress(tmp_path, monkeypatch, capsys):
    packed, _ = write("FP8", "qwen3", tmp_path)
    transformers.utils.logging.enable_progress_bar()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load(packed, progress=True)
    assert "Loading weights: 100%" in capsys.readouterr().err


def test_scales_are_never_dropped(tmp_path):
    packed, floats = write("FP8", "qwen3", tmp_path)
    with pytest.raises(ModelError, match="would ignore the scales of model"):
        load(edited(packed, quantization_config=None))
    packed, floats = write("NVFP4", "qwen3", tmp_path / "older")
    older = edited(packed, quantization_config=None)
    (older / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_matches(older, floats)


@pytest.mark.parametrize(
    ("name", "tensors", "fields", "cause"),
    [
        ("AWQ", {}, {"moe_intermediate_size": 64}, r"gate_up_proj is \[4, 256, 256\], not"),
        ("AWQ", {f"{UP}.scales": torch.ones(2, 5)}, {}, f"cannot read {UP}.*do not suit"),
        ("AWQ", {f"{UP}.qweight": torch.ones(256, 16)}, {}, f"cannot read {UP}.*torch.float32"),
        ("AWQ", {f"{UP}.qzeros": None}, {}, f"{UP}.weight is stored as qweight, scales"),
        ("AWQ", {"model.norm.weight": None}, {}, "lacks 1 of its tensors, such as model.norm"),
        ("AWQ", {f"{UP}.lora": torch.ones(2)}, {}, f"a tensor that is not read: {UP}.lora"),
        ("GPTQ 8 bits", {f"{UP}.g_idx": torch.zeros(7).int()}, {}, r"g_idx is \[7\]"),
        ("FP8", {f"{UP}.weight_scale_inv": None}, {}, f"lacks the scales of {UP}"),
        ("FP8", {f"{UP}.weight_scale_inv": None, f"{UP}.weight": None}, {}, "lacks some"),
        (
            "FP8",
            {f"{UP}.weight": torch.full((128, 256), torch.nan).to(torch.float8_e4m3fn)},
            {},
            f"cannot read {UP}.*holds NaN",
        ),
        ("AWQ", {}, {"quantization_config": {"quant_method": "lemur"}}, "quantised by lemur"),
    ],
)
def test_what_is_wrong_is_named(name, tensors, fields, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        load(edited(write(name, "moe", tmp_path)[0], tensors, **fields))


def test_a_truncated_file_is_named(tmp_path):
    file = write("AWQ", "qwen3", tmp_path)[0] / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated or damaged"):
        load(file.parent)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "the marlin format"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "the gemv format"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_a_variant_that_would_be_misread_is_left_to_transformers(config, cause):
    with pytest.raises(NotFast, match=cause):
        method_of(config)


@pytest.mark.slow
def test_the_fallback_still_runs_what_is_not_read(tmp_path, caplog):
    packed, floats = write("FP8", "qwen3", tmp_path)
    given = quantised.FORMATS["FP8"][1] | {"dequantize": True}
    model = load(edited(packed, quantization_config=given))
    assert "because it is quantised by fp8 with `dequantize`" in caplog.text
    np.testing.assert_allclose(run(model, Feed(0, IDS, 8)), logits(load(floats))[-8:], atol=2e-4)
