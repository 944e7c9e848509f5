"""The results of one machine. A `Report` is saved as one JSON object, with these fields.

`version` changes when a field is removed or changes its meaning. A reader passes over fields that
it does not know. A figure that was not measured is null.
"""

from dataclasses import dataclass, field

FORMAT = "strata-bench"
VERSION = 1
MAX_DEPTHS = 8


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Microseconds a call, or the reason why there are none."""

    device_us: float | None = None
    wall_us: float | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class PeerTiming(Timing):
    library: str
    method: str


@dataclass(frozen=True, kw_only=True)
class Memory:
    scratch_bytes: int
    """All that the backend allocates for the shape."""
    steady_allocations: int
    """The backend's and PyTorch's, in the two windows after the first."""


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One case at one number of rows."""

    case: str
    title: str
    base: str | None = None
    rows: int
    logits_bytes: int
    strata: Timing
    read: Timing = field(default_factory=Timing)
    """`torch.sum` over the same logits."""
    peers: list[PeerTiming] = field(default_factory=list)
    memory: Memory | None = None


@dataclass(frozen=True, kw_only=True)
class Conformance:
    digest: str | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """One backend on one device."""

    backend: str
    device: str
    driver: str | None = None
    logits_on: str
    read_gb_per_s: float | None = None
    """`torch.sum` over 1 GiB where the logits lie, or over 256 MiB in host memory."""
    conformance: Conformance = field(default_factory=Conformance)
    figures: list[Figure]


@dataclass(frozen=True, kw_only=True)
class Decoding:
    model: str
    device: str
    backend: str
    flags: list[str]
    weight_bytes: int
    streams: int
    prompt_tokens: int
    new_tokens: int
    first_token_ms: float
    tokens_per_s: float
    """Of all streams together, from when the last has begun."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A long prompt that no cache holds, its reply, and the turn after it."""

    model: str
    depth: int
    prefill_tokens_per_s: float
    tokens_per_s: float
    later_turn_ms: float
    reused_tokens: int


@dataclass(frozen=True, kw_only=True)
class Report:
    format: str = FORMAT
    version: int = VERSION
    label: str
    created: str
    """In UTC."""
    command: str
    system: str
    processor: str
    threads: int
    libraries: dict[str, str]
    runs: list[Run]
    unavailable: dict[str, str] = field(default_factory=dict)
    decoding: list[Decoding] = field(default_factory=list)
    conversations: list[Conversation] = field(default_factory=list)

    def failures(self) -> list[str]:
        """Strata's own. A peer's failure is only a missing figure."""
        return [
            f"{run.backend}, {what}: {error}"
            for run in self.runs
            for what, error in (
                ("conformance", run.conformance.error),
                *((f"{each.case} at {each.rows} rows", each.strata.error) for each in run.figures),
            )
            if error
        ]
