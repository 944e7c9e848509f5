"""All that llama.cpp is told of a model, and how that gives way until the model fits its GPUs."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from strata.config import MAX_WINDOW_ROWS, Config
from strata.errors import ModelError
from strata.models.gguf.context import Context
from strata.models.gguf.library import llama, logged_lines
from strata.models.gguf.placement import ALL, Footprint, Placement
from strata.models.gguf.room import Room
from strata.models.gguf.weights import Weights

KV_TYPES = {"float32": 0, "float16": 1, "bfloat16": 30, "int8": 8, "q4_0": 2}  # enum ggml_type
_QUANTISED = ("int8", "q4_0")
_CPU_CHUNK, _GPU_CHUNK = 256, 2048
# On a GPU the second is the quickest, and the third where experts are sent from RAM for each.
_MICRO_BATCH, _WIDE, _WIDEST = 512, 2048, 4096
_CPU_ROWS_A_READ, _GPU_ROWS_A_READ = 8, 64  # estimates
_SMALLEST_FITTED = 16384  # an agent's first prompt nearly fills it

# llama.cpp tells its sizes only to C++ and to its log.
_STATE = re.compile(r"size = ([\d.]+) MiB \(.* cells(?:.* (\d+) rs_seq)?")
_COMPUTE = re.compile(r"(\S+) compute buffer size = ([\d.]+) MiB")
_IN_RAM = re.compile(r"^CPU|_Host$")

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    placement: Placement
    room: Room
    kv_type: str
    rollback: int
    """Tokens of a window that recurrent state can take back. Each costs a copy of that state."""
    mtp: bool
    has_experts: bool
    is_widened: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.placement.layers != 0

    @property
    def max_chunk(self) -> int:
        """Of two micro-batches or more, the host prepares one while the GPU runs the other."""
        if self.placement.layers == ALL and self.micro_batch >= _WIDE:
            return _WIDEST
        return _GPU_CHUNK if self.on_gpu else _CPU_CHUNK

    @property
    def micro_batch(self) -> int:
        """Each expert sees only a small share of it."""
        if self.is_widened:
            return _WIDEST if self.has_experts and self.placement.cpu_moe else _WIDE
        return _WIDE if self.on_gpu and self.has_experts else _MICRO_BATCH

    @property
    def rows_a_read(self) -> int:
        """So many rows take about as long as reading the weights."""
        is_all_on_gpu = self.placement.layers == ALL and not self.placement.cpu_moe
        return _GPU_ROWS_A_READ if is_all_on_gpu else _CPU_ROWS_A_READ

    def weights(self, path: Path, **settings: object) -> Weights:
        return Weights(path, load_mtp=self.mtp, **self.placement.settings(), **settings)

    def context(self, weights: Weights, *, head: bool = False) -> Context:
        api, room, threads = llama(), self.room, thread_count()
        is_flash = self.on_gpu or self.kv_type in _QUANTISED
        settings: dict[str, Any] = {
            "ctx_type": api.LLAMA_CONTEXT_TYPE_MTP if head else api.LLAMA_CONTEXT_TYPE_DEFAULT,
            "n_ctx": room.cells,
            "kv_unified": room.is_shared,
            "n_seq_max": room.slots,
            "n_batch": (room.slots + head) * self.max_chunk,  # a head may be some tokens behind
            "n_ubatch": _MICRO_BATCH if head else self.micro_batch,
            "n_outputs_max": room.slots * (1 if head else MAX_WINDOW_ROWS),
            "n_rs_seq": 0 if head else self.rollback,
            "n_threads": threads,
            "n_threads_batch": threads,
            "type_k": KV_TYPES[self.kv_type],
            "type_v": KV_TYPES[self.kv_type],
            "flash_attn_type": (
                api.LLAMA_FLASH_ATTN_TYPE_AUTO if is_flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
            ),
            "op_offload": self.on_gpu,
            "swa_full": False,
        }
        return Context(weights, with_hidden=self.mtp, **settings)

    def needs(self, outline: Weights) -> tuple[int, int]:
        """Bytes of state, and of a GPU's work buffers, by a dry run on weights with no data."""
        state = buffers = 0.0
        for head in [False, True][: 1 + self.mtp]:
            with logged_lines() as lines:
                self.context(outline, head=head).close()
            for size, rollback in (found.groups() for found in map(_STATE.search, lines) if found):
                # The runner may keep one more copy of recurrent state.
                state += float(size) * (1 + 1 / (1 + int(rollback)) if rollback else 1)
            sizes = {found[1]: found[2] for found in map(_COMPUTE.search, lines) if found}
            buffers += max(
                [0, *(float(n) for name, n in sizes.items() if not _IN_RAM.search(name))]
            )
        return int(state * 2**20), int(buffers * 2**20)


