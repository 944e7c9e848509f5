"""Flags that several commands share. A group of flags reaches its command as one value."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any, NamedTuple, TypeAlias

import typer

from strata.engine.options import EngineOptions
from strata.errors import InputError
from strata.models.protocol import DEFAULT_MODEL
from strata.sampling import Sampling
from strata.settings import Settings

Command: TypeAlias = Callable[..., None]


class _Flag(NamedTuple):
    kind: type
    metavar: str | None
    help: str
    default: object = None
    """Only shown. A flag that is not given is None, so that its variable can apply."""


def _setting(name: str, metavar: str, help: str) -> dict[str, _Flag]:
    """Settings are read as text, so that a flag and its variable accept the same words."""
    default = getattr(Settings, name)
    shown = ("on" if default else "off") if isinstance(default, bool) else default or "none"
    return {name: _Flag(str, metavar, f"{help} Also STRATA_{name.upper()}.", shown)}


_ENGINE_FLAGS = {
    "model": _Flag(str, "NAME", "A hub name, a folder or a GGUF file.", DEFAULT_MODEL),
    "device": _Flag(str, "DEVICE", "cpu, cuda:0, xpu:0 and so on.", "the best one"),
    "dtype": _Flag(str, "DTYPE", "float32, bfloat16 or float16.", "fits the device"),
    "context": _Flag(int, "TOKENS", "The longest conversation.", "fits the device"),
    "layer_split": _Flag(str, "DEVICES", "Spread the layers, as in cuda:0,cuda:1,cpu."),
    "gpu_layers": _Flag(int, "N", "Layers of a GGUF model to put on the GPU; -1 is all."),
    "trust_remote_code": _Flag(bool, None, "Run the model's own Python code.", "no"),
    "progress": _Flag(bool, None, "Show progress of downloads and long prompts.", "yes"),
    **_setting("backend", "NAME", "The kernels: auto, cuda, hip, sycl, opencl or numpy."),
    "slots": _Flag(int, "N", "Conversations decoded at once.", 1),
    "conversation_cache_mib": _Flag(
        int, "MIB", "Host memory for cached prompts.", EngineOptions.conversation_cache_mib
    ),
    **_setting("spec", "ROWS", "Rows a window, up to 8; 1 is no drafts."),
    "draft_model": _Flag(str, "NAME", "A small model with the same tokenizer, to draft."),
    "verify": _Flag(str, "RULE", "For a draft model: match or probability.", "match"),
    "capture": _Flag(bool, None, "Replay windows as captured graphs.", "yes"),
    "pipeline_windows": _Flag(bool, None, "Overlap the stages of a layer split.", "no"),
    **_setting("nan_guard", "SWITCH", "Stop at non-finite logits and drop cached state."),
    **_setting("nan_resume", "SWITCH", "Heal a reply that had already started."),
    **_setting("nan_inject", "N,...", "For tests: mark these windows as non-finite."),
    **_setting("loop_break", "LEVEL", "Break loops: off, on or strong."),
    **_setting("loop_break_min", "TOKENS", "Repeated tokens that make a loop."),
    **_setting("loop_break_span", "TOKENS", "How long break mode lasts."),
    **_setting("loop_break_bias", "BIAS", "Added to the token that continues a copy."),
    **_setting("repeat_stop_tokens", "N", "End at this many identical tokens; 0 is off."),
}
_SAMPLING_FLAGS = {
    "temperature": _Flag(float, "T", "0 is greedy. Sampling defaults are the model's own."),
    "top_k": _Flag(int, "K", "Keep the K likeliest tokens; 0 is off."),
    "top_p": _Flag(float, "P", "Keep the likeliest tokens whose mass reaches P."),
    "min_p": _Flag(float, "P", "Drop tokens under P times the likeliest."),
    "repetition_penalty": _Flag(float, "X", "On tokens of prompt and reply; 1 is off."),
    "frequency_penalty": _Flag(float, "X", "Subtracted for each use in the reply."),
    "presence_penalty": _Flag(float, "X", "Subtracted from tokens that the reply has."),
    "seed": _Flag(int, "N", "The same seed gives the same reply."),
    "logit_bias": _Flag(str, "ID:BIAS,...", "Added to these tokens; -100 bans one."),
}


def engine_flags(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the engine's flags, as its parameter `options: EngineOptions`.

    Those named in `without` are left at their defaults, and the command may use their names.
    """
    return _group("options", _ENGINE_FLAGS, EngineOptions.resolve, without)


def sampling_flags() -> Callable[[Command], Command]:
    """Give a command a flag for each sampling field, as its parameter `sampling: Sampling`."""
    return _group("sampling", _SAMPLING_FLAGS, _sampling, ())


def _sampling(logit_bias: str | None, **fields: Any) -> Sampling:
    try:
        pairs = [pair.split(":") for pair in logit_bias.split(",")] if logit_bias else []
        bias = {int(token): float(number) for token, number in pairs}
    except ValueError:
        raise InputError(f"--logit-bias takes id:bias,id:bias, not {logit_bias!r:.40}") from None
    return Sampling(logit_bias=bias or None, **fields)


def _group(
    target: str,
    flags: Mapping[str, _Flag],
    build: Callable[..., object],
    without: Collection[str],
) -> Callable[[Command], Command]:
    """Typer reads flags from a signature, so swap the parameter `target` for the group's flags."""
    added = [_parameter(name, flag) for name, flag in flags.items() if name not in without]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            value = build(**{flag.name: given.pop(flag.name) for flag in added})
            command(**given, **{target: value})

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [parameter for parameter in own if parameter.name != target] + added
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def _parameter(name: str, flag: _Flag) -> inspect.Parameter:
    word = name.replace("_", "-")
    option = typer.Option(
        f"--{word}/--no-{word}" if flag.kind is bool else f"--{word}",
        metavar=flag.metavar,
        help=flag.help if flag.default is None else f"{flag.help}  [default: {flag.default}]",
        show_default=False,
    )
    annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
