"""Stand-ins for the modules that treat each token alone."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from strata.models.pytorch.batch import FINAL_STATES
from strata.models.pytorch.experts import Experts, Routing, activation_name
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.norm import Norm
from strata.models.pytorch.quant.filling import put
from strata.models.pytorch.site import Site

Forward = Callable[..., Any]

_MLP_PARTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)


class Residual:
    """The residual stream. It puts off an addition, since the next norm makes that for free.

    To anything but an addition or a norm it is the tensor that it stands for.
    """

    def __init__(self, hidden: Tensor, update: Tensor | None = None) -> None:
        self.hidden, self.update = hidden, update

    def settled(self) -> Tensor:
        if self.update is not None:
            self.hidden, self.update = self.hidden + self.update, None
        return self.hidden

    def __add__(self, other: Any) -> Any:
        hidden = self.settled()
        fits = isinstance(other, Tensor) and other.shape == hidden.shape
        return Residual(hidden, other) if fits and other.dtype == hidden.dtype else hidden + other

    __radd__ = __add__

    def __mul__(self, other: Any) -> Any:
        return self.settled() * other

    def __getattr__(self, name: str) -> Any:
        return getattr(self.hidden if name in ("shape", "dtype") else self.settled(), name)

    @classmethod
    def __torch_function__(
        cls, function: Forward, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is Tensor.add and len(arguments) == 2 and not options:
            first, second = arguments
            return first + second if isinstance(first, cls) else second + first
        arguments, options = tree_map_only(cls, cls.settled, (arguments, options or {}))
        return function(*arguments, **options)


def deferring(layer: nn.Module) -> Forward:
    """A layer's own forward, given its input as a `Residual`."""
    own = layer.forward

    def forward(hidden_states: Tensor | Residual, *arguments: Any, **options: Any) -> Any:
        stream = hidden_states if isinstance(hidden_states, Residual) else Residual(hidden_states)
        return own(stream, *arguments, **options)

    return forward


def norm(module: nn.Module, site: Site) -> Forward | None:
    if not (found := Norm.of(module)):
        return None

    def forward(hidden_states: Tensor | Residual) -> Tensor:
        stream = hidden_states if isinstance(hidden_states, Residual) else Residual(hidden_states)
        stream.hidden, rows = site.operators.add_norm(stream.hidden, stream.update, found)
        stream.update = None
        return rows

    return forward


def linear(module: nn.Module, site: Site) -> Forward | None:
    if type(module) is not nn.Linear:
        return None
    matrix = Linear.of(module)
    put(module, "weight", matrix.weight)

    def forward(rows: Tensor) -> Tensor:
        products = site.operators.project(rows.reshape(-1, rows.shape[-1]), matrix)
        return products.view(*rows.shape[:-1], -1)

    return forward


def gated_mlp(module: nn.Module, site: Site) -> Forward | None:
    children: dict[str, Any] = dict(module.named_children())
    names = next((names for names in _MLP_PARTS if set(names) < children.keys()), ())
    parts = [children.pop(name) for name in names]
    if len(children) != 1 or {type(part) for part in parts} != {nn.Linear}:
        return None
    if not (activation := activation_name(*children.values())):
        return None
    gate_up, down = Linear.of(*parts[:-1]), Linear.of(parts[-1])

    def forward(hidden_states: Tensor) -> Tensor:
        operators, rows = site.operators, hidden_states.reshape(-1, hidden_states.shape[-1])
        inner = operators.project(rows, gate_up, activation)
        return operators.project(inner, down).view(hidden_states.shape)

    return forward


def router(module: Any, site: Site) -> Forward | None:
    """The two usual kinds: Qwen's softmax, and DeepSeek's sigmoid with a bias and groups."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if not hasattr(module, "norm_topk_prob") or not hasattr(module, "top_k"):
        return None
    routing, weight = Routing(module.top_k, bool(module.norm_topk_prob)), tensors.get("weight")
    if tensors.keys() == {"weight", "e_score_correction_bias"} and hasattr(module, "num_group"):
        routing = routing._replace(
            scale=float(module.routed_scaling_factor),
            bias=module.e_score_correction_bias.float(),
            groups=module.num_group,
            kept_groups=module.topk_group,
        )
    elif tensors.keys() != {"weight"} or hasattr(module, "num_group"):
        return None
    assert weight is not None
    # transformers widens some routers at load. Narrow again, they multiply on the tensor cores.
    if routing.bias is not None and weight.to(site.dtype).to(weight.dtype).equal(weight):
        weight = weight.to(site.dtype)
        put(module, "weight", weight)
    matrix = Linear(weight)

    def forward(hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = hidden_states.reshape(-1, weight.shape[1]).to(weight.dtype)
        given = site.operators.project(rows, matrix, None, routing.bias is not None)
        return given, *site.operators.route(given, routing)

    return forward


def experts(module: nn.Module, site: Site) -> Forward:
    found = Experts(module)

    def forward(
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        shared: Tensor | None = None,
    ) -> Tensor:
        return site.operators.mix_experts(hidden_states, top_k_index, top_k_weights, found, shared)

    return forward


def mixture(module: Any) -> Forward | None:
    """DeepSeek's kind, whose parts have their stand-ins. The shared experts join the one sum."""
    if {name for name, _ in module.named_children()} != {"gate", "experts", "shared_experts"}:
        return None
    if not Experts.fits(module.experts) or list(module.parameters(recurse=False)):
        return None

    def forward(hidden_states: Tensor) -> Tensor:
        _, weights, chosen = module.gate(hidden_states)
        rows = hidden_states.flatten(0, -2)
        mixed: Tensor = module.experts(rows, chosen, weights, module.shared_experts(rows))
        return mixed.view(hidden_states.shape)

    return forward


def head(module: nn.Linear, site: Site) -> Forward:
    """Only the rows that were asked for get logits."""
    matrix = site.output = Linear.of(module)
    put(module, "weight", matrix.weight)

    def forward(hidden_states: Tensor) -> Tensor:
        states = site.batch.shared[FINAL_STATES] = hidden_states.squeeze(0)
        rows = states.index_select(0, site.batch.columns.picked)
        if not len(rows):
            return rows.new_empty(1, 0, module.out_features)
        return site.operators.project(rows, matrix)[None]

    return forward


def is_rotary(module: nn.Module) -> bool:
    named = "RotaryEmbedding" in type(module).__name__
    return named and "position_ids" in inspect.signature(module.forward).parameters


def has_longrope(module: nn.Module) -> bool:
    return "longrope" in str(getattr(module, "rope_type", "")) and is_rotary(module)


def fixed_rotary(module: nn.Module, longest: int | None) -> Forward:
    """Keeps the frequencies of the longest context, so that cached keys stay right.

    transformers' decorators would choose them anew for each pass, by its last position.
    """
    choosing, plain = module.forward, inspect.unwrap(type(module).forward)
    chosen = set()

    def forward(x: Tensor, position_ids: Tensor, *kind: Any, **options: Any) -> Any:
        if longest and (key := (*kind, *options.values())) not in chosen:
            choosing(x, torch.full_like(position_ids, longest - 1), *kind, **options)
            chosen.add(key)
        return plain(module, x, position_ids, *kind, **options)

    return forward
