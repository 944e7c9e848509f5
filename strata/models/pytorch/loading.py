"""From options to a runner: the fast path where it is shown to be right, else the fallback."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import nn

from strata.config import Config
from strata.errors import InputError, ModelError, OutOfMemoryError
from strata.models.gguf.room import DEFAULT_CONTEXT
from strata.models.names import is_gguf
from strata.models.protocol import Model
from strata.models.pytorch import checkpoint, mtp_weights, parity
from strata.models.pytorch.assembly import Plan, assemble, state_versions, warn_of_no_mtp
from strata.models.pytorch.batch import Mark
from strata.models.pytorch.devices import Share, read_dtype, read_shares
from strata.models.pytorch.fallback import Fallback
from strata.models.pytorch.ops import plain
from strata.models.pytorch.placement import Cost, Footprint, Placement, layout_for, place
from strata.models.pytorch.platform import free_bytes
from strata.models.pytorch.quant.pretrained import Quantised
from strata.models.pytorch.site import Operators, Site
from strata.models.pytorch.state.kv import KvLayout
from strata.models.pytorch.structure import NotFast, layers_of, text_only, towers, weight_bytes
from strata.models.pytorch.survey import Survey
from strata.models.pytorch.swaps import recurrent

_log = logging.getLogger(__name__)
_UNBOUNDED_CONTEXT = 2**20  # for a model that names no limit of its own

_Costs = Callable[[KvLayout], list[Cost]]


class Checkpoint(Protocol):
    """Where the fast path gets its weights."""

    @property
    def config(self) -> Any: ...

    def measure(self, outline: Any) -> None:
        """Gives a meta outline's weights the sizes that they will have."""

    def read(self, dtype: torch.dtype, devices: dict[str, str]) -> Any:
        """The model. `devices` maps the names of modules to where their weights go."""

    def read_mtp(self, outline: Any) -> nn.ModuleDict | None:
        """In host memory."""


class _Pretrained(NamedTuple):
    """What transformers' own loader reads."""

    config: Any
    options: Config

    def measure(self, outline: Any) -> None:
        """They have them already."""

    def read(self, dtype: torch.dtype, devices: dict[str, str]) -> Any:
        with checkpoint.for_stages():
            return checkpoint.read_weights(self.config, self.options, dtype, devices)

    def read_mtp(self, outline: Any) -> nn.ModuleDict | None:
        return mtp_weights.read(outline, partial(checkpoint.read_tensors, self.options))


def load_model(options: Config) -> Model:
    shares = read_shares(options)
    config = checkpoint.read_config(options)
    dtype = read_dtype(options.dtype, [share.device for share in shares], config)
    quantisation = checkpoint.quantisation_of(config, options)
    try:
        if quantisation:
            return _load_packed(Quantised(config, quantisation, options), dtype, shares, options)
        return load_fast(_Pretrained(config, options), dtype, shares, options)
    except NotFast as refusal:
        reason = str(refusal)
    if options.kv_dtype != "auto":
        raise InputError(f"--kv-dtype needs the fast path, which this model cannot take: {reason}")
    outline = checkpoint.outline(config, options, dtype)
    # transformers' cache grows as it goes, so it has no pool to fill the card with.
    planned = replace(options, memory_share=None)
    scale = _weight_scale(outline, options) if quantisation else 1
    placement = _place(outline, shares, planned, partial(_estimated_costs, outline, scale))
    try:
        model = checkpoint.read_weights(config, options, dtype, _device_map(outline, placement))
    except ModelError as error:
        if not quantisation or isinstance(error, OutOfMemoryError):
            raise
        raise ModelError(
            f"{str(error).rstrip('.')}. It is left to transformers because {reason}"
        ) from error
    _log.warning(
        f"{options.model} runs through transformers' own cache, uncaptured and one slot at "
        f"a time, because {reason}"
    )
    return Fallback(model, placement, options.slots)


def _load_packed(
    source: Checkpoint, dtype: torch.dtype, shares: list[Share], options: Config
) -> Model:
    model = load_fast(source, dtype, shares, options)
    if any(share.device.type == "cpu" for share in shares):
        _log.warning(
            f"{options.model} is slow on the CPU, which unpacks its weights for each pass: "
            "use the model unquantised, or a GGUF file of it"
        )
    return model


def load_fast(
    source: Checkpoint, dtype: torch.dtype, shares: list[Share], options: Config, least: int = 0
) -> Model:
    """Raises `NotFast`. With room for a context of less than `least`, a model does not fit."""
    config = source.config
    outline = checkpoint.outline(config, options, dtype)
    unused = towers(outline)
    with checkpoint.reporting(progress=False):
        survey = Survey(text_only(outline))
    source.measure(outline)
    versions = state_versions(options.slots, len(shares))
    costs = partial(_surveyed_costs, outline, survey, options.slots, versions)
    placement = _place(outline, shares, options, costs)
    held = placement.growth.context if placement.growth else placement.context
    if held < min(least, placement.layout.longest) and not options.kv_cache_mib:
        raise OutOfMemoryError(f"the model leaves room for a context of only {held} tokens")
    try:  # only now, since it may download weights
        if mtp := source.read_mtp(outline) if options.uses_mtp else None:
            with_mtp = partial(_with_mtp, costs, survey, outline.dtype)
            placement = _place(outline, shares, options, with_mtp, weight_bytes(mtp))
    except mtp_weights.UnfitHead as reason:
        mtp = None
        warn_of_no_mtp(reason)
    except OutOfMemoryError:
        mtp = None
        warn_of_no_mtp("it does not fit beside the model: lower --context or --slots")
    fusions = parity.verified_fusions(config, [len(layers) for _, layers in placement.stages])
    model = source.read(dtype, _device_map(outline, placement, on_host=unused))
    return assemble(model, Plan(survey, fusions), placement, options, mtp)


