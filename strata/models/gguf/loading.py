"""From `Config` to a runner."""

import platform
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from strata.config import Config
from strata.errors import InputError, ModelError, OutOfMemoryError
from strata.models.gguf.context import Context
from strata.models.gguf.files import locate
from strata.models.gguf.library import NativeError, describe_build, llama
from strata.models.gguf.mtp import Head, head_layer
from strata.models.gguf.placement import Footprint, Placement, asked_placement
from strata.models.gguf.plan import Plan, fitted
from strata.models.gguf.room import CELL_PADDING, Room
from strata.models.gguf.runner import GgufRunner
from strata.models.gguf.shape import measure
from strata.models.gguf.tensors import layer_of, output_bytes, tensor_sizes
from strata.models.gguf.weights import NO_MEMORY, Weights

_SMALLEST_DEFAULT = 2048
_SNAPSHOT_VERSION = 2  # raise it with any change to a snapshot's layout


def load_runner(options: Config) -> GgufRunner:
    api = llama()
    _check(options)
    placement, path = asked_placement(options), locate(options.model)
    sizes = tensor_sizes(path)
    plan = _plan(options, placement, path, sizes)
    with ExitStack() as on_failure:
        weights = on_failure.enter_context(closing(plan.weights(path)))
        plan, memory, head = _open_contexts(plan, weights)
        on_failure.pop_all()
    number = api.llama_model_n_layer(weights.handle)
    head_bytes = sum(size for name, size in sizes.items() if layer_of(name) == number)
    # Such a model's rotary embedding follows the size of a stream.
    scaling = f"{weights.metadata('general.architecture')}.rope.scaling.original_context_length"
    kinds = [plan.kv_type, plan.mtp, plan.room.streams]  # a saved state names its streams
    kinds += [plan.room.stream_tokens] if weights.metadata(scaling) else []
    build = f"{_SNAPSHOT_VERSION} {describe_build()} {platform.machine()}"
    return GgufRunner(
        memory,
        plan.room,
        mtp=Head(head, options.slots, head_bytes + output_bytes(sizes)) if head else None,
        max_chunk=plan.max_chunk,
        rows_a_read=plan.rows_a_read,
        weight_bytes=api.llama_model_size(weights.handle),
        sliding_window=api.llama_model_n_swa(weights.handle),
        hardware=plan.placement.hardware(),
        gpu=plan.placement.last_gpu(),
        arithmetic=f"{build} {plan.placement} {kinds}",
        checks_snapshots=options.nan_guard,
    )


def _check(options: Config) -> None:
    if options.layer_split is not None:
        raise InputError("llama.cpp takes no --layer-split: it uses every visible GPU")
    if options.slots > (most := llama().llama_max_parallel_sequences()):
        raise InputError(f"llama.cpp runs at most {most} slots, not {options.slots}")


def _plan(options: Config, placement: Placement, path: Path, sizes: dict[str, int]) -> Plan:
    api = llama()
    outline = Weights(path, n_gpu_layers=0, no_alloc=True, load_mode=api.LLAMA_LOAD_MODE_NONE)
    with closing(outline):
        handle = outline.handle
        if api.llama_model_has_encoder(handle) or api.llama_model_is_diffusion(handle):
            raise ModelError(f"{path} is not a decoder-only language model")
        layers, heads = api.llama_model_n_layer(handle), api.llama_model_n_layer_nextn(handle)
        if heads and not any(layer_of(name) == 0 for name in sizes):
            raise ModelError(f"{path} holds only an MTP head: use a file that has the model too")
        mtp = options.uses_mtp and head_layer(outline, sizes) == layers
        trained = api.llama_model_n_ctx_train(handle)
    footprint = Footprint(sizes, layers, heads)
    dtype = options.dtype or "float16"
    plan = Plan(
        placement=replace(placement, cpu_moe=min(placement.cpu_moe, layers + heads)),
        room=Room(slots=1, context=CELL_PADDING, tokens=CELL_PADDING, is_default=False),
        kv_type=dtype if options.kv_dtype == "auto" else options.kv_dtype,
        rollback=options.spec - 1,
        mtp=mtp,
        has_experts=footprint.has_experts,
    )
    room = Room.of(options, trained, lambda: _token_bytes(plan, path))
    return fitted(replace(plan, room=room), path, footprint, options)


def _open_contexts(plan: Plan, weights: Weights) -> tuple[Plan, Context, Context | None]:
    """A default room shrinks until it can be allocated."""
    while True:
        try:
            with ExitStack() as on_failure:
                memory = on_failure.enter_context(closing(plan.context(weights)))
                head = plan.context(weights, head=True) if plan.mtp else None
                on_failure.pop_all()
            return plan, memory, head
        except NativeError as error:
            if not NO_MEMORY.search(str(error)):
                raise _cannot_run(weights.path, plan, error) from None
        if not (room := plan.room.halved(_SMALLEST_DEFAULT)):
            raise OutOfMemoryError(
                f"no memory for a KV cache of {plan.room.tokens} tokens: "
                "lower --context, --slots or --gpu-layers"
            )
        plan = replace(plan, room=room)


def _cannot_run(path: Path, plan: Plan, error: NativeError) -> ModelError:
    advice = f"; leave out --kv-dtype {plan.kv_type}" if "cache type" in str(error) else ""
    return ModelError(f"llama.cpp cannot run {path}: {error}{advice}")


def _token_bytes(small: Plan, path: Path) -> int:
    """Measured on the CPU, with the weights mapped and never copied."""
    small = replace(small, placement=Placement(layers=0))
    with closing(small.weights(path, use_extra_bufts=False)) as weights:
        window = llama().llama_model_n_swa(weights.handle)
        shapes = []
        for memory in filter(None, _open_contexts(small, weights)[1:]):
            with closing(memory):
                shapes.append(measure(memory, 0 if memory.is_head else window))
    return sum(shape.bytes_a_token - shape.window_bytes_a_token for shape in shapes)
