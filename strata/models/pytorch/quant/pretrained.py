"""A quantised safetensors checkpoint as the fast path loads it, with no quantiser's package."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from strata.config import Config
from strata.errors import ModelError
from strata.models.pytorch import checkpoint, mtp_weights
from strata.models.pytorch.quant.filling import Source, fill
from strata.models.pytorch.quant.formats import method_of
from strata.models.pytorch.quant.layouts import Weight, join, stack, unpacked
from strata.models.pytorch.quant.stored import Stored
from strata.models.pytorch.structure import NotFast, holds_experts, layers_of

_PASSED_OVER = (
    r"[._](input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)$",
    r"\.(bias|inv_freq)$",  # some quantisers write zeros for a layer that has no bias
)
_ONE_EXPERT = re.compile(r"(.*)\.\d+\.(gate|up|down)_proj\.weight")
_JOINS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"], ["Concatenate"])

_Found: TypeAlias = dict[str, dict[str | None, list[str]]]
"""The checkpoint's weights by the model's name for them, then by the rule's pattern, if any."""


class Quantised:
    """Raises `NotFast`, at the latest from `measure`, for a format that is not read."""

    def __init__(self, config: Any, quantisation: Mapping[str, Any], options: Config) -> None:
        self._method = method_of(quantisation)
        self.config, self._options = copy.deepcopy(config), options
        for part in self.config, self.config.get_text_config():
            vars(part).pop("quantization_config", None)
        self._sources: dict[str, Source] = {}

    @cached_property
    def _stored(self) -> Stored:
        return Stored(checkpoint.shards(self._options), self._method, self._options.model)

    def measure(self, outline: Any) -> None:
        if not any(map(self._stored.is_packed, self._stored.parts)):
            raise NotFast(f"it names {self._method.name}, but has no safetensors of that format")
        self._sources = self._named_for(outline)
        fill(outline, self._sources, {"": "meta"}, origin=self._options.model)

    def read(self, dtype: torch.dtype, devices: dict[str, str]) -> Any:
        options = self._options
        outline = checkpoint.outline(self.config, options, dtype)
        return fill(
            outline, self._sources, devices, origin=options.model, progress=options.progress
        )

    def read_mtp(self, outline: Any) -> nn.ModuleDict | None:
        """Its one layer is unpacked."""

        def read_tensors(is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
            read = partial(self._stored.read, device=torch.device("cpu"))
            names = filter(is_wanted, self._stored.parts)
            return {name: unpacked(read(name), outline.dtype) for name in names}

        try:
            return mtp_weights.read(outline, read_tensors)
        except (NotFast, ModelError) as reason:
            raise mtp_weights.UnfitHead(str(reason)) from None

    def _named_for(self, outline: Any) -> dict[str, Source]:
        """By transformers' own rules, which rename tensors and join experts."""
        rules, slots = get_model_conversion_mapping(outline), outline.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        found: _Found = defaultdict(lambda: defaultdict(list))
        for stored in sorted(self._stored.parts, key=conversion.dot_natural_key):
            name, pattern = conversion.rename_source_key(
                stored, renamings, converters, outline.base_model_prefix, slots
            )
            if name not in slots and stored in slots:
                name, pattern = stored, None
            found[name][pattern].append(stored)
        sources = self._single_experts(outline, found)
        _check_strays(outline, [name for name in found if name not in slots])
        for name in found.keys() & slots.keys():
            if None in found[name]:
                sources[name] = self._single(outline, name, found[name][None][0])
                continue
            rule = by_pattern[str(next(iter(found[name])))]
            runs = [found[name][pattern] for pattern in rule.source_patterns]
            sources[name] = partial(self._joined, name, runs, _stacks(name, rule, slots[name].ndim))
        return sources

    def _single(self, outline: Any, name: str, stored: str) -> Source:
        module = outline.get_submodule(name.rpartition(".")[0])
        if isinstance(module, Conv1D) and self._stored.is_packed(stored):
            raise NotFast(f"its quantised {name} is transposed")
        return partial(self._stored.read, stored)

    def _single_experts(self, outline: Any, found: _Found) -> dict[str, Source]:
        """Takes out of `found` the experts that a quantiser split, though the original had not."""
        runs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        plain = {
            path
            for path, module in outline.named_modules()
            if holds_experts(module) and module.has_gate and module.is_concatenated
            if not (module.is_transposed or module.has_bias)
        }
        for name in [*found]:
            if (one := _ONE_EXPERT.fullmatch(name)) and one[1] in plain:
                runs[one[1]][one[2]] += found.pop(name)[None]
        return {
            name: partial(self._joined, name, [parts[half] for half in halves], True)
            for path, parts in runs.items()
            for halves in (["gate", "up"], ["down"])
            if (name := f"{path}.{'_'.join(halves)}_proj")
        }

    def _joined(
        self, name: str, runs: Sequence[list[str]], stacks: bool, device: torch.device
    ) -> Weight:
        if len({*map(len, runs)}) > 1 or not runs[0]:
            raise ModelError(f"{self._options.model} lacks some of the tensors of {name}")
        try:
            read = ([self._stored.read(stored, device) for stored in run] for run in runs)
            return join([stack(run) if stacks else run[0] for run in read])
        except ValueError as reason:
            raise NotFast(f"{reason}, in {name}") from None


def _stacks(name: str, rule: Any, dimensions: int) -> bool:
    """Whether a rule stacks experts. It may then join outputs, and do nothing else."""
    steps = [type(step).__name__ for step in rule.operations]
    axes = [0 if step == "MergeModulelist" else dimensions - 2 for step in steps]
    if steps not in _JOINS or axes != [step.dim for step in rule.operations]:
        raise NotFast(f"it is quantised, and its {name} must be rearranged as it is read")
    return "MergeModulelist" in steps


def _check_strays(outline: Any, names: Sequence[str]) -> None:
    """A tensor that the model has no place for may still be part of what a layer computes."""
    prefix, layers = layers_of(outline)
    inside = tuple(f"{prefix}.{number}." for number in range(len(layers)))
    harmless = [*_PASSED_OVER, *(outline._keys_to_ignore_on_load_unexpected or ())]
    for name in names:
        if name.startswith(inside) and not any(re.search(pattern, name) for pattern in harmless):
            raise NotFast(f"it is quantised, and has a tensor that is not read: {name}")
