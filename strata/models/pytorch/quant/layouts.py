"""The packed matrix that every format is read into, and its unpacking in plain PyTorch.

    weight = block_scale * scale * (value(code) - zero) - block_min * min

That is computed in float32, and rounded once to the activations' type. A reader gives `pack` these
terms as ordinary tensors, and knows nothing of how they are stored.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from strata.models.pytorch.quant import fields

Values: TypeAlias = Literal["integer", "e2m1", "e4m3", "table", "grid"]

GRID_WIDTH = 4
_SLAB, _CPU_SLAB = 2**24, 2**20  # weights that are unpacked at a time
_MOST_RUNS = 8
_SCALES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
}
_SCALE_TYPES = {name: dtype for dtype, name in _SCALES.items()}


class UnfitGroups(ValueError):
    """A sound matrix, whose scales are shared in a way that no layout has."""


class Layout(NamedTuple):
    """All that a kernel is specialised for."""

    values: Values
    bits: int
    group: int
    """The inputs that share a scale, a zero and a min."""
    scales: str
    """Their type. With `uint4`, mins have 4 bits too."""
    zero: int | None
    """None if each group has its own."""
    block: int
    """The inputs that share a block's scale and min, or 0."""
    has_mins: bool
    table: tuple[int, ...]

    @property
    def low_bits(self) -> int:
        """A code is split in two planes, so that no field straddles a word."""
        return 1 << self.bits.bit_length() - 1

    @property
    def scale_bits(self) -> int:
        return 4 if self.scales == "uint4" else 8 * _SCALE_TYPES[self.scales].itemsize


