"""What a load does about cards that are not here: their types, their memory and their faults."""

import logging
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from strata.config import Config
from strata.errors import InputError, ModelError
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import ops, platform, trial
from strata.models.pytorch.devices import read_device, read_dtype
from strata.models.pytorch.ops import plain
from tests.support import seeded
from tests.support.contract import run, tokens

GIB = 2**30
CUDA, XPU = torch.device("cuda:0"), torch.device("xpu:0")


def plug_in(monkeypatch, device, hip=None, **properties):
    monkeypatch.setattr(torch.version, "hip", hip)
    vendor = torch.get_device_module(device)
    monkeypatch.setattr(vendor, "get_device_properties", lambda _: SimpleNamespace(**properties))


@pytest.mark.parametrize(
    ("card", "model_type", "stored", "expected"),
    [
        ({"major": 7}, "llama", torch.bfloat16, torch.float16),
        ({"major": 8}, "llama", torch.bfloat16, torch.bfloat16),
        ({"major": 8}, "llama", torch.float16, torch.float16),
        ({"major": 7}, "gemma3", torch.bfloat16, torch.float32),
        ({"major": 8}, "gemma3_text", torch.float16, torch.bfloat16),
        ({"hip": "7", "major": 10, "gcnArchName": "gfx1030"}, "llama", None, torch.float16),
        ({"hip": "7", "major": 11, "gcnArchName": "gfx1100"}, "llama", None, torch.bfloat16),
        ({"hip": "7", "major": 9, "gcnArchName": "gfx90a:xnack-"}, "llama", None, torch.bfloat16),
        ({"hip": "7", "major": 9, "gcnArchName": "gfx906:xnack-"}, "gemma2", None, torch.float32),
    ],
)
def test_the_default_type_suits_card_and_model(
    monkeypatch, caplog, card, model_type, stored, expected
):
    plug_in(monkeypatch, CUDA, **card)
    config = SimpleNamespace(model_type=model_type, dtype=stored)
    assert read_dtype(None, [CUDA], config) == expected
    assert ("overflows float16" in caplog.text) == (expected == torch.float32)


@pytest.mark.parametrize(("integrated", "expected"), [(False, 15), (True, 6)])
def test_an_arc_that_cannot_tell_its_free_memory(monkeypatch, integrated, expected):
    def refuse(device):
        raise RuntimeError("The device doesn't support querying the available free memory")

    plug_in(monkeypatch, XPU, total_memory=16 * GIB, is_integrated_gpu=integrated)
    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda _: 3 * GIB)
    monkeypatch.setattr(torch.xpu, "memory_allocated", lambda _: GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=4 * GIB))
    assert platform.free_bytes(XPU) == expected * GIB


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", "CUDA 13.0, or pip"),
        ("CUDA error: no kernel image is available for execution on the device", "before RTX 20"),
    ],
)
def test_a_gpu_that_is_counted_but_cannot_start(monkeypatch, caplog, message, fix):
    def refuse(*shape, device):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", refuse)
    with pytest.raises(InputError, match=f"cannot use cuda:0 .*{fix}"):
        read_device("cuda")
    assert read_device("auto").type == "cpu"


@pytest.fixture
def runner():
    return load_model(Config(model=seeded.folder("hybrid"), device="cpu", context=64))


@pytest.fixture
def fused(monkeypatch):
    """In Triton's place, operators that are right until a test breaks one."""

    def twin(name):
        return lambda *arguments: getattr(plain, name)(*arguments)

    module = SimpleNamespace(**{name: twin(name) for name in trial.OPERATORS})
    monkeypatch.setattr(ops, "fused", module, raising=False)
    return module


NEVER_CALLED = "add_up", "convolve", "project_heads"


def crashing(*arguments):
    raise RuntimeError("out of resource: shared memory\nand much more")


def wrong_in_one_row(*arguments):
    rows = plain.project(*arguments)
    return rows.index_fill(0, torch.tensor([40]), 0) if len(rows) > 40 else rows


def not_finite(*arguments):
    return plain.project(*arguments) * torch.nan


def forgetful(projected, layer, batch):
    """Each answer is right, given the state; but the state is not stored."""
    before = layer.states.clone()
    mixed = plain.recur(projected, layer, batch)
    layer.states.copy_(before)
    return mixed


@pytest.mark.parametrize(
    ("name", "fault", "said"),
    [
        ("attend", crashing, "and so uncaptured.*shared memory.*strata check"),
        ("project", wrong_in_one_row, "which is slower, because its results are wrong"),
        ("project", not_finite, "wrong, by inf"),
        ("recur", forgetful, "results are wrong"),
    ],
)
def test_a_faulty_operator_falls_back_alone(runner, fused, caplog, name, fault, said):
    expected = run(runner, Feed(0, tokens(50), 4), kept=[0])
    setattr(fused, name, fault)
    with caplog.at_level(logging.WARNING, "strata"):
        trial.fuse(runner, runner.parts[0], capture=True)
    (line,) = (each.message for each in caplog.records if each.name.startswith("strata"))
    assert re.fullmatch(f"cpu runs {name} unfused, .*{said}.*", line)
    unfused = {each: getattr(plain, each) for each in (name, *NEVER_CALLED)}
    assert vars(runner.parts[0].site.operators) == vars(fused) | unfused
    np.testing.assert_array_equal(run(runner, Feed(0, tokens(50), 4)), expected)


@pytest.mark.parametrize(("system", "package"), [("linux", "triton"), ("win32", "triton-windows")])
def test_without_triton_one_line_says_so(runner, monkeypatch, caplog, system, package):
    def missing(name):
        raise ModuleNotFoundError("No module named 'triton'", name="triton")

    monkeypatch.setattr(trial, "_fused", missing)
    monkeypatch.setattr(trial, "sys", SimpleNamespace(platform=system))
    findings = trial.fuse(runner, runner.parts[0], capture=True)
    assert [each.name for each in findings if each.fault] == [
        name for name in trial.OPERATORS if name not in ("convolve", "add_up", "project_heads")
    ]
    (line,) = (each.message for each in caplog.records if each.name.startswith("strata"))
    assert line.endswith(f"pip install {package}")


def test_a_device_on_which_a_plain_operator_fails_is_not_ready(runner, fused, monkeypatch):
    monkeypatch.setattr(plain, "attend", crashing)
    with pytest.raises(ModelError, match="cannot run on cpu"):
        trial.fuse(runner, runner.parts[0], capture=True)
