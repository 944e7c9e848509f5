"""The host code that PyTorch's XPU tensors go through, with dpctl's own memory standing in."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import strata_sycl
from strata import Sampler, Sampling
from strata.errors import BackendError
from strata.kernels.arrays import LOGIT_TYPES, view_of
from strata.kernels.backends import Backend, open_backend
from strata.kernels.window import Window

pytestmark = pytest.mark.sycl

GREEDY = Sampling(temperature=0)
LOGITS = np.eye(3, 300, k=255, dtype=np.float32)
BEST = [255, 256, 257]


def on_device(device, array):
    buffer = device.allocate(array.nbytes)
    device.write(buffer, array.reshape(-1).view(np.uint8), None)
    return device.as_array(buffer, array.shape, array.dtype.name)


def test_logits_on_the_device_are_read_in_place(caplog):
    device = open_backend("sycl").device
    logits = on_device(device, LOGITS)
    view = view_of("logits", logits[1:], LOGIT_TYPES)
    assert device.borrow(view).address == view.address
    assert Sampler("sycl").sample(logits[1:], GREEDY).tokens == BEST[1:]
    assert "copied" not in caplog.text


def test_auto_follows_the_logits_and_leaves_the_tokens_on_the_device():
    plan = Sampler("auto").plan(on_device(open_backend("sycl").device, LOGITS))
    plan.load(GREEDY, 0)
    plan.launch()
    assert plan.tokens.__dlpack_device__()[0] == 14
    assert np.from_dlpack(plan.tokens, device="cpu").tolist() == BEST


def test_memory_of_another_context_is_copied():
    device = open_backend("sycl").device
    import dpctl

    from strata_sycl.device import SyclDevice
    from strata_sycl.queues import Queues

    same = strata_sycl.usable_devices()[0]
    queue = dpctl.SyclQueue(dpctl.SyclContext([same]), same, property="in_order")
    logits = on_device(SyclDevice(Queues(lambda: queue)), LOGITS)
    assert device.borrow(view_of("logits", logits, LOGIT_TYPES)) is None
    assert Sampler("sycl").sample(logits, GREEDY).tokens == BEST


def test_work_follows_pytorchs_current_stream(monkeypatch):
    hardware = strata_sycl.usable_devices()[0]
    import dpctl

    context = hardware.sycl_platform.default_context
    streams = [dpctl.SyclQueue(context, hardware, property="in_order") for _ in range(2)]
    xpu = SimpleNamespace(
        device_count=lambda: 1,
        current_stream=lambda index: SimpleNamespace(sycl_queue=streams[0].addressof_ref()),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(xpu=xpu, Tensor=()))
    device = strata_sycl.backend.open(0)
    logits = on_device(device, LOGITS)
    picker = Backend("sycl", device).picker(vocab=300, max_rows=3)
    picker.load([Window(sampling=GREEDY, position=0, drafts=BEST[:2])])
    streams.reverse()
    picker.launch(logits)
    assert device._queues.latest == streams[0] != streams[1]
    assert picker.collect()[0].tokens == BEST


def test_a_kernel_that_is_not_there_is_an_error_and_not_a_crash():
    device = open_backend("sycl").device
    with pytest.raises(BackendError, match="has no other"):
        device.compile("__kernel void one() {}", ["other"])
    with pytest.raises(BackendError, match="cannot compile"):
        device.compile("no program", ["one"])


def test_level_zero_without_ocloc_names_the_package(monkeypatch):
    from strata_sycl.spirv import spirv

    monkeypatch.setenv("PATH", "")
    with pytest.raises(BackendError, match="apt install intel-ocloc"):
        spirv("__kernel void one() {}")
