"""The backend for NVIDIA GPUs."""

from importlib.resources import files

from strata_cuda.dialect import SHARED_PRELUDE, Dialect

_PORTABLE, _MAPPED = 0x1, 0x2

backend = Dialect(
    kind="cuda",
    maker="NVIDIA",
    prelude=SHARED_PRELUDE + (files("strata_cuda") / "nvidia.h").read_text("utf-8"),
    options=("--fmad=false",),
    mapped_flags=_PORTABLE | _MAPPED,
    capturable=True,
    install="pip install 'cupy-cuda13x[ctk]' (cupy-cuda12x for a CUDA 12 driver)",
)