def fitted(asked: Plan, path: Path, footprint: Footprint, options: Config) -> Plan:
    """The plan that loses least and leaves headroom. What the options name stays as it is."""
    if not asked.on_gpu or options.gpu_layers is not None:
        return asked
    if (free := asked.placement.free_bytes()) is None:
        return asked
    outline = asked.weights(path, no_alloc=True, load_mode=llama().LLAMA_LOAD_MODE_NONE)
    try:
        plan = _fit(asked, outline, footprint, free, moves_experts=options.cpu_moe is None)
        plan = _widened(plan, outline, footprint, free)
    except ModelError:  # the real load will say why
        return asked
    finally:
        outline.close()
    if changes := _changes(asked, plan, footprint):
        advice = (
            "; --kv-dtype q8_0 would leave more room" if asked.kv_type not in _QUANTISED else ""
        )
        gib = sum(free) / 2**30
        _log.warning(f"to fit {gib:.1f} GiB of GPU memory, {', '.join(changes)}{advice}")
    return plan


def thread_count() -> int:
    """`OMP_NUM_THREADS`, as for PyTorch; else the physical cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def _fit(
    asked: Plan, outline: Weights, footprint: Footprint, free: list[int], *, moves_experts: bool
) -> Plan:
    """A layer in RAM slows every token, so all else is given up first."""
    for plan in _leaner(asked):
        placement = _placed(plan, outline, footprint, free, moves_experts=moves_experts)
        if placement.layers == ALL:
            break
    return replace(plan, placement=placement)


def _widened(plan: Plan, outline: Weights, footprint: Footprint, free: list[int]) -> Plan:
    """A wider micro-batch speeds up prompts. It gets only the room that nothing else wants."""
    wider = replace(plan, is_widened=True)
    if plan.placement.layers != ALL or wider.micro_batch == plan.micro_batch:
        return plan
    placement = _placed(wider, outline, footprint, free, moves_experts=False)
    return replace(wider, placement=placement) if placement.layers == ALL else plan


def _placed(
    plan: Plan, outline: Weights, footprint: Footprint, free: list[int], *, moves_experts: bool
) -> Placement:
    state, buffers = plan.needs(outline)
    footprint = footprint if plan.mtp else footprint.without_head()
    rooms = [each - buffers for each in free]
    return footprint.fit(plan.placement, state, rooms, moves_experts=moves_experts)


def _leaner(plan: Plan) -> Iterator[Plan]:
    yield plan
    if plan.rollback and not plan.mtp:  # suffix drafts alone are too rare to pay for it
        yield (plan := replace(plan, rollback=0))
    while room := plan.room.halved(_SMALLEST_FITTED):
        yield (plan := replace(plan, room=room))
    if plan.mtp:
        yield replace(plan, mtp=False, rollback=0)


def _changes(asked: Plan, plan: Plan, footprint: Footprint) -> list[str]:
    placement, changes = plan.placement, []
    if plan.room != asked.room:
        changes.append(f"the KV cache holds {plan.room.tokens} tokens")
    if plan.mtp != asked.mtp:
        changes.append("the MTP head is left out")
    if placement.cpu_moe not in (0, asked.placement.cpu_moe):
        layers = "all" if placement.cpu_moe == ALL else placement.cpu_moe
        changes.append(f"the experts of {layers} layers stay in RAM")
    if in_ram := footprint.layers - footprint.layers_on_gpu(placement):
        changes.append(f"{in_ram} of {footprint.layers} layers run on the CPU")
    return changes