class Matrix(nn.Module):
    """`[outputs, inputs]` or `[experts, outputs, inputs]`, in the place of a module's parameter.

    As a module it is moved, shared and counted with the model. Its own parameters are integers, so
    no cast touches them. `functional.linear` and `functional.embedding` take it as their weight.
    """

    shape: torch.Size
    dtype: torch.dtype
    """What it unpacks to."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @cached_property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.parameters())

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        raise NotImplementedError

    def rows(self, index: Tensor | slice) -> "Weight":
        """Some outputs, still packed."""
        raise NotImplementedError

    def expert(self, number: int) -> "Matrix":
        raise NotImplementedError

    def forward(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        """The plain product, which unpacks a slab at a time."""
        step, products = max(1, (_CPU_SLAB if rows.is_cpu else _SLAB) // self.shape[1]), []
        for start in range(0, self.shape[0], step):
            slab = slice(start, start + step)
            weight = unpacked(self.rows(slab), rows.dtype)
            products.append(functional.linear(rows, weight, None if bias is None else bias[slab]))
        return torch.cat(products, -1) if len(products) > 1 else products[0]

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is functional.linear:
            return arguments[1](arguments[0], *arguments[2:], **options or {})
        if function is functional.embedding:
            return look_up(arguments[1], arguments[0])
        return NotImplemented


Weight: TypeAlias = Tensor | Matrix


class Packed(Matrix):
    """A matrix in one layout. Each plane is `[..., outputs, words]` of int32, or None."""

    PLANES = ("low", "high", "signs", "groups", "blocks")

    low: Tensor
    high: Tensor | None
    signs: Tensor | None
    groups: Tensor
    """Words of scales. If there are mins or zeros, a word of those follows each."""
    blocks: Tensor | None
    """Float32 scales. If there are mins, one follows each."""
    table: Tensor | None
    columns: Tensor | None
    """`[..., inputs]`: the input that each stored column is for, if they are out of order."""

    def __init__(
        self, layout: Layout, inputs: int, dtype: torch.dtype, tensors: Mapping[str, Tensor | None]
    ) -> None:
        super().__init__()
        for name in (*self.PLANES, "table", "columns"):
            tensor = tensors.get(name)
            held = None if tensor is None else nn.Parameter(tensor.contiguous(), False)
            self.register_parameter(name, held)
        self.layout, self.dtype = layout, dtype
        self.shape = torch.Size([*self.low.shape[:-1], inputs])

    def rows(self, index: Tensor | slice) -> "Packed":
        if isinstance(index, slice):
            return self._with(lambda name: getattr(self, name)[..., index, :], self.columns)
        index = index.to(self.device)
        return self._with(lambda name: getattr(self, name).index_select(-2, index), self.columns)

    def expert(self, number: int) -> "Packed":
        columns = None if self.columns is None else self.columns[number]
        return self._with(lambda name: getattr(self, name)[number], columns)

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        layout, width = self.layout, min(self.layout.group, self.shape[-1])
        weights = torch.unflatten(fields.padded(self._values(), width), -1, (-1, width))
        if layout.zero != 0:
            weights -= layout.zero or self._by_group(1, torch.uint8)
        scale_type = _SCALE_TYPES.get(layout.scales, torch.uint8)
        weights *= self._by_group(0, scale_type) * self._by_block(0)
        if layout.has_mins:
            weights -= self._by_group(1, torch.uint8) * self._by_block(1)
        weights = weights.flatten(-2)[..., : self.shape[-1]].to(dtype or self.dtype)
        if self.columns is None:
            return weights.contiguous()
        places = self.columns.long()[..., None, :].expand(self.shape)
        return weights.new_empty(self.shape).scatter_(-1, places, weights)

    def _values(self) -> Tensor:
        layout, inputs = self.layout, self.shape[-1]
        is_grid = layout.values == "grid"
        read, count = fields.from_spans, inputs
        if is_grid:
            read, count = fields.from_words, inputs // GRID_WIDTH
        codes = read(self.low, layout.low_bits)[..., :count]
        if self.high is not None:
            high = read(self.high, layout.bits - layout.low_bits)[..., :count]
            codes = codes | (high.int() if is_grid else high) << layout.low_bits
        if self.table is not None:
            values = self.table[codes.int()].flatten(-2).float()
            if self.signs is None:
                return values
            return torch.where(fields.from_spans(self.signs, 1)[..., :inputs] > 0, -values, values)
        if layout.values == "e2m1":  # the top of a float16, but for the exponent's bias
            bits = codes.short()
            return ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float() * 2**14
        if layout.values == "e4m3":  # likewise, since the CPU is slow to cast them
            return (codes.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float() * 256
        return codes.float()

    def _by_group(self, which: int, dtype: torch.dtype) -> Tensor:
        layout = self.layout
        words = self.groups[..., which :: 1 + (layout.has_mins or layout.zero is None)]
        numbers = fields.from_groups(words, layout.scale_bits, layout.group, dtype)
        return numbers[..., : -(-self.shape[-1] // layout.group), None].float()

    def _by_block(self, which: int) -> Tensor | int:
        if self.blocks is None:
            return 1
        numbers = self.blocks.view(torch.float32)[..., which :: 1 + self.layout.has_mins]
        firsts = torch.arange(0, self.shape[-1], self.layout.group, device=numbers.device)
        return numbers.index_select(-1, firsts // self.layout.block)[..., None]

    def _with(self, plane: Callable[[str], Tensor], columns: Tensor | None) -> "Packed":
        planes = {name: plane(name) for name in self.PLANES if getattr(self, name) is not None}
        shared = {"table": self.table, "columns": columns}
        return Packed(self.layout, self.shape[-1], self.dtype, {**planes, **shared})


class Joined(Matrix):
    """Runs of outputs that differ in layout, or of which some are not packed. `join` makes it."""

    def __init__(self, parts: Sequence[Tensor | Packed]) -> None:
        super().__init__()
        held = [nn.Parameter(part, False) if isinstance(part, Tensor) else part for part in parts]
        self.parts = nn.ParameterList(held)
        *experts, _, inputs = parts[0].shape
        self.shape = torch.Size([*experts, sum(part.shape[-2] for part in parts), inputs])
        self.dtype = parts[0].dtype

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.cat([unpacked(part, dtype or self.dtype) for part in self.parts], -2)

    def rows(self, index: Tensor | slice) -> Weight:
        numbers = torch.arange(self.shape[-2])[index.cpu() if isinstance(index, Tensor) else index]
        return join(list(self.parts), numbers)

    def expert(self, number: int) -> "Joined":
        return Joined(
            [p[number] if isinstance(p, Tensor) else p.expert(number) for p in self.parts]
        )

    def forward(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        sizes = [part.shape[0] for part in self.parts]
        biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
        pairs = zip(self.parts, biases, strict=True)
        return torch.cat([functional.linear(rows, *pair) for pair in pairs], -1)


def pack(
    codes: Tensor,
    scales: Tensor,
    *,
    bits: int,
    group: int | None = None,
    values: Values = "integer",
    zero: int | Tensor = 0,
    mins: Tensor | None = None,
    block_scales: Tensor | None = None,
    block_mins: Tensor | None = None,
    small_scales: bool = False,
    table: Sequence[int] = (),
    signs: Tensor | None = None,
    columns: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Packed:
    """Packs on the device of its arguments. Meta tensors give a meta matrix of the real size.

    Every tensor but `columns` is `[outputs, n]` or `[experts, outputs, n]`.

    - `codes`: one unsigned integer of `bits` (2 to 6, or 8) for each input. Add an offset to signed
      ones, and name it as `zero`.
    - `values`: what a code stands for. Itself; a float of 4 or 8 bits; or an entry of `table`,
      whose numbers fit int8. A `grid` code, of 8 or 9 bits, stands for four inputs: `table` has
      four sizes for each, and `signs` is 1 for each input that is negated.
    - `scales`: one for each `group` inputs, a power of two from 16, or one for the row. Float32,
      float16, bfloat16, int8, uint8, float8_e4m3fn or float8_e8m0fnu. `group` need only be given if
      the last is short.
    - `zero`: a number, or uint8 like `scales`. Or else `mins`: uint8 like `scales`.
    - `small_scales`: scales and mins are below 16, and are to take 4 bits each.
    - `block_scales`, `block_mins`: floats, one for each block of groups or one for the row.
    - `columns`: `[inputs]` or `[experts, inputs]`, the input that each column of `codes` is for.

    | Format | `bits` | Other arguments |
    |---|---|---|
    | Q4_0, Q5_0, Q8_0 | 4, 5, 8 | `zero` of 8, 16, 128 |
    | Q2_K, Q4_K, Q5_K | 2, 4, 5 | `mins`, `block_scales`, `block_mins`; Q2_K has `small_scales` |
    | Q3_K, Q6_K | 3, 6 | `zero` of 4, 32; int8 `scales`; `block_scales` |
    | IQ4_NL, IQ4_XS | 4 | `values="table"`; IQ4_XS has int8 `scales` and `block_scales` |
    | IQ3_XXS, IQ3_S | 8, 9 | `values="grid"`, `signs`; `scales` 2s + 1; `block_scales` d/4, d |
    | MXFP4, NVFP4 | 4 | `values="e2m1"`; e8m0 `scales`, or e4m3 and `block_scales` |
    """
    if scales.dtype not in _SCALES:
        raise ValueError(f"its scales are {scales.dtype}")
    is_grid = values == "grid"
    inputs = codes.shape[-1] * (GRID_WIDTH if is_grid else 1)
    layout = Layout(
        values=values,
        bits=bits,
        group=_sharing(inputs, scales, group),
        scales="uint4" if small_scales else _SCALES[scales.dtype],
        zero=None if isinstance(zero, Tensor) else zero,
        block=0 if block_scales is None else _sharing(inputs, block_scales),
        has_mins=mins is not None,
        table=tuple(map(int, table)),
    )
    _check_terms(layout, codes, scales, zero, mins)
    write, low_bits = fields.to_words if is_grid else fields.to_spans, layout.low_bits
    words = [fields.to_groups(scales, layout.scale_bits, layout.group)]
    if isinstance(zero, Tensor):  # each as wide as its scale
        zero = zero.to({8: torch.uint8, 16: torch.int16, 32: torch.int32}[layout.scale_bits])
        words.append(fields.to_groups(zero, layout.scale_bits, layout.group))
    elif mins is not None:
        words.append(fields.to_groups(mins.to(torch.uint8), layout.scale_bits, layout.group))
    tensors = {"groups": torch.stack(words, -1).flatten(-2)}
    if blocks := [each.float() for each in (block_scales, block_mins) if each is not None]:
        tensors["blocks"] = fields.to_words(torch.stack(blocks, -1).flatten(-2), 32)
    codes = fields.padded(codes, fields.SPAN // GRID_WIDTH) if is_grid else codes
    if bits > low_bits:
        tensors["high"] = write((codes >> low_bits).to(torch.uint8), bits - low_bits)
        codes = codes & (1 << low_bits) - 1
    tensors["low"] = write(codes.to(torch.uint8), low_bits)
    if signs is not None:
        tensors["signs"] = fields.to_spans(signs.to(torch.uint8), 1)
    if layout.table:
        entries = torch.tensor(layout.table, dtype=torch.int8, device=codes.device)
        tensors["table"] = entries.view(2**bits, -1)
    if columns is not None:
        tensors["columns"] = columns.to(codes.device, torch.int32)
    return Packed(layout, inputs, dtype, tensors)


def _check_terms(layout: Layout, codes: Tensor, scales: Tensor, *others: object) -> None:
    for term in scales, *others:
        if isinstance(term, Tensor) and term.shape != (*codes.shape[:-1], scales.shape[-1]):
            raise ValueError(f"scales or zeros {[*term.shape]} do not suit codes {[*codes.shape]}")
    for floats in [codes] * (layout.values == "e4m3") + [scales] * (layout.scales == "e4m3"):
        if not floats.is_meta and (floats.view(torch.uint8) & 127 == 127).any():
            raise ValueError("it holds NaN")  # which a kernel would take for a number


def _sharing(inputs: int, scales: Tensor, given: int | None = None) -> int:
    """How many inputs share each scale. A whole row counts as the next power of two."""
    count = scales.shape[-1]
    size = 1 << max(inputs - 1, 15).bit_length() if count == 1 else given or inputs // count or 1
    if -(-inputs // size) != count or (given and count == 1 and given < inputs):
        raise ValueError(f"{count} scales do not suit {inputs} inputs")
    if count > 1 and (size < 16 or size & size - 1):
        raise UnfitGroups(f"its groups of {size} are not a power of two from 16")
    return size


def unpacked(weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
    return weight.unpack(dtype) if isinstance(weight, Matrix) else weight.to(dtype or weight.dtype)


def look_up(weight: Weight, ids: Tensor) -> Tensor:
    """An embedding's rows."""
    if isinstance(weight, Tensor):
        return functional.embedding(ids, weight)
    return unpacked(weight.rows(ids.flatten())).view(*ids.shape, weight.shape[1])


