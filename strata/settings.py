"""Settings that are each a flag, a keyword and a `STRATA_` variable. The flag or keyword wins."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from strata.errors import InputError

MAX_WINDOW_ROWS = 8

LoopLevel = Literal["off", "on", "strong"]

_SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True)
_SWITCHES |= dict.fromkeys(("0", "false", "off", "no"), False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    backend: str = "auto"
    nan_guard: bool = True
    nan_resume: bool = False
    nan_inject: frozenset[int] = frozenset()
    loop_break: LoopLevel = "off"
    loop_break_min: int = 256
    loop_break_span: int = 1024
    loop_break_bias: float = -100.0
    repeat_stop_tokens: int = 256
    spec: int = 4

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """Settings from keywords, then the environment, then the defaults. None is not given."""
        if unknown := given.keys() - _PARSERS.keys():
            raise InputError(f"unknown setting {min(unknown)}; known: {', '.join(_PARSERS)}")
        return cls(**{name: setting(name, given.get(name)) for name in _PARSERS})


def setting(name: str, given: object = None) -> Any:
    """One setting's value: `given`, else its variable, else its default."""
    variable = f"STRATA_{name.upper()}"
    value = (os.environ.get(variable) or None) if given is None else given
    if value is None:
        return getattr(Settings, name)
    parse, wanted = _PARSERS[name]
    if isinstance(value, list | tuple | set | frozenset):
        value = ",".join(map(str, value))
    try:
        return parse(str(value).strip().lower())
    except ValueError:
        names = f"{name} (--{name.replace('_', '-')}, {variable})"
        raise InputError(f"{names} must be {wanted}, not {value!r:.40}") from None


def switch(text: str) -> bool:
    """1/0, true/false, on/off or yes/no, in any case."""
    if text.lower() not in _SWITCHES:
        raise ValueError(text)
    return _SWITCHES[text.lower()]


def _within(lowest: float, highest: float, kind: type[float] = int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not lowest <= (number := kind(text)) <= highest:
            raise ValueError(text)
        return number

    return parse


def _loop_level(text: str) -> str:
    return text if text == "strong" else "on" if switch(text) else "off"


def _window_numbers(text: str) -> frozenset[float]:
    return frozenset(map(_positive, text.split(","))) if text not in ("", "none") else frozenset()


_positive = _within(1, 2**31)
_SWITCH = (switch, "1/0, true/false, on/off or yes/no")
_PARSERS: dict[str, tuple[Callable[[str], object], str]] = {
    "backend": (str, "a backend's name"),  # the registry knows which names exist
    "nan_guard": _SWITCH,
    "nan_resume": _SWITCH,
    "nan_inject": (_window_numbers, "window numbers counted from 1, such as 1,60"),
    "loop_break": (_loop_level, "off, on or strong"),
    "loop_break_min": (_positive, "a whole number, 1 or more"),
    "loop_break_span": (_positive, "a whole number, 1 or more"),
    "loop_break_bias": (_within(-1e38, 1e38, float), "a finite number"),
    "repeat_stop_tokens": (_within(0, 2**31), "a whole number, or 0 for off"),
    "spec": (_within(1, MAX_WINDOW_ROWS), f"a whole number from 1 to {MAX_WINDOW_ROWS}"),
}
