"""Turns an agent's setup into a process, or into a command for a shell."""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import platformdirs

from strata.errors import InputError, StrataError
from strata.tools.launch.agents import AGENTS, KEY_VARIABLE, File
from strata.tools.launch.server import Server

_NO_KEY = "none"  # agents refuse to start without one


def find_program(agent: str) -> str:
    if program := shutil.which(agent):
        return program
    raise StrataError(f"{agent} is not on the PATH; install it with `{AGENTS[agent].install}`")


class Launch:
    def __init__(self, agent: str, server: Server, key: str | None, extra: Sequence[str]) -> None:
        setup = AGENTS[agent].setup(server)
        for flag in (argument.partition("=")[0] for argument in takewhile("--".__ne__, extra)):
            if advice := setup.refused.get(flag):
                raise InputError(f"with {flag}, {agent} would not use the server: {advice}")
        self._agent, self._key, self._key_variables = agent, key, setup.key_variables
        self._arguments = [*map(_written, setup.arguments), *extra]
        self._variables = {name: _written(value) for name, value in setup.variables.items()}
        self._variables |= _past_proxies(server.url)

    def script(self) -> str:
        """One command for a POSIX shell, which takes the key from its own environment."""
        key = f'"${{{KEY_VARIABLE}:?}}"' if self._key else _NO_KEY
        lines = [f"{name}={shlex.quote(value)}" for name, value in self._variables.items()]
        lines += [f"{name}={key}" for name in self._key_variables]
        return " \\\n".join([*lines, shlex.join([self._agent, *self._arguments])])

    def run(self, program: str) -> NoReturn:
        """The agent gets the terminal and its signals, and gives the exit status."""
        keys = dict.fromkeys(self._key_variables, self._key or _NO_KEY)
        variables = os.environ | self._variables | keys
        command = [program, *self._arguments]
        try:
            if sys.platform == "win32":  # its exec would hand the terminal back at once
                signal.signal(signal.SIGINT, lambda *_: None)
                sys.exit(subprocess.call(command, env=variables))
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec keeps that
            os.execve(program, command, variables)
        except OSError as error:
            raise StrataError(f"cannot start {program}: {error.strerror}") from None


def _written(value: str | File) -> str:
    """A file is named by its text, so that agents on different servers can run together."""
    if isinstance(value, str):
        return value
    digest = hashlib.sha256(value.text.encode()).hexdigest()[:16]
    path = platformdirs.user_cache_path("strata") / "launch" / digest / value.name
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(f"{path}.{os.getpid()}")
        draft.write_text(f"{value.text}\n", "utf-8")
        draft.replace(path)
    except OSError as error:
        raise StrataError(f"cannot write {path}: {error.strerror}") from None
    return str(path)


def _past_proxies(url: str) -> dict[str, str]:
    """The agent must reach the server as we did. Most would send even loopback to a proxy."""
    proxies = getproxies_environment()
    exempt = proxies.pop("no", "")
    if not proxies or exempt == "*":
        return {}
    hosts = ",".join(filter(None, [exempt, urlsplit(url).hostname]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}
