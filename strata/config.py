"""Every option, declared once. Flags, keywords, variables and docs/settings.md derive from here.

To add an option, add a field to `Config`, `ChatConfig` or `ServerConfig`, and run `make docs`.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from strata.errors import InputError
from strata.sampling import whole_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_WINDOW_ROWS = 8
SERVER_SLOTS = 4

LoopLevel = Literal["off", "on", "strong", "agent"]

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True)
_SWITCHES |= dict.fromkeys(("0", "false", "off", "no"), False)


class Kind(NamedTuple):
    """How an option's value is written and checked."""

    metavar: str | None
    flag_type: type = str
    check: Callable[[str, Any], object] = lambda name, value: str(value)
    has_variable: bool = False
    bare: bool = False
    """Whether the flag with no value means on."""
    checks_empty: bool = False
    """Whether an empty variable counts as given, and not as unset."""
    hidden: bool = False
    """It is how Strata's own processes tell each other, and is not offered to users."""


class Option(NamedTuple):
    kind: Kind
    help: str
    default: object = None

    @property
    def shown_default(self) -> str | None:
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return None if self.default in (None, frozenset()) else str(self.default)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"STRATA_{name.upper()}"


def _switch(text: str) -> bool:
    """1/0, true/false, on/off or yes/no, in any case."""
    if text.lower() not in _SWITCHES:
        raise ValueError(text)
    return _SWITCHES[text.lower()]


def _whole(metavar: str, lowest: int, highest: int = 2**31 - 1) -> Kind:
    return Kind(metavar, int, lambda name, value: whole_number(name, value, lowest, highest))


def _such_that(metavar: str | None, flag_type: type, wanted: str, test: Callable[..., Any]) -> Kind:
    def check(name: str, value: object) -> object:
        if not test(value):
            raise InputError(f"{name} must be {wanted}, not {value!r:.40}")
        return value

    return Kind(metavar, flag_type, check)


def _seconds(least: float) -> Kind:
    return _such_that("SECONDS", float, f"{least} or more", lambda value: value >= least)


def _setting(metavar: str, wanted: str, parse: Callable[[str], object], bare: bool = False) -> Kind:
    """Read as text, so that the flag, the keyword and the variable accept the same words."""

    def check(name: str, value: object) -> object:
        if isinstance(value, list | tuple | set | frozenset):
            value = ",".join(map(str, value))
        try:
            return parse(str(value).strip().lower())
        except ValueError:
            names = f"{name} ({flag_of(name)}, {variable_of(name)})"
            raise InputError(f"{names} must be {wanted}, not {value!r:.40}") from None

    return Kind(metavar, str, check, has_variable=True, bare=bare)


