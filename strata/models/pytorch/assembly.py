"""Makes a loaded transformers model into the fast path's stages, by swapping its modules."""

import copy
import gc
import logging
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from strata.config import MAX_WINDOW_ROWS, Config
from strata.kernels.hardware import gist
from strata.models.pytorch import platform, trial
from strata.models.pytorch.experts import Experts
from strata.models.pytorch.memory import room_for
from strata.models.pytorch.mtp import Mtp
from strata.models.pytorch.mtp_weights import UnfitHead
from strata.models.pytorch.ops import plain
from strata.models.pytorch.placement import Growth, Placement
from strata.models.pytorch.quant.filling import put
from strata.models.pytorch.quant.layouts import Matrix, moved
from strata.models.pytorch.runner import Runner
from strata.models.pytorch.site import Operators, Site
from strata.models.pytorch.stage import EndOfStage, Stage
from strata.models.pytorch.structure import layers_of, text_only, weight_bytes
from strata.models.pytorch.survey import Survey
from strata.models.pytorch.swaps import attention, recurrent, rowwise, sums

_log = logging.getLogger(__name__)

_RESERVE = 512 * 2**20  # for the sampler, libraries' workspaces and whatever else uses the card
_SNAPSHOTS = 3

FUSIONS = ("linear", "norm", "residual", "mlp", "attention", "router", "mixture")
_LEAVES = {"linear": rowwise.linear, "norm": rowwise.norm, "router": rowwise.router}


class Plan(NamedTuple):
    survey: Survey
    fusions: frozenset[str]


def state_versions(slots: int, stages: int) -> int:
    """The empty state; and for each slot, what is committed and what each open pass stores."""
    return 1 + slots * (2 if stages == 1 else 3)


def assemble(
    model: Any, plan: Plan, placement: Placement, options: Config, mtp: nn.ModuleDict | None = None
) -> Runner:
    """A runner whose GPU stages and MTP head have been tried, and which uses what passed."""
    runner = assemble_plain(model, plan, placement, options)
    for stage in runner.parts:
        if stage.site.device.type != "cpu":
            trial.fuse(runner, stage, capture=options.capture)
            platform.release_cached(stage.site.device)
    if mtp:
        _add_mtp(runner, mtp, model, plan)
    if placement.growth:
        runner.allocate(max(_fitting_pool(runner, placement.growth), placement.pool))
    return runner


def warn_of_no_mtp(reason: object) -> None:
    _log.warning(f"the model's MTP head is left out, which slows decoding, because {reason}")


def _add_mtp(runner: Runner, modules: nn.ModuleDict, model: Any, plan: Plan) -> None:
    """Consumes `modules`, so that a head which fails leaves its memory to the pool."""
    try:
        with room_for("the MTP head"), torch.no_grad():
            runner.attach(_assemble_mtp(modules, model, plan, runner.parts[-1].site))
        trial.hold_mtp(runner)
    except Exception as error:  # the model runs as well without it, whatever went wrong
        warn_of_no_mtp(error if isinstance(error, UnfitHead) else f"it failed ({gist(error)})")
        runner.attach(None)
    if not runner.mtp:
        modules.clear()
        gc.collect()
    platform.release_cached(runner.parts[-1].site.device)


def _assemble_mtp(modules: Any, model: Any, plan: Plan, last: Site) -> Mtp:
    """Its layer is like the model's last that attends, and takes the same stand-ins."""
    site = Site(
        last.device,
        last.dtype,
        last.slots,
        last.context,
        last.versions,
        last.layout,
        last.operators,
    )
    size = weight_bytes(modules) + model.get_output_embeddings().weight.nbytes
    modules.layer.self_attn.config._attn_implementation = attention.IMPLEMENTATION
    for name, module in modules.to(site.device).items():
        like = [*plan.survey.attention][-1].removesuffix("self_attn") if name == "layer" else ""
        _swap(module, like, plan, site)
    if "residual" in plan.fusions:
        modules.layer.forward = rowwise.deferring(modules.layer)
    embedding = model.get_input_embeddings().weight
    if embedding is model.get_output_embeddings().weight and site.device.type != "cpu":
        embedding = last.output.weight  # which is there already
    embedding = moved(embedding, site.device)
    return Mtp(modules, site, embedding=embedding, output=last.output, weight_bytes=size)


