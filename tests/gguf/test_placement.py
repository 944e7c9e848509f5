"""What goes to a GPU, by llama.cpp's own account of the buffers that it allocates there."""

import gc
import re
from contextlib import closing

import numpy as np
import pytest

from strata.config import Config
from strata.models.gguf import placement
from strata.models.gguf.library import Gpu, llama, logged_lines
from strata.models.load import load_model
from strata.models.protocol import Feed
from tests.support import gguf_files
from tests.support.contract import run, tokens
from tests.support.remote_device import remote_device

pytestmark = pytest.mark.gguf


@pytest.fixture(scope="module", autouse=True)
def _device():
    if not llama().llama_supports_rpc():
        pytest.skip("this build of llama.cpp has no RPC backend")
    with remote_device():
        yield
        gc.collect()  # what is freed later would look for the server


class Loaded:
    """A model's logits, and the MiB of each kind of buffer on the device."""

    def __init__(self, file, **options):
        with logged_lines() as lines:
            model = load_model(Config.resolve(model=file, **options))
        with closing(model):
            self.context = model.context
            self.logits = run(model, Feed(0, tokens(12), 4))
            self.drafts = model.mtp and model.mtp.propose([Feed(0, [11], 1)], [3])
        last_load = max(n for n, line in enumerate(lines) if "loaded meta data" in line)
        sizes = re.findall(r"RPC\S+ (\w+) buffer size = ([\d.]+)", "\n".join(lines[last_load:]))
        self.weights = sum(float(size) for kind, size in sizes if kind == "model")
        # Each context sizes its work buffer anew when it is asked for hidden states.
        work = [float(size) for kind, size in sizes if kind == "compute"][-1 - bool(self.drafts) :]
        self.total = sum(float(size) for kind, size in sizes if kind != "compute") + sum(work)

    def agrees_with(self, other):
        is_close = np.abs(self.logits - other.logits).max() < 5e-3 * np.abs(other.logits).max()
        return is_close and self.drafts == other.drafts


@pytest.fixture
def card(monkeypatch):
    def of(mib):
        monkeypatch.setattr(Gpu, "free_bytes", lambda gpu: placement._HEADROOM + int(mib * 2**20))

    return of


@pytest.fixture(scope="module")
def moe():
    return gguf_files.with_head("glm4-moe")


@pytest.fixture(scope="module")
def whole(moe):
    return Loaded(moe, context=64)


def test_a_model_that_fits_goes_there_whole_and_quietly(moe, whole, caplog):
    assert whole.weights == Loaded(moe, context=64, gpu_layers=-1).weights > 12
    assert whole.agrees_with(Loaded(moe, context=64, device="cpu")) and not caplog.messages


def test_experts_stay_in_ram_for_the_first_layers_or_for_all(moe, whole):
    experts = 8 * 3 * 64 * 32 * 4 / 2**20  # of a layer; the first layer has none, and the head has
    for cpu_moe, layers in (1, 0), (3, 2), ("all", 4), (60000, 4):
        loaded = Loaded(moe, context=64, cpu_moe=cpu_moe)
        assert whole.weights - loaded.weights == pytest.approx(layers * experts, abs=0.02)
        assert loaded.agrees_with(whole)


def test_on_a_small_card_experts_leave_before_layers(moe, whole, card, caplog):
    card(whole.total - 0.2)
    loaded = Loaded(moe, context=64)
    assert loaded.total <= whole.total - 0.2 and loaded.agrees_with(whole)
    (line,) = caplog.messages
    assert re.search(r"the experts of \d layers stay in RAM", line) and "CPU" not in line


def test_a_default_context_halves_and_then_layers_leave(card, caplog, tmp_path):
    file = tmp_path / "long.gguf"
    gguf_files.convert_seeded("llama", file, max_position_embeddings=65536)
    caplog.clear()
    long, short = Loaded(file), Loaded(file, context=16384, gpu_layers=-1)
    assert (long.context, caplog.messages) == (32768, [])
    card(long.total - 1)  # which costs only the wide micro-batch
    narrow = Loaded(file)
    assert (narrow.context, narrow.weights, caplog.messages) == (32768, long.weights, [])
    assert narrow.total < long.total
    card(short.total + 1)
    halved = Loaded(file)
    assert (halved.context, halved.weights) == (16384, long.weights)
    assert "holds 16384 tokens" in caplog.text and "CPU" not in caplog.text
    card(short.total - 1)
    partial = Loaded(file)
    assert partial.total <= short.total - 1 and partial.weights > 0 and partial.agrees_with(long)
    assert "layers run on the CPU" in caplog.text


@pytest.mark.parametrize(
    ("names", "chosen", "named"),
    [
        (["CUDA0", "CUDA1"], None, "cuda:1"),
        (["CUDA0", "CUDA1"], 0, "cuda:0"),
        (["ROCm0"], None, "hip:0"),
        (["Vulkan0"], None, None),
    ],
)
def test_the_sampler_is_told_which_gpu_gives_the_logits(names, chosen, named, monkeypatch):
    monkeypatch.setattr(placement, "gpus", lambda: [Gpu(name, "", 0) for name in names])
    assert placement.Placement(layers=-1, gpu=chosen).last_gpu() == named
    assert placement.Placement(layers=0).last_gpu() is None


def test_what_was_asked_for_is_kept(moe, whole, card):
    card(0)
    assert Loaded(moe, context=64, gpu_layers=-1).weights == whole.weights
    nothing = Loaded(moe, context=64)
    assert (nothing.total, nothing.context) == (0, 64)


def test_a_hybrid_gives_up_its_head_before_a_layer(card, caplog):
    file, options = gguf_files.with_head("qwen3.5"), {"context": 128, "slots": 4}
    whole = Loaded(file, gpu_layers=-1, **options)
    card(whole.total + 0.5)
    assert Loaded(file, **options).weights == whole.weights
    card(whole.total - 0.1)
    plain = Loaded(file, **options)
    assert plain.total <= whole.total - 0.1 and whole.drafts and not plain.drafts
    assert "the MTP head is left out" in caplog.text and "CPU" not in caplog.text