def moved(weight: Weight, device: torch.device) -> Weight:
    """As `Tensor.to`, it leaves the original where it is."""
    if isinstance(weight, Packed):
        tensors = {name: tensor.to(device) for name, tensor in weight.named_parameters()}
        return Packed(weight.layout, weight.shape[-1], weight.dtype, tensors)
    if isinstance(weight, Tensor):
        return weight.detach().to(device)
    return join([moved(part, device) for part in parts_of(weight)])


def parts_of(weight: Weight) -> list[Tensor | Packed]:
    """Its runs of outputs, each of which one kernel multiplies."""
    if isinstance(weight, Joined):
        return list(weight.parts)
    assert isinstance(weight, Tensor | Packed)
    return [weight]


def join(weights: Sequence[Weight], order: Tensor | None = None) -> Weight:
    """One matrix of the outputs of several, which are then taken in `order`."""
    runs = [_concatenated(run) for run in _runs([p for w in weights for p in parts_of(w)])]
    if order is not None and len(runs) == 1:
        runs = [_rows(runs[0], order)]
    elif order is not None:
        sizes = torch.tensor([run.shape[-2] for run in runs])
        homes = torch.bucketize(order, sizes.cumsum(0), right=True)
        numbers, counts = homes.unique_consecutive(return_counts=True)
        if len(numbers) > _MOST_RUNS:
            raise ValueError("outputs of different formats alternate")
        pieces = (order - (sizes.cumsum(0) - sizes)[homes]).split_with_sizes(counts.tolist())
        taken = [_rows(runs[n], piece) for n, piece in zip(numbers.tolist(), pieces, strict=True)]
        runs = [_concatenated(run) for run in _runs(taken)]
    return runs[0] if len(runs) == 1 else Joined(runs)