def _fitting_pool(runner: Runner, growth: Growth) -> int:
    """The most tokens that leave each GPU what the largest pass was seen to need."""
    devices = {stage.site.device for stage in runner.parts}
    runner.allocate(runner.max_chunk + runner.max_rows)
    with platform.peak_growth(devices) as needed:
        trial.largest_pass(runner, runner.max_chunk)
    # Graphs hold at most a window in each slot. Their temporaries and results stay apart.
    with platform.peak_growth(devices) as captured:
        trial.largest_pass(runner, MAX_WINDOW_ROWS)
    runner.allocate(0)
    pools = [growth.pool]
    for device in devices:
        platform.release_cached(device)
        stores = [s for stage in runner.parts if stage.site.device == device for s in stage.stores]
        per_token = sum(store.token_bytes for store in stores if not store.ring)
        snapshots = _SNAPSHOTS * runner.state_bytes(growth.context)  # they pass through the device
        headroom = needed[device] + 2 * captured[device] + snapshots + _RESERVE
        room = platform.free_share(device, growth.share) - headroom
        pools.append(room // per_token - runner.page_tokens if per_token else growth.pool)
    return min(pools) if runner.page_bytes else len(runner.marks) * growth.context


def assemble_plain(model: Any, plan: Plan, placement: Placement, options: Config) -> Runner:
    """Consumes `model`, layer by layer, so that no weight is held twice for long."""
    text_only(model).config._attn_implementation = attention.IMPLEMENTATION
    weights, dtype = weight_bytes(model), model.get_input_embeddings().weight.dtype
    vocab = model.get_output_embeddings().out_features
    versions = state_versions(options.slots, len(placement.stages))
    context = placement.growth.context if placement.growth else placement.context
    captured = max(options.slots * MAX_WINDOW_ROWS, 2 * MAX_WINDOW_ROWS)
    operators, prefix, stages = cast(Operators, plain), layers_of(model)[0], []
    with room_for("the model's state"), torch.no_grad():
        for device, numbers in placement.stages:
            site = Site(
                device, dtype, options.slots, context, versions, placement.layout, operators
            )
            stages.append(Stage(site, _stage_model(model, prefix, plan, site, numbers), numbers))
    runner = Runner(stages, vocab=vocab, weight_bytes=weights, captured_tokens=captured)
    runner.allocate(placement.pool if runner.page_bytes else options.slots * context)
    return runner


def _stage_model(model: Any, prefix: str, plan: Plan, site: Site, numbers: range) -> nn.Module:
    """A copy of the model that shares its weights, and skips the layers of other stages."""
    layers = model.get_submodule(prefix)
    shared: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
    own_layers = shared[id(layers)] = nn.ModuleList()
    copied = copy.deepcopy(model, shared)
    del shared  # or each weight would outlive the joined matrix that takes its place
    site.choices.update(plan.fusions)
    _localise(copied, site, first=numbers.start == 0, last=numbers.stop == len(layers))
    _swap(copied, "", plan, site)
    for number, layer in enumerate(layers):
        if number in numbers:
            _swap(layer.to(site.device), f"{prefix}.{number}.", plan, site)
            if "residual" in plan.fusions:
                layer.forward = rowwise.deferring(layer)
            platform.release_cached(site.device)
        elif number < numbers.start:
            layer = _hollow(layer, lambda *_, **__: site.batch.received)
        else:
            layer = _hollow(layer, _end_stage)
        own_layers.append(layer)
    return cast(nn.Module, copied)


def _localise(model: Any, site: Site, *, first: bool, last: bool) -> None:
    """Bring what surrounds the layers to the stage's device, but for what it does not need."""
    head = model.get_output_embeddings()
    for module in [m for m in model.modules() if not isinstance(m, Matrix | nn.ParameterList)]:
        is_unused = not last if module is head else not first and isinstance(module, nn.Embedding)
        packed = [pair for pair in module.named_children() if isinstance(pair[1], Matrix)]
        weight: Any
        for name, weight in [*module.named_parameters(recurse=False), *packed]:
            nothing = torch.zeros((), dtype=weight.dtype, device=site.device).expand(weight.shape)
            put(module, name, nothing if is_unused else moved(weight, site.device))
        if is_unused and module is not head:
            module.forward = lambda ids, *_, row=module.weight[0], **__: row.expand(*ids.shape, -1)
    model.to(site.device)
    head.forward = rowwise.head(head, site) if last else _end_stage


def _hollow(layer: nn.Module, forward: rowwise.Forward) -> nn.Module:
    hollow = copy.copy(layer)
    vars(hollow).update(_modules={}, _parameters={}, _buffers={}, forward=forward)
    return hollow


def _end_stage(hidden_states: Tensor, *_: Any, **__: Any) -> None:
    raise EndOfStage(hidden_states.contiguous())


def _swap(module: Any, prefix: str, plan: Plan, site: Site) -> None:
    """Give a module its stand-in, or else its children theirs."""
    if "forward" in vars(module):
        return
    if forward := _for_block(module, prefix.removesuffix("."), plan, site):
        module.forward = forward
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                delattr(module, name)
    elif forward := _for_leaf(module, plan, site):
        module.forward = forward
    else:
        name = prefix.removesuffix(".")
        may_mix = "mixture" in plan.fusions and name not in plan.survey.uneven
        if name in plan.survey.summing:
            module.forward = sums.with_own_sums(module, site)
        elif may_mix and (forward := rowwise.mixture(module)):
            module.forward = forward
        for own, child in list(module.named_children()):
            _swap(child, f"{prefix}{own}.", plan, site)


def _for_block(module: Any, name: str, plan: Plan, site: Site) -> rowwise.Forward | None:
    """A stand-in that has taken the weights of the module's linear layers."""
    fusions = () if name in plan.survey.uneven else plan.fusions
    if name in plan.survey.recurrent and (adapter := recurrent.adapter_for(module)):
        mixer = adapter(module, site)
        site.recurrent.append(mixer.layer)
        return mixer
    if shape := plan.survey.attention.get(name):
        layer = site.attention(name, shape)
        if "attention" in fusions and (forward := attention.fused(module, layer, site)):
            return forward
        attention.adapt(module, layer, site)
    return rowwise.gated_mlp(module, site) if "mlp" in fusions else None


def _for_leaf(module: Any, plan: Plan, site: Site) -> rowwise.Forward | None:
    if Experts.fits(module):
        return rowwise.experts(module, site)
    if rowwise.is_rotary(module):
        if rowwise.has_longrope(module):
            site.choices.add(f"longrope for {site.layout.longest}")
        return rowwise.fixed_rotary(module, site.layout.longest)
    found = (make(module, site) for fusion, make in _LEAVES.items() if fusion in plan.fusions)
    return next(filter(None, found), None)
