"""Whatever is public is named in some release's tests, so nothing joins the surface by accident."""

import re
from pathlib import Path

import typer

import strata
from strata.cli.app import app
from strata.families import FAMILIES
from strata.kernels import device
from strata.server.apis.tokens import QUERIES


def flags_of(command):
    for flag in command.params:
        yield from () if getattr(flag, "hidden", False) else flag.opts + flag.secondary_opts
    for name, inner in getattr(command, "commands", {}).items():
        yield from (name, *flags_of(inner))


def test_every_public_word_is_pinned():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("*/*.py"))
    words = {*strata.__all__, *device.__all__, *FAMILIES, *QUERIES}
    words |= {name for name in vars(strata.LLM) if not name.startswith("_")}
    words |= {*flags_of(typer.main.get_command(app))}
    assert words - set(re.findall(r"\w+", tests)) - set(re.findall(r"[\w./-]+", tests)) == set()