def stack(weights: Sequence[Weight]) -> Weight:
    """`[experts, outputs, inputs]`, of matrices that are alike in shape and layout."""
    if len({tuple(kind[:2] for kind in kind_of(weight)) for weight in weights}) > 1:
        raise ValueError("the experts of a layer differ in shape or format")
    runs = [_stacked(run) for run in zip(*map(parts_of, weights), strict=True)]
    return runs[0] if len(runs) == 1 else Joined(runs)


def kind_of(weight: Weight) -> tuple[Any, ...]:
    """All of it that may choose another kernel."""
    return tuple(
        (part.shape, part.layout, part.columns is None)
        if isinstance(part, Packed)
        else (part.shape,)
        for part in parts_of(weight)
    )


def _rows(part: Tensor | Packed, index: Tensor) -> Tensor | Packed:
    if isinstance(part, Packed):
        return part.rows(index)
    return part.index_select(-2, index.to(part.device))


def _runs(parts: Sequence[Tensor | Packed]) -> list[list[Any]]:
    def key(part: Tensor | Packed) -> Any:
        if not isinstance(part, Packed):
            return None
        if part.columns is None or part.columns.is_meta:
            return part.layout, part.columns is None
        return part.layout, part.columns.cpu().numpy().tobytes()

    return [list(run) for _, run in groupby(parts, key)]


def _concatenated(run: Sequence[Any]) -> Tensor | Packed:
    first = run[0]
    if not isinstance(first, Packed):
        return torch.cat(list(run), -2) if len(run) > 1 else first.detach()
    if len(run) == 1:
        return first
    return first._with(lambda name: torch.cat([getattr(p, name) for p in run], -2), first.columns)


def _stacked(run: Sequence[Any]) -> Tensor | Packed:
    first = run[0]
    if not isinstance(first, Packed):
        return torch.stack(list(run))
    columns = None
    if any(part.columns is not None for part in run):
        usual = torch.arange(first.shape[-1], dtype=torch.int32, device=first.device)
        columns = torch.stack([usual if part.columns is None else part.columns for part in run])
    return first._with(lambda name: torch.stack([getattr(part, name) for part in run]), columns)
