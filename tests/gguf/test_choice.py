"""What `--runner auto` leaves to llama.cpp, with the CPU in the place of a GPU."""

import logging
from contextlib import closing

import numpy as np
import pytest

from strata.config import Config
from strata.models import choice
from strata.models.gguf.runner import GgufRunner
from strata.models.load import load_model
from strata.models.pytorch import loading
from tests.support import gguf_writer as writer

pytestmark = pytest.mark.gguf

TERNARY = {"blk.0.attn_q.weight": ("TQ2_0", np.zeros((256, 66), np.uint8))}


@pytest.mark.parametrize(
    ("options", "tensors", "free", "said"),
    [
        ({}, {}, 2**30, "Strata's fast path, because cpu holds it"),
        ({}, {}, 2**18, "llama.cpp, because one GPU does not hold it"),
        ({}, {}, 2**21, "llama.cpp, because one GPU does not hold it"),
        ({"context": 256}, {}, 2**21, "Strata's fast path"),
        ({}, TERNARY, 2**30, "llama.cpp, because blk.0.attn_q.weight is of the type TQ2_0"),
        ({"gpu_layers": 0}, {}, 2**30, "llama.cpp, because --gpu-layers asks for it"),
        ({"kv_dtype": "q4_0"}, {}, 2**30, "llama.cpp, because --kv-dtype q4_0 asks for it"),
    ],
)
def test_auto_says_which_and_why(options, tensors, free, said, tmp_path, monkeypatch, caplog):
    metadata, usual = writer.qwen3(["Q4_K"], layers=1)
    file = writer.write(tmp_path / "a.gguf", metadata, usual | tensors)
    monkeypatch.setattr(choice, "_against_device", lambda _: None)
    monkeypatch.setattr(loading, "free_bytes", lambda _: free)
    caplog.set_level(logging.INFO, "strata")
    with closing(load_model(Config(model=file, device="cpu", **options))) as model:
        assert isinstance(model, GgufRunner) == said.startswith("llama.cpp")
    assert f"{file} runs on {said}" in caplog.text


def test_the_runners_do_not_share_a_disk_cache(tmp_path):
    file, found = writer.write(tmp_path / "a.gguf", *writer.qwen3(["Q4_K"], layers=1)), set()
    for runner in "pytorch", "llama.cpp":
        with closing(load_model(Config(model=file, device="cpu", runner=runner))) as model:
            found.add(model.arithmetic)
    assert len(found) == 2