def _within(lowest: float, highest: float, kind: type[float] = int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not lowest <= (number := kind(text)) <= highest:
            raise ValueError(text)
        return number

    return parse


def _loop_level(text: str) -> str:
    return text if text in ("strong", "agent") else "on" if _switch(text) else "off"


def _runner(text: str) -> str:
    if text not in ("auto", "pytorch", "llama.cpp"):
        raise ValueError(text)
    return text


def _layer_count(text: str) -> float:
    """-1 is all."""
    if text.removeprefix("-").isdecimal():
        return _within(-1, 2**16)(text)
    return -1 if text == "all" or _switch(text) else 0


def _kv_dtype(name: str, value: object) -> str:
    """llama.cpp's q8_0 is its form of int8."""
    if (text := str(value).lower()) not in ("auto", "int8", "q8_0", "q4_0"):
        raise InputError(f"{name} must be auto, int8, q8_0 or q4_0, not {value!r:.40}")
    return "int8" if text == "q8_0" else text


def _dtype(name: str, value: object) -> str | None:
    if (text := str(value).strip().lower().removeprefix("torch.") or "auto") not in _DTYPES:
        raise InputError(f"{name} must be {', '.join(_DTYPES)}, not {value!r:.40}")
    return None if text == "auto" else text


def _devices(name: str, value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _window_numbers(text: str) -> frozenset[float]:
    numbers = text.split(",") if text not in ("", "none") else []
    return frozenset(map(_within(1, 2**31), numbers))


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value <= 1


def _api_key(name: str, value: str) -> str:
    if not value or value != value.strip():
        raise InputError(
            "the API key (--api-key, STRATA_API_KEY) must not be empty, nor start or end with "
            "white space; to serve without a key, leave it unset"
        )
    return value


def _name_or_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        advice = "; for a loaded model, give the folder that its save_pretrained wrote"
        raise InputError(
            f"{name} must be a name or a path, not a {type(value).__name__}"
            + (advice if hasattr(value, "save_pretrained") else "")
        )
    return os.fsdecode(value)


def _json_object(name: str, value: object) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(read := json.loads(value) if isinstance(value, str) else value, Mapping):
            return dict(read)
    example = '{"enable_thinking": false}'
    raise InputError(f"{flag_of(name)} must be a JSON object such as {example}, not {value!r:.40}")


_NAME = Kind("NAME", str, _name_or_path)
_BOOL = _such_that(None, bool, "True or False", lambda value: isinstance(value, bool))
_SWITCH = _setting("SWITCH", "1/0, true/false, on/off or yes/no", _switch, bare=True)
_TOKENS = _setting("TOKENS", "a whole number, 1 or more", _within(1, 2**31))


@dataclass(frozen=True)
class Options:
    """A group of options. Each field is `Annotated[its type, its Kind, its help]`."""

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        return {f.name: Option._make((*get_args(f.type)[1:], f.default)) for f in fields(cls)}

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """From keywords, then the environment, then the defaults. None is not given."""
        if unknown := given.keys() - cls.declared().keys():
            known = [name for name, option in cls.declared().items() if not option.kind.hidden]
            raise InputError(f"unknown option {min(unknown)}; known: {', '.join(known)}")
        options = cls(**{name: cls.value(name, given.get(name)) for name in cls.declared()})
        options._check_together()
        return options

    @classmethod
    def value(cls, name: str, given: object = None) -> Any:
        """One option's value: `given`, else its variable, else its default."""
        kind, _, default = cls.declared()[name]
        if given is None and kind.has_variable:
            given = os.environ.get(variable_of(name))
            given = given if given or kind.checks_empty else None
        return default if given is None else kind.check(name, given)

    @classmethod
    def part_of(cls, options: "Options") -> Self:
        """This group, out of options that hold several."""
        return cls(**{name: getattr(options, name) for name in cls.declared()})

    def keywords(self) -> dict[str, Any]:
        """What `resolve` takes to make these options again."""
        return asdict(self)

    def flags(self) -> list[str]:
        """The command line for these options, whatever its environment holds."""
        given = {name: value for name, value in self.keywords().items() if value is not None}
        return [self._flag(name, value) for name, value in given.items()]

    def _flag(self, name: str, value: object) -> str:
        if self.declared()[name].kind is _BOOL:
            return flag_of(name if value else f"no_{name}")
        if isinstance(value, frozenset):
            value = ",".join(map(str, sorted(value))) or "none"
        return f"{flag_of(name)}={value}"

    def _check_together(self) -> None:
        """Refuse values that are each valid, but not together."""


@dataclass(frozen=True)
class Config(Options):
    """An engine's options: the keywords of `LLM`, and flags of `run`, `serve` and `engine`."""

    model: Annotated[str, _NAME, "A hub name, a folder or a GGUF file."] = DEFAULT_MODEL
    device: Annotated[
        str | None, Kind("DEVICE"), "cpu, cuda:0, xpu:0 and so on; by default the best one."
    ] = None
    dtype: Annotated[
        str | None,
        Kind("DTYPE", str, _dtype),
        "float32, bfloat16 or float16; by default what suits the device.",
    ] = None
    context: Annotated[
        int | None, _whole("TOKENS", 2), "The longest conversation; by default what fits."
    ] = None
    layer_split: Annotated[
        str | None, Kind("DEVICES", str, _devices), "Spread the layers, as in cuda:0,cuda:1,cpu."
    ] = None
    runner: Annotated[
        Literal["auto", "pytorch", "llama.cpp"],
        _setting("NAME", "auto, pytorch or llama.cpp", _runner),
        "For a GGUF file: pytorch, llama.cpp, or auto, which is pytorch if one GPU holds it.",
    ] = "auto"
    gpu_layers: Annotated[
        int | None, _whole("N", -1), "Run a GGUF file on llama.cpp, N layers on the GPU; -1 is all."
    ] = None
    cpu_moe: Annotated[
        int | None,
        _setting("LAYERS", "all, or a number of layers", _layer_count, bare=True),
        "Keep a GGUF model's experts in RAM: of all layers, or of the first so many.",
    ] = None
    trust_remote_code: Annotated[bool, _BOOL, "Run the model's own Python code."] = False
    progress: Annotated[bool, _BOOL, "Show progress of downloads and long prompts."] = True
    backend: Annotated[
        str,
        _setting("NAME", "a backend's name", str),  # the registry knows which names exist
        "The sampler's kernels: auto, cuda, hip, sycl, opencl or numpy.",
    ] = "auto"

    slots: Annotated[
        int,
        _whole("N", 1, 1024),
        f"Conversations decoded at once, up to 1,024. Serving has {SERVER_SLOTS} by default.",
    ] = 1
    spare_slots: Annotated[
        int,
        _whole("N", 0, 1023)._replace(hidden=True),
        "Of the slots, those that add nothing to the KV cache's size.",
    ] = 0
    kv_dtype: Annotated[
        Literal["auto", "int8", "q4_0"],
        Kind("TYPE", str, _kv_dtype),
        "The KV cache's type: auto is the model's; int8 (or q8_0); for a GGUF file also q4_0.",
    ] = "auto"
    kv_cache_mib: Annotated[
        int | None, _whole("MIB", 1), "The size of the KV cache, which all slots share."
    ] = None
    memory_share: Annotated[
        float | None,
        _such_that("SHARE", float, "above 0 and at most 1", _is_share),
        "Grow the KV cache until the engine has this share of a GPU. Serving does so by default.",
    ] = None
    cache_dir: Annotated[
        str | None, Kind("DIR"), "Keep the prefix cache in this folder too, across restarts."
    ] = None
    cache_dir_mib: Annotated[int, _whole("MIB", 1), "The most that the folder holds."] = 32768
    conversation_cache_mib: Annotated[
        int, _whole("MIB", 0, 2**40), "Host memory for each engine's prefix cache."
    ] = 4096
    spec: Annotated[
        int,
        _setting(
            "ROWS", f"a whole number from 1 to {MAX_WINDOW_ROWS}", _within(1, MAX_WINDOW_ROWS)
        ),
        f"Speculative decoding: the drafts of a step plus one, from 1 to {MAX_WINDOW_ROWS}.",
    ] = 4
    draft_model: Annotated[
        str | None, _NAME, "A small model with the same tokenizer, to draft."
    ] = None
    mtp: Annotated[
        bool, _SWITCH, "Draft with the model's multi-token-prediction head, if it has one."
    ] = True
    verify: Annotated[
        Literal["match", "probability"],
        _such_that("RULE", str, "match or probability", ("match", "probability").__contains__),
        "For a draft model: match or probability.",
    ] = "match"
    capture: Annotated[bool, _BOOL, "Run windows as captured graphs."] = True
    pipeline_windows: Annotated[bool, _BOOL, "Overlap the stages of a layer split."] = False

    nan_guard: Annotated[bool, _SWITCH, "Stop at non-finite logits and drop cached state."] = True
    nan_resume: Annotated[bool, _SWITCH, "Heal a reply that had already started."] = False
    nan_inject: Annotated[
        frozenset[int],
        _setting("N,...", "window numbers counted from 1, such as 1,60", _window_numbers),
        "For tests: the checked passes to mark as non-finite, counted from 1.",
    ] = frozenset()
    loop_break: Annotated[
        LoopLevel,
        _setting("LEVEL", "off, on, strong or agent", _loop_level, bare=True),
        "Break loops: off, on, strong or agent.",
    ] = "off"
    loop_break_min: Annotated[int, _TOKENS, "Repeated tokens that make a loop."] = 256
    loop_break_span: Annotated[int, _TOKENS, "How long copies are banned after a loop."] = 1024
    loop_break_hold: Annotated[
        int,
        _setting("TOKENS", "a whole number from 0 to 8192", _within(0, 8192)),
        "The most tokens that strong holds back, to undo a loop; with 0 it only bans.",
    ] = 1024
    loop_break_bias: Annotated[
        float,
        _setting("BIAS", "a finite number", _within(-1e38, 1e38, float)),
        "Added to the token that would continue a copy.",
    ] = -100.0
    repeat_stop_tokens: Annotated[
        int,
        _setting("N", "a whole number, or 0 for off", _within(0, 2**31)),
        "End a reply at this many identical tokens; 0 is off.",
    ] = 256

    @property
    def reserving_slots(self) -> int:
        return max(self.slots - self.spare_slots, 1)

    @property
    def uses_mtp(self) -> bool:
        return self.mtp and self.spec > 1 and self.draft_model is None

    def _check_together(self) -> None:
        if self.cache_dir == "":
            raise InputError("--cache-dir must name a folder")
        if self.verify == "probability" and self.draft_model is None:
            raise InputError("--verify probability needs a --draft-model to give probabilities")
        if self.pipeline_windows and self.layer_split is None:
            raise InputError("--pipeline-windows overlaps the stages of a --layer-split: give one")


@dataclass(frozen=True)
class ChatConfig(Options):
    """How conversations become prompts: keywords of `LLM`, and flags of `run` and `serve`."""

    chat_template: Annotated[
        str | os.PathLike[str] | None,
        Kind("FILE", str, _name_or_path),
        "A Jinja file to use in place of the model's template.",
    ] = None
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None,
        Kind("JSON", str, _json_object),
        "Switches for the template, where a request does not set them.",
    ] = None
    thinking_budget: Annotated[
        int | None,
        _whole("TOKENS", 0),
        "Close a reply's reasoning after so many tokens, where a request sets no budget.",
    ] = None
    tool_format: Annotated[
        str | None, _NAME, "A model family's way of writing calls; by default the template's."
    ] = None
    strict_tools: Annotated[
        bool, _BOOL, "Hold every call to its tool's schema, as far as the schema allows."
    ] = False


@dataclass(frozen=True)
class LibraryConfig(ChatConfig, Config):
    """The keywords of `LLM`."""


@dataclass(frozen=True)
class ServerConfig(ChatConfig):
    """The flags of `strata serve`, beside the engine's."""

    host: Annotated[str, Kind("HOST"), "The address to listen on."] = "127.0.0.1"
    port: Annotated[int, _whole("PORT", 0, 65535), "0 takes any free one."] = 8080
    api_key: Annotated[
        str | None,
        Kind("KEY", str, _api_key, has_variable=True, checks_empty=True),
        "Require this key.",
    ] = None
    replicas: Annotated[int, _whole("N", 1, 1024), "Engines; --device may list a device each."] = 1
    ray: Annotated[str | None, Kind("ADDRESS"), "Run the engines on this Ray cluster."] = None
    stream_arguments: Annotated[
        bool, _BOOL, "Stream a call's arguments as they are written, not once the call is whole."
    ] = False
    max_queue: Annotated[int, _whole("N", 0, 2**63), "Requests that may wait for a slot."] = 256
    max_body_mib: Annotated[int, _whole("MIB", 1, 2**63), "The largest request body."] = 16
    engine_timeout: Annotated[
        float, _seconds(0.1), "Restart an engine that is silent for this long."
    ] = 120
    drain_timeout: Annotated[float, _seconds(0), "What open requests get after SIGTERM."] = 30


setting = Config.value
