"""The operators as Triton kernels. They read a batch from the device, so a graph can hold them.

They are invariant: a token's result has the same bits whatever else the pass holds. Tiles change
with the size of a pass, so each sum is either taken by `tl.dot`, in order over its inner dimension,
or by a kernel that has one shape for every pass.

Kernels use no `and` or `or`, which Triton 3.3 has only in part.
"""

from strata.models.pytorch.ops.fused.attention import attend
from strata.models.pytorch.ops.fused.experts import mix_experts, route
from strata.models.pytorch.ops.fused.matmul import project, project_heads
from strata.models.pytorch.ops.fused.recurrent import convolve, recur
from strata.models.pytorch.ops.fused.rowwise import add_norm, add_up, gate_norm

__all__ = [
    "add_norm",
    "add_up",
    "attend",
    "convolve",
    "gate_norm",
    "mix_experts",
    "project",
    "project_heads",
    "recur",
    "route",
]
