"""OpenCL C, which the SYCL backend compiles too."""

from collections.abc import Collection
from importlib.resources import files

_PRELUDE = (files("strata_opencl") / "prelude.h").read_text("utf-8")
_TEAM_SIZE = 32
_GPU_THREADS = 256  # their block memory fits the 32 KiB that every device has


def prelude(sub_group_sizes: Collection[int]) -> str:
    """Given the sizes that Intel's extension can force: a team's, or else the widest."""
    if not sub_group_sizes:
        return _PRELUDE
    size = _TEAM_SIZE if _TEAM_SIZE in sub_group_sizes else max(sub_group_sizes)
    return f"#define SUB_GROUP_SIZE {size}\n{_PRELUDE}"


def max_threads(work_group_limit: int, *, on_cpu: bool) -> int:
    return 1 if on_cpu else min(work_group_limit, _GPU_THREADS)
