"""A GGUF file's metadata and its table of tensors, read without llama.cpp.

`gguf.GGUFReader` makes arrays for each string, and so takes many seconds over a vocabulary.
"""

import mmap
import struct
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from strata.errors import ModelError
from strata.models.gguf.files import parts
from strata.models.names import MAGIC

_VERSIONS = (2, 3)
_MOST_AXES = 4
_NUMBERS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class NeedsLlamaCpp(Exception):
    """Says what in a file only llama.cpp may know, as a clause that follows "because"."""


class Stored(NamedTuple):
    """Where a tensor lies."""

    name: str
    shape: tuple[int, ...]
    """In PyTorch's order, with the inputs last."""
    kind: str
    """Such as `Q4_K`, or the number of a type that the `gguf` package does not know."""
    file: Path
    offset: int
    nbytes: int


class Header(NamedTuple):
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    """Of all parts."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def read_header(path: Path) -> Header:
    """`path` is the file, or the first part of a split one."""
    first, *others = (_read_part(path.with_name(part)) for part in parts(path.name))
    tensors = dict(first.tensors)
    for other in others:
        tensors |= other.tensors
    if (count := first.metadata.get("split.count") or 1) != 1 + len(others):
        raise ModelError(
            f"{path} belongs to a file of {count} parts, but its name says {1 + len(others)}: "
            "keep the names that end as -00001-of-00003.gguf does"
        )
    if (count := first.metadata.get("split.tensors.count") or len(tensors)) != len(tensors):
        raise damaged(path, f"its parts hold {len(tensors)} tensors of {count}")
    return Header(path, first.metadata, tensors)


def damaged(path: Path, sign: object) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: download it again ({sign})")


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(path, data).header()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, OverflowError):
        raise damaged(path, "it ends inside its header") from None
    except ValueError as error:
        raise damaged(path, error) from None


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)

    def header(self) -> Header:
        (version,) = self._take("I")
        if version not in _VERSIONS:
            is_swapped = version in [known << 24 for known in _VERSIONS]
            what = "is for big-endian machines" if is_swapped else f"has GGUF version {version}"
            raise ModelError(f"{self._path} {what}: Strata reads little-endian versions 2 and 3")
        tensors, keys = self._take("QQ")
        metadata = {self._strings(1)[0]: self._value() for _ in range(keys)}
        entries = [self._entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.40}")
        stored = {each.name: each for each in self._placed(entries, alignment)}
        if len(metadata) != keys or len(stored) != tensors:
            raise ValueError("it names a key or a tensor twice")
        return Header(self._path, metadata, stored)

    def _placed(self, entries: list[Stored], alignment: int) -> Iterator[Stored]:
        start, end = self._at + -self._at % alignment, 0
        for each in sorted(entries, key=lambda each: each.offset):
            if each.offset < end or each.offset % alignment:
                raise ValueError(f"{each.name} does not start where a tensor can")
            end = each.offset + each.nbytes
            if start + end > len(self._data):
                raise ValueError(f"it ends before {each.name} does")
            yield each._replace(offset=start + each.offset)

    def _entry(self) -> Stored:
        (name,), (axes,) = self._strings(1), self._take("I")
        if not 1 <= axes <= _MOST_AXES:
            raise ValueError(f"{name!r:.60} has {axes} axes")
        *shape, number, offset = self._take(f"{axes}QIQ")
        if number not in GGML_QUANT_SIZES:
            return Stored(name, tuple(shape[::-1]), str(number), self._path, offset, 0)
        kind, (values, size) = GGMLQuantizationType(number).name, GGML_QUANT_SIZES[number]
        if shape[0] % values:
            raise ValueError(f"the rows of {name} are no whole number of {kind} blocks")
        nbytes = prod(shape) // values * size
        return Stored(name, tuple(shape[::-1]), kind, self._path, offset, nbytes)

    def _value(self) -> Any:
        (kind,) = self._take("I")
        return self._values(*self._take("IQ")) if kind == GGUFValueType.ARRAY else self._one(kind)

    def _one(self, kind: int) -> Any:
        return self._values(kind, 1)[0]

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata holds a value of type {kind}")
        return list(self._take(f"{count}{_NUMBERS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        data, at, found = self._data, self._at, []
        length_at, size = struct.Struct("<Q").unpack_from, len(data)
        for _ in range(count):
            start = at + 8
            if (at := start + length_at(data, at)[0]) > size:
                raise struct.error
            found.append(data[start:at].decode("utf-8", "surrogateescape"))
        self._at = at
        return found

    def _take(self, form: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{form}", self._data, self._at)
        self._at += struct.calcsize(f"<{form}")
        return values
