"""A sampler that cannot build, or that picks wrongly, is found at load and not by a request."""

from dataclasses import replace

import pytest

from strata.config import Config
from strata.engine import warm_up
from strata.errors import BackendError
from strata.kernels import backends
from strata.kernels.backends import Backend, open_backend
from strata.models.load import load_model
from tests.support import seeded


@pytest.fixture(scope="module")
def model():
    return load_model(Config(model=seeded.folder(), device="cpu"))


class NoCompiler(Backend):
    def picker(self, **sizes):
        picker = Backend("numpy").picker(**sizes)

        def launch(*_):
            raise BackendError("Level Zero needs ocloc: apt install intel-ocloc\nand a long log")

        picker.launch = launch
        return picker


class Deaf(Backend):
    """Its kernels never see the part of a window that its `device` names."""

    def picker(self, **sizes):
        picker = Backend("numpy").picker(**sizes)
        load = picker.load

        def without(window):
            if self.device == "mask":
                return replace(window, mask=None)
            return replace(window, sampling=replace(window.sampling, logit_bias=None))

        picker.load = lambda windows: load(list(map(without, windows)))
        return picker


def test_a_sound_backend_is_kept(model, backend):
    assert warm_up.tried_backend(Config(backend=backend), model) is open_backend(backend, "cpu")


def test_logits_that_a_gpu_handed_over_go_back_to_it_without_a_word(
    model, backend, monkeypatch, caplog
):
    opened = {("cuda", "cuda:0"): open_backend(backend), ("numpy", "cpu"): Backend("numpy")}
    monkeypatch.setattr(model, "gpu", "cuda:0")
    monkeypatch.setattr(backends, "open_backend", lambda *asked: opened[asked])
    assert warm_up.tried_backend(Config(), model).name == backend
    assert warm_up.tried_backend(Config(backend="numpy"), model).name == "numpy"
    assert caplog.messages == []


def test_they_stay_on_the_host_if_its_backend_does_not_open(model, monkeypatch, caplog):
    monkeypatch.setattr(model, "gpu", "cuda:99")
    assert warm_up.tried_backend(Config(), model).name == "numpy"
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (NoCompiler("sycl", "card"), "apt install intel-ocloc"),
        (Deaf("sycl", "mask"), "does not obey a mask and a bias"),
        (Deaf("sycl", "bias"), "does not obey a mask and a bias"),
    ],
)
def test_a_broken_one_gives_way_unless_it_was_named(model, monkeypatch, caplog, broken, words):
    monkeypatch.setattr(warm_up, "open_backend", lambda *_: broken)
    assert warm_up.tried_backend(Config(), model).name == "numpy"
    (line,) = caplog.messages
    assert words in line and "\n" not in line
    with pytest.raises(BackendError, match=words):
        warm_up.tried_backend(Config(backend="sycl"), model)
