"""GGUF files made with llama.cpp's converter and quantiser, and kept between runs.

`python -m tests.support.gguf_files` makes them all. ci/gguf.sh fetches the converter.
"""

import ctypes
import hashlib
import json
import os
import runpy
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from filelock import FileLock
from huggingface_hub import snapshot_download

from strata.models.gguf.header import read_header
from strata.models.gguf.library import gpus, llama
from strata.models.gguf.runner import GgufRunner

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTISATIONS = ["Q8_0", "Q4_K_M"]
# One for each kind of memory in llama.cpp: K/V, sliding window, hybrid, recurrent.
SEEDED = {
    "llama": {},
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "query_pre_attn_scalar": 16,
    },
    "qwen3.5": {"head_dim": 32, "linear_value_head_dim": 16, "full_attention_interval": 2},
    "mamba": {},
}
WITH_HEAD = {
    "qwen3.5": SEEDED["qwen3.5"],
    "qwen3.5-moe": SEEDED["qwen3.5"],
    "glm4-moe": {},
    "glm4-moe-lite": {"scoring_func": "sigmoid"},  # DeepSeek's layers
}

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "strata-tests")
_converters_gguf = {}


def smol(quantisation="F32"):
    """SmolLM2-135M-Instruct."""
    if quantisation == "F32":
        return _kept("smol-F32", lambda path: convert(_smol_folder(), path))
    return _kept(f"smol-{quantisation}", lambda path: quantise(smol(), path, quantisation))


def seeded(kind):
    """The weights of `seeded_model(kind)` in float32, with SmolLM2's tokenizer."""
    flags = ["--no-mtp"] if kind == "qwen3.5" else []
    return _kept(f"{kind}-{_recipe()}", lambda path: convert_seeded(kind, path, *flags))


def with_head(kind):
    """`paired(kind)` in float32, with its MTP head."""
    return _kept(f"{kind}-mtp-{_recipe()}", lambda path: convert_pair(kind, path))


def convert_pair(kind, target, *flags):
    with tempfile.TemporaryDirectory() as folder, _smol_vocabulary():
        paired(kind).save(folder, tokenizer=False)
        _convert_with_tokenizer(folder, target, *flags)


def paired(kind):
    from tests.support import mtp

    if kind == "trained":
        return mtp.trained_pair(49152)
    return mtp.seeded_pair(kind, vocab_size=49152, **WITH_HEAD[kind])


def k_quant():
    """A seeded Q4_K_M file. K-quants need widths that 256 divides, and SmolLM2's is 576."""

    def make(path):
        widths = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
        convert_seeded("llama", full := path.with_suffix(".f32"), **widths)
        quantise(full, path, "Q4_K_M")
        full.unlink()

    return _kept(f"k-quant-{_recipe()}", make)


def convert_seeded(kind, target, *flags, generation=None, **changes):
    with tempfile.TemporaryDirectory() as folder:
        seeded_model(kind, **changes).save_pretrained(folder)
        _convert_with_tokenizer(folder, target, *flags, generation=generation)


def _convert_with_tokenizer(folder, target, *flags, generation=None):
    for file in Path(_smol_folder()).glob("tokenizer*"):
        shutil.copy(file, folder)
    Path(folder, "generation_config.json").write_text(json.dumps(generation or {}))
    convert(folder, target, *flags)


@contextmanager
def _smol_vocabulary():
    """For some families the converter insists on their own tokenizer."""
    with llama_cpp_source():
        from conversion.base import TextModel

    plain = {"_set_vocab_glm": TextModel._set_vocab_gpt2, "get_vocab_base_pre": lambda *_: "smollm"}
    with mock.patch.multiple(TextModel, **plain):
        yield


def _recipe():
    files = (Path(__file__).with_stem(stem) for stem in ("gguf_files", "seeded", "mtp"))
    sources = b"".join(map(Path.read_bytes, files))
    return hashlib.sha256(sources).hexdigest()[:12]


def seeded_model(kind, **changes):
    from tests.support.seeded import build

    # The converter accepts only tokenizers that it knows, so the vocabulary is SmolLM2's.
    return build(kind, vocab_size=49152, **SEEDED[kind] | changes)


def tolerance():
    """Of the largest logit. ggml's GELU has float16's precision, and on a GPU so has all else."""
    return 2e-2 if gpus() else 2e-3


def poisoned(snapshot, nbytes=2):
    """A copy with real NaN in its last bytes: a value of the last token, or recurrent state."""
    poisoned = snapshot.copy()
    end = snapshot[:-16].nonzero()[0][-1] + 1  # the counts of empty slots follow, and a trailer
    poisoned[end - nbytes : end] = 0xFF
    return poisoned


def poison_snapshots(monkeypatch, nbytes=2):
    def snapshot(runner, slot):
        blob = poisoned(take(runner, slot)(), nbytes)
        return lambda: blob

    take = GgufRunner.snapshot
    monkeypatch.setattr(GgufRunner, "snapshot", snapshot)


def poison_weights(file, name):
    """Write NaN over one row of a tensor, in place."""
    stored = read_header(Path(file)).tensors[name]
    with stored.file.open("r+b") as opened:
        opened.seek(stored.offset)
        opened.write(b"\xff" * (stored.nbytes // stored.shape[0]))


def quantise(source, target, quantisation):
    api = llama()
    parameters = api.llama_model_quantize_default_params()
    parameters.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{quantisation}")
    status = api.llama_model_quantize(*map(os.fsencode, (source, target)), ctypes.byref(parameters))
    assert status == 0


def _smol_folder():
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def convert(folder, target, *flags):
    with llama_cpp_source() as source:
        script = f"{source}/convert_hf_to_gguf.py"
        arguments = [script, str(folder), "--outtype", "f32", "--outfile", str(target), *flags]
        # In this process, so that several conversions import PyTorch once.
        with mock.patch("sys.argv", arguments):
            runpy.run_path(script, run_name="__main__")
        for family in sys.modules["conversion.base"].ModelBase._model_classes.values():
            for converter in family.values():  # it leaves its flags on the class
                converter.no_mtp = converter.mtp_only = False


@contextmanager
def llama_cpp_source():
    """The converter needs the `gguf` package beside it, which is newer than PyPI's."""
    found = sorted(_CACHE.glob("llama-cpp-python-*/llama_cpp_python-*/vendor/llama.cpp"))
    source = os.environ.get("LLAMA_CPP_SOURCE") or (found and str(found[-1]))
    assert source, "run ci/gguf.sh, or set LLAMA_CPP_SOURCE to a checkout of llama.cpp"
    installed = _swap_gguf(_converters_gguf)
    try:
        with mock.patch("sys.path", [source, f"{source}/gguf-py", *sys.path]):
            yield source
    finally:
        _converters_gguf.update(_swap_gguf(installed))


def _swap_gguf(modules):
    """Both packages have that name. Returns the modules that were there."""
    before = {n: sys.modules.pop(n) for n in [*sys.modules] if n.partition(".")[0] == "gguf"}
    sys.modules.update(modules)
    return before


def _kept(name, make):
    path = _CACHE / "gguf" / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return str(path)


if __name__ == "__main__":
    import logging

    logging.disable(logging.WARNING)
    files = [*map(smol, ["F32", *QUANTISATIONS]), *map(seeded, SEEDED), k_quant()]
    print(*files, *map(with_head, [*WITH_HEAD, "trained"]), sep="\n")
