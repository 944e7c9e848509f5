"""All that it takes to start an engine: the same names as flags and as keywords of `LLM`."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

from strata.errors import InputError
from strata.models.protocol import ModelOptions
from strata.sampling import whole_number
from strata.settings import Settings

MAX_SLOTS = 1024

_RANGES = {
    "slots": (1, MAX_SLOTS),
    "context": (2, 2**31 - 1),
    "gpu_layers": (-1, 2**31 - 1),
    "conversation_cache_mib": (0, 2**40),
}
_SWITCHES = ("capture", "trust_remote_code", "progress", "pipeline_windows")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: ModelOptions = field(default_factory=ModelOptions)
    settings: Settings = field(default_factory=Settings)
    draft_model: str | None = None
    verify: Literal["match", "probability"] = "match"
    conversation_cache_mib: int = 4096
    pipeline_windows: bool = False

    def __post_init__(self) -> None:
        if self.verify not in ("match", "probability"):
            raise InputError(f"verify must be match or probability, not {self.verify!r:.40}")
        if self.verify == "probability" and self.draft_model is None:
            raise InputError("--verify probability needs a --draft-model to give probabilities")
        if self.pipeline_windows and self.model.layer_split is None:
            raise InputError("--pipeline-windows overlaps the stages of a --layer-split: give one")

    @classmethod
    def resolve(cls, **keywords: Any) -> Self:
        """From flat keywords, such as `slots=4` and `nan_guard="off"`. None is not given."""
        known = cls().keywords().keys()
        if unknown := keywords.keys() - known:
            raise InputError(f"unknown option {min(unknown)}; known: {', '.join(known)}")
        given = {key: _checked(key, value) for key, value in keywords.items() if value is not None}
        model, settings = _take(given, ModelOptions), _take(given, Settings)
        return cls(model=ModelOptions(**model), settings=Settings.resolve(**settings), **given)

    def keywords(self) -> dict[str, Any]:
        """What `resolve` takes to make these options again."""
        own = asdict(self)
        nested: dict[str, Any] = own.pop("model") | own.pop("settings")
        return nested | own

    def flags(self) -> list[str]:
        """The arguments of `strata engine` for these options, whatever its environment holds."""
        given = {key: value for key, value in self.keywords().items() if value is not None}
        return [_flag(key, value) for key, value in given.items()]


def _checked(name: str, value: Any) -> Any:
    if name in _RANGES:
        return whole_number(name, value, *_RANGES[name])
    if name in _SWITCHES and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r:.40}")
    return str(value) if name in ("model", "draft_model", "device") else value


def _take(given: dict[str, Any], kind: type) -> dict[str, Any]:
    return {field.name: given.pop(field.name) for field in fields(kind) if field.name in given}


def _flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if name in _SWITCHES:
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, frozenset):
        value = ",".join(map(str, sorted(value))) or "none"
    return f"--{flag}={value}"
