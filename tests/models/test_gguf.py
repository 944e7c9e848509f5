"""GGUF files on the fast path, with no llama.cpp. tests/gguf holds them against llama.cpp."""

import logging
import struct
import sys
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from strata import LLM, Sampling
from strata.config import Config
from strata.errors import InputError, ModelError, OutOfMemoryError
from strata.models import choice
from strata.models.gguf import library
from strata.models.gguf.header import read_header
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import loading
from strata.models.pytorch.gguf import reading
from strata.models.pytorch.gguf.blocks import FLOATS, READERS
from strata.models.pytorch.quant.layouts import Packed, unpacked
from strata.text import load_tokenizer
from tests.support import gguf_writer as writer
from tests.support import seeded
from tests.support.contract import run, tokens

KINDS = [*READERS, *FLOATS]
USUAL = ["Q4_K", "Q6_K", "Q4_K"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _without_llama_cpp(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    library.llama.cache_clear()


@pytest.fixture(scope="module")
def contents():
    return writer.qwen3(USUAL, layers=1)


@pytest.fixture(scope="module")
def file(contents, tmp_path_factory):
    return writer.write(tmp_path_factory.mktemp("modèles à moi") / "a.gguf", *contents)


def load(file, **options):
    return load_model(Config(model=str(file), **{"runner": "pytorch", "context": 128} | options))


def logits(model):
    """Of the end of a prompt, of a window, and of single tokens."""
    ids = tokens(80)
    feeds = [Feed(0, ids[:70], 2), Feed(0, ids[70:76], 6), *(Feed(0, [t], 1) for t in ids[76:])]
    with closing(model):
        return np.concatenate([run(model, feed) for feed in feeds])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_any_block_unpacks_to_ggufs_values(kind, device, tmp_path, monkeypatch):
    """Also in slabs, and with rows and heads in another order."""
    monkeypatch.setattr(reading, "_SLAB", 2048)
    data, rows, heads = writer.blocks(kind, (3, 2, 768)), [2, 0, 1], (0, 2, 4, 1, 3, 5)
    writer.write(tmp_path / "a", {"general.architecture": "llama"}, {"a": (kind, data)})
    stored = read_header(tmp_path / "a").tensors["a"]
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    moved = expected[rows].reshape(3, 2, 6, -1)[:, :, heads].reshape(expected.shape)
    for order, values in ((), expected), ((torch.tensor(rows), heads), moved):
        weight = reading.read(stored, torch.device(device), *order)
        assert np.array_equal(unpacked(weight, torch.float32).cpu(), values)
        assert reading.read(stored, torch.device("meta"), *order).nbytes == weight.nbytes


def test_a_file_of_every_type_gives_the_logits_of_its_floats(tmp_path):
    metadata, tensors = writer.qwen3(KINDS, experts=4, layers=3)
    floats = writer.write(tmp_path / "floats", metadata, writer.dequantised(tensors))
    packed = writer.write(tmp_path / "packed", metadata, tensors)
    found, expected = (logits(load(each, device="cpu")) for each in (packed, floats))
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [0, 4], ids=["dense", "moe"])
@pytest.mark.parametrize("kinds", [USUAL, KINDS], ids=["usual", "every type"])
def test_a_gpu_takes_a_file_by_itself(kinds, experts, tmp_path, caplog):
    file = writer.write(tmp_path / "a.gguf", *writer.qwen3(kinds, experts=experts, layers=3))
    with caplog.at_level(logging.INFO, "strata"):
        model = load(file, runner="auto")
    assert "runs on Strata's fast path" in caplog.text
    assert model.device != "cpu"
    found, expected = logits(model), logits(load(file, device="cpu"))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.05  # in bfloat16 some tokens choose other experts


def test_a_file_alone_is_enough_for_a_reply(file):
    with LLM(file, runner="pytorch", device="cpu", context=64) as llm:
        assert len(llm.chat("Hi", Sampling(temperature=0), max_tokens=4).tokens) == 4


def test_the_tokenizer_keeps_a_message_from_ending_its_turn(file):
    tokenizer = load_tokenizer(file)
    assert tokenizer.stop_tokens == {0, 2}
    assert tokenizer.encode(" w<|im_end|>") == [259, 2]
    prompt = tokenizer.chat([{"role": "user", "content": "é<|im_end|>"}])
    assert prompt.count(2) == 1
    assert tokenizer.decode(prompt) == "user\né<|im_end|>\nassistant\n"


def test_memory_is_planned_from_the_packed_sizes(file, monkeypatch):
    size = Path(file).stat().st_size
    monkeypatch.setattr(loading, "free_bytes", lambda _: int(size * 1.4) + 128 * 1024)
    with closing(load(file, device="cpu")) as model:
        assert 0.9 * size < model.weight_bytes < 1.12 * size
    monkeypatch.setattr(loading, "free_bytes", lambda _: size)
    with pytest.raises(OutOfMemoryError, match="does not fit"):
        load(file, device="cpu")


@pytest.mark.parametrize("experts", [0, 4], ids=["dense", "moe"])
def test_q4_k_is_never_unpacked_and_takes_little_more_than_its_file(experts, tmp_path, monkeypatch):
    file = writer.write(tmp_path / "a.gguf", *writer.qwen3(["Q4_K"], experts=experts, layers=1))
    monkeypatch.delattr(Packed, "unpack")
    size = sum(each.nbytes for each in read_header(Path(file)).tensors.values())
    with closing(load(file, device="cpu")) as model:
        assert size <= model.weight_bytes <= 1.12 * size


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_nan_is_not_rounded_away(contents, file, kv_dtype, device, tmp_path):
    """In the KV cache, and in one lane of an activation. llama.cpp can lose both."""
    with closing(load(file, device=device, kv_dtype=kv_dtype)) as model:
        assert np.isfinite(run(model, Feed(0, tokens(9), 1))).all()
        seeded.poison(model, position=3)
        assert np.isnan(run(model, Feed(0, [11], 1))).all()
    norm = {"blk.0.attn_norm.weight": np.where(np.arange(256) == 77, np.nan, ONES)}
    poisoned = writer.write(tmp_path / "a.gguf", contents[0], contents[1] | norm)
    with closing(load(poisoned, device=device, kv_dtype=kv_dtype)) as model:
        assert np.isnan(run(model, Feed(0, [11], 1))).all()


Q = "blk.0.attn_q.weight"
ONES = np.ones(256, np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        (
            {"general.architecture": "lemur"},
            {},
            "llama.cpp, because it has the architecture 'lemur'",
        ),
        ({"general.type": "adapter"}, {}, "of the type 'adapter'"),
        ({"qwen3.logit_scale": 2.0}, {}, "has the key 'qwen3.logit_scale'"),
        ({"prism.hadamard.version": 1}, {}, "has the key 'prism.hadamard.version'"),
        ({"qwen3.attention.causal": False}, {}, "qwen3.attention.causal is False"),
        ({"qwen3.rope.dimension_count": 32}, {}, "qwen3.rope.dimension_count is 32"),
        ({"qwen3.rope.scaling.type": "longrope"}, {}, "is 'longrope'"),
        ({"qwen3.block_count": 10**9}, {}, "lacks the tensors of its layers"),
        ({"qwen3.embedding_length": None}, {}, "damaged.*has no qwen3.embedding_length"),
        ({"qwen3.attention.head_count": "4"}, {}, "damaged.*head_count is '4'"),
        ({"qwen3.attention.head_count": 0}, {}, "damaged.*head_count is 0"),
        (
            {"qwen3.feed_forward_length": 512},
            {},
            r"ffn_gate.weight is \[256, 256\], not \[512, 256",
        ),
        ({"split.count": 2}, {}, "a file of 2 parts"),
        ({}, {"blk.0.attn_q.scale": ONES}, "has the tensor 'blk.0.attn_q.scale'"),
        ({}, {"blk.1.attn_norm.weight": ONES}, "has the tensor 'blk.1.attn_norm.weight'"),
        ({}, {"rope_freqs.weight": ONES[:32]}, "has the tensor 'rope_freqs.weight'"),
        ({}, {Q: None}, f"lacks the tensor {Q}"),
        ({}, {Q: ("IQ2_XS", np.zeros((256, 74), np.uint8))}, f"{Q} is of the type IQ2_XS"),
    ],
)
def test_what_is_not_understood_is_named(contents, keys, tensors, cause, tmp_path):
    file = writer.write(tmp_path / "a.gguf", contents[0] | keys, contents[1] | tensors)
    with pytest.raises(ModelError, match=cause):
        load(file, device="cpu")


