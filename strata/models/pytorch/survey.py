"""Learns what state a model keeps by watching one forward pass, which needs no weights.

It also refuses what a short comparison of logits would miss, since it shows only in long texts.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strata.kernels.hardware import gist
from strata.models.pytorch.experts import Experts
from strata.models.pytorch.state.attention import AttentionShape
from strata.models.pytorch.structure import NotFast, layers_of
from strata.models.pytorch.swaps import attention, recurrent, rowwise, sums

_TOKENS = 19  # no model has a dimension of this size, so it marks the tokens
_LAYER_TYPES = re.compile("(full_|sliding_|linear_|)attention|mamba|conv|mlp|moe|dense|sparse")
_ATTENTION_TENSORS = {"s_aux", "position_ids"}
_SMOOTH = re.compile(
    "_*(get|getitem|len|size|dim|view|reshape|transpose|contiguous|(un)?squeeze|expand|chunk|split"
    "|cat|to|float|type|type_as|r?mul|r?add|sub|neg|sigmoid)_*"
)


class Survey(TorchFunctionMode):
    """On the meta device a step that would wait for a GPU fails, so what passes fits a graph."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.attention: dict[str, AttentionShape] = {}
        self.recurrent: list[str] = []
        self.uneven: set[str] = set()
        """Modules that do more than add and multiply. They stay, as a clamp may hide from tests."""
        self.summing: set[str] = set()
        """Modules whose own code takes sums that would round by the batch."""
        self._running = [""]
        self._keys: dict[str, Tensor] = {}
        self._config = model.config.get_text_config()
        self._watch(model)
        prefix = f"{layers_of(model)[0]}."
        if not self.attention and not self.recurrent:
            raise NotFast("its layers do not use transformers' attention interface")
        if not all(name.startswith(prefix) for name in (*self.attention, *self.recurrent)):
            raise NotFast("it keeps state outside its layers")

    def _watch(self, model: Any) -> None:
        if not type(model).__module__.startswith("transformers.models."):
            raise NotFast("it brings its own code")
        if type(model.get_output_embeddings()) is not nn.Linear:
            raise NotFast("its head is not a plain linear layer")
        for kind in getattr(self._config, "layer_types", None) or ():
            if not _LAYER_TYPES.fullmatch(kind):
                raise NotFast(f"it has {kind} layers")
        with ExitStack() as undo, torch.inference_mode():
            for name, module in model.named_modules():
                for attribute, stand_in in self._stand_ins(name, module).items():
                    vars(module)[attribute] = stand_in
                    undo.callback(vars(module).pop, attribute)
            own = model.config._attn_implementation
            undo.callback(setattr, model.config, "_attn_implementation", own)
            model.config._attn_implementation = attention.IMPLEMENTATION
            numbers = torch.arange(_TOKENS, dtype=torch.int32, device=model.device)[None]
            try:
                with self:
                    model(input_ids=numbers, position_ids=numbers, use_cache=False)
            except NotFast:
                raise
            except Exception as error:
                culprit = type(model.get_submodule(self._running[-1])).__name__
                raise NotFast(f"its {culprit} cannot run on packed tokens: {gist(error)}") from None

    def _stand_ins(self, name: str, module: nn.Module) -> dict[str, Any]:
        forward: Callable[..., Any] = module.forward
        if recurrent.adapter_for(module):
            forward = partial(self._recur, name)
        elif Experts.fits(module):
            forward = _unchanged
        elif rowwise.is_rotary(module):
            forward = rowwise.fixed_rotary(module, None)
        elif isinstance(module, nn.Conv1d):
            forward = self._convolve

        def noted(*arguments: Any, **options: Any) -> Any:
            self._running.append(name)
            result = forward(*arguments, **options)
            self._running.pop()
            return result

        found = {"forward": noted, "strata_attention": partial(self._attend, name, module)}
        return found | ({"expand_kv": attention.unexpanded} if attention.has_latent(module) else {})

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **options or {})
        if not _SMOOTH.fullmatch(function.__name__):
            self.uneven.add(self._running[-1])
        if function.__name__ in sums.SUMS:
            self.summing.add(self._running[-1])
        if isinstance(result, Tensor):
            if result.shape.count(_TOKENS) > 1:
                raise NotFast("it relates tokens outside transformers' attention interface")
            if function is torch.arange and len(result) == _TOKENS:
                raise NotFast("it counts positions by itself")
        return result

    def _convolve(self, *_: Any) -> None:
        raise NotFast("it has a kind of recurrent layer that Strata does not know")

    def _recur(self, name: str, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        self._check_first_call(name)
        self.recurrent.append(name)
        return hidden_states

    def _check_first_call(self, name: str) -> None:
        if name in self.attention or name in self.recurrent:
            raise NotFast("it runs a layer more than once")

    def _attend(
        self,
        name: str,
        module: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        self._check_first_call(name)
        given = {key for key, value in options.items() if isinstance(value, Tensor)}
        if attention_mask is not None or given - _ATTENTION_TENSORS:
            raise NotFast("its attention takes a mask or a bias of its own")
        heads, size = queries.shape[1], queries.shape[3]
        cached, value_size, output = size, size, values.shape[3]
        if attention.has_latent(module):
            cached, value_size, output = keys.shape[3] + output, keys.shape[3], module.v_head_dim
        elif output > size:
            raise NotFast("its values are wider than its keys")
        self.attention[name] = AttentionShape(
            heads=heads,
            kv_heads=keys.shape[1],
            size=cached,
            value_size=value_size,
            scale=float(options.get("scaling") or size**-0.5),
            window=options.get("sliding_window") or self._window_of(module),
            softcap=options.get("softcap"),
            source=next((other for other, seen in self._keys.items() if seen is keys), None),
        )
        self._keys[name] = keys
        return queries[..., :1].transpose(1, 2).expand(-1, -1, -1, output).contiguous()

    def _window_of(self, module: Any) -> int | None:
        """Some models give the window only to their mask."""
        kinds = getattr(self._config, "layer_types", None)
        slides = kinds and kinds[module.layer_idx] == "sliding_attention"
        return self._config.sliding_window if slides else None


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states
