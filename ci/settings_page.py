"""Prints docs/settings.md from the options that `strata.config` and the commands declare."""

import typer

from strata.cli.app import app
from strata.config import ChatConfig, Config, ServerConfig, flag_of, variable_of
from strata.families import FAMILIES

PAGE = """\
# Settings

A flag or keyword wins over its variable. A `SWITCH` takes 1/0, true/false, on/off or yes/no. With
no value, last or before another flag, it means on, as does `--loop-break`; `--cpu-moe` alone means
all layers. Other flags that are on or off have a `--no-` form. Defaults are in brackets.

## The engine

Flags of `run`, `serve` and `engine`, and keywords of `LLM` (`--nan-guard` is `nan_guard`).
`run` has no `--slots`.

{engine}

## Conversations

Flags of `run` and `serve`, and keywords of `LLM`.

{chat}

The tool formats are {families}.

## strata serve

{server}

{commands}

## Other variables

| Variable | Meaning |
|---|---|
| `OMP_NUM_THREADS` | CPU threads. By default, replicas divide the cores. |
| `STRATA_CACHE_DIR` | For compiled kernels; not the same as `--cache-dir`. [~/.cache/strata] |
| `ONEAPI_DEVICE_SELECTOR`, `PYOPENCL_CTX` | The device of the `sycl` or `opencl` sampler |
| `MALLOC_ARENA_MAX` | Unless set, a server keeps to one heap, so that it can give memory back. |"""

HEAD = ["| Flag | Meaning |", "|---|---|"]
COMMANDS = ("run", "launch", "replay", "check", "bench", "bench compare")
GROUPED = Config.declared() | ChatConfig.declared()


def row(names, meaning, default):
    shown = f"[{default}]" if default else ""
    return f"| {', '.join(f'`{name}`' for name in names)} | {f'{meaning} {shown}'.strip()} |"


def table(options, without=()):
    lines = []
    for name, option in options.declared().items():
        if name not in without and not option.kind.hidden:
            flag = f"{flag_of(name)} {option.kind.metavar or ''}".strip()
            names = [flag, variable_of(name)] if option.kind.has_variable else [flag]
            lines.append(row(names, option.help, option.shown_default))
    return "\n".join(HEAD + lines)


def section(name):
    """A command's own flags, and the names of those that it takes from the engine's."""
    command, lines, shared = typer.main.get_command(app), [], []
    for word in name.split():
        command = command.commands[word]
    for flag in command.params:
        if flag.param_type_name != "option":
            continue
        if flag.name in GROUPED and GROUPED[flag.name].help in flag.help:
            shared.append(f"`{flag.opts[0]}`")
            continue
        spelled = f"{flag.opts[0]} {flag.metavar or ''}".strip()
        default = flag.show_default if isinstance(flag.show_default, str) else flag.default
        lines.append(row(filter(None, [spelled, flag.envvar]), flag.help or "", default))
    also = f"\n\nFor `--model` it also takes {', '.join(shared)}." if name == "bench" else ""
    return f"## strata {name}\n\n" + "\n".join(HEAD + lines) + also


print(
    PAGE.format(
        engine=table(Config),
        chat=table(ChatConfig),
        families=", ".join(f"`{name}`" for name in sorted(FAMILIES)),
        server=table(ServerConfig, without=ChatConfig.declared()),
        commands="\n\n".join(map(section, COMMANDS)),
    )
)