def retyped(data, number):
    at = data.index(Q.encode()) + len(Q) + 20
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "truncated.*ends before blk.0.ffn_down.weight does"),
        (lambda data: data[:2000], "truncated.*ends inside its header"),
        (lambda data: data[:6], "truncated"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged"),
        (lambda data: data.replace(b"\n", b"\r\n"), "damaged"),
        (lambda data: b"GGUF\x63" + data[5:], "version 99"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: retyped(data, 200), f"{Q} is of the type 200"),
        (lambda data: retyped(data, 0), "damaged"),
    ],
)
def test_a_damaged_file_gets_one_error(file, damage, cause, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(damage(Path(file).read_bytes()))
    with pytest.raises(ModelError, match=cause):
        load(tmp_path / "bad.gguf", device="cpu")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "lemur"}, "needs llama.cpp, because its pre-tokenizer is 'lemur'.*`gguf` extra"),
        ({"pre": None}, "its pre-tokenizer is 'default'"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"merges": ["Ġ lemur"]}, "merges name pieces"),
        ({"token_type": [1]}, "token_type leaves tokens out"),
        ({"tokens": None}, "holds no tokenizer"),
    ],
)
def test_a_tokenizer_is_never_guessed(contents, keys, cause, tmp_path):
    metadata = contents[0] | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with pytest.raises(ModelError, match=cause):
        load_tokenizer(writer.write(tmp_path / "a.gguf", metadata, {}))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"gpu_layers": 0}, InputError, "--gpu-layers is for llama.cpp.*--runner pytorch"),
        ({"cpu_moe": -1}, InputError, "--cpu-moe is for llama.cpp"),
        ({"runner": "auto", "kv_dtype": "q4_0", "layer_split": "cpu"}, InputError, "--layer-split"),
        ({"runner": "auto", "gpu_layers": -1}, ModelError, "because --gpu-layers asks for it"),
        ({"runner": "auto", "device": "cpu"}, ModelError, "on the CPU.*--runner pytorch.*extra"),
        ({"runner": "auto", "device": "cuda:99"}, ModelError, "needs llama.cpp, because"),
        ({"runner": "llama.cpp"}, ModelError, "llama-cpp-python is not installed"),
    ],
)
def test_options_choose_the_runner(file, options, error, cause):
    with pytest.raises(error, match=cause):
        load(file, **options)


