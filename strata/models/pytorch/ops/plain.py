"""The operators in plain PyTorch, for any device. They visit a batch's feeds one by one."""

from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from strata.models.pytorch import platform
from strata.models.pytorch.batch import LONGEST_WINDOW, Batch, Span
from strata.models.pytorch.experts import ACTIVATIONS, Experts, Routing
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.norm import Norm
from strata.models.pytorch.quant.layouts import unpacked
from strata.models.pytorch.reference import without_gpu_packages
from strata.models.pytorch.state.attention import Attention, Rotation
from strata.models.pytorch.state.kv import LayerKv, quantised
from strata.models.pytorch.state.recurrent import Convolution, Recurrence

CAPTURABLE = {"add_norm", "add_up", "gate_norm", "project", "project_heads", "route"}
"""These read nothing from the host, so a graph can hold them beside fused operators."""

_LONG_RUN = 256  # tokens
_STEPWISE_TOKENS = 16  # up to here, a step a token beats the chunked form of the delta rule
_SCAN_TOKENS = 64  # Mamba 2 weighs so many tokens against each other at once


def add_norm(hidden: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    hidden = hidden if update is None else hidden + update
    return hidden, norm(hidden)


def gate_norm(rows: Tensor, gates: Tensor, norm: Norm) -> Tensor:
    return (norm(rows.float()) * functional.silu(gates.float())).to(rows.dtype)


def add_up(rows: Tensor) -> Tensor:
    return rows.sum(1, keepdim=True, dtype=torch.float32)


def project(rows: Tensor, linear: Linear, gate: str | None = None, scores: bool = False) -> Tensor:
    if scores and rows.dtype == torch.float32:
        return linear(rows).sigmoid()
    if scores:
        return functional.linear(rows.float(), unpacked(linear.weight, torch.float32)).sigmoid()
    if gate is None:
        return linear(rows)
    gates, up = linear(rows).chunk(2, dim=-1)
    return ACTIVATIONS[gate](gates).mul_(up)


def project_heads(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(rows.transpose(0, 1), matrices.mT).transpose(0, 1).contiguous()


def route(given: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    if routing.bias is None:
        merits = given.float()
        scores = merits.softmax(-1)
    else:
        scores = given.float()
        merits = scores + routing.bias
    if routing.kept_groups < routing.groups:
        groups = merits.unflatten(1, (routing.groups, -1))
        closed = _ranked(groups.topk(2).values.sum(-1))[:, routing.kept_groups :, None]
        groups.scatter_(1, closed.expand(-1, -1, groups.shape[2]), -torch.inf)
    chosen = _ranked(merits)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalised:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    return (weights * routing.scale).to(given.dtype), chosen


def _ranked(merits: Tensor) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)


def mix_experts(
    rows: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, shared: Tensor | None
) -> Tensor:
    mixed = experts(rows, chosen, weights)
    return mixed if shared is None else mixed + shared


def attend(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    rotation: Rotation | None,
    layer: Attention,
    batch: Batch,
) -> Tensor:
    shape = layer.shape
    parts = [part for part in (queries, keys, values) if part is not None]
    heads = torch.cat(parts, dim=1)
    if any(layer.norms):
        normed = heads[..., : shape.value_size] if shape.is_latent else heads
        counts = [part.shape[1] for part in parts]
        for part, norm in zip(normed.split_with_sizes(counts, 1), layer.norms, strict=False):
            if norm:
                part.copy_(norm(part))
    if rotation:
        turning = heads[:, : shape.heads + shape.kv_heads]
        _rotate(turning[..., shape.value_size :] if shape.is_latent else turning, rotation, batch)
    mixed = [_attend_feed(rows, span, layer, batch) for span, rows in batch.split(heads)]
    return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


def _rotate(heads: Tensor, rotation: Rotation, batch: Batch) -> None:
    width = rotation.sine.shape[1]
    if (key := id(rotation)) not in batch.shared:
        first, second = rotation.sine[:, None].chunk(2, dim=2)
        batch.shared[key] = rotation.cosine[:, None], torch.cat([-first, second], dim=2)
    cosine, sine = batch.shared[key]
    turned = heads[..., :width]
    partners = turned.roll(width // 2, dims=-1)
    turned.mul_(cosine).addcmul_(partners, sine)


class _Reach(NamedTuple):
    """Where a feed's keys lie. The layers that share a store, a window and a group share this."""

    fresh: Tensor
    pieces: list[slice | Tensor]
    """All the lines that it reads, in order."""
    mask: Tensor | None


def _attend_feed(heads: Tensor, span: Span, layer: Attention, batch: Batch) -> Tensor:
    kv, shape = layer.kv, layer.shape
    key = span.feed.slot, kv.store, layer.window, shape.heads // shape.kv_heads
    if key not in batch.shared:
        batch.shared[key] = _reach(span, layer, heads)
    fresh, pieces, mask = batch.shared[key]
    if not shape.source:
        new = heads[:, shape.heads :].transpose(0, 1)
        if kv.scales is not None:
            new, scales = quantised(new)
            kv.scales.index_copy_(1, fresh, scales)
        kv.data.index_copy_(1, fresh, new)
    planes = [_read(kv, piece, heads.dtype) for piece in pieces]
    pairs = [(p, p[..., : shape.value_size]) if shape.is_latent else p.chunk(2) for p in planes]
    keys, values = zip(*pairs, strict=True)
    # The heads of a group become more query rows, so that their keys are read once.
    queries = heads[:, : shape.heads].transpose(0, 1).reshape(shape.kv_heads, -1, shape.size)
    if len(planes) == 1 and not shape.softcap and layer.sinks is None:
        with platform.any_length_attention(queries.device):
            mixed = functional.scaled_dot_product_attention(
                queries[None], keys[0][None], values[0][None], mask, scale=shape.scale
            )
    else:
        weights = _weights(torch.cat([queries @ part.mT for part in keys], dim=-1), mask, layer)
        shares = weights.split([part.shape[1] for part in keys], dim=-1)
        mixed = torch.stack([w @ part for w, part in zip(shares, values, strict=True)]).sum(0)
    return mixed.reshape(shape.heads, len(heads), -1).transpose(0, 1).flatten(1)


def _weights(products: Tensor, mask: Tensor | None, layer: Attention) -> Tensor:
    scores = products.float() * layer.shape.scale
    if cap := layer.shape.softcap:
        scores = (scores / cap).tanh() * cap
    if mask is not None:
        scores += mask
    if layer.sinks is None:
        return scores.softmax(-1).to(products.dtype)
    tokens = scores.shape[0] * scores.shape[1] // layer.shape.heads
    sinks = layer.sinks.repeat_interleave(tokens).view(*scores.shape[:2], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1].to(products.dtype)


def _read(kv: LayerKv, lines: slice | Tensor, dtype: torch.dtype) -> Tensor:
    data = kv.data[:, lines] if isinstance(lines, slice) else kv.data.index_select(1, lines)
    return data if kv.scales is None else (data * kv.scales[:, lines, None]).to(dtype)


def _reach(span: Span, layer: Attention, like: Tensor) -> _Reach:
    count, start = len(span.feed.tokens), span.after.length
    first = max(0, start + 1 - layer.window)
    lines = layer.kv.store.lines(span.feed, first, start + count)
    indexes = torch.from_numpy(lines).to(like.device)
    # Gathering costs a window as much as attending does, so it reads long runs where they lie.
    cuts = [0, *(np.flatnonzero(np.diff(lines) != 1) + 1).tolist(), len(lines)]
    in_pieces = count <= LONGEST_WINDOW and like.dtype == torch.float32
    pieces: list[slice | Tensor] = []
    done = 0
    for begin, end in pairwise(cuts):
        if end - begin == len(lines) or (in_pieces and end - begin >= _LONG_RUN):
            pieces += [indexes[done:begin]] if done < begin else []
            pieces.append(slice(int(lines[begin]), int(lines[end - 1]) + 1))
            done = end
    pieces += [indexes[done:]] if done < len(lines) else []
    mask = _mask(count, start - first, layer, like) if count > 1 else None
    return _Reach(indexes[-count:], pieces, mask)


def _mask(count: int, earlier: int, layer: Attention, like: Tensor) -> Tensor:
    hidden = like.new_full((count, earlier + count), -torch.inf)
    mask = hidden.triu(earlier + 1) + hidden.tril(earlier - layer.window)
    return mask.repeat(layer.shape.heads // layer.shape.kv_heads, 1)


def convolve(inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
    feeds = [(span, _logged(rows, span, layer)) for span, rows in batch.split(inputs)]
    mixed = [_convolved(rows[span.after.pending :], layer) for span, rows in feeds]
    return torch.cat(mixed).to(inputs.dtype)


def _logged(rows: Tensor, span: Span, layer: Convolution) -> Tensor:
    """A feed's inputs after those of the log that it follows. It stores the new log."""
    _, source, pending = span.after
    inputs = torch.cat([layer.logs[source, : layer.lookback + pending], rows])
    log = inputs[len(inputs) - span.drafts - layer.lookback :]
    layer.logs[span.target, : len(log)] = log
    return inputs


def _convolved(inputs: Tensor, layer: Convolution) -> Tensor:
    """In float32. The first `lookback` inputs have no output."""
    windows = inputs[:, : len(layer.taps)].unfold(0, layer.lookback + 1, 1)
    sums = (windows.float() * layer.taps).sum(-1)
    return sums if layer.bias is None else sums + layer.bias


def recur(projected: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
    feeds = batch.split(projected[:, : layer.logged])
    return torch.cat([_recur_feed(rows, span, layer) for span, rows in feeds])


def _recur_feed(rows: Tensor, span: Span, layer: Recurrence) -> Tensor:
    inputs = _logged(rows, span, layer)
    sure = len(inputs) - span.drafts
    mixed, state = _advance(inputs[:sure], layer.states[span.after.version], layer)
    layer.states[span.target] = state
    if span.drafts:
        mixed = torch.cat([mixed, _advance(inputs[sure - layer.lookback :], state, layer)[0]])
    return mixed[span.after.pending :]


def _advance(inputs: Tensor, state: Tensor, layer: Recurrence) -> tuple[Tensor, Tensor]:
    """Outputs and final state. The first `lookback` inputs only feed the convolution."""
    from transformers.models.qwen3_next import modeling_qwen3_next as reference

    convolved = functional.silu(_convolved(inputs, layer)).to(inputs.dtype)
    keys_end = 2 * layer.key_heads * layer.key_size
    pairs = convolved[:, :keys_end].unflatten(1, (-1, layer.key_size))
    query, key = pairs.repeat_interleave(layer.heads // layer.key_heads, dim=1).chunk(2, dim=1)
    value = convolved[:, keys_end:].unflatten(1, (layer.heads, -1))
    rates = inputs[layer.lookback :, len(layer.taps) :]
    step = functional.softplus(rates[:, -layer.heads :].float() + layer.decay_bias)
    if layer.skip is not None:
        step = step.clamp(*layer.step_limits)
        mixed, state = _scan(query, key, value * step[..., None], layer.decay * step, state)
        return mixed.addcmul_(value, layer.skip[:, None]).to(inputs.dtype), state
    rule = (
        reference.torch_recurrent_gated_delta_rule
        if len(convolved) <= _STEPWISE_TOKENS
        else reference.torch_chunk_gated_delta_rule
    )
    with without_gpu_packages() if state.is_cpu else nullcontext():
        mixed, final = rule(
            query[None],
            key[None],
            value[None],
            g=(layer.decay * step)[None],
            beta=rates[None, :, : layer.heads].sigmoid(),
            initial_state=state[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    return mixed[0], final[0]


def _scan(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba 2: each token fades the state, adds its key times its value, and reads by its query."""
    by_head = (part.float().transpose(0, 1) for part in (queries, keys, values, log_decays))
    mixed = []
    for query, key, value, logs in zip(*(p.split(_SCAN_TOKENS, 1) for p in by_head), strict=True):
        faded = logs.cumsum(1)[..., None]
        between = (faded - faded.mT).tril().exp().tril()
        mixed.append((query @ key.mT * between) @ value + faded.exp() * (query @ state))
        state = faded[:, -1:].exp() * state + key.mT @ (between[:, -1, :, None] * value)
    return torch.cat(mixed, dim=1).transpose(0, 1).contiguous(), state
