"""Pickers with a launch shape of the test's choosing."""

from strata.kernels.launcher import DevicePicker
from strata.kernels.program import Shape

TWO_TEAMS = Shape(64, 64, 2)


def picker_for(case, backend, shape):
    """A device that has too few threads for `shape` keeps its own."""
    device = backend.device
    if device is None or shape is None or device.max_threads < shape.threads:
        return backend.picker(vocab=case.vocab, max_rows=case.rows, guard=case.guard)
    return DevicePicker(backend.name, device, case.vocab, case.rows, case.guard, shape)
