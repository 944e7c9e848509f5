"""What needs no llama.cpp."""

import sys

import pytest

from strata.config import Config
from strata.errors import ModelError
from strata.models.gguf import library
from strata.models.gguf.files import choose, locate
from strata.models.gguf.library import describe_build
from strata.models.load import load_model
from strata.models.names import is_gguf

FILES = [
    "README.md",
    "M-BF16.gguf",
    "M-F16.gguf",
    "mmproj-F16.gguf",
    "M-Q4_K.gguf",
    "M-Q4_K_M.gguf",
    "M-IQ4_XS.gguf",
    "M-UD-Q2_K_XL.gguf",
    "m.q5_0.v2.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "A-Q6_K.gguf",
    "B-Q6_K.gguf",
]


@pytest.mark.parametrize(
    ("quant", "file"),
    [
        ("F16", "M-F16.gguf"),
        ("Q4_K", "M-Q4_K.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("Q2_K_XL", "M-UD-Q2_K_XL.gguf"),
        ("Q5_0", "m.q5_0.v2.gguf"),
        ("Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
        ("M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
        ("B-Q6_K.gguf", "B-Q6_K.gguf"),
    ],
)
def test_a_quantisation_picks_its_file(quant, file):
    assert choose("o/r", FILES, quant) == file


@pytest.mark.parametrize(
    ("quant", "cause"),
    [("Q4_XS", "has no Q4_XS file.*M-IQ4_XS"), ("Q4", "has no Q4 file"), ("Q6_K", "A-Q6_K.*B-Q6")],
)
def test_a_quantisation_is_never_guessed(quant, cause):
    with pytest.raises(ModelError, match=cause):
        choose("o/r", FILES, quant)


@pytest.mark.parametrize("kind", ["mtp", "dflash", "eagle3", "dspark"])
def test_a_sidecar_is_chosen_only_by_its_own_name(kind):
    sidecars = [f"{kind}-M-Q8_0.gguf", f"MTP/M-{kind}-Q8_0.gguf"]
    assert choose("o/r", [*sidecars, "M-MTP-Q8_0.gguf"], "Q8_0") == "M-MTP-Q8_0.gguf"
    assert choose("o/r", sidecars, sidecars[0]) == sidecars[0]
    with pytest.raises(ModelError, match="has no Q8_0 file"):
        choose("o/r", [*sidecars, "M-Q4_K_M.gguf"], "Q8_0")


def test_which_names_are_gguf(tmp_path):
    (tmp_path / "sha256-0a").write_bytes(b"GGUF\x03")
    (tmp_path / "folder.gguf").mkdir()
    assert all(map(is_gguf, ["a.gguf", "A.GGUF", "o/r.1-GGUF:Q4_K_M", f"{tmp_path}/sha256-0a"]))
    assert not any(map(is_gguf, ["", "o/r", "~nobody-0/a", __file__, f"{tmp_path}/folder.gguf"]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.gguf", b"<!doctype html>", "is not a GGUF file"),
        ("a.gguf", b"", "is not a GGUF file"),
        ("a.gguf", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a-00001-of-00002.gguf", b"GGUF", r"a-00002-of-00002\.gguf.*every part"),
    ],
)
def test_what_is_no_gguf_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        locate(str(tmp_path / name))


def test_a_missing_extra_is_named_before_any_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    library.llama.cache_clear()
    for options in {"runner": "llama.cpp"}, {"device": "cpu"}, {"gpu_layers": 3}:
        with pytest.raises(ModelError, match="`gguf` extra"):
            load_model(Config(model="owner/repo:Q4_K_M", **options))
    assert describe_build().startswith("unavailable: llama-cpp-python is not installed")
