"""Assembles the one kernel source for a dialect, a type of logits and a launch shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib.resources import files

from strata.kernels import recipe
from strata.kernels.arrays import ITEM_BYTES, LOGIT_TYPES, View
from strata.kernels.batch import NO_TOKEN, Flag
from strata.kernels.picker import BAD_PROBABILITIES, Result
from strata.kernels.window import Draw, Status
from strata.sampling import MAX_TOP_LOGPROBS

KERNELS = ("strata_scan", "strata_pick")
TABLE_KERNELS = ("strata_clear", "strata_note")
VECTOR_BYTES = 16
_TEAM_SIZE = 32
_BUSY_TEAMS = 5000  # about as many as a large GPU runs at once
_BUSY_BLOCKS = 128  # about one for each of its multiprocessors
_MAX_CREW = 16
BIN_BITS = 9

_FILES = (
    *("collectives", "recipe", "record", "logits", "adjust", "scan"),
    *("picking", "chunked", "pool", "histogram", "many", "ranked"),
    *("probability", "logprobs", "pick"),
)
_RECIPE_NAMES = (
    *("CHUNK", "MAX_VOCAB", "SHARE_BITS", "WEIGHT_BITS", "TINY", "LOWEST_EXPONENT", "ROUNDER"),
    *("SIGN_BIT", "EXPONENT_BITS", "ONE_BITS", "MANTISSA_WIDTH", "LAST_ID", "LOWEST_RANK"),
    *("LOG2_E", "MAX_COUNT"),
)


class Note(IntEnum):
    """What `strata_note` does with a note: see source/tables.h."""

    STORE = 0
    PROMPT = 1
    REPLY = 2
    COUNTED_REPLY = 3


NOTE_BITS = 2


@dataclass(frozen=True)
class Shape:
    """How the work is spread over threads. It changes the speed and never a token.

    Thread counts are powers of two from 32 to 512, the scan's no more than the pick's; or both 1.
    """

    threads: int = 512
    scan_threads: int = 256
    scan_steps: int = 4
    """The most chunks for each team of the scan."""

    @classmethod
    def fitting(cls, max_threads: int) -> "Shape":
        if max_threads < _TEAM_SIZE:
            return cls(1, 1, 1)
        threads = min(1 << max_threads.bit_length() - 1, cls.threads)
        return cls(threads, min(threads, cls.scan_threads))

    @property
    def team_size(self) -> int:
        return min(self.threads, _TEAM_SIZE)

    def is_dense(self, logits: View) -> bool:
        """Whether these logits suit the build with 16-byte loads alone, which is far smaller."""
        row_bytes = logits.strides[0] * ITEM_BYTES[logits.dtype]
        whole_lanes = logits.shape[1] % (recipe.CHUNK // self.team_size) == 0
        aligned = logits.strides[1] == 1 and (logits.address | row_bytes) % VECTOR_BYTES == 0
        return self.threads > 1 and whole_lanes and aligned

    def scan_split(self, rows: int, chunks: int) -> tuple[int, int]:
        """Blocks a row, and chunks a team. A small batch is spread out, to finish sooner."""
        steps = min(-(-rows * chunks // _BUSY_TEAMS), self.scan_steps)
        return -(-chunks // (self.scan_threads // self.team_size * steps)), steps

    def crew(self, rows: int) -> int:
        """Blocks a row for the pick. A small batch has some to spare, to share a second read."""
        return max(min(_BUSY_BLOCKS // rows, _MAX_CREW), 1) if self.threads > 1 else 1

    def crewed_rows(self, max_rows: int) -> int:
        """The most rows that have a crew at once, and so need room to pool what they read."""
        return min(max_rows, _BUSY_BLOCKS // 2) if self.threads > 1 else 0

    @property
    def list_size(self) -> int:
        """The candidates that a block can list."""
        return self.threads * recipe.CHUNK // self.team_size


def source(prelude: str, dtype: str, guard: bool, shape: Shape, dense: bool = False) -> str:
    """Of `KERNELS`."""
    build = {"LOGIT_TYPE": LOGIT_TYPES.index(dtype), "DENSE": int(dense), "GUARD": int(guard)}
    return _assemble(prelude, shape, _FILES, build)


def tables_source(prelude: str, shape: Shape) -> str:
    """Of `TABLE_KERNELS`, which run before the type of the logits is known."""
    return _assemble(prelude, shape, ["tables"], {"NOTE_BITS": NOTE_BITS, **_members(Note)})


def _assemble(prelude: str, shape: Shape, names: Sequence[str], build: Mapping[str, float]) -> str:
    constants = {
        **_constants(),
        **build,
        "THREADS": shape.threads,
        "TEAM_SIZE": shape.team_size,
        "SCAN_THREADS": shape.scan_threads,
    }
    defines = [f"#define {name} {_literal(value)}" for name, value in constants.items()]
    folder = files("strata.kernels") / "source"
    parts = [f'#line 1 "{name}.h"\n{(folder / f"{name}.h").read_text("utf-8")}' for name in names]
    return "\n".join([*defines, prelude, *parts])


def _constants() -> dict[str, float]:
    """What host and device must agree on is written once, in Python."""
    return {
        **{name: getattr(recipe, name) for name in _RECIPE_NAMES},
        **{f"POWER_{degree}": term for degree, term in enumerate(recipe.POWER_TERMS, 1)},
        **{name.upper(): number for number, name in enumerate(LOGIT_TYPES)},
        **_members(Flag),
        **_members(Status),
        **_members(Draw),
        **_members(Result),
        "STATUS_BAD_PROBABILITIES": BAD_PROBABILITIES,
        "HUGE_FLOAT": recipe.HUGE,
        "NO_TOKEN": NO_TOKEN,
        "BIN_BITS": BIN_BITS,
        "TOP_LOGPROBS": MAX_TOP_LOGPROBS,
    }


def _members(enum: type[IntEnum]) -> dict[str, float]:
    return {f"{enum.__name__.upper()}_{member.name}": member.value for member in enum}


def _literal(value: float) -> str:
    if isinstance(value, float):
        return f"({value:.9e}f)"  # ten digits name a float32 exactly
    if value >= 2**32:
        return f"((u64){value >> 32}u << 32 | {value & 0xFFFFFFFF}u)"
    return f"({value})" if value < 0 else f"{value}u"
