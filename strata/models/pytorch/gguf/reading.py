"""Brings one of a file's tensors to a device, and packs it there."""

from functools import lru_cache
from math import gcd, prod

import torch
from torch import Tensor

from strata.errors import ModelError
from strata.models.gguf.header import NeedsLlamaCpp, Stored, damaged
from strata.models.pytorch.gguf.blocks import FLOATS, Terms, terms_of
from strata.models.pytorch.quant.layouts import Packed, Weight, moved, pack

_SLAB = 2**25  # weights that are taken apart at a time, which takes a few bytes for each
_LEAST_GROUP = 16

Heads = tuple[int, ...]
"""An order for the inputs: the stored place of each head, of which all are equally wide."""


def read(
    stored: Stored, device: torch.device, rows: Tensor | None = None, heads: Heads = ()
) -> Weight:
    """`rows` picks from the first axis. For the meta device nothing is read."""
    is_vector = len(stored.shape) == 1
    lead = () if is_vector else stored.shape[:-1]
    data = _bytes(stored, device).view(*lead, -1)
    if stored.kind in FLOATS or is_vector:
        floats = FLOATS.get(stored.kind)
        values = data.view(floats) if floats else _packed(stored.kind, data[None], ()).unpack()[0]
        values = values if rows is None else values[rows.to(device)]
        return _by_heads(values, heads) if heads else values
    data = data if rows is None else data[rows.to(device)]
    if data.is_meta:
        return moved(_outline(stored.kind, data.shape, heads), device)
    step = max(1, _SLAB // prod(stored.shape[1:]))
    return _concatenated([_packed(stored.kind, slab, heads) for slab in data.split(step)])


def _bytes(stored: Stored, device: torch.device) -> Tensor:
    data = torch.empty(stored.nbytes, dtype=torch.uint8, device=device)
    if data.is_meta:
        return data
    try:
        with stored.file.open("rb") as file:
            file.seek(stored.offset)
            for part in data.split(_SLAB):
                host = part if part.is_cpu else torch.empty_like(part, device="cpu")
                if file.readinto(host.numpy().data) != len(part):
                    raise damaged(stored.file, f"it ends before {stored.name} does")
                part.copy_(host)
    except OSError as error:
        raise ModelError(f"cannot read {stored.file}: {error.strerror}") from None
    return data


@lru_cache(64)
def _outline(kind: str, shape: torch.Size, heads: Heads) -> Packed:
    """Kept, since operations on the meta device are slow, and layers are alike."""
    return _packed(kind, torch.empty(shape, dtype=torch.uint8, device="meta"), heads)


def _packed(kind: str, data: Tensor, heads: Heads) -> Packed:
    terms = terms_of(kind, data)
    return pack(**(_reordered(terms, heads) if heads else terms))


def _reordered(terms: Terms, heads: Heads) -> Terms:
    """A scale that reaches over several heads is repeated for each, so no weight changes."""
    tensors = {name: term for name, term in terms.items() if isinstance(term, Tensor)}
    inputs = max(term.shape[-1] for term in tensors.values())
    if (size := inputs // len(heads)) % _LEAST_GROUP:
        raise NeedsLlamaCpp(f"its quantised value heads are {size} wide")
    for name, term in tensors.items():
        sharing, kind = inputs // term.shape[-1], term.dtype
        term = term.view(torch.uint8) if term.element_size() == 1 else term  # for 8-bit floats
        repeated = term.repeat_interleave(sharing // gcd(sharing, size), -1)
        tensors[name] = _by_heads(repeated, heads).view(kind)
    return terms | tensors


def _by_heads(tensor: Tensor, heads: Heads) -> Tensor:
    order = torch.tensor(heads).to(tensor.device)
    return torch.unflatten(tensor, -1, (len(heads), -1)).index_select(-2, order).flatten(-2)


def _concatenated(slabs: list[Packed]) -> Packed:
    first = slabs[0]
    if len(slabs) == 1:
        return first
    names = [name for name in Packed.PLANES if getattr(first, name) is not None]
    planes = {name: torch.cat([getattr(slab, name) for slab in slabs]) for name in names}
    return Packed(first.layout, first.shape[-1], first.dtype, {**planes, "table": first.table})
