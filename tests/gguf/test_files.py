"""Files as users have them, through the command line where the message is the point."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata import LLM, Sampling
from strata.errors import InputError, ModelError, OutOfMemoryError
from strata.models.gguf import loading, plan
from strata.models.gguf.library import NativeError, describe_build
from strata.text import load_tokenizer
from tests.support import gguf_files
from tests.support.hub import hub

pytestmark = pytest.mark.gguf

STRATA = Path(sys.executable).with_name("strata")


def run(model, **environment):
    flags = ["--model", model, "--json", "--max-tokens=8", "--temperature=0"]
    return subprocess.run(
        [STRATA, "run", "Hi", *flags], env=os.environ | environment, capture_output=True, text=True
    )


def greedy(model):
    with LLM(model) as llm:
        return llm.chat("Hi", Sampling(temperature=0), max_tokens=8).tokens


@pytest.fixture(scope="module")
def whole():
    return Path(gguf_files.seeded("llama"))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèles à moi")
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    target = folder / "tiny-F32.gguf"
    gguf_files.convert_seeded("llama", target, "--split-max-tensors=16", generation=generation)
    return sorted(folder.iterdir())


def test_a_split_file_runs_from_any_of_its_parts(whole, parts):
    assert len(parts) == 3
    assert greedy(parts[0]) == greedy(parts[2]) == greedy(whole)


def test_sampling_defaults_come_from_the_file(whole, parts):
    assert load_tokenizer(parts[0]).defaults == Sampling(temperature=0.6, top_k=20, top_p=0.95)
    assert load_tokenizer(whole).defaults == Sampling(temperature=0)


def test_a_hub_name_downloads_its_parts_and_then_works_offline(whole, parts, tmp_path):
    files = {f"F32/{part.name}": part.read_bytes() for part in parts} | {"tiny-Q8_0.gguf": b""}
    home = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
    with hub({"owner/tiny": files}) as address:
        home["HF_ENDPOINT"] = address
        online = run("owner/tiny:f32", **home, HF_HUB_OFFLINE="0")
        absent = run("owner/tiny:Q2_K", **home, HF_HUB_OFFLINE="0")
    offline = run("owner/tiny:F32", **home, HF_HUB_OFFLINE="1")
    assert json.loads(online.stdout)["tokens"] == greedy(whole)
    assert json.loads(offline.stdout)["tokens"] == greedy(whole)
    assert "has no Q2_K file" in absent.stderr
    assert not list(tmp_path.rglob("*Q8_0*"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1000], "is truncated"),
        (lambda data: data[:100_000], "is truncated"),
        (lambda data: data[:6], "is truncated"),
        (lambda data: b"PK" + data, "is not a GGUF file"),
        (lambda data: data.replace(b"llama", b"lemur", 1), "the architecture 'lemur'"),
        (lambda data: b"GGUF\x63" + data[5:], "version 99"),
    ],
)
def test_a_bad_file_gets_one_line(whole, tmp_path, damage, cause):
    (tmp_path / "bad.gguf").write_bytes(damage(whole.read_bytes()))
    result = run(tmp_path / "bad.gguf")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert result.returncode > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 4096}, "at most 2048"),
        ({"dtype": "int4"}, "dtype must be"),
        ({"layer_split": "2", "runner": "llama.cpp"}, "no --layer-split"),
        ({"kv_dtype": "q8_0"}, "does not divide.*leave out --kv-dtype"),
        ({"kv_dtype": "q5_1"}, "must be auto, int8, q8_0 or q4_0"),
        ({"cpu_moe": "half"}, "must be all, or a number of layers"),
        ({"slots": 1000}, "at most 256 slots"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cpu", "gpu_layers": 2}, "cannot go with"),
        ({"device": "cuda:99"}, "no such GPU"),
    ],
)
def test_options_that_cannot_be_met_are_refused(whole, options, cause):
    with pytest.raises((InputError, ModelError), match=cause):
        LLM(whole, **options)


def test_only_a_default_context_shrinks_to_fit(monkeypatch):
    def small_device(weights, **settings):
        if settings["n_ctx"] > 5000:
            raise NativeError("failed to allocate buffer for kv cache")
        return context(weights, **settings)

    context = plan.Context
    monkeypatch.setattr(plan, "Context", small_device)
    file = gguf_files.smol("Q4_K_M")
    assert loading.load_runner(loading.Config(model=file)).context == 4096
    with pytest.raises(OutOfMemoryError, match="lower --context"):
        LLM(file, context=8192)


def test_the_build_is_named():
    import llama_cpp

    assert describe_build().startswith(f"llama-cpp-python {llama_cpp.__version__}, ")
    libraries = " ".join(map(str, Path(llama_cpp.__file__).with_name("lib").iterdir()))
    has_gpu_code = any(f"ggml-{name}" in libraries for name in ("cuda", "hip", "sycl", "vulkan"))
    assert ("CPU build" in describe_build()) != (has_gpu_code or sys.platform == "darwin")


def test_pytorch_is_not_imported(whole):
    result = run(whole, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "llama_cpp.llama" in imported
    assert not {name.partition(".")[0] for name in imported} & {"torch", "transformers"}
    assert result.returncode == 0