def _place(
    outline: Any, shares: list[Share], options: Config, costs: _Costs, mtp: int = 0
) -> Placement:
    config = outline.config.get_text_config()
    longest = max(getattr(config, "max_position_embeddings", None) or 0, 0) or _UNBOUNDED_CONTEXT
    if options.draft_model and is_gguf(options.model) and not options.context:
        longest = min(longest, DEFAULT_CONTEXT)  # as on llama.cpp; a draft model must hold it too
    head = outline.get_output_embeddings() or nn.Identity()  # remote code may not name its own
    tied = not {*head.parameters()}.isdisjoint(outline.get_input_embeddings().parameters())
    before = weight_bytes(outline) - weight_bytes(layers_of(outline)[1])
    slides = bool(getattr(config, "sliding_window", None))
    footprint = Footprint(
        embedding=before - (0 if tied else weight_bytes(head)),
        layers=costs(layout_for(shares, longest, options, slides)),
        head=weight_bytes(head),
        tied=tied and shares[-1].device.type != "cpu",  # the CPU packs a copy of the head
        longest=longest,
        mtp=mtp,
        slides=slides,
    )
    free = {share.device: free_bytes(share.device) for share in shares}
    return place(footprint, shares, options, free)


def _surveyed_costs(
    outline: Any, survey: Survey, slots: int, versions: int, layout: KvLayout
) -> list[Cost]:
    prefix, layers = layers_of(outline)
    site = Site(outline.device, outline.dtype, slots, 0, 1, layout, cast(Operators, plain))
    costs = []
    for number, layer in enumerate(layers):
        fixed, pooled = weight_bytes(layer), 0
        for name, module in layer.named_modules(prefix=f"{prefix}.{number}"):
            if (shape := survey.attention.get(name)) and not shape.source:
                per_token = shape.planes * layout.head_bytes(shape.size, outline.dtype)
                ring = layout.ring_pages(shape.window)
                fixed += slots * ring * layout.page_tokens * per_token
                pooled += 0 if ring else per_token
            elif adapter := recurrent.adapter_for(module):
                fixed += versions * sum(p.nbytes for p in adapter(module, site).layer.state(Mark()))
        costs.append(Cost(fixed, pooled))
    return costs


def _with_mtp(costs: _Costs, survey: Survey, dtype: torch.dtype, layout: KvLayout) -> list[Cost]:
    """The head's K/V lies with the last layer's."""
    *others, last = costs(layout)
    shape = [*survey.attention.values()][-1]
    added = shape.planes * layout.head_bytes(shape.size, dtype)
    return [*others, last._replace(per_token=last.per_token + added)]


def _estimated_costs(outline: Any, scale: float, layout: KvLayout) -> list[Cost]:
    """As if each layer that is not recurrent had the config's K/V heads."""
    config = outline.config.get_text_config()
    fields = config.to_dict()  # an attribute would refuse to answer, if it differs between layers

    def given(name: str) -> Any:
        return fields.get(config.attribute_map.get(name, name))

    per_token = 0
    if heads := given("num_attention_heads"):
        size = given("head_dim") or outline.get_input_embeddings().weight.shape[1] // heads
        kv_heads = given("num_key_value_heads") or heads
        per_token = 2 * kv_heads * layout.head_bytes(size, outline.dtype)
    costs = []
    for layer in layers_of(outline)[1]:
        is_recurrent = any(isinstance(module, nn.Conv1d) for module in layer.modules())
        costs.append(Cost(int(weight_bytes(layer) * scale), 0 if is_recurrent else per_token))
    return costs


def _weight_scale(outline: Any, options: Config) -> float:
    """The layers' size in a quantised checkpoint, over their size in the outline."""
    prefix, layers = layers_of(outline)
    if not (files := checkpoint.shards(options)):
        return 0.5 / int(outline.dtype.itemsize)  # a narrow guess, so as to refuse none wrongly
    # A tower's layers have such names too, but not as many bytes.
    numbered, sizes = re.compile(rf"(.*{prefix.rpartition('.')[2]})\.(\d+)\."), Counter[str]()
    for file in (checkpoint.opened(name, options.model) for name in files):
        for name in file.keys():  # noqa: SIM118
            if (found := numbered.match(name)) and int(found[2]) < len(layers):
                sizes[found[1]] += file.get_tensor(name).nbytes  # which maps it, and reads nothing
    return max(sizes.values(), default=0) / weight_bytes(layers)


def _device_map(
    outline: nn.Module, placement: Placement, on_host: Sequence[str] = ()
) -> dict[str, str]:
    """Layers go to their stages, what precedes them to the first, and the rest to the last."""
    homes = [str(device) for device, layers in placement.stages for _ in layers]
    if len({*homes, *("cpu" for _ in on_host)}) == 1:
        return {"": homes[0]}
    prefix = layers_of(outline)[0]
    devices = {f"{prefix}.{number}": home for number, home in enumerate(homes)}
    home = homes[0]
    for name in outline.state_dict():
        if name.startswith(f"{prefix}."):
            home = homes[-1]
        else:
            devices[name.rpartition(".")[0] or name] = home
    return devices | dict.fromkeys(on_host, "cpu")