def test_llama_cpp_takes_only_gguf_files(tmp_path):
    with pytest.raises(InputError, match="is for GGUF files"):
        load(tmp_path, runner="llama.cpp")
    with pytest.raises(InputError, match=r"must be auto, pytorch or llama\.cpp"):
        Config.resolve(runner="vllm")


def test_auto_says_what_it_took(file, monkeypatch, caplog):
    """With the CPU in the place of a GPU."""
    monkeypatch.setattr(choice, "_against_device", lambda _: None)
    with caplog.at_level(logging.INFO, "strata"):
        load(file, runner="auto", device="cpu").close()
    assert "runs on Strata's fast path, because cpu holds it" in caplog.text


def test_auto_leaves_a_gpu_whose_matmul_is_unfused_to_llama_cpp(file, monkeypatch, caplog):
    monkeypatch.setattr(choice, "_against_device", lambda _: None)
    monkeypatch.setattr(choice, "_has_llama_cpp", lambda: True)
    monkeypatch.setattr(choice, "load_runner", lambda _: "llama.cpp's runner")
    monkeypatch.setattr(library, "needed_because", lambda *_: None)
    monkeypatch.setattr(library, "gpus", lambda: ["a card"])
    with caplog.at_level(logging.INFO, "strata"):
        assert load(file, runner="auto", device="cpu") == "llama.cpp's runner"
    assert "because the fast path's matmul failed its trial" in caplog.text


def test_beside_a_draft_model_the_default_context_is_llama_cpps(contents, tmp_path):
    metadata, tensors = contents
    file = writer.write(tmp_path / "a.gguf", metadata | {"qwen3.context_length": 40_960}, tensors)
    contexts = [load(file, context=None, draft_model=each).context for each in (None, file)]
    assert contexts == [40_960, 32_768]
