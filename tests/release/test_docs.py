"""The README and the docs hold: Python examples run, commands parse, links lead somewhere."""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import strata
from strata.cli.app import _with_bare_switches, app, main
from tests.support import seeded

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def with_blocks(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def strata_commands(page):
    indented = re.findall(r"^    (.*\n)", page.read_text("utf-8"), re.M)
    for line in "".join(blocks(page, "sh") + indented).replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|\| |=\S+ )strata (.*?)(?: [|>&].*)?$", line):
            yield shlex.split(found[1], comments=True)


COMMANDS = [words for page in PAGES for words in strata_commands(page)]
RUNS_ANYWHERE = [
    words for words in COMMANDS if words[0] == "run" and not re.search("cuda|gguf", str(words))
]


@pytest.mark.parametrize("page", with_blocks("python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("".join(blocks(page, "python")), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("words", RUNS_ANYWHERE, ids=" ".join)
def test_run_examples_answer_on_a_small_model(words, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
    small = [seeded.folder() if "SmolLM2" in word else word for word in words]
    with pytest.raises(SystemExit) as ended:
        main([*small, f"--model={seeded.folder()}", "--max-tokens=30"])
    fails = "1,2" in words
    assert (ended.value.code, bool(capsys.readouterr().out.strip())) == (fails, not fails)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_commands_parse(words):
    command, words = typer.main.get_command(app), _with_bare_switches(words)
    while words and words[0] in getattr(command, "commands", {}):
        command, words = command.commands[words[0]], words[1:]
    assert command.name != "strata"
    command.make_context(command.name, words)


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / (name or page.name)
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
    return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_code_names_pages_that_exist():
    sources = [*ROOT.glob("strata/**/*.py"), *ROOT.glob("tests/**/*.py"), *ROOT.glob("ci/*.sh")]
    text = "".join(source.read_text("utf-8") for source in sources)
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_settings_page_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "ci" / "settings_page.py"], text=True)
    assert (ROOT / "docs" / "settings.md").read_text("utf-8") == made, "run `make docs`"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [
        page for page in PAGES[2:] if f"({page.relative_to(ROOT).as_posix()})" not in readme
    ] == []


def test_every_public_name_is_there_and_documented():
    docs = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in strata.__all__ if getattr(strata, name).__name__ not in docs] == []


@pytest.mark.parametrize("module", ["strata", "strata.cli.app"])
def test_starting_up_loads_nothing_heavy(module):
    heavy = {"torch", "transformers", "numpy", "cupy", "dpctl", "pyopencl", "fastapi"}
    code = f"import sys, {module}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_switching_table_names_real_flags():
    page = (ROOT / "docs" / "switching.md").read_text("utf-8")
    ours = "".join(re.findall(r"^\|(.*?)\|", page, re.M))
    serve = typer.main.get_command(app).commands["serve"]
    known = {flag for each in serve.params for flag in [*each.opts, *each.secondary_opts]}
    assert {"--slots"} < set(re.findall(r"--[a-z-]{2,}[a-z]", ours)) <= known
